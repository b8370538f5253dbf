"""One pull: its claim, its reads, and the check after them."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.core.store import PreparedRead, ReadStats, RemoteStore, Store
from ascend_kv.errors import ClosedError, DeadlineError, KVError, LeaseError, PeerError
from ascend_kv.leases.client import ActiveClaim, LeaseClient, LeasedBlocks
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory import _native
from ascend_kv.memory.plan import Plan
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import Claimant, Transfer

T = TypeVar("T")

_NATIVE_WAIT_S = 1.0


class Read(NamedTuple):
    """The part of a pull that comes from one store."""

    source: RemoteStore
    plan: Plan
    into: Memory | None = None  # by default, the agent's caches


Planner = Callable[[LeasedBlocks], Sequence[Read]]
"""Says what to read from a lease. It may run on the caller's thread, and then again on the pull's."""


class Backlog:
    """Shared by the pulls that are queued for one peer, so that they share one timeout if it freezes."""

    has_timed_out = False


class Reader(NamedTuple):
    """What one agent's pulls share."""

    store: Store
    lease_client: LeaseClient
    reads: KeyedExecutor


class PullFuture(Future[None]):
    """A future whose first waiter wakes only once the worker has given up the GIL.

    Woken before that, it would lose a turn of 5 ms if a third thread were busy.
    """

    settled: _native.Semaphore | None = None

    def add_done_callback(self, fn: Callable[["Future[None]"], object]) -> None:
        self.settled = None  # the waiter would wait for the callback too
        super().add_done_callback(fn)

    def result(self, timeout: float | None = None) -> None:
        settled, self.settled = self.settled, None
        if settled and timeout != 0 and not self.done():
            began_at = time.monotonic()
            settled.wait(min(timeout or _NATIVE_WAIT_S, _NATIVE_WAIT_S))
            timeout = timeout and max(began_at + timeout - time.monotonic(), 0)
        super().result(timeout)


class Pull:
    """Reads from a lease, and succeeds only if the lease has outlasted the read.

    If it was prepared, the stores make the claim and the check, and no Python runs until they have.
    Otherwise, and whenever a store refuses, it asks the lease server, which knows why leases end.
    """

    def __init__(
        self, reader: Reader, ticket: Ticket, planner: Planner, backlog: Backlog, leased: LeasedBlocks | None
    ) -> None:
        """`leased` is given if another process holds the claim.

        Call it on the caller's thread, whose queued device work may still touch the destination.
        """
        self.ticket = ticket
        self.backlog = backlog
        self.leased = leased
        self._store, self._client, self._reads = reader
        self._planner = planner
        self._fence = reader.store.caches.fence()
        self._holder = None if leased else self._client.new_holder(ticket)
        self._prepared: list[PreparedRead] = []
        self._lock = threading.Lock()
        self._claim: Future[ActiveClaim] | None = None
        self._is_renewed = self._is_over = False

    def prepare(self, leased: LeasedBlocks) -> list[Transfer]:
        """Plans the reads now, and returns their transfers if the stores can confirm them all."""
        claimant = Claimant(self._holder, self._client.name, len(leased.groups[0])) if self._holder else None
        with suppress(KVError):  # it comes up again in `run`
            prepared = [self._store.prepare(*read, claimant=claimant) for read in self._planner(leased)]
            if all(prepared):
                self._prepared = list(filter(None, prepared))
        return [read.transfer for read in self._prepared]

    def claim(self) -> "Future[ActiveClaim]":
        """Claims at the lease server, unless that has been done."""
        self._claim = self._claim or self._client.claim(self.ticket, holder=self._holder)
        return self._claim

    def keep_renewed(self) -> None:
        """Has the lease held and renewed, for a prepared pull that waits its turn or takes long."""
        with self._lock:
            if self._holder and not self._is_over:
                self._is_renewed = True
                self._client.hold(self.ticket, self._holder)

    def give_up(self) -> None:
        """Leaves the ticket good for another try. It is for a pull that will not run to its end."""
        self._end()
        if self._claim:
            self._claim.add_done_callback(self._abandon_if_claimed)
        elif self._holder:
            self._abandon()

    def run(self) -> list[ReadStats]:
        try:
            if not self._run_prepared():
                stats = self._read()
                self._check_lease()
                return stats
            return [read.stats() for read in self._prepared]
        finally:
            self._end()

    @property
    def _has_read(self) -> bool:
        return bool(self._prepared) and all(read.transfer.has_read for read in self._prepared)

    def _run_prepared(self) -> bool:
        """Returns whether the prepared reads have brought all bytes, and the lease was confirmed."""
        if not self._prepared:
            return False
        try:
            if not self._has_read:
                self._require_no_timeout()
                for read in self._prepared:
                    read.into.require_in_place()
            self._all([(read.source.boot, read.finish) for read in self._prepared], is_done=self._has_read)
        except (DeadlineError, ClosedError):
            if self._holder:
                self._abandon()
                self._reuse_holder()
            raise
        except KVError:
            if not self._has_read:
                return False
            # Reading again would be wrong: a release that went unanswered may have ended the lease.
            self._check_lease()
        return True

    def _read(self) -> list[ReadStats]:
        leased = self.leased = self.leased or self._await_claim()
        try:
            self._require_no_timeout()
            reads = self._planner(leased)
            if self._fence:
                self._fence()
            return self._all(
                [(read.source.metadata.boot, partial(self._store.read, *read)) for read in reads]
            )
        except Exception as error:
            # A store just stops serving when the lease ends.
            answer = self._abandon()
            if not isinstance(error, DeadlineError) and isinstance(cause := answer.exception(), LeaseError):
                raise cause from error
            raise

    def _require_no_timeout(self) -> None:
        if self.backlog.has_timed_out:
            raise DeadlineError(f"timed out: the peer at {self.ticket.address} froze while this was queued")

    def _all(self, reads: Sequence[tuple[str, Callable[[], T]]], *, is_done: bool = False) -> list[T]:
        """Reads from all stores at once. It returns or raises only when no more bytes can land."""
        here, others = len(reads) if is_done else 1, []
        try:
            for boot, read in reads[here:]:
                others.append(self._reads.submit(boot, read))
            return [read() for _, read in reads[:here]] + [other.result() for other in others]
        finally:
            for other in others:
                other.exception()

    def _check_lease(self) -> None:
        """The check after the read: raises unless the lease is still live, and so was live throughout."""
        client, holder = self._client, self._holder
        (client.release(self.ticket, holder) if holder else client.confirm(self.ticket)).result()

    def _abandon(self) -> "Future[None]":
        """Ends our claim, if it is ours. The answer says whether the lease is still live."""
        self._end()  # first, or a renewal could claim again
        client, holder = self._client, self._holder
        return client.abandon(self.ticket, holder) if holder else client.confirm(self.ticket)

    def _await_claim(self) -> LeasedBlocks:
        if self.claim().exception():
            self._abandon_if_claimed(self.claim())
        return self.claim().result().leased

    def _end(self) -> None:
        with self._lock:
            self._is_over = True
        if self._holder and self._is_renewed:
            self._client.stop_renewing(self.ticket, self._holder)

    def _abandon_if_claimed(self, claim: "Future[ActiveClaim]") -> None:
        if not (error := claim.exception()):
            self._client.abandon(*claim.result().hold)
        elif isinstance(error, PeerError | DeadlineError):
            self._reuse_holder()

    def _reuse_holder(self) -> None:
        if self._holder and not self._has_read:
            self._client.reuse_holder(self.ticket, self._holder)
