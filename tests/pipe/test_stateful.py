"""The pipe against a queue and a dict, and the lookup buffer against a dict, among faults."""

from collections import deque
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from ascend_kv.errors import DeadlineError, DuplicateError, GapError, KVError
from ascend_kv.pipe.lookup import _PARTS, _Entry
from ascend_kv.pipe.pool import producer as pool_producer
from tests import interruptions, stateful
from tests.interruptions import frozen_in_mid_pull
from tests.pipe.pipes import MAILBOXES, POOLS, TCP, AgingHost, PipePair, desc, filled, key, over, value_of
from tests.stateful import AGE_S, EXPIRY_S, STALL_S, once_per_send

BUFFER_BYTES = 4 << 20
SMALL, LARGE = 64, 300_000  # floats; three large tensors fit the buffer
KEYS = st.integers(0, 2)


class Host(AgingHost):
    """One end of a pipe. Its methods return what happened, and do not raise it."""

    def open(self):
        pool_producer._TOMBSTONES, pool_producer._SWEEP_S = 3, 0.01
        super().open()

    def put(self, value, size, number=None):
        keyed = () if number is None else (desc((1, size)), key(number))
        try:
            self.pipe.send_tensor(filled(value, (1, size)), *keyed)
        except KVError as error:
            return type(error)
        return None

    def get(self, number=None, size=None, *, is_expected=True):
        try:
            with self._patience(is_expected):
                if number is None:
                    return value_of(self.pipe.recv_tensor())
                return value_of(self.pipe.recv_tensor(desc((1, size)), key(number))[1])
        except GapError as gap:
            return "gap", gap.lost
        except KVError as error:
            return type(error)

    def insert_entry(self, number, value, sizes):
        parts = [filled(value, (1, size)) for size in sizes]
        self.lookup.insert(torch.tensor([number]), parts[3], *parts[:3])

    def select(self, number, *, is_expected=True):
        with self._patience(is_expected):
            parts = self.lookup.drop_select(torch.tensor([number]), None)
        return [None if part is None else value_of(part) for part in parts]

    @contextmanager
    def _patience(self, is_expected):
        backend = self.pipe.backend
        timeout_s, backend._timeout_s = backend._timeout_s, backend._timeout_s if is_expected else 0.03
        try:
            yield
        finally:
            backend._timeout_s = timeout_s


class Sent(NamedTuple):
    value: int
    size: int
    at: float


class Ends(stateful.Machine):
    """The two ends, the producer's clock, and the tensors or entries that wait under keys."""

    def __init__(self, backend, processes):
        super().__init__(processes)
        self.is_pool = backend in POOLS
        self.pair = PipePair(processes.start, backend, host=Host)
        self.producer, self.consumer = self.start_producer(), self.start_consumer()
        self.now, self.keyed = 0, {}

    def start_producer(self):
        return self.pair.producer(size=BUFFER_BYTES, expiry_s=EXPIRY_S, timeout_s=0.1)

    def start_consumer(self):
        return self.pair.consumer(size=BUFFER_BYTES, timeout_s=10)

    def fresh(self, size):
        return Sent(self.next_value(), size, self.now)

    def age(self, seconds):
        self.producer.age(seconds)
        self.now += seconds
        self.keyed = {number: sent for number, sent in self.keyed.items() if self.is_live(sent)}

    def is_live(self, sent):
        return self.now < sent.at + EXPIRY_S

    def restart_producer(self):
        self.processes.stop(self.producer)
        self.producer, self.keyed = self.start_producer(), {}

    def restart_consumer(self, *, is_frozen=False):
        (self.processes.kill if is_frozen else self.processes.stop)(self.consumer)
        self.consumer = self.start_consumer()


