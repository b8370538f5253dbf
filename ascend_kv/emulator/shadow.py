"""Shadow copies of device memory, which show peers its contents as of the last synchronisation.

A torch operation on an NPU is only queued when it returns, and the engine does not wait for torch's streams.
On the host the operation has already run, so peers read a copy that is updated only on synchronisation.
"""

import ctypes
import mmap
import os
import threading
from contextlib import suppress

from .errors import forbid
from .pages import PAGE, WriteTracker, is_mapped

JUNK = 0xA5
_CHUNK = 1 << 18

# Only the emulator's own torch_npu reports synchronisations. With any other, peers read live memory.
sees_synchronisations = False
active_device: "Device | None" = None

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def reserve(size: int) -> tuple[mmap.mmap, int]:
    """Map zeroed memory that takes no space until it is written. Return the mapping and its address."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping, address_of(mapping)


def address_of(buffer: mmap.mmap | bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class Shadow:
    """One range of device memory, and the copy of it that peers read.

    Readers take no lock. A refresh gives bytes that nobody changed the values they already have, so it
    cannot disturb a peer that reads a finished part while another part is being written.
    """

    def __init__(self, address: int, size: int, tracker: WriteTracker) -> None:
        self.address, self.size = address, size
        self._check_mapped()
        self._lock = threading.RLock()
        self._closed = False
        self.is_remapped = False  # new pages lie at its address, and peers still read the old ones
        self._copy, self._copy_address = reserve(size)
        # A neighbour may share the first and last page, and its scan would hide our writes to them.
        self._first_page = min(address + -address % PAGE, address + size)
        self._pages_end = max((address + size) // PAGE * PAGE, self._first_page)
        self._tracker = tracker
        tracker.watch(self._first_page, self._pages_end)
        self._copy_changes(address, address + size)

    def read(self, offset: int, size: int) -> memoryview:
        if not sees_synchronisations:
            return view(self.address + offset, size)
        return memoryview(self._copy)[offset : offset + size]

    def is_settled(self, offset: int, size: int) -> bool:
        """Return whether every write to these bytes has been synchronised."""
        with self._lock:
            self._check_mapped()
            return not sees_synchronisations or not self._differs(offset, size)

    def land(self, offset: int, source: int, size: int) -> None:
        """Write pulled bytes to both the memory and its copy, so that they need no synchronisation."""
        with self._lock:
            ctypes.memmove(self.address + offset, source, size)
            ctypes.memmove(self._copy_address + offset, source, size)

    def spoil(self, offset: int, size: int) -> None:
        """Fill a range with `JUNK`, in both the memory and its copy."""
        with self._lock:
            ctypes.memset(self.address + offset, JUNK, size)
            ctypes.memset(self._copy_address + offset, JUNK, size)

    def spoil_unless_closed(self, offset: int, size: int) -> None:
        """Land a late write. The NIC cannot reach memory that is no longer registered."""
        with self._lock:
            if not self._closed:
                self.spoil(offset, size)

    def refresh(self) -> None:
        """Update the copy with every write since the last refresh."""
        with self._lock:
            if self._closed or self.is_remapped:
                return
            self._check_mapped()
            edges = [(self.address, self._first_page), (self._pages_end, self.address + self.size)]
            for start, stop in edges + self._tracker.take_written(self._first_page, self._pages_end):
                self._copy_changes(start, stop)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._tracker.unwatch(self._first_page, self._pages_end)

    def _copy_changes(self, start: int, stop: int) -> None:
        # Comparing first leaves the copy of untouched memory unallocated.
        for address in range(start, stop, _CHUNK):
            offset, size = address - self.address, min(_CHUNK, stop - address)
            if self._differs(offset, size):
                ctypes.memmove(self._copy_address + offset, address, size)

    def _differs(self, offset: int, size: int) -> bool:
        return bool(_memcmp(self.address + offset, self._copy_address + offset, size))

    def _check_mapped(self) -> None:
        forbid(
            not is_mapped(self.address, self.size),
            f"the {self.size} registered bytes at {self.address:#x} are not all allocated; "
            "keep tensors alive until their cache is unregistered, and register nothing beyond them",
        )


class Device:
    """The shadows of all memory that this process's engine has on its device."""

    def __init__(self, index: int) -> None:
        global active_device
        self.index = index
        self._tracker = WriteTracker()
        self._shadows: set[Shadow] = set()
        # A synchronisation between a shadow's first copy and its listing would pass it by.
        self._adding = threading.Lock()
        active_device = self

    def add(self, address: int, size: int) -> Shadow:
        with self._adding:
            shadow = Shadow(address, size, self._tracker)
            self._shadows.add(shadow)
        return shadow

    def remove(self, shadow: Shadow) -> None:
        self._shadows.discard(shadow)
        shadow.close()

    def refresh(self) -> None:
        with self._adding:
            shadows = self._shadows.copy()
        for shadow in shadows:
            shadow.refresh()

    def remap(self) -> None:
        for shadow in self._shadows.copy():
            shadow.is_remapped = True

    def close(self) -> None:
        _forget_device()
        for shadow in self._shadows.copy():
            self.remove(shadow)
        self._tracker.close()


def remap_memory() -> None:
    """Put new pages under all registered memory, as waking from vLLM's sleep mode does."""
    if active_device:
        active_device.remap()


def _forget_device() -> None:
    global active_device
    active_device = None


# A child's scans would go through the parent's page map, and hide the parent's writes from it.
os.register_at_fork(after_in_child=_forget_device)
