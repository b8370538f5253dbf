"""How v2 links are made, lost and remade."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ascend_kv import emulator
from tests.support import eventually, frozen

from .peers import ALREADY, OK, BlockPeer, fails

LINK_FAILED, TIMEOUT = "LLM_LINK_FAILED", "LLM_TIMEOUT"
both_modes = pytest.mark.parametrize("mode", ["listen", "hixl"])


@pytest.fixture
def start(spawn):
    def peer(*args, **kwargs):
        child = spawn(BlockPeer, *args, **kwargs)
        child.register()
        return child

    return peer


def test_one_listen_link_serves_both_ends(start):
    first, second = start(1), start(2)
    assert second.link_all(1, 3) == (LINK_FAILED, [OK, LINK_FAILED])
    assert (second.link(1), first.link(2)) == (ALREADY, ALREADY)
    first.pull(2, [5], [0])
    second.pull(1, [6], [0])
    assert (first.values()[0], second.values()[0]) == (5, 6)
    assert (second.unlink(1), second.unlink(1)) == (OK, OK)
    assert first.counters().live_links == 0


def test_a_hixl_link_serves_only_the_end_that_made_it(start):
    first, second = start(1, "hixl"), start(2, "hixl")
    assert (second.link(1), second.link(1)) == (OK, ALREADY)
    with fails("NOT_YET_LINK"):
        first.pull(2, [5], [0])
    assert first.link(2) == OK
    first.pull(2, [5], [0])
    assert first.values()[0] == 5


@pytest.mark.parametrize(("mode", "filed_under", "unknown"), [("listen", 1, 7), ("hixl", 7, 1)])
def test_which_cluster_id_a_link_is_stored_under(start, mode, filed_under, unknown):
    _, reader = start(1, mode), start(2, mode)
    assert reader.link(7, host=1) == OK
    reader.pull(filed_under, [5], [0])
    with fails("NOT_YET_LINK"):
        reader.pull(unknown, [5], [0])


def test_a_client_takes_over_the_link_of_one_with_its_id(start):
    owner, old, new = start(1), start(2), start(2, host=3)
    assert (old.link(1), new.link(1)) == (OK, OK)
    new.pull(1, [5], [0])
    with fails("FAILED", "dropped its end"):
        old.pull(1, [5], [0])
    assert owner.counters().live_links == 1


def test_peers_that_cannot_link(start):
    peer = start(1)
    start(1, host=2)
    start(3, "hixl")
    assert (peer.link(1, host=2), peer.link(3)) == ("LLM_PARAM_INVALID", LINK_FAILED)
    assert start(4, resource='{"version": "1.3"}').link(1) == "LLM_PARAM_INVALID"
    with fails("FAILED", "cannot listen on"):
        start(5, host=1)


@pytest.mark.parametrize(
    ("mode", "resource", "second"),
    [("listen", "", LINK_FAILED), ("hixl", "", LINK_FAILED), ("hixl", '{"version": "1.3"}', OK)],
)
def test_the_link_limit_counts_both_directions(start, mode, resource, second):
    hub, spoke, other = (start(cluster, mode, resource=resource) for cluster in (1, 2, 3))
    hub.run(emulator.configure, max_links=1)
    assert (spoke.link(1), hub.link(3), other.link(1)) == (OK, second, second)


def test_a_killed_peer_fails_pulls_and_a_restart_needs_a_new_link(start):
    owner, reader = start(1), start(2)
    assert reader.link(1) == OK
    owner.kill()
    with fails("FAILED", "gone"):
        reader.pull(1, [5], [0])
    assert reader.unlink(1) == "LLM_UNLINK_FAILED"
    start(1)
    assert (reader.link(1), reader.unlink(1, force=True), reader.link(1)) == (ALREADY, OK, OK)
    reader.pull(1, [5], [0])
    assert reader.values()[0] == 5


def test_a_hixl_listener_forgets_a_killed_client(start):
    owner, reader = start(1, "hixl"), start(2, "hixl")
    assert reader.link(1) == OK
    reader.kill()
    owner.unregister()
    assert owner.counters().live_links == 0


@both_modes
def test_a_frozen_peer_times_out_and_leaves_the_link_dead(start, mode):
    owner, reader = start(1, mode), start(2, mode, timeout_ms=700)
    assert reader.link(1) == OK
    reader.pull(1, [4], [0])
    with frozen(owner), fails("TIMEOUT"):
        reader.pull(1, [5], [0])
    with fails("TIMEOUT", "dead"):
        reader.pull(1, [5], [0])
    assert reader.values()[0] not in (4, 5)
    assert (reader.unlink(1, force=True), reader.link(1)) == (OK, OK)
    reader.pull(1, [5], [0])
    assert reader.values()[0] == 5


def test_an_abandoned_link_request_leaves_no_link(start):
    owner, impatient, patient = start(1), start(2), start(3)
    with frozen(owner):
        assert impatient.link(1, timeout=50) == TIMEOUT
    assert patient.link(1) == OK
    assert (owner.counters().live_links, impatient.counters().live_links) == (1, 0)


def test_of_two_that_dial_each_other_one_waits_out_its_timeout(start):
    peers = start(1), start(2)
    for peer in peers:
        peer.run(emulator.delay, "accept", 0.5)
    for peer, other in zip(peers, (2, 1), strict=True):
        peer.begin("link", other, timeout=1500)
    assert TIMEOUT in [peer.finish() for peer in peers]


def test_a_half_made_hixl_link_stays_until_finalize(start):
    owner, reader = start(1, "hixl"), start(2, "hixl")
    owner.run(emulator.delay, "send_cache_table", 1)
    assert reader.link(1, timeout=500) == TIMEOUT
    assert (reader.link(1), reader.unlink(1, force=True), reader.link(1)) == (ALREADY, OK, ALREADY)
    with fails("NOT_YET_LINK"):
        reader.pull(1, [5], [0])


def test_hixl_knows_a_connection_by_its_address(start):
    old, reader = start(1, "hixl"), start(2, "hixl")
    assert reader.link(1) == OK
    old.kill()
    start(3, "hixl", host=1)
    assert (reader.link(3, host=1), reader.unlink(1), reader.link(3, host=1)) == (ALREADY, OK, OK)


def test_a_write_can_land_after_a_timeout_and_a_forced_unlink(start):
    owner, reader = start(1), start(2, timeout_ms=500, env={"HCCL_RDMA_TIMEOUT": "16"})
    assert reader.link(1) == OK
    reader.pull(1, [4], [0])
    with frozen(owner), fails("TIMEOUT"):
        reader.pull(1, [5], [0])
    assert (reader.unlink(1, force=True), reader.link(1)) == (OK, OK)
    reader.pull(1, [5], [0])
    assert eventually(lambda: reader.values()[0] != 5)


def test_injected_statuses_arrive_as_real_ones_do(start):
    _, reader = start(1), start(2)
    reader.run(emulator.inject, "link_clusters", "LINK_FAILED", times=2)
    assert [reader.link(1) for _ in range(3)] == [LINK_FAILED, LINK_FAILED, OK]
    reader.run(emulator.inject, "pull_blocks", "LLM_KV_CACHE_NOT_EXIST")
    with fails("KV_CACHE_NOT_EXIST"):
        reader.pull(1, [5], [0])
    reader.pull(1, [5], [0])
    reader.run(emulator.inject, "pull_blocks", "TIMEOUT")
    for text in ("injected", "dead"):
        with fails("TIMEOUT", text):
            reader.pull(1, [5], [0])
    assert (reader.unlink(1), reader.unlink(1, force=True)) == ("LLM_UNLINK_FAILED", OK)
    with fails("ValueError", "unknown call"):
        reader.run(emulator.inject, "pull", "TIMEOUT")


def check_a_slow_pull_holds_only_its_link():
    peer = BlockPeer(3)
    peer.register()
    assert peer.link_all(1, 2)[0] == OK
    sleeping, wake = threading.Event(), threading.Event()
    emulator.controls.time.sleep = lambda seconds: (sleeping.set(), wake.wait())
    emulator.delay("pull_blocks", 60)
    with ThreadPoolExecutor() as threads:
        try:
            slow = threads.submit(peer.pull, 1, [5], [0])
            sleeping.wait()
            peer.pull(2, [6], [1])
            assert peer.values()[:2] == [0, 6]
            with pytest.raises(emulator.ViolationError, match="while pull_blocks was running"):
                peer.dist.finalize()
        finally:
            wake.set()
        slow.result()
    assert peer.values()[:2] == [5, 6]


def test_a_slow_pull_holds_only_its_link(start, spawn):
    start(1)
    start(2)
    spawn(check_a_slow_pull_holds_only_its_link)


def check_finalize_leaves_nothing(mode):
    before = threading.enumerate(), psutil.Process().num_fds()
    for _ in range(2):
        peer = BlockPeer(2, mode)
        peer.register()
        assert peer.link(1) == OK
        peer.pull(1, [5], [0])
        peer.dist.finalize()
        peer.dist.finalize()
        assert (threading.enumerate(), psutil.Process().num_fds()) == before
    with pytest.raises(emulator.ViolationError, match="after finalize"):
        peer.pull(1, [5], [0])


@both_modes
def test_finalize_leaves_nothing(start, spawn, mode):
    start(1, mode)
    spawn(check_finalize_leaves_nothing, mode)


def test_after_a_remap_peers_read_the_old_pages(start):
    owner, reader = start(1), start(2)
    assert reader.link(1) == OK
    owner.run(emulator.remap_memory)
    owner.fill(5, 77)
    owner.synchronize()
    reader.pull(1, [5], [0])
    assert reader.values()[0] == 5
