"""The payloads that were fetched in the background, until the stage collects them."""

import threading
import time
from typing import NamedTuple

import torch

from ascend_kv.omni.problems import Problems

_OVERHEAD_BYTES = 1024  # so that tiny payloads are bounded too
_ABANDONED_S = 2.0  # a stage that still wants a payload polls far more often


class Received(NamedTuple):
    """A payload's encoded bytes, and how long they took to read."""

    data: torch.Tensor
    msgpack_offset: int
    seconds: float


class _Arrival(NamedTuple):
    """A payload that waits to be collected."""

    received: Received
    cost: int
    landed_at: float


class Arrivals:
    """Holds up to `capacity` bytes of payloads, or else a single payload, each for up to `expiry_s`."""

    def __init__(self, capacity: int, expiry_s: float, problems: Problems) -> None:
        self._capacity = capacity
        self._expiry_s = expiry_s
        self._problems = problems
        self._lock = threading.Lock()
        self._reserved: dict[str, int] = {}  # the cost of each payload on its way
        self._unwanted: set[str] = set()  # of those
        self._landed: dict[str, _Arrival] = {}  # the oldest first
        self.bytes = self.dropped = 0

    def __len__(self) -> int:
        return len(self._landed)

    def reserve(self, name: str, size: int) -> bool:
        """Makes room for a payload by dropping abandoned ones. If that succeeds, `land` must follow."""
        cost = size + _OVERHEAD_BYTES
        with self._lock:
            if name in self._landed or name in self._reserved:
                return False
            while self.bytes and self.bytes + cost > self._capacity:
                if not self._drop_oldest(
                    _ABANDONED_S, "its room was needed; collect it or raise buffer_bytes"
                ):
                    return False
            self._reserved[name] = cost
            self.bytes += cost
            return True

    def land(self, name: str, received: Received | None) -> None:
        """Keeps the payload, or gives its room back if the fetch brought none."""
        with self._lock:
            cost = self._reserved.pop(name)
            if received and name not in self._unwanted:
                self._landed[name] = _Arrival(received, cost, time.monotonic())
            else:
                self.bytes -= cost
            self._unwanted.discard(name)

    def take(self, name: str) -> Received | None:
        with self._lock:
            return self._pop(name) if name in self._landed else None

    def discard(self, name: str) -> None:
        with self._lock:
            if name in self._landed:
                self._pop(name)
            elif name in self._reserved:
                self._unwanted.add(name)

    def expire(self) -> None:
        with self._lock:
            while self._drop_oldest(self._expiry_s, "it expired"):
                pass

    def clear(self) -> None:
        with self._lock:
            for name in list(self._landed):
                self._pop(name)

    def _pop(self, name: str) -> Received:
        arrival = self._landed.pop(name)
        self.bytes -= arrival.cost
        return arrival.received

    def _drop_oldest(self, age_s: float, cause: str) -> bool:
        name = next(iter(self._landed), None)
        if name is None or self._landed[name].landed_at + age_s > time.monotonic():
            return False
        self._pop(name)
        self.dropped += 1
        self._problems.note("arrivals", f"a payload was fetched but not collected, and is lost: {cause}")
        return True
