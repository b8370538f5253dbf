"""The v1 mode: keyed caches in the library's pool."""

import pytest
import torch

from ascend_kv import emulator
from tests.support import frozen

from .peers import ALREADY, OK, PoolPeer, fails, fatal

ROW = [1, 2, 3, 4]


@pytest.fixture
def linked(spawn):
    def make(cann="9.1", **decoder_options):
        prompt, decoder = (
            spawn(PoolPeer, 1, "PROMPT", cann),
            spawn(PoolPeer, 2, "DECODER", cann, **decoder_options),
        )
        assert decoder.link(1) == OK
        return prompt, decoder

    return make


@pytest.mark.parametrize("cann", ["8.5", "9.0", "9.1"])
def test_a_pull_consumes_its_key_and_frees_the_memory(linked, cann):
    prompt, decoder = linked(cann)
    prompt.publish(7, ROW)
    assert (prompt.counters().pool_keys, prompt.counters().pool_bytes) == (1, 512)
    assert decoder.fetch(1, 7, 4) == ROW
    assert (prompt.counters().pool_keys, prompt.counters().pool_bytes, decoder.counters().pool_bytes) == (
        0,
        0,
        0,
    )
    with fails("KV_CACHE_NOT_EXIST"):
        decoder.fetch(1, 7, 4)
    decoder.check(1)


def test_what_consumes_a_key(linked):
    prompt, decoder = linked()
    prompt.publish(7, ROW, prefix=True)
    assert [decoder.fetch(1, 7, 4, by="prefix") for _ in range(2)] == [ROW, ROW]
    prompt.remove(7, prefix=True)

    cache_id = prompt.publish(7, ROW)
    assert decoder.fetch(1, 7, 2, src_cache_offset=8) == ROW[2:]
    assert decoder.fetch(1, 7, 3, size=4, dst_cache_offset=8)[2] == ROW[0]
    assert decoder.fetch(1, cache_id, 4, by="id") == ROW

    prompt.publish(7, [5], [6])
    for layer in (1, 0):
        assert prompt.counters().pool_keys == 1
        assert decoder.fetch(1, 7, 1, src_layer_range=range(layer, layer + 1), tensor_num_per_layer=1) == [
            5 + layer
        ]
    assert prompt.counters().pool_bytes == 0


def test_an_unsynchronised_cache_reads_as_junk(linked):
    prompt, decoder = linked()
    prompt.publish(7, ROW, synchronize=False)
    assert not set(decoder.fetch(1, 7, 4)) & {0, *ROW}


def test_rows_must_match_unless_a_prefix_is_asked_for(linked):
    prompt, decoder = linked()
    prompt.publish(7, ROW)
    with fails("PARAM_INVALID"):
        decoder.fetch(1, 7, 5)
    with fatal("prefix"):
        decoder.fetch(1, 7, 3)
    assert decoder.fetch(1, 7, 3, size=12) == ROW[:3]


def test_roles_and_link_rules(linked):
    prompt, decoder = linked()
    assert prompt.link_all(2) == ("LLM_PARAM_INVALID", [])
    assert decoder.link_all(1) == (OK, [ALREADY])
    assert decoder.link_all(*range(3, 20)) == ("LLM_CLUSTER_NUM_EXCEED_LIMIT", [])
    for peer, method, args in [
        (prompt, "fetch", (2, 7, 4)),
        (prompt, "check", (2,)),
        (decoder, "publish", (7, ROW)),
        (decoder, "remove", (7,)),
    ]:
        with fails("PARAM_INVALID", "only a"):
            getattr(peer, method)(*args)
    assert (decoder.unlink(1, force=True, host=9), decoder.unlink(1)) == ("LLM_PARAM_INVALID", OK)
    assert prompt.counters().live_links == 0


def test_a_prompt_knows_decoders_by_device_ip(linked, spawn):
    prompt, first = linked()
    with fatal("two decoders"):
        spawn(PoolPeer, 2, "DECODER", host=3).link(1)
    assert spawn(PoolPeer, 4, "DECODER", host=2).link(1) == OK
    with fails("FAILED"):
        first.check(1)
    assert prompt.counters().live_links == 1


def test_a_frozen_prompt_times_out_and_keeps_its_key(linked):
    prompt, decoder = linked(timeout_ms=700)
    prompt.publish(7, ROW)
    with frozen(prompt), fails("WAIT_PROCESS_TIMEOUT"):
        decoder.fetch(1, 7, 4)
    assert (decoder.unlink(1, force=True), decoder.link(1)) == (OK, OK)
    assert decoder.fetch(1, 7, 4) == ROW
    prompt.kill()
    with fails("FAILED"):
        decoder.check(1)


def check_allocation():
    peer = PoolPeer(1, "PROMPT", pool_bytes=1024)
    kept, (tensor,) = peer.allocate(128)
    peer.publish(7, ROW)
    with pytest.raises(RuntimeError, match="LLM_FAILED"):
        peer.publish(7, ROW)
    with pytest.raises(RuntimeError, match="DEVICE_OUT_OF_MEMORY"):
        peer.allocate(1)
    peer.remove(7)
    peer.allocate(1)  # dropped at once, and so deallocated
    assert emulator.counters().pool_bytes == 512

    tensor.zero_()
    peer.manager.deallocate_cache(kept)
    assert kept.per_device_tensor_addrs == []
    assert tensor.all()
    with pytest.raises(RuntimeError, match="KV_CACHE_NOT_EXIST"):
        peer.manager.deallocate_cache(kept)

    from torchair.llm_datadist import create_npu_tensors

    with pytest.raises(emulator.ViolationError, match="no live cache"):
        create_npu_tensors([1], torch.int32, [tensor.data_ptr()])
    torch.npu.set_device(1)
    with pytest.raises(emulator.ViolationError, match="set_device"):
        peer.allocate(1)


def test_allocation(spawn):
    spawn(check_allocation)


def check_error_classes(cann, shared):
    peer = PoolPeer(2, "DECODER", cann)
    with pytest.raises(RuntimeError) as caught:
        peer.fetch(1, 7, 4)
    assert caught.value.status_code.name == "LLM_NOT_YET_LINK"
    assert isinstance(caught.value, peer.lib.LLMException) is shared
    assert (caught.value.status_code == peer.lib.LLMStatusCode.LLM_NOT_YET_LINK) is shared
    assert isinstance(peer.allocate(1)[0], peer.lib.KvCache) is shared
    with pytest.raises(peer.lib.LLMException):
        peer.check(1)


@pytest.mark.parametrize(("cann", "shared"), [("8.5", True), ("9.0", True), ("9.1", False)])
def test_the_manager_has_its_own_error_classes_from_9_1(spawn, cann, shared):
    spawn(check_error_classes, cann, shared)
