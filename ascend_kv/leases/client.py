"""The client of lease servers: claims a lease, keeps it renewed, confirms it and lets it go."""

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


@dataclass(slots=True)
class _Renewal:
    """Our claims at one lease server, which one message renews."""

    period_s: float
    due_at: float
    lease_ids: dict[str, str] = field(default_factory=dict)  # by holder


def reader_name() -> str:
    return f"{socket.gethostname()} pid {os.getpid()}"


class LeaseClient:
    """Talks to lease servers, for a reader or for a store. No method blocks."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._name = reader_name()
        self._lock = threading.Lock()
        self._renewals: dict[tuple[Address, str], _Renewal] = {}  # by the server's address and boot id
        self._unanswered: dict[str, str] = {}  # by transfer id: the holder of a claim that got no answer
        caller.loop.every(TICK_S, self._renew)

    def claim(self, ticket: Ticket, digest: bytes = b"") -> "Future[ActiveClaim]":
        """Becomes a holder of the lease, if it was offered with this `digest`."""
        # An unanswered claim may have reached the server. Under a new name we would be a second holder.
        holder = self._unanswered.pop(ticket.id, None) or secrets.token_hex(16)
        claim: Future[ActiveClaim] = Future()
        claim.set_running_or_notify_cancel()
        request = messages.Claim(ticket.boot, ticket.id, holder, digest, self._name, checks_provenance=True)
        timeout_s = self._caller.settings.timeout_s
        pending_s = max(timeout_s - 1, timeout_s / 2)

        def answered(answer: "Future[messages.Granted]") -> None:
            if isinstance(answer.exception(), PeerError | DeadlineError):
                if len(self._unanswered) >= _UNANSWERED_KEPT:
                    self._unanswered.clear()
                self._unanswered[ticket.id] = holder
            settle(claim, lambda: self._keep_renewed(ticket, holder, answer.result()))

        self._caller.call(ticket.address, request, messages.Granted, pending_s).add_done_callback(answered)
        return claim

    def confirm(self, ticket: Ticket) -> "Future[None]":
        """Asks whether the lease is still live. If so, bytes that were read before the call are good."""
        return self._caller.call(ticket.address, messages.Confirm(ticket.boot, ticket.id))

    def release(self, claim: ActiveClaim) -> "Future[None]":
        """Confirms the lease, and ends the claim. The ticket is then spent."""
        return self._let_go(claim, messages.Release)

    def abandon(self, claim: ActiveClaim) -> "Future[None]":
        """Confirms the lease, and ends the claim, but leaves the ticket good for another try."""
        return self._let_go(claim, messages.Abandon)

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

    def _keep_renewed(self, ticket: Ticket, holder: str, granted: messages.Granted) -> ActiveClaim:
        groups = [messages.blocks_from(group) for group in granted.groups]
        period_s = granted.term_s / _RENEWALS_PER_TERM
        with self._lock:
            first = _Renewal(period_s, time.monotonic() + period_s)
            self._renewals.setdefault((ticket.address, ticket.boot), first).lease_ids[holder] = ticket.id
        return ActiveClaim(LeasedBlocks(ticket, groups, granted.stores), holder, granted.provenance)

    def _let_go(
        self, claim: ActiveClaim, message: type[messages.Release | messages.Abandon]
    ) -> "Future[None]":
        ticket = claim.leased.ticket
        with self._lock:
            if renewal := self._renewals.get((ticket.address, ticket.boot)):
                renewal.lease_ids.pop(claim.holder, None)
        return self._caller.call(ticket.address, message(ticket.boot, ticket.id, claim.holder))

    def _renew(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._renewals = {server: each for server, each in self._renewals.items() if each.lease_ids}
            due = [(server, r, r.lease_ids.copy()) for server, r in self._renewals.items() if r.due_at <= now]
        for (address, boot), renewal, lease_ids in due:
            renewal.due_at = now + renewal.period_s
            request = messages.Renew(boot, [(lease_id, holder) for holder, lease_id in lease_ids.items()])
            self._caller.call(address, request, set[str]).add_done_callback(partial(self._renewed, renewal))

    def _renewed(self, renewal: _Renewal, ended: "Future[set[str]]") -> None:
        if ended.exception():
            return  # the next round tries again
        with self._lock:
            for holder in ended.result():
                renewal.lease_ids.pop(holder, None)


def release(ticket: Mapping[str, Any], *, secret: str | bytes | None = None) -> None:
    """Ends the ticket's lease if nobody holds it. It needs no Node, and can be repeated."""
    settings = config.parse(Settings, {"secret": secret})
    parsed = Ticket.parse(ticket, settings.secret_bytes)
    with closing(Caller(settings)) as caller:
        LeaseClient(caller).discard(parsed).result()
