"""The owner's side of leases. It holds no tensors, and answers on the control thread."""

import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ascend_kv.control.endpoint import Endpoint
from ascend_kv.control.loop import TICK_S
from ascend_kv.control.server import NotYet
from ascend_kv.errors import CapacityError, ClosedError, DeadlineError, LeaseError, ProtocolError, TicketError
from ascend_kv.leases import messages
from ascend_kv.leases.table import Ending, LeaseTable
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Groups

log = logging.getLogger(__name__)

T = TypeVar("T")


class Lease:
    """Blocks on offer. They must stay untouched until `wait` returns True."""

    def __init__(
        self, ticket: Ticket, revoke: Callable[[], None], wait: Callable[[float | None], bool]
    ) -> None:
        self.ticket: dict[str, Any] = ticket.as_dict()
        self._revoke = revoke
        self._wait = wait

    def wait(self, timeout: float | None = None) -> bool:
        """True once the blocks may be reused: the lease was released, revoked or has expired."""
        return self._wait(timeout)

    def revoke(self) -> None:
        """Takes the blocks back. Pulls that have not finished fail."""
        self._revoke()


@dataclass(slots=True)
class _Offer:
    """What the server keeps about one lease, beside its entry in the table."""

    id: str
    groups: list[bytes]
    digest: bytes
    provenance: bytes
    on_end: Callable[[str, Ending], None] | None
    stores: dict[int, bytes] = field(default_factory=dict)  # of the stores that are ready
    watched: bool = False
    opened_at: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)


