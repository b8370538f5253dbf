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
from ascend_kv.errors import BlockError, LayoutError, ProtocolError
from ascend_kv.memory.tensors import Memory
from ascend_kv.sharding import tables
from ascend_kv.sharding.caches import WorkerLayout, describe
from ascend_kv.sharding.heads import Split, shares
from ascend_kv.sharding.planner import ReshardPlanner
from ascend_kv.sharding.spec import Attention, EngineSpec, Group, Identity, State
from tests.memory.test_plan import copy

from .stamped import LAYOUTS, Rank, Scenario, Side, scenarios

P, D = Side(1, 1, 4, decodes=False), Side(1, 1, 4, decodes=True)


def about(scenario: Scenario, side: Side, rank: int = 0):
    built = Rank(scenario, side, rank)
    return describe(built.engine, built.kv_caches)[0]


def plans(scenario: Scenario, rank: int = 0, replica: int = 0):
    stages = [about(scenario, scenario.p, stage * scenario.p.ranks) for stage in range(scenario.p.stages)]
    route = ReshardPlanner(stages, about(scenario, scenario.d, rank), rank)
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
        (GQA, replace(GQA, layers=4), r"peer has 0 caches named model.layers.2.attn\[0\].*draft model"),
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
        ReshardPlanner([about(theirs, theirs.p)], about(ours, ours.d), 0)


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
    ReshardPlanner([theirs], ours, 0)
    theirs = structs.replace(theirs, has_fingerprint=False)
    with pytest.raises(LayoutError, match="served model name differs: 'a' on the peer and 'b' here"):
        ReshardPlanner([theirs], ours, 0)


def test_a_field_of_the_identity_that_one_side_lacks_is_no_difference():
    caches = Attention(0, 2, 32), torch.zeros(4, 32, 2, 8)
    pair = [one_layer(*caches, identity=each) for each in (Identity("a"), Identity("a", "float32"))]
    for theirs, ours in itertools.permutations(pair):
        assert ReshardPlanner([theirs], ours, 0).plans([np.array([1])], [np.array([2])])


def test_another_dtype_is_refused():
    theirs, ours = (
        one_layer(Attention(0, 2, 32), torch.zeros(4, 32, 2, 8, dtype=dtype))
        for dtype in (torch.bfloat16, torch.float16)
    )
    with pytest.raises(LayoutError, match="KV format differs: 'bfloat16' on the peer and 'float16' here"):
        ReshardPlanner([theirs], ours, 0)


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
        (plan,) = ReshardPlanner([pair[0]], pair[1], 0).plans([np.array([1])], [np.array([2])], 0).values()
        assert [(copy.length, copy.repeat) for copy in plan] == [(32 * 2 * 8 * 4, 1)] * 2


def test_cpu_blocks_are_not_cut_by_token():
    theirs, ours = (
        one_layer(Attention(0, 2, size), torch.zeros(4, 2, size, 8), block_size=size, cpu_packing="x86_64")
        for size in (32, 64)
    )
    with pytest.raises(LayoutError, match=r"pages of 32 tokens' on the peer.*pages of 64 tokens' here"):
        ReshardPlanner([theirs], ours, 0)


def test_an_unknown_state_needs_equal_ranks():
    state = State(0, "LINEAR", ((4, 4),), ("float32",)), [torch.zeros(4, 4, 4)], "state"
    with pytest.raises(LayoutError, match="tensor parallel size differs: 2 on the peer and 1 here"):
        ReshardPlanner([one_layer(*state, tensor_parallel=2)], one_layer(*state), 0)


@pytest.mark.parametrize(
    ("layer", "cache"),
    [
        (Attention(0, 2, 32), torch.zeros(2, 4, 32, 2, 8)),
        (Attention(0, 2, 32), torch.zeros(4, 2, 32, 8)),
        (
            State(0, "MAMBA2", ((3, 8), (2, 2, 2)), ("float32",) * 2),
            torch.zeros(4, 1, 1, 7, dtype=torch.int8),
        ),
    ],
)
def test_an_unknown_layout_is_refused_by_name(layer, cache):
    with pytest.raises(LayoutError, match="unknown cache layout: layer is"):
        one_layer(layer, cache)


def test_lookahead_blocks_shift_nothing():
    groups = [Group("all", 4), Group("state", 1024), Group("nothing", 4)]
    src = tables.covering(9, groups, [[5, 6, 7, 8], [9, 10, 11], [12]])
    dst = tables.covering(8, groups, [[0, 2, 3], [4], [1]])
    (tokens,), (state,) = tables.pair_tokens(src[0], dst[0], 1, 1), tables.pair_state(src[1], dst[1])
    assert [blocks.tolist() for blocks in (*tokens[:2], *state[:2], src[2])] == [[6], [2], [9], [4], []]


@pytest.mark.parametrize(("src", "message"), [([0, 6], "has dropped a block"), ([5], "end before our block")])
def test_a_block_that_the_peer_lacks_fails_the_load(src, message):
    with pytest.raises(BlockError, match=message):
        tables.pair_tokens(np.array(src), np.array([1, 2]), 1, 1)


@pytest.mark.parametrize("field", ["tensor_parallel", "groups"])
def test_a_handshake_with_a_size_of_zero_does_not_decode(field):
    layout = one_layer(Attention(0, 2, 32), torch.zeros(4, 32, 2, 8))
    zero = {"tensor_parallel": 0, "groups": (Group("all", 0),)}[field]
    with pytest.raises(ProtocolError, match=f">= 1 - at `\\$.{field}"):
        wire.decode(wire.encode(structs.replace(layout, **{field: zero})), WorkerLayout)
