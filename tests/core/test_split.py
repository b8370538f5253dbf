"""A lease server and its stores in separate processes, as in vLLM."""

import json
from contextlib import ExitStack, closing

import pytest
import torch

from ascend_kv import Node, empty
from ascend_kv.base.settings import Settings
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Caller, Endpoint
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.pull import Read
from ascend_kv.core.store import RemoteStore
from ascend_kv.errors import BlockError, DeadlineError, LeaseError, TicketError
from ascend_kv.leases.client import LeaseClient
from ascend_kv.leases.server import LeaseServer
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Copy, as_blocks
from ascend_kv.memory.tensors import Memory
from tests.support import eventually, frozen

GROUPS = [0, 0, 1]
LEASED = [[7, 2, 9, 4], [11]]


def stamped(rank):
    """Three caches of [block, token, head, dim], in which no element repeats, on any rank."""
    return (torch.arange(3 * 12 * 8 * 4 * 16, dtype=torch.int32) + rank * 10**6 + 1).view(3, 12, 8, 4, 16)


def as_groups(lists):
    return [as_blocks(blocks) for blocks in lists]


class Scheduler:
    def __init__(self, **settings):
        self.server = LeaseServer(Endpoint(Settings(**settings)), stores=2)

    def offer(self, **terms):
        self.lease = self.server.offer(as_groups(LEASED), first_term_s=60, **terms)
        return self.lease.ticket

    def wait(self, timeout):
        return self.lease.wait(timeout)


class Worker:
    def __init__(self, rank, settings, allocate):
        caches = allocate(stamped(rank).shape, dtype=torch.int32).copy_(stamped(rank))
        self.agent = TransferAgent(Settings(**settings), Memory.of_caches(list(caches), GROUPS))
        self.rank, self.endings = rank, []

    def serve(self, ticket):
        parsed = Ticket.parse(ticket, b"")
        self.agent.serve(parsed, self.rank, as_groups(LEASED), lambda: self.endings.append(ticket))

    def ended(self):
        return self.endings


class Reader:
    def __init__(self, heads, settings):
        self.caches = torch.zeros(3, 6, 8, heads, 16, dtype=torch.int32)
        self.agent = TransferAgent(Settings(**settings), Memory.of_caches(list(self.caches), GROUPS))
        self.client = LeaseClient(Caller(Settings(**settings)))

    def claim(self, ticket, digest=b""):
        self.held = self.client.claim(Ticket.parse(ticket, b""), digest).result()
        return [blocks.tolist() for blocks in self.held.leased.groups]

    def read(self, rank, src, dst, count=4, src_start=0, dst_start=0):
        """`count` heads of each token."""
        src, dst, head = as_groups(src), as_groups(dst), 16 * 4
        strided = count * head, src_start * head, dst_start * head, 8, 4 * head, self.caches.shape[3] * head
        plan = [Copy(cache, cache, src[group], dst[group], *strided) for cache, group in enumerate(GROUPS)]
        self.agent.load(self.held.leased, lambda leased: [Read(RemoteStore.of(leased, rank), plan)]).result()
        return self.caches.numpy()

    def release(self):
        self.client.release(*self.held.hold).result()


@pytest.fixture(
    params=[
        ({"transport": "local"}, torch.empty),
        ({"transport": "local"}, empty),
        ({"transport": "tcp"}, torch.empty),
        ({"transport": "tcp", "route": "packed"}, torch.empty),
    ],
    ids=["local", "mapped", "tcp", "packed"],
)
def fleet(request, spawn):
    settings, allocate = request.param
    workers = [spawn(Worker, rank, settings, allocate) for rank in range(2)]
    return spawn(Scheduler, lease_s=1), workers, lambda heads, **more: spawn(Reader, heads, settings | more)


def offer_on_all(scheduler, workers, **terms):
    ticket = scheduler.offer(**terms)
    for worker in workers:
        worker.serve(ticket)
    return ticket


