"""Asks Linux which pages were written, so that a synchronisation need not read all registered memory.

From 6.7, userfaultfd can write-protect pages and lift the protection by itself on the first write, and
PAGEMAP_SCAN lists the pages so lifted while protecting them again. Neither needs a privilege.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import struct
from contextlib import suppress

PAGE = mmap.PAGESIZE

_USERFAULTFD_SYSCALL = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API_VERSION = 0xAA
_FEATURES = 1 << 13 | 1 << 15  # WP_UNPOPULATED, WP_ASYNC
_MODE_WRITE_PROTECT = 2
_UFFDIO_API = 0xC018AA3F
_UFFDIO_REGISTER = 0xC020AA00
_UFFDIO_UNREGISTER = 0x8010AA01

_PAGEMAP_SCAN = 0xC0606610
_SCAN_FLAGS = 1 | 2  # WP_MATCHING, CHECK_WPASYNC
_PAGE_IS_WRITTEN = 2
_RANGES_PER_SCAN = 512
_SCAN_FIELDS = (
    "size flags start end walk_end vec vec_len max_pages "
    "category_inverted category_mask category_anyof_mask return_mask"
)

_libc = ctypes.CDLL(None)
_libc.msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Scan(ctypes.Structure):
    """The kernel's `struct pm_scan_arg`, the argument of PAGEMAP_SCAN."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in _SCAN_FIELDS.split())


def is_mapped(address: int, size: int) -> bool:
    # Without flags, msync does nothing but fail on a hole.
    return bool(_libc.msync(address - address % PAGE, size + address % PAGE, 0) == 0)


class WriteTracker:
    """Tracks writes to ranges of whole pages. Without kernel support, every page counts as written."""

    def __init__(self) -> None:
        self._faults = self._pagemap = -1
        syscall = _USERFAULTFD_SYSCALL.get(platform.machine())
        if syscall is None:
            return
        self._faults = _libc.syscall(syscall, os.O_CLOEXEC | _USER_MODE_ONLY)
        try:
            fcntl.ioctl(self._faults, _UFFDIO_API, struct.pack("3Q", _API_VERSION, _FEATURES, 0))
            self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        except (OSError, ValueError):
            self.close()

    def watch(self, start: int, stop: int) -> None:
        self._control(_UFFDIO_REGISTER, struct.pack("4Q", start, stop - start, _MODE_WRITE_PROTECT, 0))
        self.take_written(start, stop)

    def unwatch(self, start: int, stop: int) -> None:
        self._control(_UFFDIO_UNREGISTER, struct.pack("2Q", start, stop - start))

    def take_written(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the address ranges that may have been written since the last call."""
        try:
            return self._scan(start, stop)
        except (OSError, ValueError):
            return [(start, stop)]

    def close(self) -> None:
        descriptors, self._faults, self._pagemap = (self._faults, self._pagemap), -1, -1
        for descriptor in descriptors:
            if descriptor >= 0:
                os.close(descriptor)

    def _scan(self, start: int, stop: int) -> list[tuple[int, int]]:
        found = (ctypes.c_uint64 * 3 * _RANGES_PER_SCAN)()  # rows of start, stop and categories
        scan = _Scan(size=ctypes.sizeof(_Scan), flags=_SCAN_FLAGS, start=start, end=stop)
        scan.vec, scan.vec_len = ctypes.addressof(found), _RANGES_PER_SCAN
        scan.category_mask = scan.return_mask = _PAGE_IS_WRITTEN
        written: list[tuple[int, int]] = []
        while scan.start < stop:
            rows = fcntl.ioctl(self._pagemap, _PAGEMAP_SCAN, scan)
            written += [(row[0], row[1]) for row in found[:rows]]
            scan.start = scan.walk_end
        return written

    def _control(self, request: int, argument: bytes) -> None:
        # A range that could not be registered fails its scans, and so is reported whole.
        with suppress(OSError, ValueError):
            fcntl.ioctl(self._faults, request, argument)
