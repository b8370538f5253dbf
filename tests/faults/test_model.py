"""The real lease server, client and pull engine, over a network that drops, repeats, delays and reorders."""

import itertools
import threading
from collections import Counter
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as explore

from ascend_kv import KVError, Node
from ascend_kv.base.executor import settle
from ascend_kv.base.settings import Settings
from ascend_kv.connector.borrower import Terms, borrow
from ascend_kv.connector.loans import Borrow, Loans, Serve
from ascend_kv.connector.prefix_index import Entry, PrefixIndex
from ascend_kv.connector.prefixes import DIGEST_BYTES, STEP, Prefixes
from ascend_kv.control import endpoint
from ascend_kv.leases.server import LeaseServer
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import as_blocks
from ascend_kv.sharding.spec import EngineSpec, Identity, SharingRules
from benchmarks.soak.split import SplitReader, Workers, _plan
from tests.faults.sabotage import (
    lenient,
    let_stores_confirm_loans,
    remove_the_check_after_the_read,
    reuse_without_revoking,
)
from tests.faults.world import Task, World, _Transfer

LEASE_S, TIMEOUT_S = 4, 3
BLOCK_WORDS = 2048  # one block goes in one message, and four fill a staging slot
BLOCKS, BLANK = 64, -1
OPTIONS = {
    "lease_s": LEASE_S,
    "timeout_s": TIMEOUT_S,
    "staging_bytes": 1 << 20,
    "threads": 1,
}
ONE_SIDED, TWO_SIDED = "model", "two-sided model"
ROUTES = {1: "auto", 2: "packed"}
LENDERS_BLOCKS = range(1, 13)  # 0 is vLLM's null block
ANY = st.integers(0, 4)
TOPICS, SIZES, READERS = st.integers(0, 2), st.sampled_from([5, 2]), st.sampled_from([1, 2])


def pick(items, number):
    """Counting from the newest."""
    return items[~number % len(items)]


class Nodes:
    """Each agent is beside its lease server, and claims for itself."""

    @staticmethod
    def owner(cache, options):
        return Node([torch.from_numpy(cache)], **options)

    reader = owner

    @staticmethod
    def lease_client(reader):
        return reader._agent._lease_client


class Split(Workers):
    """As in vLLM: the lease server is apart from two stores, each with half of every block."""

    def __init__(self, cache, options):
        super().__init__(torch.from_numpy(cache).chunk(2, dim=1), Settings(**options))
        self._endpoint = endpoint.Endpoint(Settings(**options))
        self._server = LeaseServer(self._endpoint, stores=2)

    def offer(self, blocks):
        lease = self._server.offer([as_blocks(blocks)])
        serving = list(self.agents)

        def store_ended():
            serving.pop()
            if not serving:
                self.on_served(lease.ticket["id"])

        self.serve(lease.ticket, blocks, store_ended)
        return lease

    @classmethod
    def owner(cls, cache, options):
        return cls(cache, options)

    @staticmethod
    def reader(cache, options):
        return SplitReader(torch.from_numpy(cache).chunk(2, dim=1), Settings(**options))

    @staticmethod
    def lease_client(reader):
        return reader.lease_client


class Lending(Split):
    """As with `share_prefixes`: no lease pins a block, and the stores hear of a loan by a message."""

    def __init__(self, cache, options):
        super().__init__(cache, options)
        self.loans = Loans(PrefixIndex(STEP), self._server, b"", self._tell_stores)
        self.address, self.tickets = self._endpoint.address, {}
        self._endpoint.server.handle(Borrow, self.loans.lend)
        for rank, agent in enumerate(self.agents):
            agent.endpoint.server.handle(Serve, partial(self._serve_loan, rank))

    def _tell_stores(self, request):
        self.tickets[request.ticket.id] = request.ticket
        for agent in self.agents:
            self._endpoint.call(agent.endpoint.address, request)

    def _serve_loan(self, rank, request):
        tables = list(map(as_blocks, request.tables))
        self.agents[rank].serve(request.ticket, rank, tables, lambda: None, is_pinned=False)


def _agents_of(node):
    return node.agents if isinstance(node, Split) else [node._agent if isinstance(node, Node) else node.agent]


