"""Checks that a tensor's memory is there, and keeps it there while we read or write it."""

import torch

from ascend_kv.errors import LayoutError
from ascend_kv.memory import _native


def require_storage(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Returns `tensor` detached, as a plain Tensor. Raises unless its storage holds all of its elements."""
    # Such a class defines its own operators, so its values are not the bytes of its storage.
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise LayoutError(
            f"{name} is a {type(tensor).__name__}, which has no memory of its own; "
            "pass a plain tensor, as from a DTensor's `full_tensor()`"
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise LayoutError(f"{name} is sparse, nested or quantized; only dense tensors can be carried")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise LayoutError(f"{name} is on meta or not yet initialised, so it has no memory")
    try:
        storage = tensor.untyped_storage()
        size = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:  # as inside torch.func's transforms
        size = 0
    if size < (needed := _bytes_reached(tensor)):
        raise LayoutError(f"{name} needs {needed} bytes, but its storage has {size}; was it freed?")
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def retain(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of a plain tensor, whose bytes stay allocated even if the storage is moved or resized.

    It shares the tensor's count of writes. Torch knows NPU, pinned and shared memory by how it is freed,
    which this would change, so those are returned as they are. The first two stay mapped in torch's caches.
    """
    storage = tensor.untyped_storage()
    if not (tensor.is_cpu and tensor.numel()) or tensor.is_pinned():
        return tensor
    if storage.is_shared():
        tensor.new_empty(0, dtype=torch.int8).set_(storage).numpy()  # torch now refuses to resize it
        return tensor
    if not (allocation := _native.Allocation.of(storage._cdata, storage.data_ptr(), storage.nbytes())):
        return tensor
    with torch.inference_mode(tensor.is_inference()):
        whole = torch.frombuffer(allocation, dtype=tensor.dtype, count=storage.nbytes() // tensor.itemsize)
        view = tensor.detach()
        view.data = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view


def read_mapped(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Copies between dense host tensors of one size. Returns False if the source's file was truncated."""
    return _native.read_mapped(source.data_ptr(), target.data_ptr(), target.nbytes)


def _bytes_reached(tensor: torch.Tensor) -> int:
    """The distance from the start of the storage to the end of the tensor's last element."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
