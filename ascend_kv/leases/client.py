"""The client of lease servers: claims a lease, keeps it renewed, confirms it and lets it go."""

import itertools
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ascend_kv.base import config
from ascend_kv.base.executor import settle
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.control.loop import TICK_S
from ascend_kv.errors import DeadlineError, PeerError
from ascend_kv.leases import messages
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Groups

_RENEWALS_PER_TERM = 4
_RETRY_S = 0.25
_UNANSWERED_KEPT = 4096
_SERVERS_KEPT = 1024


class LeasedBlocks(NamedTuple):
    """What a claim gives its reader. Any process that is handed it can read the blocks and confirm."""

    ticket: Ticket
    groups: Groups
    stores: list[bytes]  # each one's encoded StoreMetadata, by rank


class ActiveClaim(NamedTuple):
    """A claim that succeeded. It is renewed until it is released or abandoned."""

    leased: LeasedBlocks
    holder: str
    provenance: bytes

    @property
    def hold(self) -> tuple[Ticket, str]:
        """What `release` and `abandon` take."""
        return self.leased.ticket, self.holder


@dataclass(slots=True)
class _Renewal:
    """Our claims at one lease server, which one message renews."""

    period_s: float
    due_at: float
    lease_ids: dict[str, str] = field(default_factory=dict)  # by holder
    unclaimed: set[str] = field(default_factory=set)  # the holders that the server may not know yet


class _Server(NamedTuple):
    """What a lease server said in its last answer to a claim."""

    term_s: float
    stores_label: str = ""
    stores: list[bytes] = []  # noqa: RUF012


def reader_name() -> str:
    return f"{socket.gethostname()} pid {os.getpid()}"


