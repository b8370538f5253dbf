"""Watches the work that is queued on a side stream, where a transfer runs beside the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import controls
from .errors import forbid

# For any other dtype, CANN's ScatterUpdate runs on the AI CPU.
_AI_CORE_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64
_ONLY_ALLOCATE = "empty", "empty_like", "new_empty"


class SideStream(TorchFunctionMode):
    """Counts operator launches and uploads, and refuses those that would hold the model up."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if name == "to" and any(isinstance(each, torch.device | str) for each in (*args, *kwargs.values())):
            check_upload(args[0], bool(kwargs.get("non_blocking")), on_side_stream=True)
        elif name == "copy_" and is_pinned(args[0]) != is_pinned(args[1]):
            _forbid(not kwargs.get("non_blocking"), "a blocking copy between the host and the device")
        elif name in ("index_copy_", "index_copy"):
            _forbid(args[0].dtype not in _AI_CORE_DTYPES, f"{name} of {args[0].dtype}, on the AI CPU")
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and tensors and name not in _ONLY_ALLOCATE:
            is_view = any(result.untyped_storage() is each.untyped_storage() for each in tensors)
            writes = "out" in kwargs or (name.endswith("_") and not name.startswith("_"))
            controls.count(launches=writes or not is_view)
        return result


def check_upload(tensor: torch.Tensor, non_blocking: bool, *, on_side_stream: bool) -> None:
    """Counts a copy to the device. Unless its source is pinned, even a non-blocking one waits."""
    blocks = not (non_blocking and is_pinned(tensor))
    _forbid(blocks and on_side_stream, "a blocking upload, which first drains the task queue")
    controls.count(uploads=1, blocking_uploads=blocks)


def pin(tensor: torch.Tensor) -> torch.Tensor:
    vars(tensor.untyped_storage())["is_emulated_pinned"] = True
    return tensor


def is_pinned(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and "is_emulated_pinned" in vars(tensor.untyped_storage())


def _forbid(condition: bool, work: str) -> None:
    forbid(
        condition and controls.settings.check_side_streams,
        f"{work}: on a side stream, that would slow the model that shares the device",
    )
