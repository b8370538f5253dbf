"""Tensors as regions of bytes."""

import math
import operator
from collections.abc import Sequence
from functools import cached_property

import torch

from ascend_kv.base.resources import require_addressable
from ascend_kv.errors import LayoutError
from ascend_kv.memory import _native, npu
from ascend_kv.memory.layout import BlockFormat, Layout, Region, native_regions
from ascend_kv.memory.storage import require_storage, retain


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Allocates a CPU tensor in shared memory, like `torch.empty`.

    A reader on this host maps it, or any view of it, which saves one copy.
    """
    sizes = [operator.index(size) for size in (shape if isinstance(shape, Sequence) else [shape])]
    if min(sizes, default=0) < 0:
        raise LayoutError(f"the shape {tuple(sizes)} has a negative size")
    dtype = dtype or torch.get_default_dtype()
    size = math.prod(sizes) * dtype.itemsize
    require_addressable(max(size, *sizes, 0))
    if size == 0:
        return torch.empty(sizes, dtype=dtype)
    return torch.frombuffer(_native.SharedMemory(size), dtype=dtype).view(sizes)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_plain(tensor: object, name: str) -> torch.Tensor:
    """Returns `tensor`, detached. Raises unless it is a dense tensor in CPU or NPU memory."""
    if not isinstance(tensor, torch.Tensor):
        raise LayoutError(f"{name} is a {type(tensor).__name__}, not a tensor")
    if not (tensor.is_cpu or npu.is_npu_tensor(tensor)):
        raise LayoutError(f"{name} is on {tensor.device}; only CPU and NPU tensors can be carried")
    return require_storage(tensor, name)


class Memory:
    """Tensors with blocks on dim 0, all on the host or all on `device`. It keeps them alive."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        device: npu.Device | None,
        groups: Sequence[int] | None = None,
    ) -> None:
        self.tensors = tuple(tensors)
        self.device = device
        grouped = enumerate(zip(self.tensors, groups or [0] * len(self.tensors), strict=True))
        self.layout: Layout = tuple(_region_of(tensor, group, index) for index, (tensor, group) in grouped)
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.regions = native_regions(self.layout, self.addresses)
        self._originals: Sequence[torch.Tensor] = ()
        self.slice_bytes: Sequence[int] = [0] * len(self.tensors)

    @classmethod
    def of_caches(
        cls,
        caches: Sequence[torch.Tensor],
        groups: Sequence[int] | None = None,
        slice_bytes: Sequence[int] = (),
    ) -> "Memory":
        """Describes a caller's tensors, which it may later move: see `require_in_place`.

        `slice_bytes` gives each cache's contiguous part of a block that peers may want by itself, or 0.
        """
        tensors = [require_plain(cache, f"cache {index}") for index, cache in enumerate(caches)]
        if any(tensor.is_conj() or tensor.is_neg() for tensor in tensors):
            raise LayoutError("a cache is a conjugated or negated view, so its values are not its bytes")
        places = {str(tensor.device) for tensor in tensors}
        if len(places) > 1:
            raise LayoutError(f"the caches must be on one device, not on {' and '.join(sorted(places))}")
        on_npu = tensors and npu.is_npu_tensor(tensors[0])
        device = npu.Device(tensors[0].device.index) if on_npu else None
        memory = cls(list(map(retain, tensors)), device, groups)
        memory._originals = tuple(caches)
        memory.slice_bytes = slice_bytes or memory.slice_bytes
        return memory

    def require_in_place(self) -> None:
        """Raises if one of the caller's tensors no longer lies where it did, so that our bytes are stale."""
        now = list(map(torch.Tensor.data_ptr, self._originals))
        if now and now != self.addresses:
            index = list(map(operator.eq, now, self.addresses)).index(False)
            raise LayoutError(f"cache {index} has moved or was freed since it was registered")

    @cached_property
    def stays_allocated(self) -> bool:
        """Whether it is host memory that keeps its bytes even if the caller's tensors move."""
        return not (self.device or any(tensor.untyped_storage().resizable() for tensor in self.tensors))

    @cached_property
    def block_counts(self) -> list[int]:
        """How many blocks each group can address."""
        groups = range(max((region.group for region in self.layout), default=0) + 1)
        return [min((r.blocks for r in self.layout if r.group == group), default=0) for group in groups]

    def fence(self) -> npu.Fence | None:
        """Returns a fence on the device work that this thread has queued, or None for host memory."""
        return self.device.fence() if self.device else None


def _region_of(tensor: torch.Tensor, group: int, index: int) -> Region:
    def refusal(reason: str) -> LayoutError:
        return LayoutError(
            f"cache {index}, of shape {tuple(tensor.shape)} and strides {tensor.stride()}, {reason}"
        )

    if tensor.dim() == 0 or tensor.numel() == 0:
        raise refusal("has no blocks on dim 0")
    item = tensor.element_size()
    blocks, *shape = tensor.shape
    strides = [stride * item if n > 1 else 0 for n, stride in zip(shape, tensor.stride()[1:], strict=True)]
    size = item
    for stride, entries in sorted(zip(strides, shape, strict=True)):
        if entries > 1 and stride != size:
            raise refusal("is not contiguous inside a block; pass each dense part as a cache of its own")
        size *= entries
    block_stride = tensor.stride(0) * item if blocks > 1 else size
    if block_stride < size:
        raise refusal("has blocks that overlap")
    return Region(
        BlockFormat(dtype_name(tensor.dtype), tuple(shape), tuple(strides), size), blocks, block_stride, group
    )
