"""The v1 engine: caches allocated from the library's own pool, and pulled by row."""

import ctypes
import itertools
import mmap
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from .. import controls
from ..errors import StatusError, forbid, require
from ..shadow import JUNK, Device, Shadow, reserve
from . import transfer
from .fabric import Answer
from .links import Link, Links
from .messages import Key, Layout, ReadRow, Request, RowId
from .options import Options

_ALIGNMENT = 512
_cache_ids = itertools.count(1)

# Finalised pools stay mapped, but empty, so that a dangling tensor cannot crash the process.
_pools: list["PoolEngine"] = []


def device_of(address: int, size: int) -> int | None:
    """Return the device of pool memory, which must lie within one live tensor. None for other memory."""
    pool = next((pool for pool in _pools if address in pool.addresses), None)
    if pool is None:
        return None
    forbid(not pool.has_tensor(address, size), f"no live cache holds the {size} pool bytes at {address:#x}")
    return pool.options.device


@dataclass
class _Cache:
    """One cache that was allocated from the pool."""

    layout: Layout
    memory: Shadow
    allocated: bool = True  # once false, the memory lives only as long as a key does
    keys: dict[int, Key] = field(default_factory=dict)  # by row

    def offset(self, tensor: int, row: int = 0) -> int:
        return tensor * _padded(self.layout.tensor_bytes) + row * self.layout.stride


@dataclass
class _KeyedRow:
    """The row that a key names. A request's key is removed once all of its tensors have been pulled."""

    row: RowId
    taken: set[int] = field(default_factory=set)  # the tensors pulled so far