class LeaseClient:
    """Talks to lease servers, for a reader or for a store. No method blocks."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.name = reader_name()
        # Asking the kernel for each holder's name would give up the GIL.
        self._holder_prefix, self._holders = secrets.token_hex(8), itertools.count()
        self._lock = threading.Lock()
        self._renewals: dict[tuple[Address, str], _Renewal] = {}  # by the server's address and boot id
        self._unanswered: dict[str, str] = {}  # by transfer id: the holder of a claim that got no answer
        self._servers: dict[tuple[Address, str], _Server] = {}
        caller.loop.every(TICK_S, self._renew)

    def new_holder(self, ticket: Ticket) -> str:
        return self._unanswered.pop(ticket.id, None) or f"{self._holder_prefix}{next(self._holders):016x}"

    def reuse_holder(self, ticket: Ticket, holder: str) -> None:
        """Has the next claim repeat one that got no answer. Under a new name we might be a second holder.

        The holder must never have asked to release, because a repeated release gets the old answer.
        """
        if len(self._unanswered) >= _UNANSWERED_KEPT:
            self._unanswered.clear()
        self._unanswered[ticket.id] = holder

    def claim(self, ticket: Ticket, digest: bytes = b"", holder: str | None = None) -> "Future[ActiveClaim]":
        """Becomes a holder of the lease, if it was offered with this `digest`."""
        name = holder or self.new_holder(ticket)
        claim: Future[ActiveClaim] = Future()
        claim.set_running_or_notify_cancel()
        _, label, stores = self._known(ticket)
        request = messages.Claim(
            ticket.boot, ticket.id, name, digest, self.name, checks_provenance=True, has_stores=label
        )
        timeout_s = self._caller.settings.timeout_s
        pending_s = max(timeout_s - 1, timeout_s / 2)

        def answered(answer: "Future[messages.Granted]") -> None:
            if not holder and isinstance(answer.exception(), PeerError | DeadlineError):
                self.reuse_holder(ticket, name)
            settle(claim, lambda: self._keep_renewed(ticket, name, answer.result(), stores))

        self._caller.call(ticket.address, request, messages.Granted, pending_s).add_done_callback(answered)
        return claim

    def hold(self, ticket: Ticket, holder: str) -> None:
        """Keeps a lease alive for a holder that claims at the store. The next renewal claims for it."""
        with self._lock:
            renewal = self._renewal_for(ticket, holder, self._known(ticket).term_s)
            renewal.unclaimed.add(holder)
            is_newly_due, renewal.due_at = renewal.due_at > 0, 0
        if is_newly_due:
            self._caller.loop.post(self._renew)

    def confirm(self, ticket: Ticket) -> "Future[None]":
        """Asks whether the lease is still live. If so, bytes that were read before the call are good."""
        return self._caller.call(ticket.address, messages.Confirm(ticket.boot, ticket.id))

    def release(self, ticket: Ticket, holder: str) -> "Future[None]":
        """Confirms the lease, and ends the claim. The ticket is then spent."""
        self.stop_renewing(ticket, holder)
        return self._caller.call(ticket.address, messages.Release(ticket.boot, ticket.id, holder))

    def abandon(self, ticket: Ticket, holder: str) -> "Future[None]":
        """Confirms the lease, and ends the claim, but leaves the ticket good for another try."""
        self.stop_renewing(ticket, holder)
        return self._caller.call(ticket.address, messages.Abandon(ticket.boot, ticket.id, holder))

    def stop_renewing(self, ticket: Ticket, holder: str) -> None:
        with self._lock:
            if renewal := self._renewals.get((ticket.address, ticket.boot)):
                renewal.lease_ids.pop(holder, None)
                renewal.unclaimed.discard(holder)

    def abandon_all(self) -> None:
        """Abandons every claim, so that no lease waits for it to lapse."""
        with self._lock:
            renewals, self._renewals = self._renewals, {}
        for (address, boot), renewal in renewals.items():
            for holder, lease_id in renewal.lease_ids.copy().items():
                self._caller.call(address, messages.Abandon(boot, lease_id, holder))

    def discard(self, ticket: Ticket) -> "Future[None]":
        """Ends a lease that nobody holds."""
        return self._caller.call(ticket.address, messages.Discard(ticket.boot, ticket.id))

    def report_ready(self, ticket: Ticket, rank: int, metadata: bytes) -> None:
        """Says that a store serves the lease's blocks, and repeats that until the server has heard it."""

        def answered(answer: "Future[None]") -> None:
            if isinstance(answer.exception(), PeerError | DeadlineError):
                self._caller.loop.after(_RETRY_S, partial(self.report_ready, ticket, rank, metadata))

        request = messages.Ready(ticket.boot, ticket.id, rank, metadata)
        self._caller.call(ticket.address, request).add_done_callback(answered)

    def await_end(
        self, ticket: Ticket, on_end: Callable[[], object], is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """Calls `on_end` once the server says that the lease has ended. Its silence does not end one."""
        ask_again = partial(self.await_end, ticket, on_end, is_wanted)

        def answered(answer: "Future[bool]") -> None:
            if answer.exception():
                self._caller.loop.after(_RETRY_S, ask_again)
            elif answer.result():
                on_end()
            else:
                ask_again()

        if is_wanted():
            request, wait_s = messages.AwaitEnd(ticket.boot, ticket.id), self._caller.settings.timeout_s
            self._caller.call(ticket.address, request, bool, wait_s).add_done_callback(answered)

    def _keep_renewed(
        self, ticket: Ticket, holder: str, granted: messages.Granted, had: list[bytes]
    ) -> ActiveClaim:
        groups = [messages.blocks_from(group) for group in granted.groups]
        stores = granted.stores or had
        with self._lock:
            self._renewal_for(ticket, holder, granted.term_s)
            self._servers[ticket.address, ticket.boot] = _Server(granted.term_s, granted.stores_label, stores)
            if len(self._servers) > _SERVERS_KEPT:
                del self._servers[next(iter(self._servers))]
        return ActiveClaim(LeasedBlocks(ticket, groups, stores), holder, granted.provenance)

    def _known(self, ticket: Ticket) -> _Server:
        return self._servers.get((ticket.address, ticket.boot)) or _Server(self._caller.settings.lease_s)

    def _renewal_for(self, ticket: Ticket, holder: str, term_s: float) -> _Renewal:
        period_s = term_s / _RENEWALS_PER_TERM
        first = _Renewal(period_s, time.monotonic() + period_s)
        renewal = self._renewals.setdefault((ticket.address, ticket.boot), first)
        renewal.lease_ids[holder] = ticket.id
        return renewal

    def _renew(self) -> None:
        now, due = time.monotonic(), []
        with self._lock:
            self._renewals = {server: each for server, each in self._renewals.items() if each.lease_ids}
            for (address, boot), renewal in self._renewals.items():
                if renewal.due_at <= now:
                    renewal.due_at = now + renewal.period_s
                    request = messages.Renew(boot, [], [], self.name)
                    for holder, lease_id in renewal.lease_ids.items():
                        (request.claims if holder in renewal.unclaimed else request.holds).append(
                            (lease_id, holder)
                        )
                    # Under the lock, so that no claim follows the message that abandons it.
                    due.append((self._caller.call(address, request, set[str]), renewal, request))
        for answer, renewal, request in due:
            answer.add_done_callback(partial(self._renewed, renewal, request))

    def _renewed(self, renewal: _Renewal, request: messages.Renew, ended: "Future[set[str]]") -> None:
        if ended.exception():
            return  # the next round tries again
        with self._lock:
            renewal.unclaimed -= {holder for _, holder in request.claims}
            for holder in ended.result():
                renewal.lease_ids.pop(holder, None)


def release(ticket: Mapping[str, Any], *, secret: str | bytes | None = None) -> None:
    """Ends the ticket's lease if nobody holds it. It needs no Node, and can be repeated."""
    settings = config.parse(Settings, {"secret": secret})
    parsed = Ticket.parse(ticket, settings.secret_bytes)
    with closing(Caller(settings)) as caller:
        LeaseClient(caller).discard(parsed).result()
