"""A pull from a known host store needs no Python until it has ended, and behaves like any other."""

import ctypes
import os
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch

from ascend_kv import Node
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.orders import OrderServer
from ascend_kv.core.packed import Packer
from ascend_kv.core.store import Store
from ascend_kv.errors import BlockError, ClosedError, DeadlineError, LayoutError, LeaseError
from tests.rigs import LOCAL, MAPPED, MIB, TCP, NodeHost, Rig, pulls_exactly
from tests.support import eventually, frozen

on_each_path = pytest.mark.parametrize("rig", [LOCAL, MAPPED, TCP], ids=lambda rig: rig.name)


@pytest.fixture
def acquainted(spawn):
    def start(rig=LOCAL, layout="tiny-blocks", **settings):
        producer, consumer = (spawn(NodeHost, rig, layout, blocks=12, **settings) for _ in range(2))
        assert pulls_exactly(producer, consumer)
        producer.scribble()
        return producer, consumer

    return start


def _run_and_hold(host, first, args, begun, fifo):
    """Holds the GIL, as a PyDLL's calls do, until the pipe is opened for writing."""
    sys.setswitchinterval(60)
    libc = ctypes.PyDLL(None)
    if first:
        getattr(host, first)(*args)
    libc.open(bytes(begun), os.O_WRONLY)
    libc.open(bytes(fifo), os.O_RDONLY)
    sys.setswitchinterval(0.005)


@pytest.fixture
def without_python(tmp_path):
    """Gives a context in which no Python runs in a host, once it has run `first`."""
    begun, fifo = tmp_path / "begun", tmp_path / "ended"
    for path in (begun, fifo):
        os.mkfifo(path)

    @contextmanager
    def holding(host, first=None, *args):
        host.begin("run", _run_and_hold, first, args, begun, fifo)
        begun.open().close()
        try:
            yield
        finally:
            fifo.open("w").close()
            host.finish()

    return holding


@on_each_path
@pytest.mark.parametrize("layout", ["odd", "large"])
def test_the_owner_needs_no_python(acquainted, without_python, rig, layout):
    producer, consumer = acquainted(rig, layout, secret="a secret")
    ticket, expected = (
        producer.offer([9, 1]),
        consumer.snapshot().after_pulling(producer.snapshot(), [9, 1], [4, 2]),
    )
    with without_python(producer):
        consumer.pull(ticket, [4, 2])
    assert consumer.snapshot() == expected
    assert producer.wait(ticket, 0)


@pytest.mark.parametrize("route", ["direct", "packed"])
def test_the_reader_needs_none_until_the_lease_is_released(acquainted, without_python, route):
    producer, consumer = acquainted(TCP, "large", route=route, lease_s=60)
    ticket, expected = (
        producer.offer([9, 1]),
        consumer.snapshot().after_pulling(producer.snapshot(), [9, 1], [4, 2]),
    )
    with without_python(consumer, "start_pulls", (ticket, [4, 2])):
        assert producer.wait(ticket, 20)
    assert consumer.finish_pulls() == [None]
    assert consumer.snapshot() == expected


@pytest.mark.parametrize("layout", ["odd", "interleaved", "padded-pages", "heads-first"])
def test_it_brings_its_block_and_touches_nothing_else(acquainted, layout):
    assert pulls_exactly(*acquainted(layout=layout), [9], [4])


@on_each_path
def test_it_spends_its_ticket_only_when_it_succeeds(acquainted, rig):
    producer, consumer = acquainted(rig)
    ticket, revoked = producer.offer([1, 2]), producer.offer([3])
    with pytest.raises(BlockError, match="the lease has 2 blocks, the destination 1"):
        consumer.pull(ticket, [0])
    consumer.pull(ticket, [0, 1])
    assert producer.wait(ticket, 0)
    with pytest.raises(LeaseError, match="spent"):
        consumer.pull(ticket, [0, 1])
    producer.revoke(revoked)
    with pytest.raises(LeaseError, match="revoked"):
        consumer.pull(revoked, [0])
    consumer.pull(producer.offer([]), [])


def test_after_a_deadline_nothing_lands_and_the_ticket_is_good(acquainted):
    producer, consumer = acquainted(timeout_s=1, lease_s=60)
    ticket, expected = producer.offer([1]), consumer.snapshot().after_pulling(producer.snapshot(), [1], [2])
    with frozen(producer), pytest.raises(DeadlineError):
        consumer.pull(ticket, [0])
    consumer.pull(ticket, [2])
    assert consumer.snapshot() == expected
    assert producer.wait(ticket)


@contextmanager
def queueing(consumer, producer):
    """Occupies every thread that the consumer has for that peer."""
    go_on = threading.Event()
    consumer.pull(producer.offer([0]).ticket, [0]).result()
    for _ in range(4):
        consumer._agent._pulls.submit(producer._agent.endpoint.boot, go_on.wait)
    try:
        yield
    finally:
        go_on.set()


