"""The stand-in for `torch.npu`. Work runs at once on the host, but peers see it only after a synchronise."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from . import controls, shadow, streams

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "device_count",
    "get_device_name",
    "is_available",
    "is_bf16_supported",
    "set_device",
    "stream",
    "synchronize",
]

DeviceLike = int | str | torch.device | None


class _ThreadState(threading.local):
    """One thread's current device, and its current stream on each device."""

    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}
        self.is_on_side_stream = False


_thread = _ThreadState()
_default_streams: dict[int, "Stream"] = {}
_last_selected = 0


def device_count() -> int:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return 8 if visible is None else sum(1 for entry in visible.split(",") if entry.strip())


def is_available() -> bool:
    return device_count() > 0


def is_bf16_supported() -> bool:
    return True


def get_device_name(device_name: DeviceLike = None) -> str:
    _index(device_name)
    return f"{controls.settings.chip} (emulated)"


def current_device() -> int:
    return _thread.device


def set_device(device: DeviceLike) -> None:
    global _last_selected
    _thread.device = _last_selected = _index(device)


def synchronize(device: DeviceLike = None) -> None:
    index = _index(device)
    controls.apply_faults("synchronize")
    controls.count(synchronisations=1)
    memory = shadow.active_device
    if memory is not None and memory.index == index:
        memory.refresh()


class Stream:
    """The stand-in for `torch.npu.Stream`. Synchronising it synchronises the whole device."""

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self.device_index = _index(device)

    def synchronize(self) -> None:
        synchronize(self.device_index)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        """Do nothing: work on the host is already in order, and this shows no writes to peers."""

    def wait_stream(self, stream: "Stream") -> None:
        """Do nothing, for the same reason as `wait_event`."""


class Event:
    """The stand-in for `torch.npu.Event`. The first wait after `record` synchronises the device."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._lock = threading.Lock()
        self._pending_on: Stream | None = None

    def record(self, stream: Stream | None = None) -> None:
        with self._lock:
            self._pending_on = stream or current_stream()

    def synchronize(self) -> None:
        # An event that was never recorded, or has completed before, says nothing about later writes.
        with self._lock:
            if self._pending_on is not None:
                self._pending_on.synchronize()
                self._pending_on = None

    def query(self) -> bool:
        self.synchronize()
        return True


def current_stream(device: DeviceLike = None) -> Stream:
    index = _index(device)
    return _thread.streams.get(index) or _default_streams.setdefault(index, Stream(index))


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    index = stream.device_index
    outer_device, outer_stream = _thread.device, current_stream(index)
    was_on_side_stream = _thread.is_on_side_stream
    _thread.device, _thread.streams[index], _thread.is_on_side_stream = index, stream, True
    try:
        with nullcontext() if was_on_side_stream else streams.SideStream():
            yield
    finally:
        _thread.device, _thread.streams[index] = outer_device, outer_stream
        _thread.is_on_side_stream = was_on_side_stream


def is_on_side_stream() -> bool:
    return _thread.is_on_side_stream


def _index(device: DeviceLike) -> int:
    if device is None or device == "npu":
        return _thread.device
    if isinstance(device, str):
        device = int(device[4:]) if device.startswith("npu:") else torch.device(device)
    if isinstance(device, torch.device):
        if device.index is None:
            # A host tensor's `.device` has no index, so take it to mean the device that the process works on.
            memory = shadow.active_device
            return _last_selected if memory is None else memory.index
        device = device.index
    if not 0 <= device < device_count():
        raise RuntimeError(f"invalid NPU device {device}: {device_count()} are visible")
    return device
