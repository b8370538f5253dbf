"""Loose tensors, through a bounded arena whose pages are leased like any other blocks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from ascend_kv import memory, npu
from ascend_kv.control.server import NotYet
from ascend_kv.core.leases import Ending
from ascend_kv.core.station import Station
from ascend_kv.core.store import Source
from ascend_kv.core.ticket import Ticket
from ascend_kv.errors import (
    CapacityError,
    ClosedError,
    DeadlineError,
    DuplicateError,
    LeaseError,
    PeerError,
    ProtocolError,
)
from ascend_kv.memory import Memory
from ascend_kv.net import Address
from ascend_kv.parcel import Parcel, wrap
from ascend_kv.plan import Blocks, Copy, Plan
from ascend_kv.settings import Settings

log = logging.getLogger(__name__)

_MAX_PAGES = 1 << 14
_MIN_PAGE_BYTES = 256
_RETRY_S = 0.05
_LINGER_S = 2.0


class Peek(Struct):
    """Asks for the entry under a key, or for the oldest without one. Answered with Waiting, or None."""

    key: str | None


class Waiting(Struct):
    ticket: dict[str, Any]
    parcel: Parcel


@dataclass(slots=True, eq=False)
class _Entry:
    key: str | None
    pages: Blocks
    waiting: Waiting | None = None  # once its bytes are in the arena


class Mailbox:
    """An entry stays until one reader has all of it, or until it expires."""

    def __init__(
        self,
        settings: Settings,
        size: int,
        expiry_s: float,
        device: npu.Device | None = None,
        also_at: Sequence[str] = (),
    ) -> None:
        """The arena of `size` bytes is on `device`, or else on the host."""
        self._settings = settings
        self._expiry_s = expiry_s
        self._device = device
        self._page_bytes = max(1 << (size // _MAX_PAGES).bit_length(), _MIN_PAGE_BYTES)
        self._free = np.ones(-(-size // self._page_bytes), dtype=bool)
        size = len(self._free) * self._page_bytes
        arena = npu.aligned_empty(device, size) if device else memory.empty(size, torch.int8)
        self._changed = threading.Condition()
        self._queue: dict[_Entry, None] = {}  # in order of sending
        self._keyed: dict[str, _Entry] = {}
        self._lost = 0
        self._in_doubt: dict[Address, Waiting] = {}  # in order, and perhaps taken by a pull that then failed
        self._closed = False
        self._station = Station(settings, Memory([arena.view(-1, self._page_bytes)], device), also_at)
        self.endpoint = self._station.endpoint
        self.endpoint.server.handle(Peek, self._peek)

    def __len__(self) -> int:
        return len(self._queue) + len(self._keyed)

    def put(self, tensor: torch.Tensor | None, key: str | None = None) -> None:
        """Copies `tensor` in, waiting for room. Entries without a key are read in order."""
        parcel, data = wrap(tensor)
        entry = self._reserve(parcel.size, key)
        try:
            loose = _in_pages(
                data, self._page_bytes, npu.Device(data.device.index) if parcel.from_npu else None
            )
            plan = [_reversed(copy) for copy in _from_pages(entry.pages, self._page_bytes, parcel.size)]
            memory.copy(plan, loose, self._station.store.caches, self._settings.threads)
            # The caller may overwrite its tensor from any stream as soon as we return.
            if copied := loose.fence():
                copied()
            lease = self._station.offer(
                [entry.pages],
                first_term_s=self._expiry_s,
                exclusive=True,
                on_end=partial(self._remove, entry),
            )
        except BaseException:
            self._remove(entry, "revoked")
            raise
        entry.waiting = Waiting(lease.ticket, parcel)
        self.endpoint.server.wake(key)

    def get(
        self,
        sender: Address,
        key: str | None,
        timeout_s: float,
        accept: Callable[[Parcel], None] | None = None,
    ) -> torch.Tensor | None:
        """Takes an entry from the mailbox at `sender`, which need not exist yet.

        If `accept` raises, the entry stays where it is.
        """
        deadline = time.monotonic() + timeout_s
        cause = "nothing was sent, or it has expired"
        while (left := deadline - time.monotonic()) > 0:
            try:
                waiting = self.endpoint.call(sender, Peek(key), Waiting | None, left).result(left + 1)
                if waiting:
                    if accept:
                        accept(waiting.parcel)
                    # The entry has just expired or gone to another reader; the next peek tells which.
                    with (
                        self._noticing_a_gap(sender, waiting) if key is None else nullcontext(),
                        suppress(LeaseError),
                    ):
                        return self._fetch(waiting)
            except (PeerError, DeadlineError, futures.TimeoutError) as error:
                cause = str(error) or "the peer did not answer"
                time.sleep(_RETRY_S)
        raise DeadlineError(f"timed out: no tensor came from {sender} in {timeout_s:g} s ({cause})")

    def close(self) -> None:
        """Gives readers a moment to take what is still waiting, for as long as they keep taking."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            while (unread := len(self)) and self._changed.wait_for(lambda: len(self) < unread, _LINGER_S):
                pass
        if unread:
            log.warning("closing with %d unread tensors, which are dropped", unread)
        self._station.close()

    def _reserve(self, size: int, key: str | None) -> _Entry:
        count = max(-(-size // self._page_bytes), 1)
        capacity = len(self._free) * self._page_bytes
        if count > len(self._free):
            raise CapacityError(
                f"a tensor of {size} bytes cannot fit the buffer of {capacity}; raise kv_buffer_size"
            )
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._closed or key in self._keyed or np.count_nonzero(self._free) >= count,
                self._settings.timeout_s,
            ):
                raise DeadlineError(
                    f"timed out: the buffer of {capacity} bytes stayed full of {len(self)} unread tensors "
                    f"for {self._settings.timeout_s:g} s; read faster or raise kv_buffer_size"
                )
            if self._closed:
                raise ClosedError("this side has been closed")
            if key in self._keyed:
                raise DuplicateError(f"a tensor is still waiting under the key {key}")
            # The lowest pages first, so that memory is touched only as far as it is needed.
            entry = _Entry(key, np.flatnonzero(self._free)[:count].copy())
            self._free[entry.pages] = False
            if key is None:
                self._queue[entry] = None
            else:
                self._keyed[key] = entry
        return entry

    def _remove(self, entry: _Entry, ending: Ending) -> None:
        with self._changed:
            if entry not in self._queue and self._keyed.get(entry.key or "") is not entry:
                return  # an interrupted put and its lease both remove it
            self._free[entry.pages] = True
            if entry.key is None:
                del self._queue[entry]
                self._lost += ending == "expired"
            else:
                del self._keyed[entry.key]
            self._changed.notify_all()
        if ending == "expired":
            log.warning("a tensor expired unread after %g s", self._expiry_s)
        self.endpoint.server.wake(entry.key)

    def _peek(self, request: Peek) -> Waiting | NotYet:
        with self._changed:
            if request.key is not None:
                entry = self._keyed.get(request.key)
            elif self._lost:
                # Handing over the next one silently would pair every later tensor with the wrong request.
                lost, self._lost = self._lost, 0
                raise LeaseError(f"{lost} tensors expired before they were received; later ones follow")
            else:
                entry = next(iter(self._queue), None)
        if entry and entry.waiting and self._station.book.is_unheld(entry.waiting.ticket["id"]):
            return entry.waiting
        return NotYet(request.key, None)

    @contextmanager
    def _noticing_a_gap(self, sender: Address, waiting: Waiting) -> Iterator[None]:
        """A release whose answer never came may still have removed its entry from the sender's queue."""
        if self._in_doubt.pop(sender, waiting) != waiting:
            raise LeaseError(f"a tensor from {sender} was lost when its pull failed; later ones follow")
        try:
            yield
        except (PeerError, DeadlineError):
            self._in_doubt[sender] = waiting
            raise

    def _fetch(self, waiting: Waiting) -> torch.Tensor | None:
        parcel = waiting.parcel
        # On this thread, so that the pull waits for whatever the allocator's last user still has queued.
        data = self._device.empty(parcel.size) if self._device else torch.empty(parcel.size, dtype=torch.int8)

        def planner(source: Source) -> tuple[Plan, Memory]:
            (arena,), (pages,) = source.card.layout, source.grant.groups
            if parcel.size > len(pages) * arena.form.size:
                raise ProtocolError(f"the peer describes {parcel.size} bytes, but leases fewer")
            return _from_pages(pages, arena.form.size, parcel.size), _in_pages(
                data, arena.form.size, self._device
            )

        self._station.pull(Ticket.parse(waiting.ticket, self._settings.secret_bytes), planner).result()
        return parcel.open(data)


def _in_pages(data: torch.Tensor, page_bytes: int, device: npu.Device | None) -> Memory:
    """Bytes as a region of whole pages and one of the rest, where there are any."""
    whole = len(data) // page_bytes * page_bytes
    parts = data[:whole].view(whole // page_bytes, page_bytes), data[whole:].unsqueeze(0)
    return Memory([part for part in parts if part.numel()], device)


def _from_pages(pages: Blocks, page_bytes: int, size: int) -> Plan:
    """From an arena's pages to the regions of `_in_pages`."""
    whole, rest = divmod(size, page_bytes)
    parts = [(pages[:whole], page_bytes)] * (whole > 0) + [(pages[whole:], rest)] * (rest > 0)
    return [Copy(0, index, ids, np.arange(len(ids)), length) for index, (ids, length) in enumerate(parts)]


def _reversed(copy: Copy) -> Copy:
    return Copy(copy.dst_region, copy.src_region, copy.dst_blocks, copy.src_blocks, copy.length)
