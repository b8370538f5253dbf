"""The stage connector against a dict, among faults."""

import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

from tests import clock, stateful
from tests.interruptions import frozen_in_mid_pull
from tests.stateful import AGE_S, EXPIRY_S, STALL_S, once_per_send
from tests.support import eventually, free_port

from .stages import Stage

pytestmark = pytest.mark.engine

BUFFER_BYTES = 1 << 20
SMALL, LARGE = 100, 400_000  # two large payloads fit a buffer
KEYS = st.sampled_from("abcd")


class Payload(NamedTuple):
    value: int
    size: int
    at: float
    metadata: dict

    @property
    def content(self):
        return [self.value, bytes([self.value % 256]) * self.size]


def _age(stage, seconds):
    """Moves the stage's clock on, and waits until each periodic task of its control thread has run."""
    clock.skip(seconds)
    for _ in range(2):
        stage.connector._mailbox.endpoint.loop.run(list)


def _poll_without_collecting(stage, key):
    """Polls once, and waits until the inbox has nothing left to do."""
    inbox = stage.connector._inbox

    def is_idle():
        queues = list(inbox._executor._queues.values())
        return not any(queue.tasks or queue.idle < queue.workers for queue in queues)

    for search in inbox._searches.values():
        search.wanted.clear()
    assert eventually(is_idle)
    assert stage.get(key) is None
    assert eventually(lambda: is_idle() and is_idle() and is_idle())


class Stages(stateful.Machine):
    """`waiting` is what the sender holds, and `arrived` what the receiver has fetched, the oldest first."""

    def __init__(self, folder, hosts, processes):
        super().__init__(processes)
        self.is_remote = hosts == 2
        self.folders = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(hosts)]
        self.extra = {"transport": "tcp", "buffer_bytes": BUFFER_BYTES, "expiry_s": EXPIRY_S}
        if self.is_remote:
            self.extra["addresses"] = f"127.0.0.1:{free_port()}"
        self.now = 0
        self.start_sender()
        self.start_receiver()

    def start_sender(self):
        self.sender = self.processes.start(Stage, self.folders[0], 0, self.extra | {"timeout_s": 0.2})
        self.waiting, self.expired = {}, 0

    def start_receiver(self):
        self.receiver = self.processes.start(Stage, self.folders[-1], 1, self.extra)
        self.arrived, self.dropped = {}, 0

    def live(self, payloads):
        return {key: payload for key, payload in payloads.items() if self.now < payload.at + EXPIRY_S}

    def age(self, seconds, *stages):
        for stage in stages:
            stage.run(_age, seconds)
        self.now += seconds
        waiting, arrived = self.live(self.waiting), self.live(self.arrived)
        self.expired += len(self.waiting) - len(waiting)
        self.dropped += len(self.arrived) - len(arrived)
        self.waiting, self.arrived = waiting, arrived

    def fetch(self, key):
        """Moves a payload to the receiver, whose oldest arrivals make room for it."""
        self.receiver.run(_age, STALL_S)  # they now count as abandoned
        payload = self.waiting.pop(key)
        while payload.size + sum(each.size for each in self.arrived.values()) > BUFFER_BYTES:
            del self.arrived[next(iter(self.arrived))]
            self.dropped += 1
        return payload

    def drain(self):
        for key in [*self.arrived, *self.waiting]:
            self.get(key=key, with_metadata=False)

    @rule(key=KEYS, size=st.sampled_from([SMALL, LARGE, LARGE]))
    def put(self, key, size):
        payload = Payload(self.next_value(), size, self.now, {})
        is_sent, _, metadata = self.sender.put(key, payload.content)
        assert is_sent == (size + sum(each.size for each in self.waiting.values()) < BUFFER_BYTES)
        if is_sent:
            self.waiting[key] = payload._replace(metadata=metadata)
        else:
            assert self.sender.health()["status"] == "degraded"

    @rule(key=KEYS, with_metadata=st.booleans())
    @once_per_send
    def get(self, key, with_metadata):
        if key not in self.arrived and key not in self.waiting:
            assert self.receiver.wait(key, seconds=0.02) is None
            self.receiver.run(_poll_without_collecting, key)
            return
        payload = self.arrived.pop(key, None) or self.fetch(key)
        got = self.receiver.get(key, payload.metadata) if with_metadata else self.receiver.wait(key)
        assert got == payload.content
        if key not in self.waiting and key not in self.arrived:
            self.receiver.run(_poll_without_collecting, key)  # no search for it is left running

    def only_at_the_sender(self):
        return [key for key in self.waiting if self.is_remote and key not in self.arrived]

    @precondition(only_at_the_sender)
    @rule()
    def poll_and_never_collect(self):
        for key in self.only_at_the_sender():
            payload = self.fetch(key)
            self.arrived[key] = payload._replace(at=self.now)
            self.receiver.run(_poll_without_collecting, key)

    @precondition(only_at_the_sender)
    @rule(is_killed=st.booleans())
    def freeze_receiver(self, is_killed):
        key, is_killed = self.only_at_the_sender()[0], is_killed and self.processes.may_kill
        payload = self.waiting[key] if is_killed else self.fetch(key)
        with frozen_in_mid_pull(self.receiver, "get", key, payload.metadata):
            self.age(STALL_S, self.sender)
            if is_killed:
                self.processes.kill(self.receiver)
                self.start_receiver()
        assert is_killed or self.receiver.finish() == payload.content

    @rule(key=KEYS)
    @once_per_send
    def cleanup(self, key):
        self.receiver.get("a key that teaches it the edge")
        for stage in (self.sender, self.receiver):
            stage.cleanup(key)
        for payloads in (self.waiting, self.arrived):
            payloads.pop(key, None)

    @rule()
    @once_per_send
    def wait(self):
        self.age(AGE_S, self.sender, self.receiver)

    @rule()
    @once_per_send
    def kill_sender(self):
        self.processes.stop(self.sender)
        self.start_sender()

    @rule()
    @once_per_send
    def kill_receiver(self):
        self.processes.stop(self.receiver)
        self.start_receiver()

    @invariant()
    def health_tells_the_truth(self):
        def counts():
            sender, receiver = self.sender.health(), self.receiver.health()
            assert receiver["arrived_bytes"] <= BUFFER_BYTES
            return sender["waiting"], sender["expired"], receiver["arrived"], receiver["dropped"]

        expected = len(self.waiting), self.expired, len(self.arrived), self.dropped
        assert eventually(lambda: counts() == expected), (counts(), expected)


@stateful.lengths
@pytest.mark.parametrize("hosts", [1, 2])
def test_the_stage_connector_is_a_dict(tmp_path, hosts, length):
    stateful.run(partial(Stages, tmp_path, hosts), length, examples=3)
