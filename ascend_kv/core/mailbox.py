"""Carries single tensors, through a bounded arena whose pages are leased like any other blocks."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec import Struct, field
from msgspec.structs import replace

from ascend_kv import transports
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.loop import TICK_S
from ascend_kv.control.server import NotYet
from ascend_kv.control.wire import Message
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.arena import Arena, Part, page_count, pages_of, plan_read
from ascend_kv.core.buffers import Buffers
from ascend_kv.core.gaps import Gap, GapDetector
from ascend_kv.errors import DeadlineError, DuplicateError, GapError, LeaseError, PeerError
from ascend_kv.leases import messages
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory import npu
from ascend_kv.memory.tensor_meta import TensorMeta, wrap

log = logging.getLogger(__name__)

_RETRY_S = 0.05
_ACK_S = 1.0
_LINK_RETRY_S = 1.0
_LINGER_S = 2.0
_SPARES_KEPT_S = 10.0

Validator = Callable[[TensorMeta, str], None]
"""Checks a tensor's description and batch before it is received. If it raises, the sender keeps it."""


class Peek(Message):
    """Asks for the entry under a key, or for the oldest without one. Answered with Waiting, Gap or None."""

    kind = "Peek"
    key: str | None
    heard: Gap | None = None  # a gap is reported until it comes back, because an answer can be lost
    boot: str | None = None  # any id but the sender's asks for a Gap at once, even an empty one


class DescribeStore(Message):
    """Asks a mailbox for its store's metadata, so that a reader can link to it before the first entry."""

    kind = "DescribeStore"


class Waiting(Struct, tag="Waiting"):
    """An answer to Peek: an entry that is ready to be pulled."""

    ticket: dict[str, Any]
    meta: TensorMeta = field(name="parcel")
    batch: str = ""
    taken: int = 0  # as in Gap


class EntryLocation(Struct, array_like=True):
    """An entry's pages and its store's metadata, with which it can be read without a claim."""

    pages: bytes
    metadata: bytes


class Posted(NamedTuple):
    """An entry, as its sender sees it."""

    ticket: dict[str, Any]
    location: EntryLocation
    revoke: Callable[[], None]
    wait: Callable[[float], bool]


class _Taken(NamedTuple):
    """What a pull gave, which may be None."""

    tensor: torch.Tensor | None


