"""Caches, their descriptions and their keys. As in the real library, none compares by value."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from .. import cann
from ..engine.messages import Layout
from ..errors import NotEmulatedError, forbid, require
from . import checks
from .checks import ReadOnly
from .enums import ELEMENT_BYTES, DataType, Placement
from .status import LLMException, reported

if TYPE_CHECKING:
    from .managers import CacheManager, KvCacheManager

UNSET = 2**64 - 1


class _Printable:
    """A base class whose `repr` lists the read-only properties."""

    def __repr__(self) -> str:
        shown = (f"{name[1:]}={value}" for name, value in vars(self).items() if hasattr(type(self), name[1:]))
        return f"{type(self).__name__}({', '.join(shown)})"


class CacheDesc(_Printable):
    """The number, shape, dtype and placement of a cache's tensors."""

    num_tensors = ReadOnly[int]()
    shape = ReadOnly[Sequence[int]]()
    data_type = ReadOnly[DataType]()
    placement = ReadOnly[Placement]()
    batch_dim = ReadOnly[int]()
    batch_size = ReadOnly[int]()
    seq_len_dim_index = ReadOnly[int]()
    kv_tensor_format = ReadOnly[str | None]()

    def __init__(
        self,
        num_tensors: int,
        shape: Sequence[int],
        data_type: DataType,
        placement: Placement = Placement.DEVICE,
        batch_dim_index: int = 0,
        seq_len_dim_index: int = -1,
        kv_tensor_format: str | None = None,
    ) -> None:
        checks.sequence("shape", shape, int)
        self._num_tensors = checks.integer("num_tensors", num_tensors, checks.UINT32)
        self._shape: Any = shape
        self._data_type = checks.typed("data_type", data_type, DataType)
        self._placement = checks.typed("placement", placement, Placement)
        self._batch_dim = checks.typed("batch_dim_index", batch_dim_index, int)
        self._seq_len_dim_index = checks.integer("seq_len_dim_index", seq_len_dim_index, checks.INT32)
        self._kv_tensor_format = checks.typed("kv_tensor_format", kv_tensor_format, str, optional=True)
        with reported("CacheDesc"):
            require(0 <= batch_dim_index < len(shape), f"shape {shape} has no batch dim {batch_dim_index}")
            require(-1 <= seq_len_dim_index < len(shape), f"shape {shape} has no dim {seq_len_dim_index}")
        for dim in shape:
            checks.integer("each dim", dim, checks.INT64)
        self._batch_size = shape[batch_dim_index]

    @property
    def size(self) -> int:
        if min(self.shape) < 0 or self.data_type not in ELEMENT_BYTES:
            raise LLMException(f"{self} has no size")
        return math.prod(self.shape) * ELEMENT_BYTES[self.data_type]

    def update_dim(self, dim_index: int, dim_value: int) -> None:
        self._shape[dim_index] = dim_value


def layout_of(desc: CacheDesc) -> Layout:
    checks.typed("cache_desc", desc, CacheDesc)
    require(desc.num_tensors > 0, "a cache needs a tensor")
    require(len(desc.shape) < 32 and min(desc.shape) > 0, f"{desc.shape} is not 1 to 31 positive dims")
    require(desc.data_type in ELEMENT_BYTES, f"{desc.data_type} has no element size")
    forbid(desc.batch_dim != 0, "the engine ignores batch_dim_index: dim 0 is always the batch or block axis")
    return Layout(desc.num_tensors, desc.shape[0], desc.size // desc.shape[0], desc.data_type.name)


class _ClusterKey(_Printable):
    """A key whose arguments may be positional or named, with `prompt_cluster_id` as an alias."""

    cluster_id = ReadOnly[int]()
    model_id = ReadOnly[int]()

    @property
    def prompt_cluster_id(self) -> int:
        return self.cluster_id

    def _bind(self, args: tuple[int, ...], kwargs: dict[str, int], **fields: int | None) -> None:
        given = {name.replace("prompt_cluster", "cluster"): value for name, value in kwargs.items()}
        given.update(zip(fields, args, strict=False))
        with reported(type(self).__name__):
            require(len(args) + len(kwargs) <= len(fields), "too many arguments")
            require(given.keys() <= fields.keys(), f"the arguments are {list(fields)}, not {list(given)}")
            for name, default in fields.items():
                require(name in given or default is not None, f"{name} is missing")
                setattr(self, f"_{name}", checks.integer(name, given.get(name, default or 0), checks.UINT64))


class BlocksCacheKey(_ClusterKey):
    """Identifies a registered cache by its cluster and model id."""

    def __init__(self, *args: int, **kwargs: int) -> None:
        self._bind(args, kwargs, cluster_id=None, model_id=0)


class CacheKey(_ClusterKey):
    """Identifies a pool row by its cluster, model id, and request id or prefix id."""

    req_id = ReadOnly[int]()
    prefix_id = ReadOnly[int]()

    def __init__(self, *args: int, **kwargs: int) -> None:
        self._bind(args, kwargs, cluster_id=None, req_id=None, model_id=0, prefix_id=UNSET)


class CacheKeyByIdAndIndex(_Printable):
    """Identifies a pool row by its cluster, cache id and batch index."""

    cluster_id = ReadOnly[int]()
    cache_id = ReadOnly[int]()
    batch_index = ReadOnly[int]()

    def __init__(self, cluster_id: int, cache_id: int, batch_index: int = 0) -> None:
        self._cluster_id = checks.integer("cluster_id", cluster_id, checks.UINT64)
        self._cache_id = checks.integer("cache_id", cache_id, checks.INT64)
        self._batch_index = checks.integer("batch_index", batch_index, checks.UINT32)


class _AnyCache(_Printable):
    """The base of the v1 and v2 cache handles."""

    cache_id = ReadOnly[int]()
    cache_desc = ReadOnly[CacheDesc]()

    @classmethod
    def create_cpu_cache(cls, cache_desc: CacheDesc, addrs: list[int]) -> NoReturn:
        raise NotEmulatedError("create_cpu_cache")


class Cache(_AnyCache):
    """The handle of a registered cache (v2)."""

    tensor_addrs = ReadOnly[list[int]]()
    is_blocks_cache = ReadOnly[bool]()

    def __init__(
        self,
        cache_id: int,
        cache_desc: CacheDesc,
        tensor_addrs: list[int],
        cache_manager: "CacheManager | None",
        is_registered: bool,
        is_blocks_cache: bool,
    ) -> None:
        self._cache_id, self._cache_desc = cache_id, cache_desc
        self._tensor_addrs, self._is_blocks_cache = tensor_addrs, is_blocks_cache


class PoolCache(_AnyCache):
    """The base of the two classes named `KvCache`. Garbage collection deallocates the cache."""

    per_device_tensor_addrs = ReadOnly[list[list[int]]]()

    def __init__(
        self,
        cache_id: int,
        cache_desc: CacheDesc,
        per_device_tensor_addrs: list[list[int]],
        kv_cache_manager: "KvCacheManager | None",
    ) -> None:
        self._cache_id, self._cache_desc = cache_id, cache_desc
        self._per_device_tensor_addrs = per_device_tensor_addrs
        self._manager = kv_cache_manager

    def __del__(self) -> None:
        if self._manager is not None and self._per_device_tensor_addrs:
            self._manager._engine.garbage.append(self._cache_id)


class KvCache(PoolCache):
    """The handle of a pool cache (v1). From CANN 9.1 the manager returns `V1KvCache` instead."""


V1KvCache: type[PoolCache] = (
    type("KvCache", (PoolCache,), {}) if cann.release.has_separate_v1_types else KvCache
)
