"""The pull engine: every adapter serves and reads blocks through a TransferAgent."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from ascend_kv.base.closing import Closer
from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.resources import capacity_errors
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.core.store import ReadStats, RemoteStore, Store
from ascend_kv.errors import DeadlineError, KVError, LeaseError
from ascend_kv.leases.client import ActiveClaim, LeaseClient, LeasedBlocks
from ascend_kv.leases.server import Lease, LeaseServer
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory import npu
from ascend_kv.memory.plan import Groups, Plan
from ascend_kv.memory.tensors import Memory

log = logging.getLogger(__name__)

_PULLS_PER_PEER = 4


class Read(NamedTuple):
    """The part of a pull that comes from one store."""

    source: RemoteStore
    plan: Plan
    into: Memory | None = None  # by default, the agent's caches


Planner = Callable[[LeasedBlocks], Sequence[Read]]
"""Says what to read from a lease. It runs on the pull's thread."""

OnSuccess = Callable[[list[ReadStats]], object]
"""Runs once a pull's lease is confirmed, before its future settles."""


class _Backlog:
    """Shared by the pulls that are queued for one peer, so that they share one timeout if it freezes."""

    has_timed_out = False


class _Pull(NamedTuple):
    """A queued pull."""

    planner: Planner
    on_success: OnSuccess | None
    fence: npu.Fence | None
    backlog: _Backlog


