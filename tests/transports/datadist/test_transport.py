"""The datadist transport's limits, faults and routes, on the emulator."""

import random

import pytest

from ascend_kv import Node
from ascend_kv.errors import ConfigError, DeadlineError, DeviceError, PeerError
from ascend_kv.transports.datadist import links
from tests.rigs import MIB, NodeHost, Rig, emulated, pulls_exactly
from tests.support import frozen

DIRECT = emulated(route="direct")


def start_pair(spawn, rig, *args, **settings):
    return [spawn(NodeHost, rig, *args, device=device, **settings) for device in (0, 1)]


@pytest.mark.parametrize("route", ["direct", "packed"])
def test_without_the_synchronisation_stale_bytes_arrive(spawn, route):
    producer, consumer = start_pair(spawn, emulated(route=route))
    assert pulls_exactly(producer, consumer)
    producer.take_out_synchronisation()
    producer.scribble()
    assert not pulls_exactly(producer, consumer)


def test_a_claim_waits_for_the_writes_but_the_offer_does_not(spawn):
    producer, consumer = start_pair(spawn, DIRECT)
    producer.emulator("delay", "synchronize", 1)
    producer.offer([1])
    assert producer.emulator("counters").synchronisations == 0
    assert pulls_exactly(producer, consumer)


@pytest.mark.parametrize("layout", ["mla", "one-storage", "interleaved", "padded-pages", "hybrid", "indexer"])
def test_views_and_unlike_tensors_can_go_direct(spawn, layout):
    producer = spawn(NodeHost, DIRECT, layout, blocks=32)
    assert pulls_exactly(producer, spawn(NodeHost, DIRECT, layout, blocks=17, device=1))


def test_auto_takes_datadist_for_npu_tensors(spawn):
    producer, consumer = start_pair(spawn, Rig("auto", {"staging_bytes": MIB}, "npu", "9.1"))
    assert pulls_exactly(producer, consumer)
    assert consumer.emulator("counters").pulls > 0


def test_caches_past_240_regions_go_packed_or_say_why(spawn):
    producer, consumer = start_pair(spawn, emulated(), "300-caches")
    assert producer.emulator("counters").regions == 240
    assert pulls_exactly(producer, consumer)
    with pytest.raises(ConfigError, match="at most 240 regions"):
        pulls_exactly(producer, spawn(NodeHost, DIRECT, "300-caches", device=2))
    assert pulls_exactly(*start_pair(spawn, emulated(mode="hixl", route="direct"), "300-caches"))


class _Unaligned(NodeHost):
    """A host whose caches do not start on a 2 MiB boundary."""

    def _allocate(self, size):
        self.buffers.append(super()._allocate(size + 512)[512:])
        del self.buffers[-2]
        return self.buffers[-1]


def test_unaligned_caches_go_packed_unless_roce_is_forced(spawn):
    producer = spawn(_Unaligned, emulated())
    assert pulls_exactly(producer, spawn(_Unaligned, emulated(), device=1))
    with pytest.raises(ConfigError, match="2 MiB boundary"):
        pulls_exactly(producer, spawn(NodeHost, DIRECT, device=2))
    roce = {"HCCL_INTRA_ROCE_ENABLE": "1"}
    assert pulls_exactly(*(spawn(_Unaligned, DIRECT, device=device, env=roce) for device in (0, 1)))


def test_more_runs_than_one_call_takes_are_split(spawn):
    producer, consumer = start_pair(spawn, emulated("8.5", route="direct"), "tiny-blocks", 10_000)
    assert pulls_exactly(producer, consumer, range(0, 10_000, 2), range(5000))
    assert consumer.emulator("counters").pulls == 2


def _limit_links(host, limit):
    host.close()
    links.MAX_LINKS = limit
    host.emulator("configure", max_links=limit)
    host.node = Node(host.caches, **host.rig.settings)


@pytest.mark.parametrize("limited", ["reader", "owner"])
def test_links_are_evicted_only_at_the_limit(spawn, limited):
    hub, *others = (spawn(NodeHost, DIRECT, device=device) for device in range(4))
    hub.run(_limit_links, 2)
    for visits, made in [(others[:2] * 2, 2), (others[2:] + others[:1], 4)]:
        for other in visits:
            assert pulls_exactly(*((other, hub) if limited == "reader" else (hub, other)))
        assert hub.emulator("counters").links_made == made


def _add_a_node(host):
    host.earlier = host.node
    NodeHost.__init__(host, host.rig, device=host.device.index)


@pytest.mark.parametrize("mode", ["listen", "hixl"])
def test_memory_that_comes_after_the_link_causes_a_relink(spawn, mode):
    pair = start_pair(spawn, emulated(mode=mode, route="direct"))
    for host in pair:
        assert pulls_exactly(*pair)
        assert pulls_exactly(*reversed(pair))
        host.run(_add_a_node)
    assert pulls_exactly(*pair)
    assert pulls_exactly(*reversed(pair))