def test_a_queued_pull_keeps_its_lease_and_a_cancelled_one_leaves_it_good():
    theirs, ours = torch.rand(8, 8), torch.zeros(8, 8)
    with Node([theirs], lease_s=1) as producer, Node([ours]) as consumer:
        with queueing(consumer, producer):
            kept, dropped = producer.offer([1]), producer.offer([2])
            queued, cancelled = consumer.pull(kept.ticket, [1]), consumer.pull(dropped.ticket, [2])
            time.sleep(2.5)
            assert cancelled.cancel()
        queued.result()
        consumer.pull(dropped.ticket, [2]).result()
        assert kept.wait(0)
        assert dropped.wait(5)
    assert torch.equal(ours[:3], theirs[:3])


@pytest.fixture
def without_ticks(monkeypatch):
    """No pull is renewed for having taken long."""
    monkeypatch.setattr(TransferAgent, "_renew_slow_pulls", lambda _: None)


def is_held(producer, lease):
    return not producer._agent.lease_server.is_unheld(lease.ticket["id"])


@pytest.mark.usefixtures("without_ticks")
def test_a_queued_pull_claims_at_once():
    with Node([torch.rand(8, 8)]) as producer, Node([torch.zeros(8, 8)]) as consumer:
        with queueing(consumer, producer):
            lease = producer.offer([1])
            queued = consumer.pull(lease.ticket, [1])
            assert eventually(lambda: is_held(producer, lease))
        queued.result()


def test_a_destination_that_moves_while_its_pull_is_queued_leaves_the_ticket_good():
    theirs, moved, ours = torch.rand(8, 8), torch.zeros(8, 8), torch.zeros(8, 8)
    with Node([theirs]) as producer, Node([moved]) as consumer, Node([ours]) as other:
        with queueing(consumer, producer):
            lease = producer.offer([1])
            queued = consumer.pull(lease.ticket, [1])
            moved.set_(moved.clone())
        with pytest.raises(LayoutError, match="has moved"):
            queued.result()
        other.pull(lease.ticket, [1]).result()
    assert torch.equal(ours[1], theirs[1])


@pytest.mark.usefixtures("without_ticks")
def test_a_reader_that_closes_in_mid_pull_gives_up_its_claim(monkeypatch):
    monkeypatch.setattr(OrderServer, "take", lambda *_: None)  # so the pull waits for its first chunk
    with Node([torch.rand(8, 8)], lease_s=600) as producer:
        with Node([torch.zeros(8, 8)]) as consumer:
            consumer.pull(producer.offer([0]).ticket, [0]).result()
            consumer._agent.store._settings = consumer._settings.model_copy(update={"route": "packed"})
            lease = producer.offer([1])
            stalled = consumer.pull(lease.ticket, [1])
            assert eventually(lambda: is_held(producer, lease))
        assert isinstance(stalled.exception(), ClosedError)
        assert eventually(lambda: not is_held(producer, lease))


def test_a_peer_of_another_layout_is_refused_every_time():
    with Node([torch.zeros(4, 8)]) as producer, Node([torch.zeros(4, 8, dtype=torch.int32)]) as consumer:
        for _ in range(2):
            with pytest.raises(LayoutError, match="dtype"):
                consumer.pull(producer.offer([0]).ticket, [0]).result()


def test_a_callback_may_wait_for_another_pull():
    theirs, ours, done = torch.rand(4, 8), torch.zeros(4, 8), threading.Semaphore(0)
    with Node([theirs]) as producer, Node([ours]) as consumer:

        def pull(block):
            return consumer.pull(producer.offer([block]).ticket, [block])

        pull(0).result()
        for _ in range(20):
            pull(1).add_done_callback(lambda _: (pull(2).result(), done.release()))
            assert done.acquire(timeout=30)
    assert torch.equal(ours[:3], theirs[:3])


def _refuse_single_chunks(_):
    del Packer._pack


def test_npu_memory_over_tcp_is_ordered_once(spawn):
    rig = Rig("staged", {"transport": "tcp", "staging_bytes": MIB}, "npu", "9.1")
    producer, consumer = (spawn(NodeHost, rig, device=device) for device in range(2))
    producer.run(_refuse_single_chunks)
    assert pulls_exactly(producer, consumer, range(30, 0, -1), range(30))


def test_a_sweep_before_its_first_read_leaves_a_new_link(monkeypatch):
    """Without its link, the next pull would need the owner's Python."""
    route = Store._route

    def sweep_and_route(store, *args):
        store._transport._drop_dead_links()
        return route(store, *args)

    monkeypatch.setattr(Store, "_route", sweep_and_route)
    with Node([torch.ones(2, 8)]) as owner, Node([torch.zeros(2, 8)]) as reader:
        reader.pull(owner.offer([0]).ticket, [1]).result()
        assert reader._agent._peers
