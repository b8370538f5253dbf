"""The staging arena of the packed route. Half of its slots send, and the other half receive."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch

from ascend_kv.errors import ClosedError, DeadlineError
from ascend_kv.memory import npu
from ascend_kv.memory.plan import Blocks, Plan
from ascend_kv.memory.tensors import Memory, empty

PAGE_BYTES = 64 << 10
"""The arena's block size. Some transports need it equal on both sides, so it is part of the protocol."""

SLOTS_PER_PEER = 2
"""Enough to fill one while the other travels, and few enough that a stalled peer cannot hold them all."""

_SLOTS = 16


class Slot(NamedTuple):
    """Room for one chunk."""

    first_page: int
    buffer: torch.Tensor

    def pages(self, size: int) -> Blocks:
        return pages_from(self.first_page, size)


def pages_from(first_page: int, size: int) -> Blocks:
    return np.arange(first_page, first_page - (-size // PAGE_BYTES))


class Slots:
    """A pool of slots, of which one peer may hold only a few."""

    def __init__(self, slots: list[Slot]) -> None:
        self._free = slots
        self._owners: dict[int, Hashable] = {}
        self._changed = threading.Condition()
        self._closed = False

    def take(self, peer: Hashable, timeout_s: float) -> Slot:
        def can_take() -> bool:
            return bool(self._free) and list(self._owners.values()).count(peer) < SLOTS_PER_PEER

        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or can_take(), timeout_s):
                raise DeadlineError(f"timed out: no staging slot came free in {timeout_s:g} s")
            if self._closed:
                raise ClosedError("the staging arena has been closed")
            slot = self._free.pop()
            self._owners[slot.first_page] = peer
            return slot

    def give_back(self, slot: Slot) -> None:
        with self._changed:
            del self._owners[slot.first_page]
            if not self._closed:
                self._free.append(slot)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._free.clear()
            self._changed.notify_all()


class Staging:
    """Allocates the arena, and divides it into slots."""

    def __init__(self, size: int, caches: Memory, device: npu.Device | None) -> None:
        """Puts the arena on `device`, or else on the host."""
        slot_pages = size // _SLOTS // PAGE_BYTES
        self.slot_bytes = slot_pages * PAGE_BYTES
        self._device = device
        buffer = self._allocate(_SLOTS * self.slot_bytes, caches)
        # A group of its own, after those of the caches.
        self.group = len(caches.block_counts)
        self.memory = Memory([buffer.view(-1, PAGE_BYTES)], self._device, [self.group])
        slots = [Slot(index * slot_pages, part) for index, part in enumerate(buffer.view(_SLOTS, -1))]
        # Apart, or two peers that read from each other could each wait for the other's slots.
        self.outbound, self.inbound = Slots(slots[: _SLOTS // 2]), Slots(slots[_SLOTS // 2 :])

    def packed(self, slot: Slot, chunk: Plan) -> Memory:
        """Views a slot as one region for each copy of `chunk`, which holds that copy's bytes without gaps."""
        sizes = [copy.size for copy in chunk]
        parts = zip(slot.buffer[: sum(sizes)].split_with_sizes(sizes), chunk, strict=True)
        return Memory([part.view(-1, copy.bytes_per_block) for part, copy in parts], self._device)

    def interrupt(self) -> None:
        self.outbound.close()
        self.inbound.close()

    def close(self) -> None:
        del self.memory

    def _allocate(self, size: int, caches: Memory) -> torch.Tensor:
        if self._device:
            return npu.aligned_empty(self._device, size)
        # Shared memory costs nothing until it is used.
        return npu.pinned(size) if caches.device else empty(size, torch.int8)
