"""The mailbox's memory: pages that each hold part of one entry, and the plans that fill and read them."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ascend_kv.base.settings import Settings
from ascend_kv.core.pull import Read
from ascend_kv.core.store import RemoteStore
from ascend_kv.errors import CapacityError, ClosedError, DeadlineError, ProtocolError
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.memory import _native, npu, tensors
from ascend_kv.memory.plan import Blocks, Copy
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import StoreMetadata

_MAX_PAGES = 1 << 16
_MIN_PAGE_BYTES = 256
_ONLY_BLOCK = np.zeros(1, np.int64)

Runs = list[range]
"""An entry's pages, in order."""


class Part(NamedTuple):
    """Some of an entry's bytes, as a dense int8 tensor on any device."""

    offset: int
    data: torch.Tensor


class Arena:
    """A bounded buffer whose pages are handed out to mailbox entries."""

    def __init__(self, settings: Settings, size: int, device: npu.Device | None, size_setting: str) -> None:
        self._settings = settings
        self._device = device
        self._size_setting = size_setting
        self._page_bytes = max(1 << ((size - 1) // _MAX_PAGES).bit_length(), _MIN_PAGE_BYTES)
        self._free_pages = -(-size // self._page_bytes)
        self._size = size = self._free_pages * self._page_bytes
        self._is_free = bytearray([1]) * self._free_pages + bytes(1)  # so that every run has an end
        self._bytes = npu.aligned_empty(device, size) if device else tensors.empty(size, torch.int8)
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self.entries = 0

    def as_pages(self) -> Memory:
        return Memory([self._bytes.view(-1, self._page_bytes)], self._device)

    def reserve(self, size: int) -> Runs:
        """Takes pages for `size` bytes, waiting until there is room."""
        if size > self._size:
            raise CapacityError(
                f"a tensor of {size} bytes cannot fit the buffer of {self._size}; raise {self._size_setting}"
            )
        count, timeout_s = _pages_for(size, self._page_bytes), self._settings.timeout_s
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or self._free_pages >= count, timeout_s):
                raise DeadlineError(
                    f"timed out: the buffer of {self._size} bytes stayed full of {self.entries} unread "
                    f"tensors for {timeout_s:g} s; read faster or raise {self._size_setting}"
                )
            if self._closed:
                raise ClosedError("this side has been closed")
            self.entries += 1
            self._free_pages -= count
            return list(self._take_lowest(count))

    def free(self, runs: Runs) -> None:
        """Gives pages back. It empties `runs`, so that a second call does nothing."""
        with self._changed:
            self.entries -= bool(runs)
            while runs:
                run = runs.pop()
                self._is_free[run.start : run.stop] = b"\1" * len(run)
                self._free_pages += len(run)
            self._changed.notify_all()

    def write(self, runs: Runs, parts: Sequence[Part]) -> None:
        """Copies `parts` into the pages, and waits until they have landed."""
        target, plan = self._bytes, list(self._copies(runs, parts))
        if self._closed:
            raise ClosedError("this side has been closed")
        sources = [part.data for part in parts]
        on_npus = {tensor.device.index for tensor in (target, *sources) if npu.is_npu_tensor(tensor)}
        if not on_npus:
            _native.copy(
                plan, _as_one_block_each(sources), _as_one_block_each([target]), self._settings.threads
            )
            return
        with torch.inference_mode():  # in which the arena may have been made
            for c in plan:
                piece = sources[c.src_region][c.src_offset : c.src_offset + c.length]
                target[c.dst_offset : c.dst_offset + c.length].copy_(piece)
        for index in on_npus:
            npu.Device(index).fence()()

    def drain(self, patience_s: float) -> int:
        """Stops taking entries, and waits while readers keep taking them. Returns how many are left."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            while (unread := self.entries) and self._changed.wait_for(
                lambda: self.entries < unread, patience_s
            ):
                pass
        self._bytes = torch.empty(0)  # the store's reference is now the last
        return unread

    def _take_lowest(self, count: int) -> Iterator[range]:
        """Takes the lowest free pages, so that memory is touched only as far as it is needed."""
        end = 0
        while count:
            start = self._is_free.find(1, end)
            end = self._is_free.find(0, start, start + count)
            end = start + count if end < 0 else end
            self._is_free[start:end] = bytes(end - start)
            count -= end - start
            yield range(start, end)

    def _copies(self, runs: Runs, parts: Sequence[Part]) -> Iterator[Copy]:
        """Plans a copy for each piece of a part that lies in one run. The parts are in rising order."""
        later_runs, run_ends_at, shift = iter(runs), 0, 0
        for index, (offset, data) in enumerate(parts):
            at, end = offset, offset + data.numel()
            while at < end:
                while at >= run_ends_at:
                    run = next(later_runs)
                    shift = run.start * self._page_bytes - run_ends_at
                    run_ends_at += len(run) * self._page_bytes
                length = min(end, run_ends_at) - at
                yield Copy(index, 0, _ONLY_BLOCK, _ONLY_BLOCK, length, at - offset, at + shift)
                at += length


def pages_of(runs: Runs) -> Blocks:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])


def page_count(size: int, store: StoreMetadata) -> int:
    """How many pages of that store an entry of `size` bytes takes."""
    return _pages_for(size, store.layout[0].form.size)


def plan_read(into: torch.Tensor, leased: LeasedBlocks) -> list[Read]:
    """Plans the read of an entry into `into`, viewed as a region of whole pages and one of the rest."""
    source = RemoteStore.of(leased)
    (arena,), (pages,) = source.metadata.layout, leased.groups
    size, page_bytes = into.numel(), arena.form.size
    if size > len(pages) * page_bytes:
        raise ProtocolError(f"the peer describes {size} bytes, but leases fewer")
    whole, rest = divmod(size, page_bytes)
    plan, regions = [], []
    if whole:
        plan.append(Copy(0, 0, pages[:whole] if rest else pages, np.arange(whole), page_bytes))
        regions.append(into.as_strided((whole, page_bytes), (page_bytes, 1)))
    if rest:
        plan.append(Copy(0, len(plan), pages[whole:] if whole else pages, _ONLY_BLOCK, rest))
        regions.append(into.as_strided((1, rest), (rest, 1), into.storage_offset() + size - rest))
    device = npu.Device(into.device.index) if npu.is_npu_tensor(into) else None
    return [Read(source, plan, Memory(regions, device))]


def _pages_for(size: int, page_bytes: int) -> int:
    return max(-(-size // page_bytes), 1)


def _as_one_block_each(tensors: Sequence[torch.Tensor]) -> _native.Regions:
    return _native.Regions([(t.data_ptr(), 1, size := t.numel(), size) for t in tensors])