class LeaseServer:
    """Opens leases on the blocks of one or more stores, and answers readers' claims.

    Only its table ends a lease, and the blocks are reused only after it has announced that.
    """

    def __init__(
        self, endpoint: Endpoint, stores: int = 1, require_intact: Callable[[], None] = lambda: None
    ) -> None:
        """A reader's release fails if `require_intact` raises."""
        self._require_intact = require_intact
        self._endpoint = endpoint
        self._settings = settings = endpoint.settings
        self._stores = stores
        self._lock = threading.Lock()
        self._just_ended: list[tuple[_Offer, Ending]] = []
        self._last_stores: list[bytes] = []
        self._stores_label = ""
        self._closed = self._has_warned = False
        self._leases: LeaseTable[_Offer] = LeaseTable(
            settings.lease_s, settings.max_lease_s, lambda *ended: self._just_ended.append(ended)
        )
        self.table = self._leases.native
        handlers: dict[type[Any], Callable[[Any], object]] = {
            messages.Claim: self._claim,
            messages.Renew: self._renew,
            messages.Confirm: self._confirm,
            messages.Release: self._release,
            messages.Abandon: lambda m: self._leases.abandon(self._id_in(m), m.holder),
            messages.Discard: lambda m: self._leases.discard(m.id),
            messages.Ready: lambda m: self._ready(self._id_in(m), m.rank, m.metadata),
            messages.AwaitEnd: self._await_end,
            messages.ListLeases: self._list_leases,
            messages.ListReaders: self._list_readers,
        }
        for kind, handler in handlers.items():
            endpoint.server.handle(kind, partial(self._locked, handler))
        endpoint.loop.every(TICK_S, self.announce_endings)

    def __len__(self) -> int:
        return len(self._leases)

    def offer(
        self,
        groups: Groups,
        *,
        first_term_s: float | None = None,
        digest: bytes = b"",
        provenance: bytes = b"",
        exclusive: bool = False,
        outlives_claims: bool = False,
        on_end: Callable[[str, Ending], None] | None = None,
    ) -> Lease:
        """Opens a lease, which is pending until every store is ready.

        Only a claim with an equal `digest` succeeds, and if `exclusive` only one at a time. It is told the
        `provenance`. `on_end` gets the transfer id once, on any thread, and must not block.
        """
        tables = [blocks.tobytes() for blocks in groups]
        offer = _Offer(secrets.token_hex(16), tables, digest, provenance, on_end)
        with self._lock:
            if self._closed:
                raise ClosedError("this side has been closed")
            first_term_s = first_term_s or self._settings.lease_s
            self._leases.open(offer.id, offer, first_term_s, outlives_claims, exclusive)
        ticket = Ticket.issue(
            self._endpoint.address, self._endpoint.boot, offer.id, self._settings.secret_bytes
        )
        return Lease(ticket, partial(self._revoke, offer), partial(self._wait, offer))

    def watch(self, transfer_id: str) -> None:
        """Has a release at the store announced at once, and not at the next tick."""
        self._locked(self._leases.watch, transfer_id)

    def announce_endings(self) -> None:
        """Tells the owners of the leases that have expired, or were released in `table`."""
        self._locked(self._leases.expire)

    def ready(self, transfer_id: str, rank: int, metadata: bytes) -> None:
        """Notes that a store in this process is ready. Raises LeaseError if the lease has ended."""
        self._locked(self._ready, transfer_id, rank, metadata)

    def read_and_release(self, request: messages.Claim, read: Callable[[list[bytes]], T]) -> T:
        """Claims a lease, calls `read` on its blocks and releases it, all under the lock.

        Its blocks cannot be reused meanwhile. Use it only if this server's leases are never pending, and have
        no digest.
        """

        def step() -> T:
            offer = self._leases.confirm(self._id_in(request))
            result = read(offer.groups)
            self._leases.claim(offer.id, request.holder, request.reader)
            self._leases.release(offer.id, request.holder)
            return result

        return self._locked(step)

    def is_unheld(self, transfer_id: str) -> bool:
        """Whether the lease is live and nobody holds it."""
        try:
            return not self._locked(self._leases.holders, transfer_id)
        except LeaseError:
            return False

    def close(self) -> None:
        self._closed = True
        self._locked(self._leases.revoke_all)

    def _locked(self, action: Callable[..., T], *args: object) -> T:
        """Runs `action` under the lock. Endings are reported afterwards, so owners may call back in."""
        ended = []
        try:
            with self._lock:
                try:
                    return action(*args)
                finally:
                    ended, self._just_ended = self._just_ended, []
        finally:
            for offer, ending in ended:
                self._notify(offer, ending)

    def _notify(self, offer: _Offer, ending: Ending) -> None:
        try:
            if offer.on_end:
                offer.on_end(offer.id, ending)
        except Exception:  # the lease has ended all the same, and others may be waiting to be announced
            log.exception("the owner of a lease failed to take its blocks back")
        if offer.watched:
            self._endpoint.server.wake(offer.id)
        offer.ended.set()

    def _revoke(self, offer: _Offer) -> None:
        self._locked(self._leases.revoke, offer.id)
        offer.ended.wait()  # another thread may have just ended it, and be announcing that

    def _wait(self, offer: _Offer, timeout: float | None) -> bool:
        # A reader hears of its release before we do, and may have told our caller.
        is_live = self._leases.is_live if timeout == 0 else self._leases.watch
        has_ended = offer.ended.is_set() or not self._locked(is_live, offer.id)
        return offer.ended.wait(None if has_ended else timeout)

    def _id_in(self, request: messages.LeaseMessage) -> str:
        if request.boot != self._endpoint.boot:
            raise LeaseError("unknown boot id: the ticket's owner has restarted, or the ticket is forged")
        return request.id

    def _claim(self, request: messages.Claim) -> messages.Granted | NotYet:
        offer = self._leases.confirm(self._id_in(request))
        if request.digest != offer.digest:
            raise TicketError("the ticket is bound to other content than the reader asked for")
        if missing := [rank for rank in range(self._stores) if rank not in offer.stores]:
            offer.watched = True
            return NotYet(
                offer.id, DeadlineError(f"timed out: the lease is still pending on stores {missing}")
            )
        self._leases.claim(offer.id, request.holder, request.reader)
        if offer.provenance and not request.checks_provenance and not self._has_warned:
            self._has_warned = True
            log.warning("the reader %r has no fingerprint, so it may use KV of other weights", request.reader)
        stores = [offer.stores[rank] for rank in range(self._stores)]
        if stores != self._last_stores:
            self._last_stores, self._stores_label = stores, secrets.token_hex(16)
        sent = [] if request.has_stores == self._stores_label else stores
        return messages.Granted(
            self._settings.lease_s, offer.groups, sent, offer.provenance, self._stores_label
        )

    def _renew(self, request: messages.Renew) -> list[str]:
        for lease_id, holder in request.claims:
            with suppress(LeaseError, CapacityError):
                if not self._leases.confirm(lease_id).digest:
                    self._leases.claim(lease_id, holder, request.reader)
        holds = request.holds + request.claims
        return [holder for lease_id, holder in holds if not self._leases.renew(lease_id, holder)]

    def _confirm(self, request: messages.Confirm) -> None:
        self._leases.confirm(self._id_in(request))

    def _release(self, request: messages.Release) -> None:
        self._leases.release(self._id_in(request), request.holder)
        self._require_intact()

    def _ready(self, transfer_id: str, rank: int, metadata: bytes) -> None:
        if not 0 <= rank < self._stores:
            raise ProtocolError(f"store {rank} reported to a lease server of {self._stores} stores")
        offer = self._leases.confirm(transfer_id)
        offer.stores[rank] = metadata
        if offer.watched and len(offer.stores) == self._stores:
            self._endpoint.server.wake(offer.id)

    def _await_end(self, request: messages.AwaitEnd) -> bool | NotYet:
        try:
            self._leases.watch(self._id_in(request))
            offer = self._leases.confirm(request.id)
        except LeaseError:
            return True
        offer.watched = True
        return NotYet(offer.id, False)

    def _list_leases(self, _: messages.ListLeases) -> list[messages.LeaseState]:
        states = []
        for offer in self._leases.oldest(messages.MAX_LISTED):
            with suppress(LeaseError):
                states.append(self._state_of(offer))
        return states

    def _state_of(self, offer: _Offer) -> messages.LeaseState:
        now, holders = time.monotonic(), self._leases.holders(offer.id).values()
        return messages.LeaseState(
            hashlib.sha256(offer.id.encode()).hexdigest()[:8],
            "claimed" if holders else "unclaimed" if len(offer.stores) == self._stores else "pending",
            now - offer.opened_at,
            self._leases.seconds_left(offer.id),
            sum(len(messages.blocks_from(group)) for group in offer.groups),
            [messages.HolderState(h.name, now - h.since) for h in sorted(holders, key=lambda h: h.since)],
        )

    def _list_readers(self, _: messages.ListReaders) -> list[messages.Reader]:
        now, readers = time.monotonic(), sorted(self.table.readers().items(), key=lambda item: item[1].last)
        return [messages.Reader(name, reader.claims, now - reader.last) for name, reader in readers]
