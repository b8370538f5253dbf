"""Links heal after each fault that the vendor's library has, and each error names its cause."""

import time

import pytest

from ascend_kv import emulator
from ascend_kv.errors import ConfigError, DeadlineError, KVError, PeerError
from ascend_kv.transports.datadist import peers
from tests.pipe import pipes
from tests.rigs import NodeHost, emulated, pulls_exactly
from tests.support import eventually, free_port, frozen

slow = pytest.mark.slow
in_each_mode = pytest.mark.parametrize(
    "rig",
    [
        emulated(route="direct"),
        emulated(mode="auto", route="direct"),
        pytest.param(emulated("9.0", "hixl", route="direct"), marks=slow),
    ],
    ids=lambda rig: rig.name,
)


def start(spawn, rig, count=2, **settings):
    return [spawn(NodeHost, rig, device=device, **settings) for device in range(count)]


def _reopen(host, **settings):
    """The same as a restart to a peer: a new cluster id, boot id and memory."""
    host.close()
    NodeHost.__init__(host, host.rig, device=host.device.index, **settings)


@in_each_mode
@pytest.mark.parametrize("rounds", [10, pytest.param(100, marks=slow)])
def test_peers_that_need_each_other_at_once(spawn, rig, rounds):
    pair = start(spawn, rig)
    for _ in range(rounds):
        for host in pair:
            host.run(_reopen)
            host.emulator("reset")
            host.emulator("delay", "accept", 0.03)  # so that two dials would cross
        before = [host.snapshot() for host in pair]
        tickets = [host.offer([7, 2]) for host in pair]
        for host, ticket in zip(pair, reversed(tickets), strict=True):
            host.begin("pull", ticket, [0, 5])
        for host, ours, theirs in zip(pair, before, reversed(before), strict=True):
            host.finish()
            assert host.snapshot() == ours.after_pulling(theirs, [7, 2], [0, 5])
        links = 1 if rig.settings["datadist_mode"] == "listen" else 2
        assert [host.emulator("counters").links_made for host in pair] == [links] * 2


@in_each_mode
@pytest.mark.parametrize("restarts", [3, pytest.param(20, marks=slow)])
def test_a_peer_that_restarts_on_its_ports_serves_its_first_request(spawn, rig, restarts):
    ports = {"port": free_port(), "port_range": (free_port(),) * 2}
    reader = spawn(NodeHost, rig, device=1)
    for _ in range(restarts):
        owner = spawn(NodeHost, rig, **ports)
        assert pulls_exactly(owner, reader)
        owner.kill()
    assert reader.emulator("counters").starts == 1


@in_each_mode
@pytest.mark.parametrize("step", ["link_clusters", "accept", "send_cache_table"])
def test_a_stall_in_a_step_of_a_link_costs_no_pull(spawn, rig, step):
    owner, reader, other = start(spawn, rig, 3, timeout_s=4 if step == "link_clusters" else 2)
    assert pulls_exactly(other, reader)
    assert pulls_exactly(reader, other)
    for host in (owner, reader):  # in listen mode, either may dial
        host.emulator("delay", step, 2.3)
    assert pulls_exactly(owner, reader)
    is_half_made = step == "send_cache_table" and rig.settings["datadist_mode"] != "listen"
    assert reader.emulator("counters").starts == 1 + is_half_made
    assert pulls_exactly(other, reader)
    assert pulls_exactly(reader, other)


def test_a_restart_of_the_library_that_fails_is_tried_again(spawn):
    owner, reader = start(spawn, emulated(mode="auto"))
    owner.emulator("inject", "send_cache_table", "FAILED")
    reader.emulator("inject", "init", "FAILED")
    with pytest.raises(KVError, match="while starting"):
        pulls_exactly(owner, reader)
    assert pulls_exactly(owner, reader)


def test_a_process_whose_restart_failed_serves_its_next_reader(spawn):
    owner, reader, other = start(spawn, emulated(mode="auto"), 3)
    assert pulls_exactly(reader, other)
    owner.emulator("inject", "send_cache_table", "FAILED")
    reader.emulator("inject", "init", "FAILED")
    with pytest.raises(KVError, match="while starting"):
        pulls_exactly(owner, reader)
    assert pulls_exactly(reader, other)


@pytest.mark.parametrize("dials", ["in the restart", "just before it"])
def test_a_link_that_meets_its_peers_restart_reaches_all_memory(spawn, dials):
    owner, restarting, other = start(spawn, emulated(mode="auto", route="direct"), 3)
    before, ticket = other.snapshot(), restarting.offer([7, 2])
    owner.emulator("inject", "send_cache_table", "FAILED")
    restarting.emulator("delay", "register_blocks_cache", 1, 2)
    if dials == "just before it":
        other.emulator("delay", "link_clusters", 0.8)
        other.begin("pull", ticket, [0, 5])
        time.sleep(0.2)
    restarting.begin("pull", owner.offer([1]), [1])
    if dials == "in the restart":
        time.sleep(0.6)
        other.begin("pull", ticket, [0, 5])
    for host in (other, restarting):
        host.finish()
    assert other.snapshot() == before.after_pulling(restarting.snapshot(), [7, 2], [0, 5])