class Faults(RuleBasedStateMachine):
    """An owner, two readers and their faults. A reader overwrites a pull's blocks as it settles."""

    def __init__(self, shape, transport, seen):
        super().__init__()
        self.seen, self.patch = seen, pytest.MonkeyPatch()
        self.world, self.threads = World(self.patch), set(threading.enumerate())
        self.caches = [np.full((BLOCKS, BLOCK_WORDS), BLANK) for _ in range(3)]
        options = OPTIONS | {"transport": transport}
        self.owner = shape.owner(self.caches[0], options)
        self.is_two_sided = transport == TWO_SIDED
        self.owners_endpoints = len(self.world.endpoints)
        self.readers = {
            n: shape.reader(self.caches[n], options | {"route": route}) for n, route in ROUTES.items()
        }
        self.lease_clients = {n: shape.lease_client(reader) for n, reader in self.readers.items()}
        self.agents = [agent for node in (self.owner, *self.readers.values()) for agent in _agents_of(node)]
        self.free = [list(range(BLOCKS)) for _ in self.caches]
        self.stamps = itertools.count()
        self.offers, self.pulls, self.endings, self.wrong = {}, [], Counter(), []
        self.patch.setattr(LeaseServer, "_notify", self._counting(LeaseServer._notify))

    def _counting(self, announce):
        def announced(server, offer, ending):
            announce(server, offer, ending)
            self.endings[offer.id] += 1
            self.seen[ending] += 1
            self._ended(offer.id)

        return announced

    def _take(self, node, count):
        return [self.free[node].pop() for _ in range(count)]

    def _settled(self, reader, blocks, stamps, pull):
        error = None if pull.cancelled() else pull.exception()
        outcome = "cancelled" if pull.cancelled() else type(error).__name__ if error else f"right on {reader}"
        self.seen[outcome] += 1
        if error and not isinstance(error, KVError):
            self.wrong.append(repr(error))
        if outcome.startswith("right") and (stamps != self.caches[reader][blocks].T).any():
            self.wrong.append("a pull succeeded with other bytes than were offered")
        self.caches[reader][blocks] = BLANK
        self.free[reader][:0] = blocks

    @rule(moves=st.integers(1, 40))
    def go_on(self, moves):
        for _ in range(moves):
            if not self.world.move():
                break

    @precondition(lambda self: self.world.runnable())
    @rule(which=ANY, breaks=st.sampled_from([False, False, True]))
    def run_any_thread(self, which, breaks):
        self.world.link_breaks = breaks
        pick(self.world.runnable(), which).step()

    @precondition(lambda self: self.world.packets)
    @rule(which=ANY, fate=st.sampled_from(["overtakes", "is dropped", "is repeated"]))
    def disturb_a_message(self, which, fate):
        packet = self.world.packets.pop(which % len(self.world.packets))
        if fate != "is dropped":
            packet()
        if fate == "is repeated":
            self.world.packets.append(packet)

    @rule(seconds=st.sampled_from([1, 2, TIMEOUT_S + 0.5, LEASE_S, 2 * TIMEOUT_S]))
    def let_time_pass(self, seconds):
        self.world.advance(seconds)

    @invariant()
    def no_pull_succeeds_with_bytes_from_an_ended_lease(self):
        assert not self.wrong

    @invariant()
    def no_lease_ends_twice(self):
        assert set(self.endings.values()) <= {1}

    @invariant()
    def nothing_lands_after_a_pull_has_settled(self):
        for cache, free in zip(self.caches, self.free, strict=True):
            assert (cache[free, :: BLOCK_WORDS - 1] == BLANK).all()

    @invariant()
    def nothing_runs_outside_the_model(self):
        assert all(isinstance(thread, Task) for thread in set(threading.enumerate()) - self.threads)

    def teardown(self):
        try:
            self._require_all_to_be_freed()
        finally:
            for node in (self.owner, *self.readers.values()):
                node.close()
            self.seen["confirmed by a store"] += self.world.confirmed_by_stores
            self.patch.undo()

    def _require_all_to_be_freed(self):
        """Within one term of the readers' last word, and in mid-read. Later every pull ends too."""
        for reader in list(self.world.endpoints.values())[self.owners_endpoints :]:
            reader.is_cut_off = True
        for _ in range(len(self.world.packets)):
            self.world.packets.pop(0)()
        self.world.advance(LEASE_S)
        ended_in_time = self.endings == Counter(list(self.offers))
        for _ in range(3 * len(self.pulls) + 4):
            while self.world.move():
                pass
            self.world.advance(TIMEOUT_S + 0.5)
        assert ended_in_time
        assert not any(transport.admitted for transport in self.world.transports.values())
        assert all(pull.done() for pull in self.pulls)
        self.no_pull_succeeds_with_bytes_from_an_ended_lease()
        self.nothing_lands_after_a_pull_has_settled()
        for staging in (agent.store._staging for agent in self.agents):
            assert staging.inbound._owners == staging.outbound._owners == {}
        assert not any(client._renewals for client in self.lease_clients.values())


