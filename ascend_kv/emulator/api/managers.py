"""`KvCacheManager` (v1) and `CacheManager` (v2): they check arguments and hand plain values to an engine."""

from collections.abc import Sequence
from typing import Any, NoReturn

from ..engine.messages import Key, RowId
from ..engine.pool import PoolEngine
from ..engine.registry import RegistryEngine
from ..engine.transfer import Layers
from ..errors import NotEmulatedError, forbid, require
from . import checks
from .descriptions import (
    UNSET,
    BlocksCacheKey,
    Cache,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    PoolCache,
    V1KvCache,
    layout_of,
)
from .enums import LLMRole, Placement
from .status import Gate, reported
from .unused import LayerSynchronizer, MemInfo


class _Manager:
    """The base of both managers, with the calls that they share. None of these is emulated."""

    def allocate_blocks_cache(
        self, cache_desc: CacheDesc, blocks_cache_key: BlocksCacheKey | None = None
    ) -> NoReturn:
        raise NotEmulatedError("allocate_blocks_cache")

    def copy_blocks(self, cache: object, copy_block_info: dict[int, list[int]]) -> NoReturn:
        raise NotEmulatedError("copy_blocks")

    def copy_cache(
        self,
        dst: object,
        src: object,
        dst_batch_index: int = 0,
        src_batch_index: int = 0,
        offset: int = 0,
        size: int = -1,
        req_id: int | None = None,
    ) -> NoReturn:
        raise NotEmulatedError("copy_cache")

    def transfer_cache_async(
        self,
        src_cache: object,
        layer_synchronizer: LayerSynchronizer,
        transfer_configs: Sequence[object],
        src_block_indices: Sequence[int] | None = None,
        dst_block_indices: Sequence[int] | None = None,
        dst_block_memory_size: int | None = None,
    ) -> NoReturn:
        raise NotEmulatedError("transfer_cache_async")


class KvCacheManager(_Manager):
    """The v1 API, which allocates caches from the library's pool and pulls rows by key."""

    def __init__(self, llm_engine: tuple[PoolEngine, Gate], role: LLMRole) -> None:
        self._engine, self._gate = llm_engine
        self._role = role

    def is_initialized(self) -> bool:
        return self._gate.is_open

    @staticmethod
    def check_cache_key(cache_key: CacheKey) -> None:
        with reported("check_cache_key", v1=True):
            _pullable_key(cache_key)

    def allocate_cache(self, cache_desc: CacheDesc, cache_keys: Sequence[CacheKey] = ()) -> PoolCache:
        with self._gate.call("allocate_cache", v1=True):
            checks.sequence("cache_keys", cache_keys, CacheKey)
            layout = layout_of(cache_desc)
            require(cache_desc.placement == Placement.DEVICE, "the pool has device memory only")
            require(self._role == LLMRole.PROMPT or not cache_keys, "only a PROMPT may give keys")
            cache_id, addresses = self._engine.allocate(layout, [_key(key) for key in cache_keys])
        return V1KvCache(cache_id, cache_desc, [addresses], self)

    def deallocate_cache(self, cache: PoolCache) -> None:
        with self._gate.call("deallocate_cache", v1=True):
            self._engine.deallocate(checks.typed("cache", cache, PoolCache).cache_id)
        cache._per_device_tensor_addrs = []

    def remove_cache_key(self, cache_key: CacheKey) -> None:
        with self._gate.call("remove_cache_key", v1=True):
            require(self._role == LLMRole.PROMPT, "only a PROMPT has keys")
            self._engine.remove_key(_key(checks.typed("cache_key", cache_key, CacheKey)))

    def pull_cache(
        self,
        cache_key: CacheKey | CacheKeyByIdAndIndex,
        kv_cache: PoolCache,
        batch_index: int = 0,
        size: int = -1,
        **kwargs: Any,
    ) -> None:
        with self._gate.call("pull_cache", v1=True):
            require(self._role == LLMRole.DECODER, "only a DECODER pulls")
            checks.typed("cache_key", cache_key, CacheKey, CacheKeyByIdAndIndex)
            checks.typed("kv_cache", kv_cache, PoolCache)
            checks.integer("batch_index", batch_index, checks.UINT32)
            require(
                checks.integer("size", size, checks.INT64) > 0 or size == -1, "size must be -1 or positive"
            )
            offsets = _pop_offset(kwargs, "src_cache_offset"), _pop_offset(kwargs, "dst_cache_offset")
            source: Key | RowId
            if isinstance(cache_key, CacheKey):
                source = _pullable_key(cache_key)
            else:
                source = RowId(cache_key.cache_id, cache_key.batch_index)
            destination = RowId(kv_cache.cache_id, batch_index)
            length = None if size == -1 else size
            self._engine.pull_row(
                cache_key.cluster_id, source, destination, length, offsets, _layers(**kwargs)
            )

    def pull_blocks(
        self,
        prompt_cache_key: BlocksCacheKey,
        decoder_kv_cache: PoolCache,
        prompt_blocks: list[int],
        decoder_blocks: list[int],
        **kwargs: Any,
    ) -> NoReturn:
        raise NotEmulatedError("KvCacheManager.pull_blocks")

    def get_cache_tensors(self, cache: PoolCache, tensor_index: int = 0) -> NoReturn:
        raise NotEmulatedError("get_cache_tensors")

    def swap_blocks(self, src: PoolCache, dst: PoolCache, src_to_dst: dict[int, int]) -> NoReturn:
        raise NotEmulatedError("swap_blocks")