def test_two_stores_serve_parts_of_one_lease_to_two_readers(fleet):
    scheduler, workers, start_reader = fleet
    whole, sliced = start_reader(4), start_reader(3)
    ticket = offer_on_all(scheduler, workers)
    assert whole.claim(ticket) == sliced.claim(ticket) == LEASED

    expected = torch.zeros(3, 6, 8, 4, 16, dtype=torch.int32)
    expected[:2, [5, 0]], expected[2, 3] = stamped(1)[:2, [9, 4]], stamped(1)[2, 11]
    assert (whole.read(1, [LEASED[0][2:], LEASED[1]], [[5, 0], [3]]) == expected.numpy()).all()
    whole.release()
    assert not scheduler.wait(2.5)  # well over a term: the other reader keeps renewing

    joined = torch.cat([stamped(0)[..., 3:, :], stamped(1)[..., :2, :]], dim=3)
    expected = torch.zeros(3, 6, 8, 3, 16, dtype=torch.int32)
    expected[:2, :4], expected[2, 5] = joined[:2, LEASED[0]], joined[2, 11]
    sliced.read(0, LEASED, [range(4), [5]], count=1, src_start=3)
    assert (sliced.read(1, LEASED, [range(4), [5]], count=2, dst_start=1) == expected.numpy()).all()
    with pytest.raises(BlockError, match="block 7 of group 1 is not in the lease"):
        sliced.read(0, [[7], [7]], [[0], [0]], count=1)
    sliced.release()
    assert scheduler.wait(5)
    assert eventually(lambda: [worker.ended() for worker in workers] == [[ticket]] * 2)


def test_a_known_store_confirms_for_a_frozen_lease_server(fleet):
    scheduler, workers, start_reader = fleet
    reader = start_reader(4)
    reader.claim(offer_on_all(scheduler, workers))
    reader.read(0, LEASED, [range(4), [5]])
    with frozen(scheduler):
        assert (reader.read(0, [[9], [11]], [[0], [0]])[0, 0] == stamped(0)[0, 9].numpy()).all()
    reader.release()
    assert eventually(lambda: workers[0].ended())
    with pytest.raises(LeaseError, match="spent"):
        reader.read(0, LEASED, [range(4), [5]])


def test_the_stores_metadata_travels_once_and_again_when_it_changes():
    sizes, reply_to = [], wire.reply_to
    with ExitStack() as stack:
        endpoint, caller = (stack.enter_context(closing(kind(Settings()))) for kind in (Endpoint, Caller))
        server, client = LeaseServer(endpoint), LeaseClient(caller)
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(
            wire, "reply_to", lambda *args: (reply := reply_to(*args), sizes.append(len(reply)))[0]
        )
        for metadata in [b"a" * 150_000] * 3 + [b"b" * 150_000] * 2:
            ticket = Ticket.parse(server.offer(as_groups([[1]])).ticket, b"")
            server.ready(ticket.id, 0, metadata)
            assert client.claim(ticket).result().leased.stores == [metadata]
    assert [size > 1000 for size in sizes] == [True, False, False, True, False]


def test_a_claim_waits_until_every_store_is_ready(fleet):
    scheduler, workers, start_reader = fleet
    ticket = offer_on_all(scheduler, workers[:1])
    with pytest.raises(DeadlineError, match=r"pending on stores \[1\]"):
        start_reader(4, timeout_s=1).claim(ticket)
    reader = start_reader(4)
    reader.begin("claim", ticket)
    workers[1].serve(ticket)
    assert reader.finish() == LEASED


def test_a_dead_holder_lapses_and_a_late_store_hears_of_it(fleet):
    scheduler, workers, start_reader = fleet
    reader, ticket = start_reader(4), offer_on_all(scheduler, workers, digest=b"prompt")
    with pytest.raises(TicketError, match="bound to other content"):
        reader.claim(ticket, b"another prompt")
    reader.claim(ticket, b"prompt")
    reader.kill()
    assert scheduler.wait(10)
    with pytest.raises(LeaseError, match="expired"):
        start_reader(4).claim(ticket, b"prompt")
    assert eventually(lambda: workers[0].ended() == [ticket])
    workers[0].serve(ticket)
    assert eventually(lambda: workers[0].ended() == [ticket] * 2)


def test_a_ticket_does_not_grow_with_its_blocks():
    with Node([torch.zeros(10_000, 4)]) as node:
        one, many = (json.dumps(node.offer(range(count)).ticket) for count in (1, 10_000))
    assert len(many) == len(one) < 200
