"""Notices when the proxy itself did not run, so that it blames no engine for that time."""

import math
import time

_STALL_S = 1.0
_SETTLE_S = 1.0  # for the timeouts and closed connections that a stall leaves behind


class StallDetector:
    """Watches the gaps between ticks, which should come several times a second."""

    def __init__(self) -> None:
        self._ticked_at = time.monotonic()
        self._woke_at = -math.inf

    def tick(self) -> float:
        """Returns the length of the stall that has just ended, or 0."""
        now = time.monotonic()
        gap, self._ticked_at = now - self._ticked_at, now
        if gap < _STALL_S:
            return 0
        self._woke_at = now
        return gap

    def has_stalled_since(self, moment: float) -> bool:
        # After a stall, an overdue timeout may fire before the next tick.
        return self._woke_at + _SETTLE_S > moment or time.monotonic() - self._ticked_at > _STALL_S
