"""The mappings alone: plans carried out inside this process."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from ascend_kv.control import wire
from ascend_kv.errors import BlockError, ConfigError, LayoutError, ProtocolError
from ascend_kv.memory.tensors import Memory
from ascend_kv.sharding import tables
from ascend_kv.sharding.caches import describe
from ascend_kv.sharding.heads import Split, shares
from ascend_kv.sharding.layout import WorkerLayout
from ascend_kv.sharding.planner import ReshardPlanner
from ascend_kv.sharding.spec import Attention, Coordinates, EngineSpec, Group, Identity, State
from tests.memory.test_plan import copy

from .stamped import LAYOUTS, Rank, Scenario, Side, scenarios

P, D = Side(1, 1, 4, decodes=False), Side(1, 1, 4, decodes=True)
WHOLE = tables.Cut()


def about(scenario: Scenario, side: Side, rank: int = 0):
    built = Rank(scenario, side, rank)
    return describe(built.engine, built.kv_caches, built.place)[0]


def plans(scenario: Scenario, rank: int = 0, replica: int = 0):
    stores = [about(scenario, scenario.p, store) for store in range(len(scenario.p.places))]
    route = ReshardPlanner(stores, about(scenario, scenario.d, rank))
    src, dst = ([np.array(table) for table in scenario.tables(side)] for side in (scenario.p, scenario.d))
    return route.plans(src, dst, replica)


def memory_of(rank: Rank) -> Memory:
    return Memory.of_caches(describe(rank.engine, rank.kv_caches)[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_a_rank_gets_exactly_its_share(layout, data):
    scenario = data.draw(scenarios(layout))
    rank, turn = data.draw(st.integers(0, scenario.d.ranks - 1)), data.draw(st.integers(0, 16))
    ours = Rank(scenario, scenario.d, rank)
    for store, plan in plans(scenario, rank, turn).items():
        copy(plan, memory_of(Rank(scenario, scenario.p, store)), memory_of(ours), threads=1)
    ours.check()


@pytest.mark.parametrize("theirs", range(1, 9))
def test_every_pair_of_context_parallel_sizes_at_16_ranks_or_fewer(theirs):
    p = Side(16 // theirs * theirs, 1, 8, decodes=False, decode_context=theirs, interleave=8)
    for size in range(1, 9):
        scenario = Scenario("sparse", p, Side(size, 1, 4, True, decode_context=size), tokens=70, layers=1)
        for rank in {0, size - 1}:
            ours = Rank(scenario, scenario.d, rank)
            for store, plan in plans(scenario, rank, replica=size).items():
                copy(plan, memory_of(Rank(scenario, p, store)), memory_of(ours), threads=1)
            ours.check()


def test_equal_context_parallel_ranks_read_and_link_rank_to_rank():
    scenario = Scenario("mla", *(side._replace(ranks=4, decode_context=4) for side in (P, D)), tokens=64)
    stores = [about(scenario, scenario.p, store) for store in range(4)]
    assert [ReshardPlanner(stores, about(scenario, scenario.d, rank)).stores for rank in range(4)] == [
        [rank] for rank in range(4)
    ]


def test_ranks_that_would_share_a_page_are_refused_at_start_up():
    side = D._replace(ranks=2, decode_context=2, interleave=1)
    with pytest.raises(ConfigError, match=r"interleave-size is 1.*make it 4"):
        about(Scenario("mla", P, side), side)


def test_the_stamps_notice_another_ranks_heads():
    scenario = Scenario("gqa", P._replace(ranks=2), D._replace(ranks=2), heads=2)
    ours = Rank(scenario, scenario.d, 0)
    copy(plans(scenario)[0], memory_of(Rank(scenario, scenario.p, 1)), memory_of(ours), threads=1)
    with pytest.raises(AssertionError):
        ours.check()


def test_every_pair_of_sizes_finds_every_head():
    def heads_of(rank, ranks, total):
        return [rank * total // ranks + index for index in range(max(total // ranks, 1))]

    for theirs, ours, total in itertools.product(range(1, 17), range(1, 17), [*range(1, 65), 240]):
        if any(total % ranks and ranks % total for ranks in (theirs, ours)):
            continue
        splits = [Split(ranks, max(total // ranks, 1)) for ranks in (theirs, ours)]
        for rank in range(ours):
            found = {}
            for share in shares(*splits, rank):
                for index in range(share.heads):
                    held = {
                        heads_of(holder, theirs, total)[share.src_head + index] for holder in share.holders
                    }
                    (found[share.dst_head + index],) = held
            assert found == dict(enumerate(heads_of(rank, ours, total)))


@pytest.mark.parametrize("layout", ["mla", "gqa"])
def test_reads_spread_evenly_over_replicas(layout):
    scenario = Scenario(layout, P._replace(ranks=8), D, heads=1)
    assert Counter(store for turn in range(16) for store in plans(scenario, replica=turn)) == dict.fromkeys(
        range(8), 2
    )


@pytest.mark.parametrize("layout", ["gqa", "mla", "mamba2"])
def test_equal_engines_move_whole_blocks(layout):
    scenario = Scenario(layout, P, D)
    sizes = [cache.block_bytes for cache in about(scenario, D).caches]
    assert sorted((copy.dst_region, copy.length, copy.repeat) for copy in plans(scenario)[0]) == [
        (region, size, 1) for region, size in enumerate(sizes)
    ]


GQA = Scenario("gqa", P, D, heads=2)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (GQA, replace(GQA, heads=4), "head count differs: the peer has 2 on each of 1 ranks, and we have 4"),
        (
            GQA,
            replace(GQA, layout="window"),
            "keeps of a prompt differs: 'all' on the peer and 'window' here",
        ),
        (GQA, replace(GQA, layers=4), r"peer has 0 caches named model.layers.2.attn\[0\].*draft"),
        (
            Scenario("window", P, D),
            Scenario("window", P, D._replace(block_size=8)),
            "block size is 4 on the peer and 8 here",
        ),
        (
            Scenario("mamba2", P, D),
            Scenario("mamba2", P, D, channels_first=True),
            "SD' on the peer.*DS' here",
        ),
    ],
)
def test_engines_that_differ_are_refused_with_both_values(theirs, ours, message):
    with pytest.raises(LayoutError, match=message):
        ReshardPlanner([about(theirs, theirs.p)], about(ours, ours.d))


def one_layer(layer, cache, kind="all", block_size=32, **engine):
    fields = {
        "identity": Identity(),
        "groups": (Group(kind, block_size),),
        "layers": {"layer": layer},
    } | engine
    return describe(EngineSpec(**fields), {"layer": cache})[0]


def test_another_model_is_refused_by_name_if_the_peer_has_no_fingerprint():
    caches = Attention(0, 2, 32), torch.zeros(4, 32, 2, 8)
    theirs, ours = (one_layer(*caches, identity=Identity(name)) for name in "ab")
    ReshardPlanner([theirs], ours)
    theirs = structs.replace(theirs, has_fingerprint=False)
    with pytest.raises(LayoutError, match="served model name differs: 'a' on the peer and 'b' here"):
        ReshardPlanner([theirs], ours)


def test_a_field_of_the_identity_that_one_side_lacks_is_no_difference():
    caches = Attention(0, 2, 32), torch.zeros(4, 32, 2, 8)
    pair = [one_layer(*caches, identity=each) for each in (Identity("a"), Identity("a", "float32"))]
    for theirs, ours in itertools.permutations(pair):
        assert ReshardPlanner([theirs], ours).plans([np.array([1])], [np.array([2])])


def test_another_dtype_is_refused():
    theirs, ours = (
        one_layer(Attention(0, 2, 32), torch.zeros(4, 32, 2, 8, dtype=dtype))
        for dtype in (torch.bfloat16, torch.float16)
    )
    with pytest.raises(LayoutError, match="KV format differs: 'bfloat16' on the peer and 'float16' here"):
        ReshardPlanner([theirs], ours)


def test_a_view_inside_a_wider_one_travels_once():
    """As DeepSeek V4's keys and scales do on Atlas A5, for which there is no engine here."""
    pages = torch.zeros(4, 32 * 34 + 64, dtype=torch.int8)
    views = [pages[:, span].view(4, 32, 1, -1) for span in (slice(32 * 32), slice(32 * 32, -64), slice(-64))]
    (cache,) = one_layer(Attention(0, 1, 32, latent=True), views).caches
    assert cache.block_bytes == 32 * 34


