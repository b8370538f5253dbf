"""Statistics, as they are noted in the scheduler and until vLLM collects them."""

from collections import deque
from typing import Any, Literal

Entry = Literal[
    "bytes",
    "queue",
    "link",
    "copy",
    "misses",
    "failures",
    "refused",
    "leases",
    "expired",
    "borrowed",
    "borrows_lost",
]
Entries = dict[str, list[Any]]


class StatsBuffer:
    """Holds measurements until vLLM collects them. Any thread may add to it."""

    def __init__(self) -> None:
        # The bound matters only under a scheduler that never collects.
        self._notes: deque[tuple[Entry, Any]] = deque(maxlen=1 << 16)

    def note(self, entry: Entry, value: float | str) -> None:
        self._notes.append((entry, value))

    def take(self) -> Entries:
        entries: Entries = {}
        while self._notes:
            entry, value = self._notes.popleft()
            entries.setdefault(entry, []).append(value)
        return entries
