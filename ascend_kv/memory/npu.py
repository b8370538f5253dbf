"""Every call into torch_npu and torchair. Importing this module loads neither."""

import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType
from typing import Any, cast

import torch

from ascend_kv.base.resources import capacity_errors, require_addressable
from ascend_kv.errors import ConfigError

Fence = Callable[[], None]
"""Blocks the calling thread until some device work has landed."""

HCCS_ALIGNMENT = 2 << 20
_SCATTER_DTYPES = torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32


def is_npu_tensor(tensor: torch.Tensor) -> bool:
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

    @cached_property
    def name(self) -> str:
        return str(self._npu.get_device_name(self.index))

    def free_bytes(self) -> int:
        return int(self._npu.mem_get_info(self.index)[0])

    def select(self) -> None:
        """Makes this the calling thread's current device. A new thread starts on device 0."""
        self._npu.set_device(self.index)

    @capacity_errors()
    def empty(self, size: int) -> torch.Tensor:
        require_addressable(size)
        return torch.empty(size, dtype=torch.int8, device=self.upload(torch.empty(0)).device)

    @capacity_errors()
    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        self.select()
        return cast(torch.Tensor, cast(Any, tensor).npu())

    def wrap(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Makes a tensor over device memory that it does not own."""
        self.select()
        torchair = importlib.import_module("torchair")  # importing torch_npu has provided it
        return cast(torch.Tensor, torchair.llm_datadist.create_npu_tensors(shape, dtype, [address])[0])

    def fill(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queues a copy by the one operator that is known to work on wrapped memory. See `fillable`."""
        offsets = self.upload(torch.zeros(len(target), dtype=torch.int64))
        _torch_npu().scatter_update_(target, offsets, source, axis=-1)

    def fence(self) -> Fence:
        """Returns a function that waits for the work that this thread has queued so far."""
        self.select()
        event = self._npu.Event()
        event.record(self._npu.current_stream())

        # LLMDataDist has streams of its own, so only a wait on the host orders anything for it.
        def wait() -> None:
            self.select()
            event.synchronize()

        return wait

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Queues work on a stream of our own, so that it waits for none of the model's."""
        self.select()
        self._side_stream = self._side_stream or self._npu.Stream()
        with self._npu.stream(self._side_stream):
            yield


def fillable(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    """A shape and dtype for the same bytes that `Device.fill` takes: the given ones, or else one int8 row."""
    if dtype in _SCATTER_DTYPES and 2 <= len(shape) <= 8:
        return shape, dtype
    return (1, math.prod(shape) * dtype.itemsize), torch.int8


def scatter_rows(target: torch.Tensor, rows: torch.Tensor, source: torch.Tensor) -> None:
    """Queues `target[rows] = source` on the AI Core. For int8, `index_copy_` would run on the AI CPU."""
    if target.dtype == torch.int8:
        _torch_npu().npu_scatter_nd_update_(target, rows.view(-1, 1), source)
    else:
        target.index_copy_(0, rows, source)


def aligned_empty(device: Device, size: int) -> torch.Tensor:
    """Allocates device bytes that start on a 2 MiB boundary, as memory registered for HCCS must."""
    buffer = device.empty(size + HCCS_ALIGNMENT)
    lead = -buffer.data_ptr() % HCCS_ALIGNMENT
    return buffer[lead : lead + size]


@capacity_errors()
def pinned(size: int) -> torch.Tensor:
    require_addressable(size)
    return torch.empty(size, dtype=torch.int8).pin_memory()


def _torch_npu() -> ModuleType:
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"cannot import torch_npu ({error}); install CANN, and the torch-npu that matches it and torch"
        ) from None
