"""The reader's side of a lease: claim it, keep it renewed, confirm it and let it go."""

import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ascend_kv.base import config
from ascend_kv.base.executor import settle
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.control.loop import TICK_S
from ascend_kv.errors import DeadlineError, LeaseError, PeerError
from ascend_kv.leases import messages
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Groups

_RENEWALS_PER_TERM = 4


class LeasedBlocks(NamedTuple):
    """What a claim learnt. Any process that is handed it can read and confirm."""

    ticket: Ticket
    groups: Groups
    stores: list[bytes]  # by store rank


@dataclass(slots=True)
class ActiveClaim:
    """A claim that succeeded. It is renewed until it is released or abandoned."""

    leased: LeasedBlocks
    holder: str
    server: Address  # resolved, so that the control thread never waits for a name server
    term_s: float
    lapses_at: float


@dataclass(slots=True)
class _Renewal:
    """Our holds at one book, which one message renews."""

    due_at: float
    holds: dict[str, ActiveClaim] = field(default_factory=dict)


def reader_name() -> str:
    return f"{socket.gethostname()} pid {os.getpid()}"


class LeaseClient:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._name = reader_name()
        self._lock = threading.Lock()
        self._renewals: dict[tuple[Address, str], _Renewal] = {}
        caller.loop.every(TICK_S, self._renew)

    def claim(self, ticket: Ticket, digest: bytes = b"") -> "Future[ActiveClaim]":
        holder = secrets.token_hex(16)
        held: Future[ActiveClaim] = Future()
        held.set_running_or_notify_cancel()
        try:
            server = ticket.address.resolved()
        except PeerError as error:
            held.set_exception(error)
            return held
        request = messages.Claim(ticket.boot, ticket.id, holder, digest, self._name)
        pending_s = max(self._caller.settings.timeout_s - 1, 0)
        self._caller.call(server, request, messages.Granted, pending_s).add_done_callback(
            lambda answer: settle(held, lambda: self._keep(ticket, holder, server, answer.result()))
        )
        return held

    def confirm(self, ticket: Ticket) -> "Future[None]":
        """Bytes read before this was called are good if it succeeds."""
        return self._caller.call(ticket.address, messages.Confirm(ticket.boot, ticket.id))

    def release(self, hold: ActiveClaim) -> "Future[None]":
        """Confirms too."""
        return self._let_go(hold, messages.Release)

    def abandon(self, hold: ActiveClaim) -> "Future[None]":
        """Leaves the ticket good for another try."""
        return self._let_go(hold, messages.Abandon)

    def discard(self, ticket: Ticket) -> "Future[None]":
        """Ends a lease that nobody holds."""
        return self._caller.call(ticket.address, messages.Discard(ticket.boot, ticket.id))

    @contextmanager
    def reading(self, hold: ActiveClaim) -> Iterator[LeasedBlocks]:
        """Around a whole read: it ends without an error only if the lease outlasted it."""
        try:
            # Pulls queued behind a frozen peer would otherwise each take their own timeout.
            if hold.lapses_at < time.monotonic():
                raise DeadlineError(f"the lease expired: the peer at {hold.server} did not renew it in time")
            yield hold.leased
        except Exception as error:
            abandoned = self.abandon(hold)
            # A store just stops serving when the lease ends; only the book knows why.
            if not isinstance(error, DeadlineError) and isinstance(
                cause := abandoned.exception(), LeaseError
            ):
                raise cause from error
            raise
        self.release(hold).result()

    def _keep(self, ticket: Ticket, holder: str, server: Address, granted: messages.Granted) -> ActiveClaim:
        now = time.monotonic()
        leased = LeasedBlocks(
            ticket, [messages.blocks_from(group) for group in granted.groups], granted.stores
        )
        hold = ActiveClaim(leased, holder, server, granted.term_s, now + granted.term_s)
        with self._lock:
            first = _Renewal(now + granted.term_s / _RENEWALS_PER_TERM)
            self._renewals.setdefault((server, ticket.boot), first).holds[holder] = hold
        return hold

    def _forget(self, hold: ActiveClaim) -> None:
        with self._lock:
            if renewal := self._renewals.get((hold.server, hold.leased.ticket.boot)):
                renewal.holds.pop(hold.holder, None)

    def _let_go(self, hold: ActiveClaim, kind: type[messages.Release | messages.Abandon]) -> "Future[None]":
        self._forget(hold)
        return self._caller.call(
            hold.server, kind(hold.leased.ticket.boot, hold.leased.ticket.id, hold.holder)
        )

    def _renew(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._renewals = {server: renewal for server, renewal in self._renewals.items() if renewal.holds}
            due = [
                (server, r, list(r.holds.values())) for server, r in self._renewals.items() if r.due_at <= now
            ]
        for (address, boot), renewal, holds in due:
            renewal.due_at = now + holds[0].term_s / _RENEWALS_PER_TERM
            request = messages.Renew(boot, [(hold.leased.ticket.id, hold.holder) for hold in holds])
            self._caller.call(address, request, set[str]).add_done_callback(partial(self._renewed, holds))

    def _renewed(self, holds: list[ActiveClaim], answer: "Future[set[str]]") -> None:
        if answer.exception():
            return  # the next round tries again
        now = time.monotonic()
        for hold in holds:
            if hold.holder in answer.result():
                self._forget(hold)
                hold.lapses_at = math.inf  # the book is answering, and will give the reader the cause
            else:
                hold.lapses_at = now + hold.term_s


def release(ticket: Mapping[str, Any], *, secret: str | bytes | None = None) -> None:
    """Ends the ticket's lease if nobody holds it. It needs no Node, and can be repeated."""
    settings = config.parse(Settings, {"secret": secret})
    parsed = Ticket.parse(ticket, settings.secret_bytes)
    with closing(Caller(settings)) as caller:
        LeaseClient(caller).discard(parsed).result()