def _pull_and_reuse(host, ticket):
    """Returns a failed pull's error, and whether its block then kept what we wrote there."""
    error = host.node.pull(ticket, [0]).exception()
    host.caches[0][0].fill_(3)
    time.sleep(0.6)
    return error, bool(host.caches[0][0].eq(3).all())


@in_each_mode
def test_no_late_write_lands_in_the_blocks_of_a_pull_that_timed_out(spawn, rig):
    owner, reader = start(spawn, rig, timeout_s=1, env={"HCCL_RDMA_TIMEOUT": "15"})
    assert pulls_exactly(owner, reader)
    ticket = owner.offer([1])
    reader.emulator("delay", "pull_blocks", 1)
    reader.begin("run", _pull_and_reuse, ticket)
    assert eventually(lambda: owner.run(_is_claimed, ticket))
    owner.run(_stall_reads, 2)
    error, is_intact = reader.finish()
    assert (type(error), is_intact) == (DeadlineError, True)


def _is_claimed(host, ticket):
    return not host.node._agent.lease_server.is_unheld(ticket["id"])


def _stall_reads(host, seconds):
    """The link stalls, and the process goes on answering."""
    read = emulator.shadow.Shadow.read
    emulator.shadow.Shadow.read = lambda *arguments: (time.sleep(seconds), read(*arguments))[1]


def test_a_frozen_peer_fails_a_link_within_its_timeouts(spawn):
    owner, reader = start(spawn, emulated(), timeout_s=1)
    ticket = owner.offer([1])
    with frozen(owner), pytest.raises(DeadlineError):
        reader.pull(ticket, [0])
    assert pulls_exactly(owner, reader)


@in_each_mode
def test_two_processes_on_one_npu_are_told_so(spawn, rig):
    owner = spawn(NodeHost, rig, device=2)
    reader = spawn(NodeHost, rig, env={"ASCEND_RT_VISIBLE_DEVICES": "2"})
    for pair in (owner, reader), (reader, owner):
        with pytest.raises(ConfigError, match=r"same NPU, NPU 2 of .* transport to local"):
            pulls_exactly(*pair)


def test_a_pair_with_no_hccs_is_told_to_use_roce(spawn):
    for env in {}, {"HCCL_INTRA_ROCE_ENABLE": "1"}:
        pair = start(spawn, emulated(mode="auto"), env=env)
        for host in pair:
            host.emulator("configure", hccs_group=1)
        if env:
            assert pulls_exactly(*pair)
        else:
            with pytest.raises(ConfigError, match=r"no HCCS .* HCCL_INTRA_ROCE_ENABLE=1"):
                pulls_exactly(*pair)


def _shrink_the_manuals_limit(host):
    peers._MANUALS_MAX_BYTES = 6 << 20
    emulator.configure(max_registered_bytes=6 << 20)


def test_a_link_that_fails_names_the_limit_and_then_only_the_rest_is_packed(spawn):
    rig = emulated(mode="auto").with_settings(staging_bytes=1 << 20)
    pair = [spawn(NodeHost, rig, "large", 2, device) for device in (0, 1)]
    for host in pair:
        host.run(_shrink_the_manuals_limit)
    with pytest.raises(PeerError, match="max_registered_bytes"):
        pulls_exactly(*pair, [1], [0])
    for host in pair:
        host.run(_reopen, layout="large", blocks=2, max_registered_bytes=6 << 20)
        host.emulator("reset")
    assert pulls_exactly(*pair, [1], [0])
    packed_pages = 3 * 16 + 1  # of the large cache; the small one's block goes direct
    assert pair[1].emulator("counters").bytes == packed_pages * (64 << 10) + 4096


def _allow_for_registering(host):
    from ascend_kv.transports.datadist import links

    links._LINK_S_PER_BYTE *= 1000  # as if each MB were a GB
    emulator.configure(link_s_per_gb=500)


def test_a_links_timeout_allows_for_registering_the_memory(spawn):
    pair = start(spawn, emulated(mode="auto"), timeout_s=1)
    for host in pair:
        host.run(_allow_for_registering)
    assert pulls_exactly(*pair)


def test_a_pipes_consumer_links_before_the_first_tensor(spawn):
    (carrier,) = [each for each in pipes.MAILBOXES if each.name == "datadist-9.1-hixl"]
    pair = pipes.PipePair(spawn, carrier)
    consumer, producer = pair.consumer(), pair.producer()
    assert eventually(lambda: consumer.emulator("counters").live_links == 1)
    producer.send(4)
    assert (consumer.receive(), consumer.emulator("counters").links_made) == ([4], 1)
