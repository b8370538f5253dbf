"""Splits a single tensor into a description and a run of bytes, and puts it together again."""

import math

import torch
from msgspec import Struct

from ascend_kv.base.resources import capacity_errors
from ascend_kv.errors import LayoutError
from ascend_kv.memory import npu
from ascend_kv.memory.layout import Natural
from ascend_kv.memory.storage import retain
from ascend_kv.memory.tensors import dtype_name, require_plain

_ALIGNMENT = 64


class TensorMeta(Struct, frozen=True):
    """The dtype and shape of a tensor that is sent. One with no dtype stands for None."""

    dtype_name: str | None = None
    shape: tuple[Natural, ...] = ()
    from_npu: bool = False

    @property
    def dtype(self) -> torch.dtype:
        dtype = vars(torch).get(self.dtype_name or "int8")
        if not isinstance(dtype, torch.dtype):
            raise LayoutError(f"the peer sent the dtype {self.dtype_name!r:.40}, which our torch lacks")
        return dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype_name else 0

    def open(self, data: torch.Tensor) -> torch.Tensor | None:
        """Makes the tensor from its bytes: on an NPU if it came from one and this host has one."""
        if self.dtype_name is None:
            return None
        if not self.from_npu:
            data = data.cpu()
        elif not npu.is_npu_tensor(data) and npu.available():
            data = npu.Device().upload(data)
        return self.view(data)

    def view(self, data: torch.Tensor) -> torch.Tensor:
        """Makes the tensor from its bytes, wherever they are."""
        if self.size == 0:
            return torch.empty(self.shape, dtype=self.dtype, device=data.device)
        return data.view(self.dtype).view(self.shape)


@capacity_errors()
def wrap(tensor: torch.Tensor | None, name: str = "the tensor") -> tuple[TensorMeta, torch.Tensor]:
    """A tensor's description and its bytes in order, which may still be the tensor's own memory."""
    if tensor is None:
        return TensorMeta(), torch.empty(0, dtype=torch.int8)
    dense = retain(require_plain(tensor, name).resolve_conj().resolve_neg().contiguous())
    meta = TensorMeta(dtype_name(dense.dtype), tuple(dense.shape), npu.is_npu_tensor(dense))
    return meta, dense.as_strided((dense.numel(),), (1,)).view(torch.int8)


def aligned(offset: int) -> int:
    """Rounds a byte offset up to one at which a tensor may start."""
    return offset + -offset % _ALIGNMENT
