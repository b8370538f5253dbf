"""What has gone wrong lately, for the log and for `health`."""

import logging
import time
from functools import lru_cache

log = logging.getLogger(__name__)

_REMEMBERED_S = 30.0


class Problems:
    """The latest problem of each subject, such as sending or one host. Any thread may use it."""

    def __init__(self) -> None:
        self._latest: dict[object, tuple[str, float]] = {}

    def note(self, subject: object, message: str, level: int = logging.WARNING) -> None:
        self._latest[subject] = message, time.monotonic()
        _log_once(level, message)

    def clear(self, subject: object) -> None:
        self._latest.pop(subject, None)

    def recent(self) -> list[str]:
        since = time.monotonic() - _REMEMBERED_S
        return [message for message, noted_at in self._latest.copy().values() if noted_at > since]


@lru_cache(maxsize=1024)
def _log_once(level: int, message: str) -> None:
    """Logs each distinct message once, because Omni polls a thousand times a second."""
    log.log(level, "%s", message)
