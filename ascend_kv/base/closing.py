"""Closing things exactly once."""

import atexit
import os
import threading
from collections.abc import Callable

from ascend_kv.errors import ClosedError


class Closer:
    """Calls `close` the first time that it is called itself, or else when the interpreter exits."""

    def __init__(self, close: Callable[[], object]) -> None:
        self._close = close
        self._pid = os.getpid()
        self._first = threading.Lock()
        atexit.register(self)

    @property
    def was_called(self) -> bool:
        return self._first.locked()

    def require_open(self) -> None:
        if os.getpid() != self._pid:
            raise ClosedError("this process was forked after this side was opened; open another here")
        if self.was_called:
            raise ClosedError("this side has been closed")

    def __call__(self) -> None:
        # A forked child has none of the threads, and the sockets are still its parent's.
        if os.getpid() == self._pid and self._first.acquire(blocking=False):
            atexit.unregister(self)
            self._close()
