"""Finding out that descriptors, threads or memory are short, and reporting that as a CapacityError."""

import errno
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from ascend_kv.errors import CapacityError, KVError

_DESCRIPTORS = "descriptors; raise `ulimit -n`"
_BY_ERRNO = {errno.EMFILE: _DESCRIPTORS, errno.ENFILE: _DESCRIPTORS, errno.ENOMEM: "memory"}
# Python and torch raise a plain RuntimeError for these.
_BY_PHRASE = {"start new thread": "threads", "allocate memory": "memory", "out of memory": "memory"}


def translated(error: Exception) -> Exception:
    """Returns a CapacityError if `error` means that a resource ran out, and otherwise `error` itself."""
    if isinstance(error, KVError):
        return error
    if isinstance(error, RuntimeError):
        lacking = next((name for phrase, name in _BY_PHRASE.items() if phrase in str(error)), None)
    else:
        lacking = "memory" if isinstance(error, MemoryError) else _BY_ERRNO.get(getattr(error, "errno", 0))
    return CapacityError(f"this process is out of {lacking} ({error})") if lacking else error


@contextmanager
def capacity_errors() -> Iterator[None]:
    """Raises a CapacityError in place of any error that means that a resource ran out."""
    try:
        yield
    except Exception as error:
        if isinstance(translated(error), CapacityError):
            raise translated(error) from None
        raise


def require_addressable(size: int) -> None:
    """Refuses a size that an allocator could not even be asked for."""
    if size > sys.maxsize:
        raise CapacityError(f"a size of {size} is over the limit of {sys.maxsize}")


def has_descriptors(count: int) -> bool:
    """Whether that many more can be opened. It opens none, because another thread may need the last."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    unused = filter(_is_unused, reversed(range(limit)))
    return len(list(islice(unused, count))) == count


def require_descriptors(count: int) -> None:
    if not has_descriptors(count):
        raise CapacityError(f"this process is out of {_DESCRIPTORS}")


def require_threads(count: int) -> None:
    """Raises unless that many more threads can run at once."""
    may_end, started = threading.Event(), []
    try:
        with capacity_errors():
            for _ in range(count):
                thread = threading.Thread(target=may_end.wait, name="ascend_kv-probe", daemon=True)
                thread.start()
                started.append(thread)
    finally:
        may_end.set()
        for thread in started:
            thread.join()
            while Path(f"/proc/self/task/{thread.native_id}").exists():  # it counts until it is reaped
                time.sleep(1e-4)


def _is_unused(descriptor: int) -> bool:
    try:
        os.get_inheritable(descriptor)
    except OSError:
        return True
    return False