def test_a_paged_cache_pairs_with_a_peer_that_knows_it_only_as_a_whole():
    """Version 0.1.0 neither sends nor reads a piece's detail."""
    ours = one_layer(Attention(0, 2, 32), torch.zeros(4, 2, 32, 2, 8).unbind(1))
    whole = [structs.replace(c, pieces=(structs.replace(c.pieces[0], detail=None),)) for c in ours.caches]
    assert whole != list(ours.caches)
    for pair in itertools.permutations([ours, structs.replace(ours, caches=tuple(whole))]):
        (plan,) = ReshardPlanner([pair[0]], pair[1]).plans([np.array([1])], [np.array([2])], 0).values()
        assert [(copy.length, copy.repeat) for copy in plan] == [(32 * 2 * 8 * 4, 1)] * 2


def test_cpu_blocks_are_not_cut_by_token():
    theirs, ours = (
        one_layer(Attention(0, 2, size), torch.zeros(4, 2, size, 8), block_size=size, cpu_packing="x86_64")
        for size in (32, 64)
    )
    with pytest.raises(LayoutError, match=r"pages of 32 tokens' on the peer.*pages of 64 tokens' here"):
        ReshardPlanner([theirs], ours)


def test_an_unknown_state_needs_equal_ranks():
    state = State(0, "LINEAR", ((4, 4),), ("float32",)), [torch.zeros(4, 4, 4)], "state"
    with pytest.raises(LayoutError, match="tensor parallel size differs: 2 on the peer and 1 here"):
        ReshardPlanner([one_layer(*state, tensor_parallel=2)] * 2, one_layer(*state))


