"""Registering memory and pulling blocks, in the two v2 modes."""

import os

import numpy as np
import pytest

from ascend_kv import emulator

from .peers import BLOCK_BYTES, BLOCKS, OK, BlockPeer, aligned, fails, fatal


@pytest.fixture
def linked(spawn):
    """Cluster 1 with numbered blocks, and cluster 2, blank and linked to it."""

    def make(mode="listen", cann="9.1", source=None, **shape):
        owner, reader = spawn(BlockPeer, 1, mode, cann), spawn(BlockPeer, 2, mode, cann)
        owner.register(**(source or shape))
        reader.register(blank=True, **shape)
        assert reader.link(1) == OK
        return owner, reader

    return make


@pytest.mark.parametrize(
    ("mode", "cann"),
    [("listen", "8.5"), ("listen", "9.0"), ("listen", "9.1"), ("hixl", "9.0"), ("hixl", "9.1")],
)
def test_pull_moves_the_named_blocks_and_counts_runs(linked, mode, cann):
    _, reader = linked(mode, cann)
    reader.pull(1, [7, 2, 3], [0, 5, 6])
    assert reader.values(0) == [7, -1, -1, -1, -1, 2, 3, -1]
    assert reader.values(1) == [17, -1, -1, -1, -1, 12, 13, -1]
    assert reader.counters() == emulator.Counters(
        pulls=1, descriptors=4, bytes=6 * BLOCK_BYTES, links_made=1, live_links=1, regions=2
    )


def test_layer_ranges_map_tensors(linked):
    _, reader = linked(source={"tensors": 4})
    with fails("PARAM_INVALID", "numbers of tensors"):
        reader.pull(1, [1], [0])
    reader.pull(1, [1], [0], src_layer_range=range(1, 2))
    reader.pull(1, [1], [1], src_layer_range=range(1), dst_layer_range=range(1, 2), tensor_num_per_layer=1)
    assert (reader.values(0)[:2], reader.values(1)[:2]) == ([21, -1], [31, 1])
    with fatal("past the peer's 4 tensors"):
        reader.pull(1, [1], [0], src_layer_range=range(2, 3))
    with fails("PARAM_INVALID", "whole layers"):
        reader.pull(1, [1], [0], src_layer_range=range(1), tensor_num_per_layer=3)


def test_bad_pulls_fail_and_move_nothing(linked):
    _, reader = linked()
    for expectation, sources, destinations, extra in [
        (fails("TypeError"), np.array([0]), [0], {}),
        (fails("TypeError"), [np.int64(0)], [0], {}),
        (fails("TypeError"), range(1), [0], {}),
        (fails("TypeError"), [-1], [0], {}),
        (fails("PARAM_INVALID"), [], [], {}),
        (fails("PARAM_INVALID"), [0, 1], [0], {}),
        (fails("PARAM_INVALID"), [0], [BLOCKS], {}),
        (fails("PARAM_INVALID"), [BLOCKS], [0], {}),
        (fails("KV_CACHE_NOT_EXIST"), [0], [0], {"model": 9}),
        (fatal("ends past"), [BLOCKS - 1, BLOCKS], [0, 1], {}),
        (fatal("twice"), [0, 2], [1, 1], {}),
        (fatal("ignore"), [0], [0], {"src_layers": range(1)}),
        (fatal("all layers"), [0], [0], {"src_layer_range": range(0)}),
    ]:
        with expectation:
            reader.pull(1, sources, destinations, **extra)
    with fails("PARAM_INVALID", "itself"):
        reader.pull(2, [0], [0])
    with fails("NOT_YET_LINK"):
        reader.pull(3, [0], [0])
    assert reader.values() == [-1] * BLOCKS


@pytest.mark.parametrize("source", [{"block_bytes": 2 * BLOCK_BYTES}, {"dtype": "DT_UINT8"}])
def test_mismatched_block_layouts_are_fatal(linked, source):
    _, reader = linked(source=source)
    with fatal("wrong bytes"):
        reader.pull(1, [0], [0])


def test_runs_per_pull_depend_on_the_release(linked):
    scattered = list(range(3580))[::-1]
    owner, reader = linked(cann="9.0", blocks=3580, block_bytes=1)
    reader.pull(1, scattered[1:], scattered[1:])
    with fails("PARAM_INVALID", "7160"):
        reader.pull(1, scattered, scattered)
    owner.kill()
    reader.kill()
    _, reader = linked(cann="9.1", blocks=3580, block_bytes=1)
    reader.pull(1, scattered, scattered)
    assert reader.counters().descriptors == 2 * 3580


def test_a_link_binds_memory_when_made_and_copies_the_table_at_its_first_pull(linked):
    owner, reader = linked()
    owner.register(1)
    reader.register(1)
    with fatal("of cluster 1 .* after linking"):
        reader.pull(1, [0], [0], model=1)
    with fatal("of cluster 2 .* after linking"):
        reader.pull(1, [0], [0], into=1)
    owner.register(2, alias_of=0)
    with fails("KV_CACHE_NOT_EXIST"):
        reader.pull(1, [4], [0], model=2)
    assert (reader.unlink(1), reader.link(1)) == (OK, OK)
    reader.pull(1, [4], [0], model=2)
    reader.pull(1, [5], [1], model=1)
    assert reader.values()[:2] == [4, 5]
    assert owner.counters().regions == 4
    owner.unregister(2)
    with fatal("unregistered"):
        reader.pull(1, [4], [0], model=2)


@pytest.mark.parametrize("mode", ["listen", "hixl"])
def test_linked_memory_cannot_be_unregistered(linked, mode):
    owner, reader = linked(mode)
    for peer in (owner, reader):
        with fails("FAILED", "unlink first"):
            peer.unregister()
    assert reader.unlink(1) == OK
    for peer in (owner, reader):
        peer.unregister()
        assert peer.counters().regions == 0


def test_a_reused_key_is_fatal(spawn):
    peer = spawn(BlockPeer, 1)
    peer.register()
    with fatal("model_id 0"):
        peer.register()


def check_region_rules(mode, resource, limit, overlap_status):
    peer = BlockPeer(1, mode, resource=resource)
    memory = aligned(1 << 20)

    def register(*offsets, size=64):
        desc = peer.lib.CacheDesc(len(offsets), [1, size], peer.lib.DataType.DT_INT8)
        peer.manager.register_blocks_cache(desc, [memory.data_ptr() + offset for offset in offsets])

    os.environ.pop("HCCL_INTRA_ROCE_ENABLE", None)
    with pytest.raises(emulator.ViolationError, match="2 MiB"):
        register(64)
    os.environ["HCCL_INTRA_ROCE_ENABLE"] = "1"
    with pytest.raises(emulator.ViolationError, match="not all allocated"):
        register(0, 4096 - memory.data_ptr())
    register(0)
    with pytest.raises(RuntimeError, match=f"{overlap_status}.*overlap"):
        register(0, size=32)
    register(*range(0, 64 * limit, 64))
    with pytest.raises(RuntimeError, match=f"LLM_FAILED.*{limit}"):
        register(64 * limit)
    assert emulator.counters().regions == limit


@pytest.mark.parametrize(
    "case",
    [
        ("listen", "", 240, "LLM_FAILED"),
        ("hixl", "", 240, "LLM_PARAM_INVALID"),
        ("hixl", '{"version": "1.3"}', 4096, "LLM_PARAM_INVALID"),
    ],
)
def test_region_rules(spawn, case):
    spawn(check_region_rules, *case)