class Pipe(Ends):
    def __init__(self, backend, processes):
        super().__init__(backend, processes)
        self.queue = deque()
        self.lost = 0  # and not yet reported
        self.has_met = self.must_report_restart = False
        self.strays = []  # whose rows a failed pull may have left in the pool

    def age(self, seconds):
        super().age(seconds)
        while self.queue and not self.is_live(self.queue[0]):
            self.queue.popleft()
            self.lost += 1

    def check_room(self, refusal, size):
        unread = [*self.queue, *self.keyed.values(), *filter(self.is_live, self.strays)]
        wanted = 4 * (size + sum(sent.size for sent in unread))
        if not self.is_pool:
            assert refusal == (DeadlineError if wanted > BUFFER_BYTES else None)
        elif refusal:  # the pool needs its room in one piece
            assert refusal is DeadlineError
            assert size == LARGE
            assert wanted > BUFFER_BYTES / 2 or self.lost

    def drain(self):
        self.receive(times=self.must_report_restart + bool(self.lost) + len(self.queue) + 1)
        for number in list(self.keyed):
            self.receive_keyed(number=number)

    @rule(sizes=st.lists(st.sampled_from([SMALL, SMALL, LARGE]), min_size=1, max_size=6))
    def send(self, sizes):
        for sent in map(self.fresh, sizes):
            refusal = self.producer.put(sent.value, sent.size)
            self.check_room(refusal, sent.size)
            if refusal:
                break
            self.queue.append(sent)

    @rule(times=st.integers(1, 3))
    @once_per_send
    def receive(self, times):
        for _ in range(times if self.has_met or self.queue or self.lost else 0):
            if self.must_report_restart:
                allowed = [("gap", None)]
                self.must_report_restart = False
            elif self.lost:
                allowed = [("gap", self.lost), *[("gap", None)] * (self.is_pool and not self.has_met)]
                self.lost = 0
            else:
                allowed = [self.queue.popleft().value if self.queue else DeadlineError]
            assert self.consumer.get(is_expected=allowed != [DeadlineError]) in allowed
            self.has_met = True

    @rule(number=KEYS, size=st.sampled_from([SMALL, LARGE]))
    def send_keyed(self, number, size):
        sent = self.fresh(SMALL if number in self.keyed else size)
        refusal = self.producer.put(sent.value, sent.size, number)
        if number in self.keyed:
            assert refusal is DuplicateError
            return
        self.check_room(refusal, sent.size)
        if not refusal:
            self.keyed[number] = sent

    @rule(number=KEYS)
    @once_per_send
    def receive_keyed(self, number):
        if sent := self.keyed.pop(number, None):
            assert self.consumer.get(number, sent.size) == sent.value
        else:
            assert self.consumer.get(number, SMALL, is_expected=False) is DeadlineError

    @rule(seconds=st.sampled_from([AGE_S, 2 * AGE_S]))
    @once_per_send
    def wait(self, seconds):
        self.age(seconds)

    @rule()
    @once_per_send
    def kill_producer(self):
        self.restart_producer()
        self.queue, self.lost, self.strays = deque(), 0, []
        self.must_report_restart = self.has_met

    @rule()
    @once_per_send
    def kill_consumer(self):
        self.restart_consumer()
        self.has_met = self.must_report_restart = False

    def next_is_a_tensor(self):
        return self.queue and not self.lost and not self.must_report_restart

    @precondition(next_is_a_tensor)
    @rule(seconds=st.sampled_from([STALL_S, AGE_S]))
    @once_per_send
    def freeze_consumer(self, seconds):
        self.has_met = True
        with frozen_in_mid_pull(self.consumer, "get"):
            self.age(seconds)
        assert self.consumer.finish() == (("gap", self.lost) if self.lost else self.queue.popleft().value)
        self.lost = 0

    @precondition(lambda self: self.next_is_a_tensor() and self.processes.may_kill)
    @rule()
    def kill_consumer_in_mid_pull(self):
        with frozen_in_mid_pull(self.consumer, "get"):
            self.restart_consumer(is_frozen=True)
        self.has_met = False
        self.age(STALL_S)
        if self.is_pool:  # whose rows are consumed as they are read
            self.strays.append(self.queue.popleft())
            assert self.consumer.get() == ("gap", 1)
            self.has_met = True

    @precondition(next_is_a_tensor)
    @rule(row=st.sampled_from(["ready", "header", "data", "seal"]))
    def lose_an_answer(self, row):
        self.has_met = True
        self.consumer.run(interruptions.lose_an_answer, row)
        sent = self.queue.popleft()
        if self.is_pool:
            self.strays.append(sent)
        assert self.consumer.get() in (sent.value, ("gap", 1))


