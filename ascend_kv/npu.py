"""Every call into torch_npu and torchair. Importing this module loads neither."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, cast

import torch

from ascend_kv.errors import ConfigError

Fence = Callable[[], None]
"""Blocks the calling thread until some device work has landed."""


def holds(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is in NPU memory."""
    return bool(getattr(tensor, "is_npu", False))


def available() -> bool:
    try:
        return bool(_torch_npu().npu.is_available())
    except ConfigError:
        return False


class Device:
    """One NPU, by this process's own index."""

    def __init__(self, index: int | None = None) -> None:
        self._npu = _torch_npu().npu
        self.index: int = self._npu.current_device() if index is None else index
        self._side_stream: Any = None

    def select(self) -> None:
        """The current device is per thread, and a new thread starts on device 0."""
        self._npu.set_device(self.index)

    def empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.int8, device=self.upload(torch.empty(0)).device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        self.select()
        return cast(torch.Tensor, cast(Any, tensor).npu())

    def fence(self) -> Fence:
        """Marks the work that this thread has queued so far."""
        self.select()
        event = self._npu.Event()
        event.record(self._npu.current_stream())

        # LLMDataDist has streams of its own, so only a wait on the host orders anything for it.
        def wait() -> None:
            self.select()
            event.synchronize()

        return wait

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Queues work on a stream of our own, so that it waits for none of the model's."""
        self.select()
        self._side_stream = self._side_stream or self._npu.Stream()
        with self._npu.stream(self._side_stream):
            yield


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8).pin_memory()


def _torch_npu() -> ModuleType:
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"cannot import torch_npu ({error}); install CANN and `pip install 'ascend-kv[npu]'`"
        ) from None
