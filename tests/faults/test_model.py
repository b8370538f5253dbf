"""The real book, claims and pulls, over a network that drops, repeats, delays and reorders."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as explore

from ascend_kv import KVError, Node
from ascend_kv.leases.server import LeaseServer
from ascend_kv.leases.table import LeaseTable
from ascend_kv.leases.ticket import Ticket
from tests.faults.sabotage import lenient
from tests.faults.world import World

LEASE_S, TIMEOUT_S = 4, 3
BLOCK_WORDS = 2048  # one block goes in one message, and four fill a staging slot
BLOCKS, BLANK = 64, -1
ANY = st.integers(0, 4)


def pick(items, number):
    """Counting from the newest."""
    return items[~number % len(items)]


class Protocol(RuleBasedStateMachine):
    """The owner overwrites a lease's blocks the moment that it ends, and a reader a pull's as it settles."""

    def __init__(self, seen):
        super().__init__()
        self.seen, self.patch = seen, pytest.MonkeyPatch()
        self.world = World(self.patch)
        self.caches = [np.full((BLOCKS, BLOCK_WORDS), BLANK) for _ in range(3)]
        options = {"lease_s": LEASE_S, "timeout_s": TIMEOUT_S, "staging_bytes": 1 << 20, "threads": 1}
        self.nodes = [
            Node([torch.from_numpy(cache)], route=route, **options)
            for cache, route in zip(self.caches, ["auto", "auto", "packed"], strict=True)
        ]
        self.free = [list(range(BLOCKS)) for _ in self.nodes]
        self.stamps = itertools.count()
        self.offers, self.pulls, self.endings, self.wrong = {}, [], Counter(), []
        self.patch.setattr(LeaseServer, "_notify", self._overwriting_after(LeaseServer._notify))

    def _overwriting_after(self, announce):
        def announced(book, offer, ending):
            announce(book, offer, ending)
            self.endings[offer.id] += 1
            self.seen[ending] += 1
            lease, blocks, _ = self.offers[offer.id]
            assert lease.wait(0)
            self.caches[0][blocks] = BLANK
            self.free[0] += blocks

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

    def _move(self):
        """What a healthy machine would do next."""
        if tasks := self.world.runnable():
            tasks[0].step()
        elif self.world.packets:
            self.world.packets.pop(0)()
        else:
            return False
        return True

    @initialize(size=st.sampled_from([2, 9]), reader=st.sampled_from([1, 2]))
    def begin(self, size, reader):
        self.offer_and_pull(size, reader, moves=0)

    @rule(size=st.sampled_from([1, 2, 9]), reader=st.sampled_from([1, 2]), moves=st.integers(0, 12))
    def offer_and_pull(self, size, reader, moves):
        if len(self.free[0]) >= size:
            blocks, stamps = self._take(0, size), [next(self.stamps) for _ in range(size)]
            self.caches[0].T[:, blocks] = stamps
            lease = self.nodes[0].offer(blocks)
            self.offers[lease.ticket["id"]] = lease, blocks, stamps
            self.pull_again(0, reader)
            self.go_on(moves)

    @rule(which=ANY, reader=st.sampled_from([1, 2]))
    def pull_again(self, which, reader):
        lease, _, stamps = pick(list(self.offers.values()), which)
        if len(self.free[reader]) >= len(stamps):
            blocks = self._take(reader, len(stamps))
            self.pulls.append(self.nodes[reader].pull(lease.ticket, blocks))
            self.pulls[-1].add_done_callback(partial(self._settled, reader, blocks, stamps))

    @rule(moves=st.integers(1, 40))
    def go_on(self, moves):
        for _ in range(moves):
            if not self._move():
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

    @rule(which=ANY, how=st.sampled_from(["revoke", "discard", "cancel"]), moves=st.sampled_from([0, 60]))
    def give_up(self, which, how, moves):
        lease, *_ = pick(list(self.offers.values()), which)
        if how == "revoke":
            lease.revoke()
        elif how == "discard":
            self.nodes[1]._agent._claims.discard(Ticket.parse(lease.ticket, b""))
        else:
            pick(self.pulls, which).cancel()
        self.go_on(moves)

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

    def teardown(self):
        try:
            self._require_all_to_be_freed()
        finally:
            for node in self.nodes:
                node.close()
            self.patch.undo()

    def _require_all_to_be_freed(self):
        """Within one term of the readers' last word, and in mid-read. Later every pull ends too."""
        for endpoint in list(self.world.endpoints.values())[1:]:
            endpoint.is_cut_off = True
        for _ in range(len(self.world.packets)):
            self.world.packets.pop(0)()
        self.world.advance(LEASE_S)
        ended_in_time = self.endings == Counter(list(self.offers))
        served = [transport.admitted.copy() for transport in self.world.transports.values()]
        for _ in range(3 * len(self.pulls) + 1):
            while self._move():
                pass
            self.world.advance(TIMEOUT_S + 0.5)
        assert ended_in_time
        assert not any(served)
        assert all(pull.done() for pull in self.pulls)
        self.no_pull_succeeds_with_bytes_from_an_ended_lease()
        self.nothing_lands_after_a_pull_has_settled()
        for node in self.nodes:
            staging = node._agent.store._staging
            assert staging.inbound._owners == staging.outbound._owners == {}
            assert not node._agent._claims._renewals


def _explore(examples, **options):
    seen = Counter()
    options |= {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    explore(lambda: Protocol(seen), settings=settings(max_examples=examples, derandomize=True, **options))
    return seen


@pytest.mark.parametrize("examples", [60, pytest.param(800, marks=pytest.mark.slow)])
def test_the_invariants_hold(examples):
    seen = _explore(examples)
    assert seen.keys() >= {"released", "expired", "revoked", "cancelled", "right on 1", "right on 2"}
    assert seen.keys() >= {"LeaseError", "DeadlineError", "PeerError"}


def test_without_the_check_after_the_read_they_do_not(monkeypatch):
    monkeypatch.setattr(LeaseTable, "release", lenient(LeaseTable.release))
    with pytest.raises(AssertionError, match="succeeded with other bytes"):
        _explore(5000, phases=[Phase.generate], report_multiple_bugs=False)
