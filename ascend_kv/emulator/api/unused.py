"""Types that serve only calls which are not emulated. They keep the real names and signatures."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from ..errors import NotEmulatedError
from .descriptions import BlocksCacheKey, CacheKeyByIdAndIndex
from .enums import DataType, Memtype


class LayerSynchronizer(ABC):
    """The callback with which `transfer_cache_async` waits for each layer."""

    @abstractmethod
    def synchronize_layer(self, layer_index: int, timeout_in_millis: int | None) -> bool: ...


@dataclass(eq=False)
class TransferConfig:
    """A destination of `transfer_cache_async`, given by addresses."""

    dst_cluster_id: int
    dst_addrs: list[int]
    src_layer_range: range | None = None
    src_batch_index: int = 0
    dst_layer_range: range | None = field(default=None, init=False)


@dataclass(eq=False)
class TransferWithCacheKeyConfig:
    """A destination of `transfer_cache_async`, given by a cache key."""

    cache_key: BlocksCacheKey | CacheKeyByIdAndIndex
    src_layer_range: range | None = None
    dst_layer_range: range | None = None
    src_batch_index: int = 0

    @property
    def dst_cluster_id(self) -> int:
        return self.cache_key.cluster_id


@dataclass(eq=False, frozen=True)
class MemInfo:
    """A memory range for `remap_registered_memory`."""

    mem_type: Memtype
    addr: int
    size: int


@dataclass(eq=False, frozen=True)
class TensorDesc:
    """The dtype and shape of a `Tensor`."""

    dtype: DataType
    shape: Sequence[int]


class CacheTask:
    """The handle that `transfer_cache_async` returns."""

    def __init__(self, transfer_async_task: object) -> None:
        raise NotEmulatedError("CacheTask")

    def synchronize(self, timeout_in_millis: int | None = None) -> NoReturn:
        raise NotEmulatedError("CacheTask")

    def get_results(self, timeout_in_millis: int | None = None) -> NoReturn:
        raise NotEmulatedError("CacheTask")


class Tensor:
    """The library's own tensor type, which `get_cache_tensors` returns."""

    def __init__(self, data: object, tensor_desc: TensorDesc | None = None) -> None:
        raise NotEmulatedError("llm_datadist.Tensor")

    @staticmethod
    def from_tensor_tuple(tensor_tuple: tuple[int, int, list[int]]) -> NoReturn:
        raise NotEmulatedError("llm_datadist.Tensor")

    def numpy(self, copy: bool = False) -> NoReturn:
        raise NotEmulatedError("llm_datadist.Tensor")