class Lookup(Ends):
    def __init__(self, backend, processes):
        super().__init__(backend, processes)
        self.leftovers = {}  # of entries whose reader died

    def drain(self):
        for number in {*self.keyed, *self.leftovers}:
            self.select(number=number)

    @rule(number=KEYS, sizes=st.lists(st.sampled_from([SMALL, LARGE]), min_size=4, max_size=4))
    def insert(self, number, sizes):
        sent = self.fresh(sum(sizes))
        self.producer.insert_entry(number, sent.value, sizes)
        for earlier in (self.keyed, self.leftovers):
            earlier.pop(number, None)
        others = [*self.keyed.values(), *filter(self.is_live, self.leftovers.values())]
        if 4 * (sent.size + sum(other.size for other in others)) < BUFFER_BYTES * 2 / 3:
            self.keyed[number] = sent
        else:  # it may have been dropped, and then all of it
            is_there = self.producer.run(_has_a_part, number)
            assert (
                self.consumer.select(number, is_expected=is_there) == [sent.value if is_there else None] * 4
            )

    @rule(number=KEYS)
    @once_per_send
    def select(self, number):
        sent = self.keyed.pop(number, None)
        assert self.consumer.select(number, is_expected=bool(sent)) == [sent and sent.value] * 4

    @rule(seconds=st.sampled_from([AGE_S, 2 * AGE_S]))
    @once_per_send
    def wait(self, seconds):
        self.age(seconds)

    @rule()
    @once_per_send
    def kill_producer(self):
        self.restart_producer()
        self.leftovers = {}

    @precondition(lambda self: self.keyed)
    @rule(then=st.sampled_from(["stall", "insert again", "restart and insert again"]))
    def freeze_consumer(self, then):
        number = next(iter(self.keyed))
        with frozen_in_mid_pull(self.consumer, "select", number):
            self.age(STALL_S)
            if then.startswith("restart"):
                self.kill_producer()
            if then.endswith("again"):
                self.insert(number, [SMALL] * 4)
        assert self.consumer.finish() == [self.keyed.pop(number).value] * 4

    @precondition(lambda self: self.keyed)
    @rule()
    def consumer_dies_after_one_part(self):
        number = next(iter(self.keyed))
        self.consumer.run(_take_the_first_part, number)
        self.restart_consumer()
        self.leftovers[number] = self.keyed.pop(number)


def _keys(number):
    return [f"{part} of {_Entry.of(torch.tensor([number]), None).digest}" for part in _PARTS]


def _has_a_part(host, number):
    backend = host.pipe.backend
    waiting = backend._mailbox._keyed if hasattr(backend, "_mailbox") else backend._latest
    return any(name in waiting for name in _keys(number))


def _take_the_first_part(host, number):
    host.pipe.backend.get(0, _keys(number)[0], None)


@stateful.lengths
@over([TCP, POOLS[-1]])
def test_the_pipe_is_a_queue_and_a_dict_that_reports_its_gaps(backend, length):
    stateful.run(partial(Pipe, backend), length, examples=4)


@pytest.mark.slow
@over([backend for backend in MAILBOXES + POOLS[:-1] if backend != TCP])
def test_so_it_is_on_the_other_carriers(backend):
    stateful.run(partial(Pipe, backend), "quick", examples=4)


@stateful.lengths
@over([TCP, POOLS[-1]])
def test_a_lookup_entry_is_whole_or_absent(backend, length):
    stateful.run(partial(Lookup, backend), length, examples=2)
