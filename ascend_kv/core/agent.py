"""A book and a store in one process, with the threads that pull. Node and Mailbox are built on it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from ascend_kv.base.closing import Closer
from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.core.store import RemoteStore, Store
from ascend_kv.errors import KVError, LeaseError
from ascend_kv.leases.client import ActiveClaim, LeaseClient
from ascend_kv.leases.server import Lease, LeaseServer
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory import npu
from ascend_kv.memory.plan import Groups, Plan
from ascend_kv.memory.tensors import Memory

Planner = Callable[[RemoteStore], tuple[Plan, Memory | None]]
"""Gives the plan, and the memory that it fills if that is not the caches."""

_PULLS_PER_PEER = 4


class TransferAgent:
    def __init__(
        self, settings: Settings, caches: Memory, also_at: Sequence[str] = (), about: bytes = b""
    ) -> None:
        self.endpoint = Endpoint(settings, also_at)
        try:
            self._store = Store(self.endpoint, caches, about)
        except Exception:
            self.endpoint.close()
            raise
        self.book = LeaseServer(self.endpoint)
        self._claims = LeaseClient(self.endpoint)
        self._pulls = KeyedExecutor("ascend_kv-pull", _PULLS_PER_PEER)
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
        on_end: Callable[[Ending], None] | None = None,
    ) -> Lease:
        def ended(transfer_id: str, ending: Ending) -> None:
            self._store.revoke_access(transfer_id)
            if on_end:
                on_end(ending)

        self.store.require_own(groups)
        lease = self.book.offer(groups, first_term_s=first_term_s, exclusive=exclusive, on_end=ended)
        self._store.grant_access(lease.ticket["id"], groups, partial(self._report_ready, lease.ticket["id"]))
        return lease

    def pull(
        self, ticket: Ticket, planner: Planner, on_read: Callable[[RemoteStore], None] | None = None
    ) -> "Future[None]":
        """Claims at once, so that the lease is renewed while the read waits its turn."""
        idle = self.store.caches.fence()
        claim = self._claims.claim(ticket)

        def abandon_if_cancelled(pull: "Future[None]") -> None:
            if pull.cancelled():
                self._abandon(claim)

        try:
            pull = self._pulls.submit(ticket.address, partial(self._read, claim, planner, idle, on_read))
        except KVError:
            self._abandon(claim)
            raise
        pull.add_done_callback(abandon_if_cancelled)
        return pull

    def _close(self) -> None:
        self.book.close()
        self._store.interrupt()
        self.endpoint.close()
        self._pulls.close()
        self._store.close()

    def _report_ready(self, transfer_id: str) -> None:
        try:
            self.book.ready(transfer_id, 0, self._store.metadata)
        except LeaseError:
            self._store.revoke_access(transfer_id)  # it may have ended before it was admitted

    def _read(
        self,
        claim: "Future[ActiveClaim]",
        planner: Planner,
        idle: npu.Fence | None,
        on_read: Callable[[RemoteStore], None] | None,
    ) -> None:
        with self._claims.reading(claim.result()) as grant:
            source = RemoteStore.of(grant)
            plan, into = planner(source)
            if idle:
                idle()
            if self._store.read(source, plan, into).size and on_read:
                on_read(source)

    def _abandon(self, claim: "Future[ActiveClaim]") -> None:
        claim.add_done_callback(lambda done: done.exception() or self._claims.abandon(done.result()))