class PoolEngine:
    """The engine behind `KvCacheManager`: it allocates caches, and serves and pulls their rows."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._lock = threading.Lock()
        self._pulling = threading.Lock()  # v1 queues all pulls, whichever link they use
        self._caches: dict[int, _Cache] = {}
        self._keyed_rows: dict[Key, _KeyedRow] = {}
        # A finaliser can run while its own thread holds `_lock`, so it only leaves the id here.
        self.garbage: deque[int] = deque()
        self._mapping, start = reserve(options.pool_bytes)
        self.addresses = range(start, start + options.pool_bytes)
        self.links = Links(options, frozenset, self._serve)
        self._device = Device(options.device)
        _pools.append(self)

    def gauges(self) -> dict[str, int]:
        with self._locked():
            used = sum(cache.memory.size for cache in self._caches.values())
            return {"live_links": len(self.links), "pool_bytes": used, "pool_keys": len(self._keyed_rows)}

    def close(self) -> None:
        self.links.close()
        self._device.close()
        with self._lock:
            self._caches.clear()
            self._keyed_rows.clear()
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def allocate(self, layout: Layout, keys: Sequence[Key | None]) -> tuple[int, list[int]]:
        """Return the cache's id and its tensors' addresses. `keys[i]` names row i."""
        controls.apply_faults("allocate_cache")
        require(len(keys) <= layout.rows, f"{len(keys)} keys for {layout.rows} rows")
        named = {row: key for row, key in enumerate(keys) if key is not None}
        size = layout.tensors * _padded(layout.tensor_bytes)
        with self._locked():
            unbound = set(named.values()) - self._keyed_rows.keys()
            require(len(unbound) == len(named), "a key is still bound to a cache", "FAILED")
            address = self._first_fit(size)
            ctypes.memset(address, JUNK, size)
            cache_id = next(_cache_ids)
            cache = self._caches[cache_id] = _Cache(layout, self._device.add(address, size), keys=named)
            self._keyed_rows.update({key: _KeyedRow(RowId(cache_id, row)) for row, key in named.items()})
        return cache_id, [address + cache.offset(tensor) for tensor in range(layout.tensors)]

    def deallocate(self, cache_id: int) -> None:
        controls.apply_faults("deallocate_cache")
        with self._locked():
            self._allocated(cache_id).allocated = False
            self._free_if_unused(cache_id)

    def remove_key(self, key: Key | None) -> None:
        controls.apply_faults("remove_cache_key")
        with self._locked():
            if key is not None and key in self._keyed_rows:
                self._unbind(key)

    def has_tensor(self, address: int, size: int) -> bool:
        with self._locked():
            return any(
                0 <= address - cache.memory.address - cache.offset(tensor) <= cache.layout.tensor_bytes - size
                for cache in self._caches.values()
                for tensor in range(cache.layout.tensors)
            )

    def pull_row(
        self,
        cluster_id: int,
        source: Key | RowId,
        destination: RowId,
        size: int | None,
        offsets: tuple[int | None, int | None],
        layers: transfer.Layers,
    ) -> None:
        with self._locked():
            cache = self._allocated(destination.cache_id)
        layout = cache.layout
        source_offset, local_offset = (offset or 0 for offset in offsets)
        has_offset = offsets != (None, None)
        length = size or layout.stride - local_offset
        require(destination.index < layout.rows, f"row {destination.index} is past the local {layout.rows}")
        require(0 < length <= layout.stride - local_offset, f"the pull overruns the {layout.stride}-byte row")
        remote_tensors, local_tensors = layers.select(layout.tensors)
        spans = [
            transfer.Span(cache.memory, cache.offset(tensor, destination.index) + local_offset, length)
            for tensor in local_tensors
        ]
        with self._pulling, self.links.transfer("pull_cache", cluster_id) as link:
            request = ReadRow(
                token=link.token,
                row=source if isinstance(source, RowId) else None,
                key=source if isinstance(source, Key) else None,
                tensors=remote_tensors,
                tensor_count=len(local_tensors),
                offset=source_offset,
                size=length,
                consume=not has_offset,
                expected_dtype=None if size or has_offset else layout.dtype,
            )
            transfer.pull(link, request, spans, self.options.timeout_s)

    def _serve(self, request: Request, link: Link) -> Answer:
        assert isinstance(request, ReadRow), "only pool engines can link to a pool engine"
        with self._locked():
            keyed_row = self._keyed_rows.get(request.key) if request.key else None
            row = keyed_row.row if keyed_row else request.row
            if row is None or row.cache_id not in self._caches:
                raise StatusError("KV_CACHE_NOT_EXIST", f"the prompt has no {request.key or request.row}")
            cache = self._caches[row.cache_id]
            tensors = request.tensors or list(range(cache.layout.tensors))
            _check_read(request, cache.layout, row, tensors)
            # Copied now, because consuming the key may free the memory.
            payload = [
                bytes(cache.memory.read(cache.offset(tensor, row.index) + request.offset, request.size))
                for tensor in tensors
            ]
            key = cache.keys.get(row.index)
            if request.consume and key is not None and not key.is_prefix:
                self._keyed_rows[key].taken.update(tensors)
                if len(self._keyed_rows[key].taken) == cache.layout.tensors:
                    self._unbind(key)
        return Answer(payload=payload)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            while self.garbage:
                cache_id = self.garbage.popleft()
                if cache_id in self._caches:
                    self._caches[cache_id].allocated = False
                    self._free_if_unused(cache_id)
            yield

    def _allocated(self, cache_id: int) -> _Cache:
        cache = self._caches.get(cache_id)
        if cache is None or not cache.allocated:
            raise StatusError("KV_CACHE_NOT_EXIST", f"cache {cache_id} is not allocated")
        return cache

    def _first_fit(self, size: int) -> int:
        address = self.addresses.start
        for start, used in sorted(
            (cache.memory.address, cache.memory.size) for cache in self._caches.values()
        ):
            if start - address >= size:
                break
            address = start + used
        require(
            address + size <= self.addresses.stop,
            f"no {size} contiguous bytes are free in the pool of {len(self.addresses)}",
            "DEVICE_OUT_OF_MEMORY",
        )
        return address

    def _unbind(self, key: Key) -> None:
        row = self._keyed_rows.pop(key).row
        del self._caches[row.cache_id].keys[row.index]
        self._free_if_unused(row.cache_id)

    def _free_if_unused(self, cache_id: int) -> None:
        cache = self._caches[cache_id]
        if not cache.allocated and not cache.keys:
            self._device.remove(self._caches.pop(cache_id).memory)
            ctypes.memset(cache.memory.address, JUNK, cache.memory.size)  # so that dangling tensors read junk


def _check_read(request: ReadRow, layout: Layout, row: RowId, tensors: Sequence[int]) -> None:
    require(row.index < layout.rows, f"row {row.index} is past the prompt's {layout.rows}")
    require(
        len(tensors) == request.tensor_count and tensors[-1] < layout.tensors,
        f"the prompt's {layout.tensors} tensors do not match the request",
    )
    require(
        request.offset + request.size <= layout.stride, f"the prompt's row has only {layout.stride} bytes"
    )
    forbid(
        request.expected_dtype and (request.size, request.expected_dtype) != (layout.stride, layout.dtype),
        f"the prompt's row is {layout.stride} bytes of {layout.dtype} and ours {request.size} bytes of "
        f"{request.expected_dtype}; a device would copy a prefix silently (pass `size` to ask for one)",
    )


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
