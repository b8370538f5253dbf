"""What every transport must do, between real processes. `pytest -m npu` runs it on Ascend devices."""

import json
import threading

import pytest

from ascend_kv import Node, release
from ascend_kv.errors import (
    BlockError,
    DeadlineError,
    KVError,
    LayoutError,
    LeaseError,
    PeerError,
    TicketError,
)
from tests.rigs import EVERY_RIG, LAYOUTS, NodeHost, pulls_exactly
from tests.support import eventually, free_port, frozen, resources

pytestmark = pytest.mark.parametrize("rig", EVERY_RIG)


@pytest.fixture
def pair(spawn, rig):
    return spawn(NodeHost, rig), spawn(NodeHost, rig, device=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pull_brings_its_blocks_and_touches_nothing_else(spawn, rig, layout):
    producer = spawn(NodeHost, rig, layout, blocks=32)
    consumer = spawn(NodeHost, rig, layout, blocks=21, device=1)
    assert pulls_exactly(producer, consumer, [7, 2, 31, 2], [0, 5, 20, 6])
    producer.scribble()
    assert pulls_exactly(producer, consumer, range(3, 23), range(1, 21))
    assert pulls_exactly(producer, consumer, [], [])


def test_blocks_larger_than_any_buffer(spawn, rig):
    producer, consumer = (spawn(NodeHost, rig, "large", blocks=5, device=device) for device in (0, 1))
    assert pulls_exactly(producer, consumer, [4, 0, 1, 3], [1, 2, 3, 0])


def test_a_lease_ends_with_its_pull_and_its_ticket_survives_json(pair):
    producer, consumer = pair
    ticket = producer.offer([1])
    assert not producer.wait(ticket, 0)
    consumer.pull(json.loads(json.dumps(ticket), parse_int=float), [2])
    assert producer.wait(ticket)


def test_two_by_two_nodes_offer_and_pull_at_once(spawn, rig):
    nodes = [spawn(NodeHost, rig, blocks=64, device=device, lease_s=120) for device in range(4)]
    before = [node.snapshot() for node in nodes]
    expected, pulls = list(before), [[] for _ in nodes]
    for reader in range(4):
        others = [owner for owner in range(4) if owner != reader]
        for turn in range(24):
            owner, src, dst = others[turn % 3], [turn % 16, 3], [16 + turn, 40 + turn]
            pulls[reader].append((nodes[owner].offer(src), dst))
            expected[reader] = expected[reader].after_pulling(before[owner], src, dst)
    for node, its_pulls in zip(nodes, pulls, strict=True):
        node.begin("start_pulls", *its_pulls)
    assert [node.finish_pulls() for node in nodes] == [[None] * 24] * 4
    assert [node.snapshot() for node in nodes] == expected


def test_bad_blocks_are_named_and_cost_nothing(pair):
    producer, consumer = pair
    before, ticket = consumer.snapshot(), producer.offer([1, 2])
    for blocks, cause in [
        ([0, 32], "block 32 is out of range"),
        ([0, -1], "block -1 is out of range"),
        ([4, 4], "block 4 is repeated"),
        ([1, 2, 3], "the lease has 2 blocks, the destination 3"),
        ([1.0, 2.0], "integers"),
        ([2**70, 1], "integers"),
        (None, "integers"),
    ]:
        with pytest.raises(BlockError, match=cause):
            consumer.pull(ticket, blocks)
    with pytest.raises(BlockError, match="block 99 is out of range"):
        producer.offer([99])
    assert consumer.snapshot() == before
    consumer.pull(ticket, [8, 9])
    assert consumer.snapshot() == before.after_pulling(producer.snapshot(), [1, 2], [8, 9])


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("gqa-float16", "dtype bfloat16 on the peer and float16 here"),
        ("gqa-2-heads", r"block shape \(16, 4, 64\) on the peer and \(16, 2, 64\) here"),
    ],
)
def test_another_layout_is_refused(spawn, rig, layout, cause):
    producer, stranger = spawn(NodeHost, rig), spawn(NodeHost, rig, layout, device=1)
    before = stranger.snapshot()
    with pytest.raises(LayoutError, match=cause):
        stranger.pull(producer.offer([1]), [1])
    assert stranger.snapshot() == before