class TransferAgent:
    """Serves one rank's blocks under leases, and pulls other agents' blocks into its own memory.

    A Node leases and claims for itself, with `offer` and `pull`. In vLLM the schedulers do that for all
    of an engine's ranks, whose agents use `serve` and `load`.
    """

    @capacity_errors()
    def __init__(
        self, settings: Settings, caches: Memory, also_at: Sequence[str] = (), adapter_info: bytes = b""
    ) -> None:
        """Also listens at the hosts `also_at`. Readers find `adapter_info` in the store's metadata."""
        self.endpoint = Endpoint(settings, also_at)
        try:
            self._store = Store(self.endpoint, caches, adapter_info)
        except Exception:
            self.endpoint.close()
            raise
        self.lease_server = LeaseServer(self.endpoint, require_intact=self._require_in_place)
        self._lease_client = LeaseClient(self.endpoint)
        self._backlogs: WeakValueDictionary[str, _Backlog] = WeakValueDictionary()  # by boot id
        self._pulls = KeyedExecutor("ascend_kv-pull", _PULLS_PER_PEER)
        self._reads = KeyedExecutor("ascend_kv-read", _PULLS_PER_PEER)
        self.close = Closer(self._close)

    @property
    def store(self) -> Store:
        self.close.require_open()
        return self._store

    def offer(
        self,
        groups: Groups,
        *,
        first_term_s: float | None = None,
        exclusive: bool = False,
        outlives_claims: bool = False,
        on_end: Callable[[Ending], None] | None = None,
    ) -> Lease:
        """Opens a lease on our own server, and serves its blocks until it ends."""

        def ended(transfer_id: str, ending: Ending) -> None:
            self._store.revoke_access(transfer_id)
            if on_end:
                on_end(ending)

        def report_ready() -> None:
            try:
                self.lease_server.ready(transfer_id, 0, self._store.metadata)
            except LeaseError:
                self._store.revoke_access(transfer_id)  # it may have ended before access was granted

        self.store.require_own(groups)
        self._require_in_place()
        lease = self.lease_server.offer(
            groups,
            first_term_s=first_term_s,
            exclusive=exclusive,
            outlives_claims=outlives_claims,
            on_end=ended,
        )
        transfer_id = lease.ticket["id"]
        self._store.grant_access(transfer_id, groups, report_ready)
        return lease

    def serve(self, ticket: Ticket, rank: int, groups: Groups, on_end: Callable[[], object]) -> None:
        """Serves blocks as store `rank` of another process's lease. `on_end` runs on the control thread."""

        def ended() -> None:
            self._store.revoke_access(ticket.id)
            on_end()

        self.store.require_own(groups)
        self._require_in_place()
        report_ready = partial(self._lease_client.report_ready, ticket, rank, self._store.metadata)
        self._store.grant_access(ticket.id, groups, report_ready)
        self._lease_client.await_end(ticket, ended)

    def pull(self, ticket: Ticket, planner: Planner, on_success: OnSuccess | None = None) -> "Future[None]":
        """Claims a lease, reads from it and releases it. A pull that fails leaves the ticket good.

        The claim is made at once, so that the lease is renewed while the read waits its turn.
        """
        pull = self._prepare(ticket, planner, on_success)
        claim = self._lease_client.claim(ticket)

        def abandon(done: "Future[ActiveClaim]") -> None:
            if not done.exception():
                self._lease_client.abandon(done.result())

        try:
            future = self._pulls.submit(
                ticket.boot, lambda: self._run(pull, claim.result().leased, claim.result())
            )
        except KVError:
            claim.add_done_callback(abandon)
            raise
        future.add_done_callback(lambda done: claim.add_done_callback(abandon) if done.cancelled() else None)
        return future

    def load(
        self, leased: LeasedBlocks, planner: Planner, on_success: OnSuccess | None = None
    ) -> "Future[None]":
        """Reads from a lease that another process has claimed, and will release."""
        pull = self._prepare(leased.ticket, planner, on_success)
        return self._pulls.submit(leased.ticket.boot, partial(self._run, pull, leased, None))

    def link_ahead(self, stores: Callable[[], Sequence[bytes]]) -> "Future[None]":
        """Links to the stores with this metadata, in the background. A failure is only logged."""

        def link() -> None:
            try:
                linked = [self.store.connect(metadata) for metadata in stores()]
                log.info("linked ahead to %s", ", ".join(map(str, linked)))
            except KVError as error:
                if not self.close.was_called:
                    log.warning("a link that reads will need cannot be made yet: %s", error)

        return self._pulls.submit("links", link)

    def _require_in_place(self) -> None:
        self._store.caches.require_in_place()

    def _prepare(self, ticket: Ticket, planner: Planner, on_success: OnSuccess | None) -> _Pull:
        """Runs on the caller's thread, whose queued device work may still touch the destination."""
        backlog = self._backlogs.setdefault(ticket.boot, _Backlog())
        return _Pull(planner, on_success, self.store.caches.fence(), backlog)

    def _run(self, pull: _Pull, leased: LeasedBlocks, claim: ActiveClaim | None) -> None:
        """Carries out a pull. `claim` is None if another process holds it."""
        try:
            stats = self._read(pull, leased, claim)
            self._check_lease(leased.ticket, claim)
        except DeadlineError:
            if not pull.backlog.has_timed_out:
                pull.backlog.has_timed_out = True
                self._backlogs.pop(leased.ticket.boot, None)  # later pulls try afresh
            raise
        if pull.on_success:
            pull.on_success(stats)

    def _read(self, pull: _Pull, leased: LeasedBlocks, claim: ActiveClaim | None) -> list[ReadStats]:
        try:
            if pull.backlog.has_timed_out:
                raise DeadlineError(
                    f"timed out: the peer at {leased.ticket.address} froze while this was queued"
                )
            reads = pull.planner(leased)
            if pull.fence:
                pull.fence()
            return self._read_all(reads)
        except Exception as error:
            # A store just stops serving when the lease ends. Only the lease server knows why.
            answer = self._lease_client.abandon(claim) if claim else self._lease_client.confirm(leased.ticket)
            if not isinstance(error, DeadlineError) and isinstance(cause := answer.exception(), LeaseError):
                raise cause from error
            raise

    def _read_all(self, reads: Sequence[Read]) -> list[ReadStats]:
        """Reads from all stores at once. It returns or raises only when no more bytes can land."""
        others = []
        try:
            for read in reads[1:]:
                others.append(self._reads.submit(read.source.metadata.boot, partial(self._store.read, *read)))
            return [self._store.read(*read) for read in reads[:1]] + [other.result() for other in others]
        finally:
            for other in others:
                other.exception()

    def _check_lease(self, ticket: Ticket, claim: ActiveClaim | None) -> None:
        """The check after the read: raises unless the lease is still live, and so was live throughout."""
        (self._lease_client.release(claim) if claim else self._lease_client.confirm(ticket)).result()

    def _close(self) -> None:
        """Ends our leases, claims and reads. The memory goes last, once no thread can touch it."""
        self.lease_server.close()
        self._lease_client.abandon_all()
        self._store.interrupt()
        for part in (self.endpoint, self._pulls, self._reads, self._store):
            part.close()