@dataclass(slots=True, eq=False)
class _Entry:
    """A tensor that was sent by key or in order."""

    key: str | None
    waiting: Waiting | None = None  # once its bytes are in the arena
    posted: Posted | None = None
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
        self._taken = self._lost = self._lost_and_heard = 0  # of the entries in order
        self._held: set[str | None] = set()  # keys that a Peek found claimed; only the control thread uses it
        self._gaps = GapDetector()
        self._reading_in_order = threading.Lock()
        self._agent = TransferAgent(settings, self._arena.as_pages(), also_at)
        self.endpoint = self._agent.endpoint
        self.endpoint.server.handle(Peek, self._peek)
        self.endpoint.server.handle(DescribeStore, lambda _: self._agent.store.metadata)
        self.endpoint.loop.every(TICK_S, self._peek_again)
        self.endpoint.loop.every(_SPARES_KEPT_S, self._buffers.drop_spares)

    def __len__(self) -> int:
        self._agent.lease_server.announce_endings()
        return self._arena.entries

    def post(
        self,
        parts: Sequence[Part],
        on_end: Callable[[Ending], None] | None = None,
        *,
        outlives_claims: bool = False,
    ) -> Posted:
        """Copies `parts` in, waiting for room. `on_end` is called before their pages can be reused.

        The entry ends when its reader dies or freezes in mid-pull, unless it `outlives_claims`.
        """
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
            lease = self._agent.offer(
                [pages],
                first_term_s=self._expiry_s,
                exclusive=True,
                outlives_claims=outlives_claims,
                on_end=ended,
            )
        except BaseException:
            self._arena.free(runs)
            raise
        return Posted(lease.ticket, EntryLocation(pages.tobytes(), metadata), lease.revoke, lease.wait)

    def empty(self, size: int) -> torch.Tensor:
        """Allocates room to fetch an entry into, on the arena's device."""
        return self._device.empty(size) if self._device else self._buffers.empty(size)

    def fetch(self, ticket: dict[str, Any], into: torch.Tensor) -> "futures.Future[None]":
        """Takes an entry. Call it on the thread that allocated `into`, whose queued work the pull awaits."""
        parsed = Ticket.parse(ticket, self._settings.secret_bytes)
        return self._agent.pull(parsed, partial(plan_read, into), partial(page_count, into.numel()))

    def read(self, ticket: dict[str, Any], location: EntryLocation, into: torch.Tensor) -> None:
        """Copies an entry without claiming it. The caller must then check that it is still live."""
        parsed = Ticket.parse(ticket, self._settings.secret_bytes)
        (read,) = plan_read(
            into, LeasedBlocks(parsed, [messages.blocks_from(location.pages)], [location.metadata])
        )
        if read.into and (fence := read.into.fence()):
            fence()
        self._agent.store.read(*read)

    def put(self, tensor: torch.Tensor | None, key: str | None = None, batch: str = "") -> None:
        """Copies `tensor` in, waiting for room. Entries without a key are read in order.

        `batch` labels tensors that belong together, for the reader's Validator.
        """
        meta, data = wrap(tensor)
        entry = _Entry(key)
        if key is not None and (earlier := self._keyed.get(key)) and earlier.posted:
            # Its reader hears of the release before we do, and may have told our caller.
            earlier.posted.wait(0)
        self._require_unused(key)
        posted = self.post([Part(0, data)], partial(self._remove, entry), outlives_claims=True)
        entry.waiting, entry.posted = Waiting(posted.ticket, meta, batch), posted
        try:
            self._add(entry)
        except DuplicateError:
            posted.revoke()
            raise
        self.endpoint.server.wake(key)

    def link_ahead(self, sender: Address) -> None:
        """Links to the mailbox at `sender` as soon as it is there. A later one is linked to on first use."""

        def on_answer(answer: "futures.Future[bytes]") -> None:
            if not (error := answer.exception()):
                self._agent.link_ahead(lambda: [answer.result()])
            elif isinstance(error, PeerError | DeadlineError):
                self.endpoint.loop.after(_LINK_RETRY_S, partial(self.link_ahead, sender))

        self.endpoint.call(sender, DescribeStore(), bytes).add_done_callback(on_answer)

    def withdraw(self, key: str) -> None:
        """Drops the entry under `key`, if there is one."""
        if (entry := self._keyed.get(key)) and entry.posted:
            entry.posted.revoke()

    def get(
        self,
        sender: Callable[[], Address],
        key: str | None,
        timeout_s: float,
        validate: Validator | None = None,
    ) -> torch.Tensor | None:
        """Takes an entry from the mailbox at `sender()`, which need not exist yet, and may restart elsewhere.

        All reads in order follow one sender, and raise GapError where its tensors are missing.
        """
        self._agent.close.require_open()
        deadline = time.monotonic() + timeout_s
        cause = "nothing was sent, or it has expired"
        while (left := deadline - time.monotonic()) > 0:
            at = sender()
            try:
                if key is None:
                    taken = self._take_next(at, left)
                else:
                    taken = self._take_keyed(at, key, left, validate)
            except (PeerError, DeadlineError, futures.TimeoutError) as error:
                cause = str(error) or "the peer did not answer"
                time.sleep(_RETRY_S)
            else:
                if taken:
                    return taken.tensor
        raise DeadlineError(f"timed out: no tensor came from {sender()} in {timeout_s:g} s ({cause})")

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
                self._taken += ending == "released"
                self._lost += ending == "expired"
            elif self._keyed.get(entry.key) is entry:
                del self._keyed[entry.key]
        if ending == "expired":
            log.warning("a tensor expired unread after %g s", self._expiry_s)
        self.endpoint.server.wake(entry.key)

    def _peek(self, request: Peek) -> Waiting | Gap | NotYet:
        key, boot = request.key, self.endpoint.boot
        with self._lock:
            if request.heard and request.heard.boot == boot:
                self._lost_and_heard = max(self._lost_and_heard, request.heard.ever)
            entry = next(iter(self._queue), None) if key is None else self._keyed.get(key)
        waiting = entry.waiting if entry else None
        if waiting and not self._agent.lease_server.is_unheld(waiting.ticket["id"]):
            self._held.add(key)
            return NotYet(key, None)
        unheard = self._lost - self._lost_and_heard
        # Handing over the next one silently would pair every later tensor with the wrong request.
        if key is None and (unheard or request.boot not in (None, boot)):
            return Gap(boot, unheard, self._lost_and_heard + unheard, self._taken)
        return replace(waiting, taken=self._taken) if waiting else NotYet(key, None)

    def _peek_again(self) -> None:
        """Retries the Peeks that found their entry claimed, because nothing announces that a claim lapsed."""
        while self._held:
            self.endpoint.server.wake(self._held.pop())

    def _take_keyed(
        self, sender: Address, key: str, wait_s: float, validate: Validator | None
    ) -> _Taken | None:
        waiting = self.endpoint.call(sender, Peek(key), Waiting | None, wait_s).result(wait_s + 1)
        if waiting and validate:
            validate(waiting.meta, waiting.batch)
        return self._take(waiting) if waiting else None

    def _take_next(self, sender: Address, wait_s: float) -> _Taken | None:
        if not self._reading_in_order.acquire(timeout=wait_s):
            return None
        try:
            if not (waiting := self._await_next(sender, wait_s)):
                return None
            self._gaps.begin_pull(waiting.ticket["id"], waiting.taken)
            taken = self._take(waiting)
            self._gaps.end_pull()
            return taken
        finally:
            self._reading_in_order.release()

    def _await_next(self, sender: Address, wait_s: float) -> Waiting | None:
        request = Peek(None, self._gaps.heard, self._gaps.settled_boot)
        answer = self.endpoint.call(sender, request, Waiting | Gap | None, wait_s).result(wait_s + 1)
        if isinstance(answer, Waiting):
            ticket = Ticket.parse(answer.ticket, self._settings.secret_bytes)
            self._gaps.on_entry(ticket.boot, ticket.id)
            return answer
        if answer:
            try:
                self._gaps.on_gap(answer)
            except GapError:
                # Said at once, or a reader that replaced us would be told again.
                futures.wait([self.endpoint.call(sender, Peek(None, self._gaps.heard), object)], _ACK_S)
                raise
        return None

    def _take(self, waiting: Waiting) -> _Taken | None:
        data = self.empty(waiting.meta.size)
        # Our claim has lapsed, or the entry has expired or gone to another reader. The next Peek tells which.
        with suppress(LeaseError):
            self.fetch(waiting.ticket, data).result()
            return _Taken(waiting.meta.open(data))
        return None
