"""Judges what the readers of a pipe saw, in order, against what its senders numbered."""

from dataclasses import dataclass


@dataclass
class _Interval:
    """What has happened since the last tensor in order."""

    restarts: int = 0  # that were reported
    lost: int = 0  # as reported since the last of those
    is_counted: bool = True
    has_new_reader: bool = False  # which need not know that the sender restarted
    is_excused: bool = False  # a reader that dies in mid-call takes that call's outcome with it


class Ledger:
    """Each method takes one event, and returns its outcome. A sender's `life` counts its restarts."""

    def __init__(self) -> None:
        self._life = self._next = 0
        self._since = _Interval(has_new_reader=True)
        self._keys: set[int] = set()

    def tensor(self, life: int, position: int) -> str:
        since, self._since = self._since, _Interval()
        if (life, position) < (self._life, self._next):
            return "duplicate"
        restarts = life - self._life
        skipped = position - (0 if restarts else self._next)
        self._life, self._next = life, position + 1
        if since.restarts > restarts:
            return "false gap"
        if since.is_excused or (restarts and since.has_new_reader):
            return "right"
        if (restarts and not since.restarts) or (skipped > since.lost and since.is_counted):
            return "silent gap"
        return "false gap" if skipped < since.lost + (not since.is_counted) else "right"

    def keyed(self, number: int) -> str:
        is_new = number not in self._keys
        self._keys.add(number)
        return "right" if is_new else "duplicate"

    def gap(self, lost: int | None) -> str:
        self._since.lost += lost or 0
        self._since.is_counted &= lost is not None
        return "GapError"

    def restart(self) -> str:
        self._since.restarts += 1
        self._since.lost, self._since.is_counted = 0, True
        return "GapError"

    def failure(self, name: str) -> str:
        return name

    def replace_reader(self, *, was_at_rest: bool) -> None:
        self._since.has_new_reader = True
        self._since.is_excused |= not was_at_rest
