"""A monotonic clock that can skip ahead, so that a child process need not wait for its deadlines."""

import time

from ascend_kv.leases.table import LeaseTable

_real = time.monotonic
_skipped = 0.0


def install():
    """Replaces this process's clock. Call it before building whatever reads the time."""
    time.monotonic = _now
    LeaseTable.__init__.__defaults__ = (_now,)


def skip(seconds):
    global _skipped
    _skipped += seconds


def _now():
    return _real() + _skipped