class Protocol(Faults):
    """The owner overwrites a lease's blocks the moment that it ends."""

    def __init__(self, shape, transport, seen):
        super().__init__(shape, transport, seen)
        # Stores that confirm need what vLLM does: it frees the blocks when each store has said so.
        self.awaits_stores = shape is Split and transport == TWO_SIDED
        self.owner.on_served = self._overwrite if self.awaits_stores else lambda _: None

    def _ended(self, transfer_id):
        assert self.offers[transfer_id][0].wait(0)
        if not self.awaits_stores:
            self._overwrite(transfer_id)

    def _overwrite(self, transfer_id):
        _, blocks, _ = self.offers[transfer_id]
        self.caches[0][blocks] = BLANK
        self.free[0] += blocks

    @initialize(size=st.sampled_from([2, 9]), reader=READERS)
    def begin(self, size, reader):
        if self.is_two_sided:  # only a reader that knows the store asks it
            self.offer_and_pull(1, 1, moves=60)
        self.offer_and_pull(size, reader, moves=0)

    @rule(size=st.sampled_from([1, 2, 9]), reader=READERS, moves=st.integers(0, 12))
    def offer_and_pull(self, size, reader, moves):
        if len(self.free[0]) >= size:
            blocks, stamps = self._take(0, size), [next(self.stamps) for _ in range(size)]
            self.caches[0].T[:, blocks] = stamps
            lease = self.owner.offer(blocks)
            self.offers[lease.ticket["id"]] = lease, blocks, stamps
            self.pull_again(0, reader)
            self.go_on(moves)

    @rule(reader=READERS, moves=st.integers(0, 8), how=st.sampled_from(["revoke", "cancel"]))
    def give_up_early(self, reader, moves, how):
        self.offer_and_pull(2, reader, 0 if how == "cancel" else moves)
        self.give_up(0, how, moves)

    @rule(reader=READERS)
    def break_the_link_of_a_new_pull(self, reader):
        self.world.link_breaks = True
        self.offer_and_pull(2, reader, moves=30)

    @rule(moves=st.integers(4, 16))
    def revoke_while_all_threads_stall(self, moves):
        self.offer_and_pull(9, 1, moves)
        self.give_up(0, "revoke", 0)
        for _ in range(8):
            if self.world.packets:
                self.world.packets.pop(0)()
        self.go_on(60)

    @rule(which=ANY, reader=READERS)
    def pull_again(self, which, reader):
        lease, _, stamps = pick(list(self.offers.values()), which)
        if len(self.free[reader]) >= len(stamps):
            blocks = self._take(reader, len(stamps))
            self.pulls.append(self.readers[reader].pull(lease.ticket, blocks))
            self.pulls[-1].add_done_callback(partial(self._settled, reader, blocks, stamps))

    @rule(which=ANY, how=st.sampled_from(["revoke", "discard", "cancel"]), moves=st.sampled_from([0, 60]))
    def give_up(self, which, how, moves):
        lease, *_ = pick(list(self.offers.values()), which)
        if how == "revoke":
            lease.revoke()
        elif how == "discard":
            self.lease_clients[1].discard(Ticket.parse(lease.ticket, b""))
        else:
            pick(self.pulls, which).cancel()
        self.go_on(moves)


ANY_LOAN = Terms(STEP, None, EngineSpec(Identity(), (), {}), SharingRules(0, True, False, False, (), True))


