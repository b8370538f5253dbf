"""The live leases, with their owner's values and clock. csrc/lease_table.h has the rules that end them."""

import time
from collections.abc import Callable
from itertools import islice
from typing import Generic, Literal, TypeVar, cast

from ascend_kv.errors import CapacityError
from ascend_kv.memory import _native

T = TypeVar("T")
R = TypeVar("R")
Ending = Literal["released", "expired", "revoked"]

MAX_LEASES = 1 << 18


class LeaseTable(Generic[T]):
    """The live leases, each with a value of the caller's. It is not thread-safe.

    A store's native threads claim and release in `native` too. `on_end` hears of those endings in the next
    call here.
    """

    def __init__(
        self,
        term_s: float,
        cap_s: float,
        on_end: Callable[[T, Ending], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.native = _native.LeaseTable(term_s, cap_s)
        self._on_end = on_end
        self._clock = clock
        self._values: dict[str, T] = {}

    def __len__(self) -> int:
        return len(self._values)

    def open(
        self,
        lease_id: str,
        value: T,
        first_term_s: float,
        outlives_claims: bool = False,
        exclusive: bool = False,
    ) -> None:
        if len(self._values) >= MAX_LEASES:
            raise CapacityError(f"{MAX_LEASES} leases are live, which is the limit")
        self._values[lease_id] = value
        self.native.open(lease_id, first_term_s, outlives_claims, exclusive, self._clock())

    def is_live(self, lease_id: str) -> bool:
        return self._call(self.native.is_live, lease_id)

    def watch(self, lease_id: str) -> bool:
        """Has a store report the lease's release at once. Returns whether it is live."""
        return self._call(self.native.watch, lease_id)

    def confirm(self, lease_id: str) -> T:
        """Returns a live lease's value. Raises LeaseError, with the cause, if it has ended."""
        value = self._values.get(lease_id)  # first, because a store may release it at any moment
        self._call(self.native.confirm, lease_id)
        return cast("T", value)

    def holders(self, lease_id: str) -> "dict[str, _native.Holder]":
        return self._call(self.native.holders, lease_id)

    def seconds_left(self, lease_id: str) -> float:
        return self._call(self.native.deadline, lease_id) - self._clock()

    def oldest(self, count: int) -> list[T]:
        return list(islice(self._values.values(), count))

    def claim(self, lease_id: str, holder: str, name: str = "") -> None:
        self._call(self.native.claim, lease_id, holder, name)

    def renew(self, lease_id: str, holder: str) -> bool:
        return self._call(self.native.renew, lease_id, holder)

    def release(self, lease_id: str, holder: str) -> None:
        self._call(self.native.release, lease_id, holder)

    def abandon(self, lease_id: str, holder: str) -> None:
        self._call(self.native.abandon, lease_id, holder)

    def discard(self, lease_id: str) -> None:
        self._call(self.native.discard, lease_id)

    def revoke(self, lease_id: str) -> None:
        self._call(self.native.revoke, lease_id)

    def revoke_all(self) -> None:
        for lease_id in list(self._values):
            self.revoke(lease_id)

    def expire(self) -> None:
        self._call(self.native.expire)

    def _call(self, method: Callable[..., R], *args: str) -> R:
        try:
            return method(*args, self._clock())
        finally:
            for lease_id, ending in self.native.take_endings():
                self._on_end(self._values.pop(lease_id), ending)