@pytest.mark.parametrize("cann", ["8.5", "9.1"])
def test_statuses_become_our_errors_and_the_link_is_remade(spawn, cann):
    producer = spawn(NodeHost, emulated(cann, route="direct"), env={"ASCEND_RT_VISIBLE_DEVICES": "4,6"})
    consumer = spawn(
        NodeHost, emulated(cann, route="direct"), device=1, env={"ASCEND_RT_VISIBLE_DEVICES": "4,6"}
    )
    ends = "NPU 6 of 127.0.0.1 (linked to|pulled from) NPU 4 of 127.0.0.1"
    # Whichever has the lower cluster id dials.
    producer.emulator("inject", "link_clusters", "LINK_FAILED", 6)
    for call, status, times, error, remedy in [
        ("link_clusters", "LINK_FAILED", 6, PeerError, "hccn_tool"),
        ("pull_blocks", "TIMEOUT", 1, DeadlineError, "timeout_s"),
        ("pull_blocks", "PARAM_INVALID", 1, DeviceError, "same CANN"),
    ]:
        consumer.emulator("inject", call, status, times)
        with pytest.raises(error, match=f"{status} while {ends}: .*{remedy}"):
            pulls_exactly(producer, consumer)
        assert consumer.emulator("counters").live_links == (status == "PARAM_INVALID")
        for host in (producer, consumer):
            host.emulator("reset")
        assert pulls_exactly(producer, consumer)
    for call, status in [("pull_blocks", "NOT_YET_LINK"), ("link_clusters", "LINK_FAILED")]:
        consumer.emulator("inject", call, status, 2)
    assert pulls_exactly(producer, consumer)


def test_pulls_from_different_peers_run_in_parallel(spawn):
    slow, quick, consumer = (spawn(NodeHost, DIRECT, device=device, timeout_s=100) for device in range(3))
    assert pulls_exactly(slow, consumer)
    assert pulls_exactly(quick, consumer)
    consumer.emulator("delay", "pull_blocks", 60)
    ticket = slow.offer([1])
    consumer.start_pulls((ticket, [30]))
    assert not slow.wait(ticket, 0.5)
    assert pulls_exactly(quick, consumer)
    assert not slow.wait(ticket, 0)


def test_a_stalled_reader_cannot_hold_the_arena(spawn):
    packed = emulated(route="packed")
    producer, stalled, other = (spawn(NodeHost, packed, "large", 4, device) for device in range(3))
    stalled.emulator("delay", "pull_blocks", 60)
    tickets = [producer.offer([0, 1]) for _ in range(8)]
    stalled.start_pulls(*((ticket, [0, 1]) for ticket in tickets))
    assert not producer.wait(tickets[0], 0.5)
    with frozen(stalled):
        assert pulls_exactly(producer, other, [3, 2], [0, 1])


def test_modes_and_devices_that_cannot_work_are_named(spawn):
    with pytest.raises(ConfigError, match=r"needs CANN 9\.0"):
        spawn(NodeHost, emulated("8.5", "hixl"))
    listening, hixl = spawn(NodeHost, emulated()), spawn(NodeHost, emulated(mode="hixl"), device=1)
    with pytest.raises(ConfigError, match="datadist_mode is listen on NPU 0"):
        pulls_exactly(listening, hixl)
    with pytest.raises(ConfigError, match="runs on device 0"):
        listening.run(_open_on_another_device)


def _open_on_another_device(host):
    NodeHost(host.rig, device=5)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_long_deepseek_request_packs_where_small_segments_are_slow(spawn):
    """8,192 tokens are 64 blocks, and 576 MB."""
    scattered, contiguous = (list(range(64)), list(range(63, -1, -1))), (list(range(64)),) * 2
    rig = emulated().with_settings(staging_bytes=None)
    producer = spawn(NodeHost, rig, "deepseek-v3", 64)

    def count(consumer, src, dst):
        consumer.emulator("reset")
        assert pulls_exactly(producer, consumer, src, dst)
        return consumer.emulator("counters")

    slow = spawn(NodeHost, rig, "deepseek-v3", 64, 1, link_profile="a2/two-hosts/roce/default")
    packed = count(slow, *scattered)
    assert count(slow, *contiguous).descriptors == 122
    slow.kill()
    direct = count(
        spawn(NodeHost, rig, "deepseek-v3", 64, 1, link_profile="a2/two-hosts/roce/hixl_cs"), *scattered
    )
    assert direct.descriptors == 64 * 122 >= 7000
    assert packed.descriptors == 69 <= 600
    assert direct.bytes == packed.bytes == 8192 * 576 * 2 * 61


def seeded_host(device):
    """Starts a host with `random` seeded, as vLLM leaves each worker before it builds the connector."""
    random.seed(1024)
    before = random.getstate()
    host = NodeHost(DIRECT, device=device, port_range="22000-22199")
    assert random.getstate() == before
    return host


def test_ranks_with_one_seed_find_their_own_ports(spawn):
    first, *_, last = (spawn(seeded_host, device) for device in range(5))
    assert pulls_exactly(first, last)
