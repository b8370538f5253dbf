"""Carries single tensors, through a bounded arena whose pages are leased like any other blocks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec import Struct, field

from ascend_kv import transports
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.server import NotYet
from ascend_kv.control.wire import Message
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.arena import Arena, Part, pages_of, plan_read
from ascend_kv.core.buffers import Buffers
from ascend_kv.errors import DeadlineError, DuplicateError, LeaseError, PeerError
from ascend_kv.leases import messages
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory import npu
from ascend_kv.memory.tensor_meta import TensorMeta, wrap

log = logging.getLogger(__name__)

_RETRY_S = 0.05
_LINGER_S = 2.0
_SPARES_KEPT_S = 10.0


class Gap(Struct, tag="Gap"):
    """An answer to Peek: entries that were to be read in order have expired."""

    boot: str
    count: int
    ever: int


class Peek(Message):
    """Asks for the entry under a key, or for the oldest without one. Answered with Waiting, Gap or None."""

    kind = "Peek"
    key: str | None
    heard: Gap | None = None  # a gap is reported until it comes back, because an answer can be lost


class Waiting(Struct, tag="Waiting"):
    """An answer to Peek: an entry that is ready to be pulled."""

    ticket: dict[str, Any]
    meta: TensorMeta = field(name="parcel")


class EntryLocation(Struct, array_like=True):
    """An entry's pages and its store's metadata, with which it can be read without a claim."""

    pages: bytes
    metadata: bytes


class Posted(NamedTuple):
    """An entry, as its sender sees it."""

    ticket: dict[str, Any]
    location: EntryLocation
    revoke: Callable[[], None]


@dataclass(slots=True, eq=False)
class _Entry:
    """A tensor that was sent by key or in order."""

    key: str | None
    waiting: Waiting | None = None  # once its bytes are in the arena
    ended: bool = False


class Mailbox:
    """Keeps each entry until one reader has all of it, or until it expires.

    `put` and `get` carry a tensor by key or in order. Beneath them, `post` and `fetch` carry any bytes, and
    leave it to the caller to bring the ticket to the reader.
    """

    def __init__(
        self,
        settings: Settings,
        size: int,
        expiry_s: float,
        device: npu.Device | None = None,
        also_at: Sequence[str] = (),
        size_setting: str = "kv_buffer_size",
    ) -> None:
        """Makes an arena of `size` bytes on `device`, or by default where the transport needs it."""
        device = device or transports.choose(settings.transport, on_npu=False).buffer_device(None)
        self._settings = settings
        self._expiry_s = expiry_s
        self._device = device
        self._arena = Arena(settings, size, device, size_setting)
        self._buffers = Buffers()
        self._lock = threading.Lock()
        self._queue: dict[_Entry, None] = {}  # in order of sending
        self._keyed: dict[str, _Entry] = {}
        self._lost = self._lost_and_heard = 0
        self._gaps: dict[Address, Gap] = {}
        self._in_doubt: dict[Address, Waiting] = {}  # in order, and perhaps taken by a pull that then failed
        self._agent = TransferAgent(settings, self._arena.as_pages(), also_at)
        self.endpoint = self._agent.endpoint
        self.endpoint.server.handle(Peek, self._peek)
        self.endpoint.loop.every(_SPARES_KEPT_S, self._buffers.drop_spares)

    def __len__(self) -> int:
        return self._arena.entries

    def post(self, parts: Sequence[Part], on_end: Callable[[Ending], None] | None = None) -> Posted:
        """Copies `parts` in, waiting for room. `on_end` is called before their pages can be reused."""
        metadata = self._agent.store.metadata
        runs = self._arena.reserve(parts[-1].offset + parts[-1].data.numel())

        def ended(ending: Ending) -> None:
            try:
                if on_end:
                    on_end(ending)
            finally:
                self._arena.free(runs)

        try:
            self._arena.write(runs, parts)
            pages = pages_of(runs)
            lease = self._agent.offer([pages], first_term_s=self._expiry_s, exclusive=True, on_end=ended)
        except BaseException:
            self._arena.free(runs)
            raise
        return Posted(lease.ticket, EntryLocation(pages.tobytes(), metadata), lease.revoke)

    def empty(self, size: int) -> torch.Tensor:
        """Allocates room to fetch an entry into, on the arena's device."""
        return self._device.empty(size) if self._device else self._buffers.empty(size)

    def fetch(self, ticket: dict[str, Any], into: torch.Tensor) -> "futures.Future[None]":
        """Takes an entry. Call it on the thread that allocated `into`, whose queued work the pull awaits."""
        return self._agent.pull(Ticket.parse(ticket, self._settings.secret_bytes), partial(plan_read, into))

    def read(self, ticket: dict[str, Any], location: EntryLocation, into: torch.Tensor) -> None:
        """Copies an entry without claiming it. The caller must then check that it is still live."""
        parsed = Ticket.parse(ticket, self._settings.secret_bytes)
        (read,) = plan_read(
            into, LeasedBlocks(parsed, [messages.blocks_from(location.pages)], [location.metadata])
        )
        if read.into and (fence := read.into.fence()):
            fence()
        self._agent.store.read(*read)

    def put(self, tensor: torch.Tensor | None, key: str | None = None) -> None:
        """Copies `tensor` in, waiting for room. Entries without a key are read in order."""
        meta, data = wrap(tensor)
        entry = _Entry(key)
        self._require_unused(key)
        posted = self.post([Part(0, data)], partial(self._remove, entry))
        entry.waiting = Waiting(posted.ticket, meta)
        try:
            self._add(entry)
        except DuplicateError:
            posted.revoke()
            raise
        self.endpoint.server.wake(key)

    def get(
        self,
        sender: Address,
        key: str | None,
        timeout_s: float,
        accept: Callable[[TensorMeta], None] | None = None,
    ) -> torch.Tensor | None:
        """Takes an entry from the mailbox at `sender`, which need not exist yet.

        If `accept` raises, the entry stays where it is.
        """
        self._agent.close.require_open()
        deadline = time.monotonic() + timeout_s
        cause = "nothing was sent, or it has expired"
        while (left := deadline - time.monotonic()) > 0:
            try:
                if waiting := self._await_entry(sender, key, left):
                    if accept:
                        accept(waiting.meta)
                    # The entry has just expired or gone to another reader; the next peek tells which.
                    with (
                        self._noticing_a_gap(sender, waiting) if key is None else nullcontext(),
                        suppress(LeaseError),
                    ):
                        return self._open(waiting)
            except (PeerError, DeadlineError, futures.TimeoutError) as error:
                cause = str(error) or "the peer did not answer"
                time.sleep(_RETRY_S)
        raise DeadlineError(f"timed out: no tensor came from {sender} in {timeout_s:g} s ({cause})")

    def close(self) -> None:
        """Gives readers a moment to take what is still waiting, for as long as they keep taking."""
        if unread := self._arena.drain(_LINGER_S):
            log.warning("closing with %d unread tensors, which are dropped", unread)
        self._agent.close()
        self._buffers.close()

    def _require_unused(self, key: str | None) -> None:
        if key in self._keyed:
            raise DuplicateError(f"a tensor is still waiting under the key {key}")

    def _add(self, entry: _Entry) -> None:
        with self._lock:
            self._require_unused(entry.key)
            if entry.ended:
                return
            if entry.key is None:
                self._queue[entry] = None
            else:
                self._keyed[entry.key] = entry

    def _remove(self, entry: _Entry, ending: Ending) -> None:
        with self._lock:
            entry.ended = True
            if entry.key is None:
                self._queue.pop(entry, None)
                self._lost += ending == "expired"
            elif self._keyed.get(entry.key) is entry:
                del self._keyed[entry.key]
        if ending == "expired":
            log.warning("a tensor expired unread after %g s", self._expiry_s)
        self.endpoint.server.wake(entry.key)

    def _await_entry(self, sender: Address, key: str | None, wait_s: float) -> Waiting | None:
        asked = self.endpoint.call(sender, Peek(key, self._gaps.get(sender)), Waiting | Gap | None, wait_s)
        answer: Waiting | Gap | None = asked.result(wait_s + 1)
        if isinstance(answer, Gap):
            self._gaps[sender] = answer
            raise LeaseError(f"{answer.count} tensors expired before they were received; later ones follow")
        return answer

    def _peek(self, request: Peek) -> Waiting | Gap | NotYet:
        with self._lock:
            if request.heard and request.heard.boot == self.endpoint.boot:
                self._lost_and_heard = max(self._lost_and_heard, request.heard.ever)
            if request.key is not None:
                entry = self._keyed.get(request.key)
            elif self._lost > self._lost_and_heard:
                # Handing over the next one silently would pair every later tensor with the wrong request.
                return Gap(self.endpoint.boot, self._lost - self._lost_and_heard, self._lost)
            else:
                entry = next(iter(self._queue), None)
        if entry and entry.waiting and self._agent.lease_server.is_unheld(entry.waiting.ticket["id"]):
            return entry.waiting
        return NotYet(request.key, None)

    @contextmanager
    def _noticing_a_gap(self, sender: Address, waiting: Waiting) -> Iterator[None]:
        """Raises if the last in-order pull from `sender` failed, and its entry is no longer the next.

        A release whose answer never came may still have removed the entry from the sender's queue.
        """
        if self._in_doubt.pop(sender, waiting) != waiting:
            raise LeaseError(f"a tensor from {sender} was lost when its pull failed; later ones follow")
        try:
            yield
        except (PeerError, DeadlineError):
            self._in_doubt[sender] = waiting
            raise

    def _open(self, waiting: Waiting) -> torch.Tensor | None:
        data = self.empty(waiting.meta.size)
        self.fetch(waiting.ticket, data).result()
        return waiting.meta.open(data)
