"""Closing things exactly once."""

import atexit
import os
import threading
from collections.abc import Callable

from ascend_kv.errors import ClosedError


class Closer:
    """Calls `close` the first time that it is called itself, or else when the interpreter exits.

    Later calls wait for the first to finish.
    """

    def __init__(self, close: Callable[[], object]) -> None:
        self._close = close
        self._pid = os.getpid()
        self._closing = threading.RLock()
        self.was_called = False
        atexit.register(self)

    def require_open(self) -> None:
        if os.getpid() != self._pid:
            raise ClosedError("this process was forked after this side was opened; open another here")
        if self.was_called:
            raise ClosedError("this side has been closed")

    def __call__(self) -> None:
        # Closing waits for our own threads, so a callback that runs on one cannot wait for closing.
        may_wait = not threading.current_thread().name.startswith("ascend_kv-")
        # A forked child has none of the threads, and the sockets are still its parent's.
        if os.getpid() != self._pid or not self._closing.acquire(blocking=may_wait):
            return
        try:
            if not self.was_called:
                self.was_called = True
                atexit.unregister(self)
                self._close()
        finally:
            self._closing.release()
