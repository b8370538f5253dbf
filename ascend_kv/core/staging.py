"""The staging arena of the packed route. Half of its slots send, and the other half receive."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from ascend_kv.errors import ClosedError, DeadlineError
from ascend_kv.memory import _native, device_copy, npu
from ascend_kv.memory.plan import Blocks, Plan
from ascend_kv.memory.tensors import Memory, empty

PAGE_BYTES = 64 << 10
"""The arena's block size. Some transports need it equal on both sides, so it is part of the protocol."""

_SLOTS = 16
_SLOT_WAIT_S = 0.25


@dataclass(slots=True)
class Slot:
    """Room for one chunk."""

    arena: Memory
    first_page: int
    buffer: torch.Tensor
    scattered: npu.Fence | None = None  # a device may still be reading the last chunk

    def pages(self, size: int) -> Blocks:
        return pages_from(self.first_page, size)

    @staticmethod
    def filling(chunk: Plan) -> Plan:
        """The copies from the sources of `chunk` into `regions_for(chunk)`."""
        return [
            c._replace(
                dst_region=at, dst_blocks=np.arange(len(c.src_blocks)), dst_offset=0, dst_stride=c.length
            )
            for at, c in enumerate(chunk)
        ]

    def regions_for(self, chunk: Plan) -> _native.Regions:
        """Divides the slot into a region for each copy of `chunk`, with that copy's bytes and no gaps."""
        starts = accumulate((copy.size for copy in chunk), initial=self.buffer.data_ptr())
        return _native.Regions(
            [
                (at, len(c.src_blocks), c.bytes_per_block, c.bytes_per_block)
                for at, c in zip(starts, chunk, strict=False)
            ]
        )


def pages_from(first_page: int, size: int) -> Blocks:
    return np.arange(first_page, first_page - (-size // PAGE_BYTES))


def slots_of(arena: Memory, count: int) -> list[Slot]:
    """Divides an arena of pages into equal slots."""
    pages = arena.layout[0].blocks // count
    return [Slot(arena, index * pages, part) for index, part in enumerate(arena.tensors[0].view(count, -1))]


class _Owner(NamedTuple):
    """From when a taken slot may be taken back, and how."""

    preemptible_at: float = math.inf
    preempt: Callable[[], object] = lambda: None


class Slots:
    """A pool of slots. When none is free, it takes one back from a peer that is overdue."""

    def __init__(self, slots: list[Slot]) -> None:
        self._free = deque(slots)
        self._owners: dict[int, _Owner] = {}  # by first page
        self._changed = threading.Condition()
        self._closed = False

    def take(self, timeout_s: float) -> Slot:
        deadline = time.monotonic() + timeout_s
        while True:
            with self._changed:
                if self._closed:
                    raise ClosedError("the staging arena has been closed")
                if self._free:
                    slot = self._free.pop()
                    self._owners[slot.first_page] = _Owner()
                    return slot
                page, owner = min(self._owners.items(), key=lambda item: item[1].preemptible_at)
                if (now := time.monotonic()) < owner.preemptible_at:
                    if now >= deadline:
                        raise DeadlineError(f"timed out: no staging slot came free in {timeout_s:g} s")
                    self._changed.wait(min(owner.preemptible_at, deadline) - now)
                    continue
                self._owners[page] = _Owner()
            owner.preempt()

    def allow_preemption(self, slot: Slot, after_s: float | None, preempt: Callable[[], object]) -> None:
        """Lets `take` call `preempt` after that time, if one is given. It must give the slot back."""
        if after_s is not None:
            with self._changed:
                self._owners[slot.first_page] = _Owner(time.monotonic() + after_s, preempt)
                self._changed.notify_all()

    def give_back(self, slot: Slot) -> None:
        with self._changed:
            del self._owners[slot.first_page]
            if not self._closed:
                # Reusing the latest touches the least memory, but one in use by the device should rest.
                (self._free.appendleft if slot.scattered else self._free.append)(slot)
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
        self.slot_bytes = size // _SLOTS // PAGE_BYTES * PAGE_BYTES
        self._device = device
        self._is_pinned = bool(caches.device)  # if it is on the host
        buffer = self._allocate(_SLOTS * self.slot_bytes)
        # A group of its own, after those of the caches.
        self.group = len(caches.block_counts)
        self.memory = Memory([buffer.view(-1, PAGE_BYTES)], self._device, [self.group])
        slots = slots_of(self.memory, _SLOTS)
        # Apart, or two peers that read from each other could each wait for the other's slots.
        self.outbound, self.inbound = Slots(slots[: _SLOTS // 2]), Slots(slots[_SLOTS // 2 :])

    @contextmanager
    def receiving(self, timeout_s: float) -> Iterator[Slot]:
        """Lends a slot to read one chunk into.

        It cannot be taken back from a stalled read, whose bytes may yet land. But host transports can read
        into any memory, so on the host a temporary slot saves the wait.
        """
        try:
            slot = self.inbound.take(timeout_s if self._device else 0)
        except DeadlineError:
            if self._device:
                raise
            yield self._spare()
            return
        try:
            if slot.scattered:
                slot.scattered()
            yield slot
        finally:
            self.inbound.give_back(slot)

    @contextmanager
    def sending(self, most: int) -> Iterator[list[Slot]]:
        """Lends at least one host slot to gather into. If stalled readers hold all, it is a temporary one."""
        with ExitStack() as borrowed:
            slots: list[Slot] = []
            with suppress(DeadlineError):
                while len(slots) < most:
                    slots.append(self.outbound.take(0 if slots else _SLOT_WAIT_S))
                    borrowed.callback(self.outbound.give_back, slots[-1])
            yield slots or [self._spare()]

    def gather(self, chunk: Plan, caches: Memory, slot: Slot, threads: int) -> None:
        """Fills a slot. On a device, the work is only queued on the current stream."""
        if not caches.device:
            _native.copy(chunk, caches.regions, slot.regions_for(chunk), threads)
            return
        part = slot.buffer[: sum(copy.size for copy in chunk)]
        if self._device:
            device_copy.gather(chunk, caches, part)
        else:
            on_device = torch.empty_like(part, device=caches.tensors[0].device)
            device_copy.gather(chunk, caches, on_device)
            part.copy_(on_device, non_blocking=True)

    def scatter(self, chunk: Plan, slot: Slot, into: Memory, threads: int) -> None:
        """Empties a slot. On a device, the work is only queued on the current stream."""
        part = slot.buffer[: sum(copy.size for copy in chunk)]
        if into.device:
            on_device = (
                part
                if self._device
                else torch.empty_like(part, device=into.tensors[0].device).copy_(part, non_blocking=True)
            )
            device_copy.scatter(chunk, on_device, into)
        else:
            _native.copy(chunk, slot.regions_for(chunk), into.regions, threads)

    def interrupt(self) -> None:
        self.outbound.close()
        self.inbound.close()

    def close(self) -> None:
        del self.memory

    def _spare(self) -> Slot:
        size = self.slot_bytes
        spare = npu.pinned(size) if self._is_pinned else torch.empty(size, dtype=torch.int8, device="cpu")
        return slots_of(Memory([spare.view(-1, PAGE_BYTES)], None), 1)[0]

    def _allocate(self, size: int) -> torch.Tensor:
        if self._device:
            return npu.aligned_empty(self._device, size)
        # Shared memory costs nothing until it is used.
        return npu.pinned(size) if self._is_pinned else empty(size, torch.int8)
