"""The rules by which a lease ends: a state machine with no thread, lock or socket, on a given clock."""

import heapq
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, Literal, TypeVar

from ascend_kv.errors import CapacityError, LeaseError

T = TypeVar("T")
Ending = Literal["released", "expired", "revoked"]

MAX_LEASES = 1 << 18
MAX_HOLDERS = 1024
_ENDINGS_KEPT = 1 << 13
_CAUSES: dict[Ending, str] = {
    "released": "the ticket is spent: its lease was already released",
    "expired": "the lease expired",
    "revoked": "the lease was revoked by its owner",
}


@dataclass(slots=True)
class _Lease(Generic[T]):
    """One live lease: its holders, and its deadlines."""

    value: T
    unclaimed_until: float
    at_the_latest: float
    outlives_claims: bool
    holders: dict[str, float] = field(default_factory=dict)  # each with the time at which it lapses
    releasers: tuple[str, ...] = ()

    @property
    def deadline(self) -> float:
        if not self.holders:
            return self.unclaimed_until
        held_until = min(max(self.holders.values()), self.at_the_latest)
        return max(held_until, self.unclaimed_until) if self.outlives_claims else held_until


class LeaseTable(Generic[T]):
    """The live leases, each with a value of the caller's.

    A lease ends exactly once and never comes back, so one that is live now has been live all along.
    """

    def __init__(
        self,
        term_s: float,
        cap_s: float,
        on_end: Callable[[T, Ending], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._term_s = term_s
        self._cap_s = cap_s
        self._on_end = on_end
        self._clock = clock
        self._live: dict[str, _Lease[T]] = {}
        self._due: list[tuple[float, str]] = []  # a heap; no lease's deadline is before all of its entries
        self._ended: OrderedDict[str, tuple[Ending, tuple[str, ...]]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._live)

    def open(self, lease_id: str, value: T, first_term_s: float, outlives_claims: bool = False) -> None:
        """Opens a lease. If it `outlives_claims`, it lasts its first term even if a claim lapses."""
        if len(self._live) >= MAX_LEASES:
            raise CapacityError(f"{MAX_LEASES} leases are live, which is the limit")
        now = self._clock()
        at_the_latest = now + max(self._cap_s, first_term_s)
        lease = self._live[lease_id] = _Lease(value, now + first_term_s, at_the_latest, outlives_claims)
        self._schedule(lease_id, lease)

    def confirm(self, lease_id: str) -> T:
        """Returns a live lease's value. Raises LeaseError, with the cause, if it has ended."""
        return self._require(lease_id).value

    def holders(self, lease_id: str) -> set[str]:
        return set(self._require(lease_id).holders)

    def oldest(self, count: int) -> list[tuple[T, float, set[str]]]:
        """The oldest live leases' values, each with the seconds that it has left and its holders."""
        now = self._clock()
        found = filter(None, map(self._find, list(islice(self._live, count))))
        return [(lease.value, lease.deadline - now, set(lease.holders)) for lease in found]

    def claim(self, lease_id: str, holder: str) -> None:
        lease = self._require(lease_id)
        if holder not in lease.holders and len(lease.holders) + len(lease.releasers) >= MAX_HOLDERS:
            raise CapacityError(f"the lease has had {MAX_HOLDERS} holders, which is the limit")
        if holder not in lease.releasers:  # else a late copy of an old claim
            lease.holders[holder] = self._clock() + self._term_s
            self._schedule(lease_id, lease)

    def renew(self, lease_id: str, holder: str) -> bool:
        """Gives `holder` another term. Returns whether it still held the lease."""
        lease = self._find(lease_id)
        if lease is None or holder not in lease.holders:
            return False
        lease.holders[holder] = self._clock() + self._term_s
        return True

    def release(self, lease_id: str, holder: str) -> None:
        """Lets go for good; the lease ends with its last holder.

        It raises unless the lease was live when `holder` first asked, so a repeated request gets the same
        answer.
        """
        if lease_id in self._ended and holder in self._ended[lease_id][1]:
            return
        lease = self._require(lease_id)
        if holder in lease.holders:
            lease.releasers += (holder,)
            self._let_go(lease_id, lease, holder)
        elif lease.outlives_claims and holder not in lease.releasers:
            raise LeaseError("the claim has lapsed, so the lease may go to another reader")

    def abandon(self, lease_id: str, holder: str) -> None:
        """Lets go as if `holder` had never claimed, but leaves at least a term to try the ticket again.

        A lease that outlives claims keeps the end of its first term instead.
        """
        lease = self._require(lease_id)
        # Tensors sent in order must expire in order, or their gap would be reported in the wrong place.
        if holder in lease.holders and not lease.outlives_claims:
            another_term = min(self._clock() + self._term_s, lease.at_the_latest)
            lease.unclaimed_until = max(lease.unclaimed_until, another_term)
        self._let_go(lease_id, lease, holder)

    def discard(self, lease_id: str) -> None:
        """Ends a lease that nobody holds."""
        lease = self._find(lease_id)
        if lease and not lease.holders:
            self._end(lease_id, "released")

    def revoke(self, lease_id: str) -> None:
        if self._find(lease_id):
            self._end(lease_id, "revoked")

    def revoke_all(self) -> None:
        for lease_id in list(self._live):
            self.revoke(lease_id)

    def expire(self) -> None:
        now = self._clock()
        while self._due and self._due[0][0] <= now:
            _, lease_id = heapq.heappop(self._due)
            if lease := self._find(lease_id):
                heapq.heappush(self._due, (lease.deadline, lease_id))

    def _let_go(self, lease_id: str, lease: _Lease[T], holder: str) -> None:
        lease.holders.pop(holder, None)
        if lease.releasers and not lease.holders:
            self._end(lease_id, "released")
        else:
            self._schedule(lease_id, lease)

    def _schedule(self, lease_id: str, lease: _Lease[T]) -> None:
        heapq.heappush(self._due, (lease.deadline, lease_id))
        # Entries of ended leases would otherwise stay for a whole term.
        if len(self._due) > 4 * len(self._live) + 1024:
            self._due = sorted((live.deadline, live_id) for live_id, live in self._live.items())

    def _find(self, lease_id: str) -> _Lease[T] | None:
        """Returns the lease if it is live. It reads the clock, so that no answer waits for `expire`."""
        lease = self._live.get(lease_id)
        if lease is None:
            return None
        now = self._clock()
        if lease.deadline <= now:
            self._end(lease_id, "expired")
            return None
        if lease.outlives_claims or len(lease.holders) > 1:  # else the holder lapses with its lease
            lease.holders = {holder: until for holder, until in lease.holders.items() if until > now}
        return lease

    def _require(self, lease_id: str) -> _Lease[T]:
        if lease := self._find(lease_id):
            return lease
        if lease_id in self._ended:
            raise LeaseError(_CAUSES[self._ended[lease_id][0]])
        raise LeaseError("unknown lease: the ticket is forged, or its lease ended long ago")

    def _end(self, lease_id: str, ending: Ending) -> None:
        lease = self._live.pop(lease_id)
        self._ended[lease_id] = ending, lease.releasers
        if len(self._ended) > _ENDINGS_KEPT:
            self._ended.popitem(last=False)
        self._on_end(lease.value, ending)
