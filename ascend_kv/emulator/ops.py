"""Tensor operations of `torch_npu` and `torchair`, on host tensors."""

import math
from collections.abc import Sequence
from typing import NoReturn

import torch

from . import controls, npu, shadow, streams
from .engine import pool
from .errors import NotEmulatedError, forbid
from .pages import is_mapped

_SCATTER_DTYPES = (torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32)
_WRAPPABLE_DTYPES = (
    *_SCATTER_DTYPES,
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.float64, torch.complex64, torch.complex128),
)


def _to_npu(tensor: torch.Tensor, device: npu.DeviceLike = None, non_blocking: bool = False) -> torch.Tensor:
    streams.check_upload(tensor, non_blocking, on_side_stream=npu.is_on_side_stream())
    with torch._C.DisableTorchFunction():
        return tensor.clone()


def _pin_memory(tensor: torch.Tensor, device: npu.DeviceLike = None) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        return streams.pin(tensor.clone())


TENSOR_MEMBERS = {
    "is_npu": property(lambda tensor: tensor.is_cpu),
    "npu": _to_npu,
    "pin_memory": _pin_memory,
}


def scatter_update_(
    data: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, axis: int
) -> torch.Tensor:
    """Copy `updates[b]` into `data[b]`, starting at `indices[b]` along `axis`."""
    _check_scatter(data, indices, updates, axis)
    _check_memory(data.untyped_storage().data_ptr(), data.untyped_storage().nbytes())
    axis %= data.dim()
    length, room = updates.shape[axis], data.shape[axis]
    for row, start in enumerate(indices.tolist()):
        forbid(
            not 0 <= start <= room - length,
            f"scatter_update_ overruns row {row}: {length} elements at {start} do not fit in {room}",
        )
        data[row].narrow(axis - 1, start, length).copy_(updates[row])
    return data


def _check_scatter(data: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, axis: int) -> None:
    def check(condition: bool, rule: str) -> None:
        if not condition:
            given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in (data, indices, updates))
            raise RuntimeError(f"scatter_update_ needs {rule}; got {given} and axis {axis}")

    rank = data.dim()
    check(data.dtype == updates.dtype and data.dtype in _SCATTER_DTYPES, f"one dtype of {_SCATTER_DTYPES}")
    check(indices.dtype in (torch.int32, torch.int64), "int32 or int64 indices")
    check(2 <= rank <= 8 and updates.dim() == rank, "equal ranks from 2 to 8")
    check(data.numel() > 0 and updates.numel() > 0, "tensors that are not empty")
    check(0 < abs(axis) < rank, "an axis other than the first")
    if indices.dim() == 2:
        raise NotEmulatedError("scatter_update_ with 2-D indices")
    check(indices.shape == updates.shape[:1], "one index for each row of the updates")
    other_dims = [dim for dim in range(rank) if dim != axis % rank]
    check(
        all(data.shape[dim] == updates.shape[dim] for dim in other_dims),
        "shapes that differ only on the axis",
    )


def npu_scatter_nd_update_(data: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
    """Copy `updates[i]` into the row `data[indices[i, 0]]`. It runs on the AI Core, int8 included."""
    if indices.dim() != 2 or indices.shape[1] != 1:
        raise NotEmulatedError("npu_scatter_nd_update_ with indices of another shape than [n, 1]")
    forbid(not data.is_contiguous(), "torch_npu would copy all of a strided tensor out and back")
    controls.count(launches=npu.is_on_side_stream())
    with torch._C.DisableTorchFunction():
        return data.index_copy_(0, indices[:, 0].long(), updates)


def create_npu_tensors(
    shape: Sequence[int], dtype: torch.dtype, addresses: Sequence[int]
) -> list[torch.Tensor]:
    """Return one contiguous tensor over each address. The tensors do not own their memory."""
    for name, values in (("shape", shape), ("addresses", addresses)):
        if not isinstance(values, list | tuple) or not all(isinstance(value, int) for value in values):
            raise TypeError(f"{name} must be a list or tuple of int, not {values!r}")
    if dtype not in _WRAPPABLE_DTYPES:
        raise ValueError(f"create_npu_tensors cannot make {dtype} tensors")
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return [torch.empty(shape, dtype=dtype) for _ in addresses]
    for address in addresses:
        _check_memory(address, size)
    return [torch.frombuffer(shadow.view(address, size), dtype=dtype).view(shape) for address in addresses]


def _check_memory(address: int, size: int) -> None:
    forbid(not is_mapped(address, size), f"the {size} bytes at {address:#x} are not allocated")
    device = pool.device_of(address, size)
    forbid(
        shadow.sees_synchronisations and device not in (None, npu.current_device()),
        f"the cache is on device {device} and this thread is on {npu.current_device()}; call set_device",
    )


def npu_fusion_attention(*args: object, **kwargs: object) -> NoReturn:
    """Always fail. It exists because transformers imports it as soon as it sees an NPU."""
    raise NotEmulatedError("torch_npu.npu_fusion_attention")