class CacheManager(_Manager):
    """The v2 API, which registers the caller's memory and pulls blocks."""

    def __init__(self, llm_datadist: tuple[RegistryEngine, Gate], options: dict[str, str]) -> None:
        self._engine, self._gate = llm_datadist

    @staticmethod
    def check_cache_key(cache_key: CacheKey) -> None:
        with reported("check_cache_key"):
            _pullable_key(cache_key)

    def register_blocks_cache(
        self,
        cache_desc: CacheDesc,
        addrs: list[int],
        blocks_cache_key: BlocksCacheKey | None = None,
        remote_accessible: bool | None = None,
    ) -> Cache:
        with self._gate.call("register_blocks_cache"):
            checks.unsigned_sequence("addrs", addrs, kinds=(list,))
            checks.typed("blocks_cache_key", blocks_cache_key, BlocksCacheKey, optional=True)
            checks.typed("remote_accessible", remote_accessible, bool, optional=True)
            layout = layout_of(cache_desc)
            on_device = cache_desc.placement == Placement.DEVICE
            if remote_accessible and not on_device:
                raise NotEmulatedError("remote access to host memory")
            model_id = blocks_cache_key.model_id if blocks_cache_key else None
            accessible = on_device and remote_accessible is not False
            cache_id = self._engine.register(layout, addrs, model_id, accessible)
        return Cache(cache_id, cache_desc, list(addrs), self, is_registered=True, is_blocks_cache=True)

    def unregister_cache(self, cache_id: int) -> None:
        with self._gate.call("unregister_cache"):
            self._engine.unregister(checks.integer("cache_id", cache_id, checks.INT64))

    def pull_blocks(
        self,
        src_cache_key: BlocksCacheKey | CacheKey | CacheKeyByIdAndIndex,
        dst_cache: Cache,
        src_blocks: Sequence[int] = (),
        dst_blocks: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        with self._gate.call("pull_blocks"):
            key = checks.typed("src_cache_key", src_cache_key, BlocksCacheKey, CacheKey, CacheKeyByIdAndIndex)
            checks.typed("dst_cache", dst_cache, Cache)
            checks.unsigned_sequence("src_blocks", src_blocks)
            checks.unsigned_sequence("dst_blocks", dst_blocks)
            if not isinstance(key, BlocksCacheKey):
                raise NotEmulatedError("pull_blocks from a row cache")
            require(src_blocks and dst_blocks, "a block list is empty")
            self._engine.pull_blocks(
                key.cluster_id, key.model_id, dst_cache.cache_id, src_blocks, dst_blocks, _layers(**kwargs)
            )

    def register_cache(
        self,
        cache_desc: CacheDesc,
        addrs: list[int],
        cache_keys: Sequence[CacheKey] = (),
        remote_accessible: bool | None = None,
    ) -> NoReturn:
        raise NotEmulatedError("register_cache")

    def pull_cache(
        self,
        cache_key: CacheKey | CacheKeyByIdAndIndex,
        cache: Cache,
        batch_index: int = 0,
        size: int = -1,
        **kwargs: Any,
    ) -> NoReturn:
        raise NotEmulatedError("CacheManager.pull_cache")

    def push_blocks(
        self,
        dst_cache_key: BlocksCacheKey,
        src_cache: Cache,
        src_blocks: Sequence[int] = (),
        dst_blocks: Sequence[int] = (),
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = 2,
    ) -> NoReturn:
        raise NotEmulatedError("push_blocks")

    def push_cache(
        self,
        dst_cache_key: CacheKeyByIdAndIndex,
        src_cache: Cache,
        src_batch_index: int = 0,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        size: int = -1,
        tensor_num_per_layer: int = 2,
    ) -> NoReturn:
        raise NotEmulatedError("push_cache")

    def allocate_cache(self, cache_desc: CacheDesc, cache_keys: Sequence[CacheKey] = ()) -> NoReturn:
        raise NotEmulatedError("CacheManager's pool")

    def deallocate_cache(self, cache: Cache) -> NoReturn:
        raise NotEmulatedError("CacheManager's pool")

    def deallocate_blocks_cache(self, cache: Cache) -> NoReturn:
        raise NotEmulatedError("CacheManager's pool")

    def remove_cache_key(self, cache_key: CacheKey) -> NoReturn:
        raise NotEmulatedError("CacheManager's pool")

    def swap_blocks(self, src_cache: Cache, dst_cache: Cache, src_to_dst: dict[int, int]) -> NoReturn:
        raise NotEmulatedError("swap_blocks")

    def remap_registered_memory(self, mem_infos: MemInfo | list[MemInfo]) -> NoReturn:
        raise NotEmulatedError("remap_registered_memory")

    def set_is_call_linked(self) -> NoReturn:
        raise NotEmulatedError("linking by rank table")


def _key(cache_key: CacheKey) -> Key | None:
    """Convert a `CacheKey` to the engine's key, or to None if it only pads an unused row."""
    if cache_key.prefix_id != UNSET:
        require(cache_key.req_id == UNSET, "a key has a req_id or a prefix_id, not both")
        return Key(cache_key.prefix_id, cache_key.model_id, is_prefix=True)
    return None if cache_key.req_id == UNSET else Key(cache_key.req_id, cache_key.model_id, is_prefix=False)


def _pullable_key(cache_key: CacheKey) -> Key:
    key = _key(cache_key)
    require(key, "a key needs a req_id or a prefix_id")
    assert key is not None
    return key


def _pop_offset(kwargs: dict[str, Any], name: str) -> int | None:
    offset = kwargs.pop(name, None)
    return None if offset is None else checks.integer(name, offset, range(checks.INT64.stop))


def _layers(
    src_layer_range: range | None = None,
    dst_layer_range: range | None = None,
    tensor_num_per_layer: int = 2,
    **unknown: object,
) -> Layers:
    forbid(unknown, f"the real library would ignore the arguments {list(unknown)}")
    checks.integer("tensor_num_per_layer", tensor_num_per_layer, checks.UINT32)
    require(tensor_num_per_layer > 0, "tensor_num_per_layer must be positive")
    for layers in (src_layer_range, dst_layer_range):
        if layers is not None:
            checks.typed("a layer range", layers, range)
            require(layers.step == 1 and layers.start >= 0, f"{layers} must count up from 0 or more, by 1")
            forbid(not layers, f"the empty {layers} would silently mean all layers")
    return Layers(src_layer_range, dst_layer_range, tensor_num_per_layer)
