"""The pull engine: every adapter serves and reads blocks through a TransferAgent."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from ascend_kv.base.closing import Closer
from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.resources import capacity_errors
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.control.loop import TICK_S
from ascend_kv.core.pull import Backlog, Planner, Pull, PullFuture, Reader
from ascend_kv.core.store import ReadStats, Store
from ascend_kv.errors import DeadlineError, KVError, LeaseError
from ascend_kv.leases.client import LeaseClient, LeasedBlocks
from ascend_kv.leases.server import Lease, LeaseServer
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory import _native
from ascend_kv.memory.plan import Groups
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import StoreMetadata, Transfer

log = logging.getLogger(__name__)

_PULLS_PER_PEER = 4
_PEERS_KEPT = 1024


OnSuccess = Callable[[list[ReadStats]], object]
"""Runs once a pull's lease is confirmed, before its future settles."""


BlockCount = Callable[[StoreMetadata], int]
"""Says how many blocks a lease of that store should have."""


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
        self._backlogs: WeakValueDictionary[str, Backlog] = WeakValueDictionary()  # by boot id
        self._pulls = KeyedExecutor("ascend_kv-pull", _PULLS_PER_PEER, _native.TaskQueue, PullFuture)
        self._reads = KeyedExecutor("ascend_kv-read", _PULLS_PER_PEER)
        self._reader = Reader(self._store, self._lease_client, self._reads)
        # The lease servers whose stores confirm reads, each with those stores' metadata, raw and decoded.
        self._peers: dict[tuple[str, int, str], tuple[list[bytes], StoreMetadata]] = {}
        self._unrenewed: dict[Pull, bool] = {}  # each with whether it has seen a tick
        self.close = Closer(self._close)
        self._store.listen(self.lease_server.announce_endings)
        self.endpoint.loop.every(TICK_S, self._renew_slow_pulls)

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
        if on_end:
            self.lease_server.watch(transfer_id)
        self._store.grant_access(transfer_id, groups, report_ready, self.lease_server.table)
        return lease

    def serve(
        self,
        ticket: Ticket,
        rank: int,
        groups: Groups,
        on_end: Callable[[], object],
        *,
        is_pinned: bool = True,
    ) -> None:
        """Serves blocks as store `rank` of another process's lease.

        They must stay untouched until `on_end`, which runs on the control thread. Without
        `is_pinned` they may change as soon as the lease ends, so only its server can confirm a read.
        """

        def ended() -> None:
            self._store.revoke_access(ticket.id)
            on_end()

        self.store.require_own(groups)
        self._require_in_place()
        report_ready = partial(self._lease_client.report_ready, ticket, rank, self._store.metadata)
        self._store.grant_access(ticket.id, groups, report_ready, is_pinned=is_pinned)
        self._lease_client.await_end(ticket, ended)

    def pull(self, ticket: Ticket, planner: Planner, block_count: BlockCount | None = None) -> "Future[None]":
        """Claims a lease, reads from it and releases it. A pull that fails leaves the ticket good.

        The lease is renewed while the read waits its turn. With `block_count`, the lease has one group, and
        the planner may be given positions in place of its block ids, so as to plan before the claim.
        """
        pull, transfers = self._new_pull(ticket, planner, None), []
        if block_count and (peer := self._peers.get(_peer_of(ticket))):
            stores, metadata = peer
            transfers = pull.prepare(LeasedBlocks(ticket, [np.arange(block_count(metadata))], stores))
        if transfers:
            self._unrenewed[pull] = False  # before it can end
        else:
            pull.claim()
        try:
            future = self._submit(pull, None, transfers)
        except KVError:
            pull.give_up()
            raise
        if not (future.running() or future.done()):
            if self._unrenewed.pop(pull, None) is not None:
                pull.keep_renewed()  # it must wait its turn, and the ticket may be about to expire
            future.add_done_callback(lambda done: pull.give_up() if done.cancelled() else None)
        return future

    def load(
        self,
        leased: LeasedBlocks,
        planner: Planner,
        on_success: OnSuccess | None = None,
        *,
        is_pinned: bool = True,
    ) -> "Future[None]":
        """Reads from a lease that another process has claimed, and will release.

        `is_pinned` is as for `serve`.
        """
        pull = self._new_pull(leased.ticket, planner, leased)
        is_known = is_pinned and _peer_of(leased.ticket) in self._peers
        return self._submit(pull, on_success, pull.prepare(leased) if is_known else [])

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

    def _new_pull(self, ticket: Ticket, planner: Planner, leased: LeasedBlocks | None) -> Pull:
        self.close.require_open()
        return Pull(self._reader, ticket, planner, self._backlogs.setdefault(ticket.boot, Backlog()), leased)

    def _submit(self, pull: Pull, on_success: OnSuccess | None, transfers: list[Transfer]) -> "Future[None]":
        future = self._pulls.submit(pull.ticket.boot, partial(self._run, pull, on_success), transfers)
        if transfers and isinstance(future, PullFuture) and future.running():
            future.settled = transfers[0].settled
        return future

    def _run(self, pull: Pull, on_success: OnSuccess | None) -> None:
        try:
            stats = pull.run()
        except DeadlineError:
            if not pull.backlog.has_timed_out:
                pull.backlog.has_timed_out = True
                self._backlogs.pop(pull.ticket.boot, None)  # later pulls try afresh
            raise
        finally:
            self._unrenewed.pop(pull, None)
        if pull.leased and stats and all(self._store.is_confirmed_by(read.source) for read in stats):
            if len(self._peers) >= _PEERS_KEPT:
                self._peers.clear()
            self._peers[_peer_of(pull.ticket)] = pull.leased.stores, stats[0].source
        if on_success:
            on_success(stats)

    def _renew_slow_pulls(self) -> None:
        """Renews the leases of prepared pulls that have lasted a tick. Quicker ones cost no message."""
        for pull, is_slow in self._unrenewed.copy().items():
            if is_slow:
                self._unrenewed.pop(pull, None)
                pull.keep_renewed()
            else:
                self._unrenewed[pull] = True

    def _close(self) -> None:
        """Ends our leases, claims and reads. The memory goes last, once no thread can touch it."""
        self.lease_server.close()
        for pull in self._unrenewed.copy():  # their claims were made at a store, unknown to the client
            pull.give_up()
        self._lease_client.abandon_all()
        self._store.interrupt()
        for part in (self.endpoint, self._pulls, self._reads, self._store):
            part.close()
        self._unrenewed.clear()


def _peer_of(ticket: Ticket) -> tuple[str, int, str]:
    return ticket.host, ticket.port, ticket.boot