class Borrowing(Faults):
    """The owner lends what is in its cache, and reuses any block at any moment."""

    def __init__(self, shape, transport, seen):
        super().__init__(shape, transport, seen)
        self.offers = self.owner.tickets
        self.by_age, self.free[0] = list(LENDERS_BLOCKS), []  # the oldest first

    def _ended(self, transfer_id):
        pass

    def _reuse(self, block, stamp):
        self.owner.loans.on_reuse(block)
        self.caches[0][block] = stamp
        self.by_age.remove(block)
        self.by_age.append(block)

    def _borrow(self, reader, prefixes, blocks, stamps):
        node = self.readers[reader]
        held, loan = borrow(node._caller, node.lease_client, [self.owner.address], prefixes, ANY_LOAN)
        count = loan.tokens // STEP
        self.seen["a part"] += count < len(blocks)
        self.free[reader] += blocks[count:]
        del blocks[count:], stamps[count:]
        try:
            node.agent.load(held.leased, partial(_plan, as_blocks(blocks)), is_pinned=False).result()
        finally:
            node.lease_client.release(*held.hold)

    @initialize(topic=TOPICS, reader=READERS, moves=st.integers(0, 24))
    def begin(self, topic, reader, moves):
        if self.is_two_sided:  # a reader that knows the store might ask it to confirm
            self.finish_and_borrow(0, 1, reader, moves=60)
        self.finish_and_borrow(topic, 5, reader, moves)

    @rule(topic=TOPICS, size=SIZES)
    def finish_a_request(self, topic, size):
        prefixes, stamps = _prompt(topic, size)
        for number, stamp in enumerate(stamps, 1):
            self._reuse(block := self.by_age[0], stamp)
            digest, tokens = prefixes.chain[number], number * STEP
            self.owner.loans.add([(digest, Entry(tokens, tokens, digest, [[block]], 0))])

    @rule(topic=TOPICS, size=SIZES, reader=READERS, moves=st.integers(0, 40))
    def start_a_borrow(self, topic, size, reader, moves):
        if len(self.free[reader]) >= size:
            (prefixes, stamps), blocks, pull = _prompt(topic, size), self._take(reader, size), Future()
            pull.add_done_callback(partial(self._settled, reader, blocks, stamps))
            self.pulls.append(pull)
            work = partial(self._borrow, reader, prefixes, blocks, stamps)
            self.world.spawn(partial(settle, pull, work), lambda: True)
            self.go_on(moves)

    @rule(topic=TOPICS, size=SIZES, reader=READERS, moves=st.integers(0, 40))
    def finish_and_borrow(self, topic, size, reader, moves):
        self.finish_a_request(topic, size)
        self.start_a_borrow(topic, size, reader, moves)

    @rule(which=ANY, moves=st.sampled_from([0, 60]), is_unheard=st.booleans())
    def reuse_a_block(self, which, moves, is_unheard):
        self._reuse(pick(self.by_age, which), BLANK)
        while is_unheard and (tasks := self.world.runnable()):  # the readers outrun every message
            tasks[0].step()
        self.go_on(moves)

    @rule()
    def change_the_weights(self):
        self.owner.loans.clear()
        self.caches[0][:] = BLANK


def _prompt(topic, size):
    """Its prefixes, and what each block of its KV holds. All prompts have the same first block."""
    prefixes = Prefixes(bytes(DIGEST_BYTES), [0] * STEP + [topic] * STEP * (size - 1), [])
    return prefixes, [0, *range(100 * topic + 1, 100 * topic + size)]


def _explore(shape, transport, examples, **options):
    seen = Counter()
    options |= {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    explore(
        lambda: (Borrowing if shape is Lending else Protocol)(shape, transport, seen),
        settings=settings(max_examples=examples, derandomize=True, **options),
    )
    return seen


@pytest.mark.parametrize("examples", [60, pytest.param(800, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [Nodes, Split])
@pytest.mark.parametrize("transport", [ONE_SIDED, TWO_SIDED])
def test_the_invariants_hold(shape, transport, examples):
    seen = _explore(shape, transport, examples)
    assert (seen["confirmed by a store"] > 10) == (transport == TWO_SIDED)
    assert seen.keys() >= {"released", "expired", "revoked", "right on 1", "right on 2"}
    assert seen.keys() >= {"LeaseError", "DeadlineError"}
    assert "PeerError" in seen or transport == TWO_SIDED  # where a broken read is tried again
    assert ("cancelled" in seen) == (shape is Nodes)  # vLLM cancels no load


@pytest.mark.parametrize("shape", [Nodes, Split])
def test_without_the_check_after_the_read_they_do_not(monkeypatch, shape):
    remove_the_check_after_the_read(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="succeeded with other bytes"):
        _explore(shape, ONE_SIDED, 5000, phases=[Phase.generate], report_multiple_bugs=False)


@pytest.mark.parametrize("shape", [Nodes, Split])
def test_nor_do_they_if_a_store_confirms_anything(monkeypatch, shape):
    monkeypatch.setattr(_Transfer, "confirm", lenient(_Transfer.confirm))
    with pytest.raises(AssertionError, match="succeeded with other bytes"):
        _explore(shape, TWO_SIDED, 5000, phases=[Phase.generate], report_multiple_bugs=False)


@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("transport", [ONE_SIDED, TWO_SIDED])
def test_they_hold_when_reuse_races_a_borrow(transport, examples):
    seen = +_explore(Lending, transport, examples)
    assert seen.keys() >= {"released", "expired", "revoked", "right on 1", "right on 2", "a part"}
    assert seen.keys() >= {"LeaseError", "DeadlineError", "NoMatchError"}
    assert "confirmed by a store" not in seen


@pytest.mark.parametrize(
    ("sabotage", "transport"), [(reuse_without_revoking, ONE_SIDED), (let_stores_confirm_loans, TWO_SIDED)]
)
def test_a_borrow_needs_both_the_revocation_and_the_lease_servers_word(monkeypatch, sabotage, transport):
    sabotage(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="succeeded with other bytes"):
        _explore(Lending, transport, 5000, phases=[Phase.generate], report_multiple_bugs=False)
