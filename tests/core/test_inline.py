"""A tiny pull from a known peer is one message, and must behave like any other."""

import threading
from contextlib import closing

import pytest
import torch

from ascend_kv import Node
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.core import inline
from ascend_kv.errors import BlockError, CapacityError, ClosedError, DeadlineError, LayoutError, LeaseError
from ascend_kv.leases import messages
from ascend_kv.leases.ticket import Ticket
from tests.rigs import LOCAL, NodeHost, pulls_exactly
from tests.support import frozen


def close_data_connections(host):
    host.node._agent.store.interrupt()


@pytest.fixture
def acquainted(spawn):
    """Two nodes between which only a pull in one message can still succeed."""

    def start(layout="tiny-blocks", **settings):
        producer, consumer = (spawn(NodeHost, LOCAL, layout, blocks=64, **settings) for _ in range(2))
        assert pulls_exactly(producer, consumer)
        consumer.run(close_data_connections)
        producer.scribble()
        return producer, consumer

    return start


@pytest.mark.parametrize("layout", ["odd", "interleaved", "padded-pages", "heads-first"])
def test_it_brings_its_block_and_touches_nothing_else(acquainted, layout):
    assert pulls_exactly(*acquainted(layout), [9], [4])


def test_it_ends_at_its_limit(acquainted):
    producer, consumer = acquainted()
    most = inline.MAX_BYTES // 512
    assert pulls_exactly(producer, consumer, range(most, 0, -1), range(most))
    with pytest.raises(ClosedError):
        pulls_exactly(producer, consumer, range(most + 1), range(most + 1))


def test_it_spends_its_ticket_only_when_it_succeeds(acquainted):
    producer, consumer = acquainted()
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


def test_an_answer_that_comes_after_the_deadline_lands_nowhere(acquainted):
    producer, consumer = acquainted(timeout_s=2)
    ticket, expected = producer.offer([1]), consumer.snapshot().after_pulling(producer.snapshot(), [2], [2])
    with frozen(producer), pytest.raises(DeadlineError):
        consumer.pull(ticket, [0])
    consumer.pull(producer.offer([2]), [2])
    assert consumer.snapshot() == expected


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


def test_the_request_can_be_repeated_and_takes_no_large_lease():
    cache = torch.rand(8, 1024)
    with Node([cache]) as node, closing(Caller(Settings())) as caller:

        def take(blocks, holder):
            ticket = Ticket.parse(node.offer(blocks).ticket, b"")
            request = messages.Take(ticket.boot, ticket.id, holder * 32, count=len(blocks))
            return [caller.call(ticket.address, request, bytes).result() for _ in range(2)]

        assert take([5], "a") == [cache[5].numpy().tobytes()] * 2
        with pytest.raises(CapacityError):
            take(range(5), "b")
