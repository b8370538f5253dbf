"""Parses objects that have the fields of LLMDataDist's CacheDesc and CacheKey."""

import math
import operator
from typing import Any, NamedTuple

import torch

from ascend_kv.errors import ConfigError, LayoutError
from ascend_kv.memory.tensor_meta import TensorMeta
from ascend_kv.memory.tensors import require_plain

_MAX_KEY_LENGTH = 1024
_UNSET = 2**64 - 1
_DATA_TYPES = {
    "DT_FLOAT": (0, torch.float32),
    "DT_FLOAT16": (1, torch.float16),
    "DT_INT8": (2, torch.int8),
    "DT_INT32": (3, torch.int32),
    "DT_UINT8": (4, torch.uint8),
    "DT_INT16": (6, torch.int16),
    "DT_UINT16": (7, torch.uint16),
    "DT_UINT32": (8, torch.uint32),
    "DT_INT64": (9, torch.int64),
    "DT_UINT64": (10, torch.uint64),
    "DT_DOUBLE": (11, torch.float64),
    "DT_BOOL": (12, torch.bool),
    "DT_BF16": (27, torch.bfloat16),
}
_DTYPES: dict[object, torch.dtype] = {
    label: dtype for name, (number, dtype) in _DATA_TYPES.items() for label in (name, number)
}


class Key(NamedTuple):
    """A parsed CacheKey or string."""

    cluster_id: int  # picks the producer, and is not part of the name
    name: str

    @classmethod
    def read(cls, key: Any) -> "Key":
        if isinstance(key, str):
            if len(key) > _MAX_KEY_LENGTH:
                raise ConfigError(f"a key has at most {_MAX_KEY_LENGTH} characters, not {len(key)}")
            return cls(0, repr(key))
        if not hasattr(key, "req_id"):
            raise ConfigError(
                f"the key {key!r:.80} has no req_id; pass a string, a CacheKey or an object with its fields"
            )
        prefix_id = getattr(key, "prefix_id", None)
        subject = f"request {key.req_id}" if prefix_id in (None, -1, _UNSET) else f"prefix {prefix_id}"
        cluster_id = getattr(key, "cluster_id", None) or getattr(key, "prompt_cluster_id", None) or 0
        return cls(operator.index(cluster_id), f"{subject} of model {getattr(key, 'model_id', 0)}")


class Desc(NamedTuple):
    """A parsed CacheDesc: the shape and dtype that the caller declares."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if we do not know the declared type

    @classmethod
    def read(cls, desc: Any) -> "Desc":
        if not hasattr(desc, "shape"):
            raise ConfigError(
                f"the desc {desc!r:.80} has no shape; pass a CacheDesc or an object with its fields"
            )
        if (count := getattr(desc, "num_tensors", 1)) != 1:
            raise LayoutError(f"the desc has num_tensors {count}; a pipe carries one tensor at a time")
        declared = getattr(desc, "data_type", None)
        dtype = (
            declared
            if isinstance(declared, torch.dtype)
            else _DTYPES.get(getattr(declared, "name", declared))
        )
        return cls(tuple(desc.shape), dtype)

    def reshape(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """Returns the tensor in the declared shape. Raises LayoutError if its size or dtype differs."""
        if tensor is None:
            return None
        tensor = require_plain(tensor, "the tensor")
        if tensor.numel() != math.prod(self.shape):
            raise LayoutError(f"the tensor has shape {tuple(tensor.shape)}, but its desc {self.shape}")
        self._require_dtype(tensor.dtype)
        return tensor.reshape(self.shape)

    def validate(self, meta: TensorMeta, batch: str) -> None:
        if meta.dtype_name is None:
            return
        if meta.shape != self.shape:
            raise LayoutError(f"the tensor was sent with shape {meta.shape}, but the desc has {self.shape}")
        self._require_dtype(meta.dtype)

    def _require_dtype(self, actual: torch.dtype) -> None:
        if self.dtype is None or self.dtype == actual:
            return
        # LLMDataDist has no name for fp8 and the like, so a type of the same size stands in.
        if actual in _DTYPES.values() or actual.itemsize != self.dtype.itemsize:
            raise LayoutError(f"the tensor has dtype {actual}, but the desc has {self.dtype}")
