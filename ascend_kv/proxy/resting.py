"""The rest that an instance gets for failing a request which a peer then served."""

import math
import time
from dataclasses import dataclass

_FIRST_REST_S, _LONGEST_REST_S = 1.0, 60.0
_FORGOTTEN_AFTER_S = 60.0
_SUSPECT_S = 1.0  # about how long a retry takes to show whose fault it was


@dataclass
class Rest:
    """One instance's record.

    When a rest is over the instance gets one request as a probe. To serve that ends the rest, and to fail it
    doubles the rest.
    """

    is_on: bool = False
    is_probed: bool = False
    answered_at: float = -math.inf  # its last whole answer
    unanswered: int = 0  # requests since then that it cut short, or kept waiting until their clients left
    unanswered_since: float = 0
    _has_served: bool = False
    _suspect_until: float = 0
    _began_at: float = -math.inf
    _length_s: float = 0

    @property
    def is_suspect(self) -> bool:
        """Whether it has just failed a request, which no peer has yet served or refused."""
        return time.monotonic() < self._suspect_until

    @property
    def is_trusted(self) -> bool:
        """Whether it is known to work, so that a request which it refuses is probably bad."""
        return self._has_served and not (self.is_on or self.is_suspect)

    @property
    def wants_probe(self) -> bool:
        return self.is_on and not self.is_probed and time.monotonic() >= self._began_at + self._length_s

    def suspect(self) -> None:
        self._suspect_until = time.monotonic() + _SUSPECT_S

    def acquit(self) -> None:
        self._suspect_until = 0

    def begin(self, sent_at: float) -> float:
        """Rests it for a failed request. Returns the seconds, or 0 if that was sent before the last rest."""
        if sent_at < self._began_at:
            return 0
        now = time.monotonic()
        is_repeat = self.is_on or now < self._began_at + self._length_s + _FORGOTTEN_AFTER_S
        self._length_s = min(2 * self._length_s, _LONGEST_REST_S) if is_repeat else _FIRST_REST_S
        self.is_on, self._began_at = True, now
        return self._length_s

    def note_answered(self) -> None:
        self.answered_at, self.unanswered = time.monotonic(), 0

    def note_unanswered(self, sent_at: float) -> None:
        if sent_at > self.answered_at:
            self.unanswered_since = self.unanswered_since if self.unanswered else sent_at
            self.unanswered += 1

    def note_served(self, sent_at: float) -> None:
        if sent_at > self._began_at:
            self.is_on, self._has_served = False, True
            self.acquit()