def test_bad_tickets_are_named(pair):
    producer, consumer = pair
    good, spent, revoked, released = (producer.offer([1]) for _ in range(4))
    consumer.pull(spent, [1])
    producer.revoke(revoked)
    release(released)
    release(released)
    before = consumer.snapshot()
    for ticket, error, cause in [
        (None, TicketError, "malformed"),
        ({}, TicketError, "missing required field"),
        (good | {"port": 70000}, TicketError, "port"),
        (good | {"host": "a b;c"}, TicketError, "host"),
        (good | {"id": 5}, TicketError, "id"),
        (good | {"version": 2}, TicketError, "version 2"),
        (good | {"id": "0" * 32}, LeaseError, "forged"),
        (good | {"boot": "0" * 32}, LeaseError, "restarted"),
        (good | {"port": free_port()}, PeerError, "refused"),
        (spent, LeaseError, "spent"),
        (revoked, LeaseError, "revoked"),
        (released, LeaseError, "spent"),
    ]:
        with pytest.raises(error, match=cause):
            consumer.pull(ticket, [3])
    assert consumer.snapshot() == before
    assert not producer.wait(good, 0)
    assert pulls_exactly(producer, consumer)


def test_an_unclaimed_lease_expires(spawn, rig):
    producer, consumer = spawn(NodeHost, rig, lease_s=1), spawn(NodeHost, rig, device=1)
    ticket = producer.offer([1])
    assert producer.wait(ticket)
    with pytest.raises(LeaseError, match="expired"):
        consumer.pull(ticket, [1])
    assert pulls_exactly(producer, consumer)


def _stop_after_reading(host):
    """Holds each pull between its last byte and its confirmation."""
    store, read = host.node._agent.store, host.node._agent.store.read
    host.has_read, host.may_confirm = threading.Event(), threading.Event()
    store.read = lambda *args: (read(*args), host.has_read.set(), host.may_confirm.wait(30))


def _await_read(host):
    return host.has_read.wait(30)


def _go_on(host):
    host.may_confirm.set()


def test_a_pull_fails_if_its_lease_ended_before_it_was_confirmed(pair):
    producer, consumer = pair
    consumer.run(_stop_after_reading)
    ticket = producer.offer([1])
    consumer.start_pulls((ticket, [1]))
    assert consumer.run(_await_read)
    release(ticket)  # does nothing to a lease that is held
    assert not producer.wait(ticket, 0)
    producer.revoke(ticket)
    consumer.run(_go_on)
    (error,) = consumer.finish_pulls()
    assert isinstance(error, LeaseError)
    assert "revoked" in str(error)


def test_a_restarted_peer_fails_old_tickets_and_serves_new_ones(spawn, rig):
    port = free_port()
    producer, consumer = spawn(NodeHost, rig, port=port), spawn(NodeHost, rig, device=1)
    assert pulls_exactly(producer, consumer)
    old = producer.offer([1])
    producer.kill()
    with pytest.raises(PeerError, match=f"127.0.0.1:{port}"):
        consumer.pull(old, [1])
    producer = spawn(NodeHost, rig, port=port)
    with pytest.raises(LeaseError, match="restarted"):
        consumer.pull(old, [1])
    assert pulls_exactly(producer, consumer)


def test_a_frozen_peer_times_out_and_delays_nobody_else(spawn, rig):
    stuck, healthy = spawn(NodeHost, rig), spawn(NodeHost, rig, device=2)
    consumer = spawn(NodeHost, rig, device=1, timeout_s=1.5)
    assert pulls_exactly(stuck, consumer)
    pulls = [(stuck.offer([1]), [20 + turn]) for turn in range(10)]
    with frozen(stuck):
        consumer.start_pulls(*pulls)
        assert pulls_exactly(healthy, consumer)
        assert all(isinstance(error, DeadlineError) for error in consumer.finish_pulls())
    assert pulls_exactly(stuck, consumer)


def _use_and_close_another_node(host):
    node = Node(host.caches, **host.rig.settings)
    node.pull(host.node.offer([1]).ticket, [2]).result()
    host.node.pull(node.offer([3]).ticket, [4]).result()
    lease = node.offer([1])
    node.close()
    node.close()
    with pytest.raises(KVError, match="closed"):
        node.offer([1])
    return lease.wait(0)


def test_two_nodes_share_a_process_and_its_memory(pair):
    host, other = pair
    assert pulls_exactly(other, host)
    before = host.snapshot()
    assert host.run(_use_and_close_another_node)
    assert host.snapshot() == before.after_pulling(before, [1, 3], [2, 4])
    assert pulls_exactly(other, host)
    assert pulls_exactly(host, other)


def _reopen(host):
    host.node = Node(host.caches, **host.rig.settings)


def test_closing_leaves_no_thread_socket_or_shared_memory(pair):
    for host in pair:
        host.close()
    before = [resources(host.pid) for host in pair]
    for host in pair:
        host.run(_reopen)
    assert pulls_exactly(*pair)
    assert [resources(host.pid) for host in pair] != before
    for host in pair:
        host.close()
    eventually(lambda: [resources(host.pid) for host in pair] == before, 2)  # a joined thread lingers briefly
    assert [resources(host.pid) for host in pair] == before