def test_compressed_int8_pages_are_never_cut():
    layer = Attention(0, 1, 32, latent=True, compressed=True)
    theirs, ours = (
        one_layer(layer, torch.zeros(8, rows, 1, 132).char(), block_size=128) for rows in (32, 16)
    )
    with pytest.raises(LayoutError, match=r"pages of 32 rows' on the peer.*pages of 16 rows' here"):
        ReshardPlanner([theirs], ours)


def test_rings_of_unequal_capacity_are_refused():
    theirs, ours = (one_layer(Attention(0, 1, n), torch.zeros(4, n, 8), "circular", 4) for n in (5, 7))
    with pytest.raises(LayoutError, match=r"ring has 5 rows on the peer and 7 here.*draft"):
        ReshardPlanner([theirs], ours)


UNKNOWN = {
    "attention": (Attention(0, 2, 32), (4, 3, 32, 2, 8), "all"),
    "latent in pages": (Attention(0, 1, 32, latent=True), (8, 3, 16, 5), "all"),
    "state": (State(0, "MAMBA2", ((3, 8), (2, 2, 2)), ("float32",) * 2), (4, 1, 7), "state"),
}


def unknown(name, rank=0, ranks=2, **engine):
    layer, shape, kind = UNKNOWN[name]
    spec = EngineSpec(Identity(), (Group(kind, 32),), {"layer": layer}, ranks, blocks=4, **engine)
    layout, (tensor,) = describe(spec, {"layer": torch.rand(shape)}, Coordinates(tensor=rank))
    return layout, tensor


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_shape_is_copied_whole_from_rank_to_rank(name, caplog):
    layouts, theirs = zip(*(unknown(name, rank) for rank in range(2)), strict=True)
    layout, ours = unknown(name, 1)
    expected = ours.clone()
    expected[2] = theirs[1][3]
    for replica in range(2):
        for store, plan in (
            ReshardPlanner(layouts, layout).plans([np.array([3])], [np.array([2])], replica).items()
        ):
            copy(plan, Memory.of_caches([theirs[store]]), Memory.of_caches([ours]), threads=1)
        assert torch.equal(ours, expected)
    assert "copied whole" in caplog.text
    with pytest.raises(LayoutError, match="tensor parallel size differs: 2 on the peer and 1 here"):
        ReshardPlanner(layouts, unknown(name, ranks=1)[0])


def test_an_unknown_shape_needs_an_equal_layout():
    theirs, ours = (unknown("latent in pages", ranks=1, latent_nz=is_nz)[0] for is_nz in (False, True))
    with pytest.raises(LayoutError, match="KV format differs"):
        ReshardPlanner([theirs], ours)


@pytest.mark.parametrize("shape", [(2, 4, 32, 2, 8), (8, 32, 3, 2, 8), (8, 32, 2, 8), (4 * 512,)], ids=str)
def test_an_unknown_shape_whose_blocks_cannot_be_found_is_refused(shape):
    with pytest.raises(LayoutError, match=r"unknown cache layout: layer is.*not the engine's 4 blocks"):
        one_layer(Attention(0, 2, 32), torch.zeros(shape), blocks=4)


def test_lookahead_blocks_shift_nothing():
    groups = [Group("all", 4), Group("state", 1024), Group("nothing", 4)]
    src = tables.covering(9, groups, [[5, 6, 7, 8], [9, 10, 11], [12]])
    dst = tables.covering(8, groups, [[0, 2, 3], [4], [1]])
    (tokens,), (state,) = tables.pair_tokens(src[0], dst[0], WHOLE, WHOLE), tables.pair_state(src[1], dst[1])
    assert [blocks.tolist() for blocks in (*tokens[:2], *state[:2], src[2])] == [[6], [2], [9], [4], []]


@pytest.mark.parametrize(("src", "message"), [([0, 6], "has dropped a block"), ([5], "end before our block")])
def test_a_block_that_the_peer_lacks_fails_the_load(src, message):
    with pytest.raises(BlockError, match=message):
        tables.pair_tokens(np.array(src), np.array([1, 2]), WHOLE, WHOLE)


@pytest.mark.parametrize("field", ["tensor_parallel", "groups"])
def test_a_handshake_with_a_size_of_zero_does_not_decode(field):
    layout = one_layer(Attention(0, 2, 32), torch.zeros(4, 32, 2, 8))
    zero = {"tensor_parallel": 0, "groups": (Group("all", 0),)}[field]
    with pytest.raises(ProtocolError, match=f">= 1 - at `\\$.{field}"):
        wire.decode(wire.encode(structs.replace(layout, **{field: zero})), WorkerLayout)
