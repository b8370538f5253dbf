"""A consumer's place among the tensors that a pool producer sends in order."""

from bisect import bisect_left

import torch

from ascend_kv.core import gaps
from ascend_kv.errors import ProtocolError
from ascend_kv.pipe.pool.remote import RemoteRows
from ascend_kv.pipe.pool.rows import HAS_PROGRESS, MISSING, PROGRESS, Header, Progress, fifo_name
from ascend_kv.transports.datadist.library import StatusError

_NO_PROGRESS = Progress(boot="")  # stands for a producer from release 0.1.0


class Cursor:
    """Takes a producer's tensors in order, and raises GapError once for each gap.

    It reads the producer's progress only after a row was missing or the link was lost.
    """

    def __init__(self, rows: RemoteRows) -> None:
        self._rows = rows
        self._boot: str | None = None
        self._checked_at: int | None = None  # `links_lost` when the progress was read, or None to read it
        self._has_joined = False
        self._can_count = True  # whether the next gap starts at `_next`, and not somewhere before it
        self._sent = 0  # at least so many
        self._next = 0
        # What has been pulled of the next tensor is kept, because each pull consumes its row.
        self._header: Header | None = None
        self._data: torch.Tensor | None = None
        self._is_lost = False  # the next tensor was sent, but one of its rows is gone

    def take(self) -> torch.Tensor | None:
        """Takes the next tensor. After a StatusError, call it again."""
        try:
            # A restarted producer uses the same names, so each link is checked before it is trusted.
            with self._rows.same_link:
                if self._checked_at != self._rows.links_lost:
                    self._catch_up()
                tensor = self._pull_next()
        except StatusError as error:
            if error.name == MISSING:
                self._is_lost |= self._checked_at is not None and self._next < self._sent
                self._checked_at = None
            raise
        self._move_to(self._next + 1)
        self._can_count = True
        return tensor

    def _move_to(self, position: int) -> None:
        self._next, self._header, self._data, self._is_lost = position, None, None, False

    def _pull_next(self) -> torch.Tensor | None:
        name = fifo_name(self._next)
        if self._header is None:
            self._rows.pull(f"ready {name}", keep=False, consume=False)
            self._sent = max(self._sent, self._next + 1)
            self._header = self._rows.take_header(name)
        if self._data is None:
            self._data = self._rows.take_data(self._header)
        # `ready` stays until now, so that if we die in mid-pull our successor finds it and reports the gap.
        # It cannot go after the seal, because a producer that is closing waits only for that.
        self._rows.discard(f"ready {name}")
        self._rows.take_seal(self._header)
        return self._header.meta.open(self._data)

    def _catch_up(self) -> None:
        self._checked_at = None
        progress = self._read_progress()
        if not self._has_joined:
            self._join(progress)
        self._sent = max(self._sent, progress.sent)
        if (end := max(progress.expired, self._next + self._is_lost)) > self._next:
            for position in range(max(self._next, progress.forgotten), end):
                for row in ("ready", "header"):
                    self._rows.discard(f"{row} {fifo_name(position)}")
            lost, self._can_count = end - self._next if self._can_count else None, True
            self._move_to(end)
            raise gaps.missed(lost)
        self._checked_at = self._rows.links_lost

    def _join(self, progress: Progress) -> None:
        """Goes to the first tensor that no earlier consumer has received or reported as lost."""
        position = bisect_left(range(progress.sent), True, lo=progress.forgotten, key=self._is_ready)
        if not self._is_ready(position):
            raise StatusError(MISSING)
        self._move_to(position)
        self._has_joined = True
        self._can_count = position == 0 or position >= progress.expired  # tombstones may be gone

    def _is_ready(self, position: int) -> bool:
        return self._rows.has(f"ready {fifo_name(position)}")

    def _read_progress(self) -> Progress:
        """Reads the producer's progress, and raises GapError if it is not the producer that we knew."""
        # Asked first: a producer that has sent a tensor and only then shows no progress will never have any.
        has_first = not self._boot and self._is_ready(0)
        try:
            progress = Progress.from_row(self._rows.pull(PROGRESS, consume=False), PROGRESS)
        except (StatusError, ProtocolError) as error:
            if isinstance(error, StatusError) and error.name != MISSING:
                raise
            if self._rows.has(HAS_PROGRESS) or (self._boot is None and not has_first):
                raise StatusError(MISSING) from error
            progress = _NO_PROGRESS
        known, self._boot = self._boot, progress.boot
        # With no boot id, only a second tensor 0 shows a restart.
        if known is not None and (known != progress.boot or (has_first and self._next > 0)):
            self._boot = progress.boot or None
            self._has_joined, self._can_count, self._sent = True, True, 0
            self._move_to(0)
            raise gaps.restarted()
        return progress
