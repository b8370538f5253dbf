"""The v2 engine in direct mode: the caller registers its own memory, and peers read it by block."""

import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from .. import cann, controls
from ..errors import StatusError, ViolationError, forbid, require
from ..shadow import Device, Shadow
from . import fabric, transfer
from .fabric import Answer
from .links import Link, Links
from .messages import CacheEntry, GetTable, Layout, ReadBlocks, Request
from .options import Options

_ALIGNMENT = 2 << 20
_cache_ids = itertools.count(1)


@dataclass
class _Cache:
    """One registered cache and its memory regions."""

    entry: CacheEntry
    model_id: int | None
    regions: list[Shadow]  # one for each tensor
    owned: frozenset[Shadow]  # those that no earlier cache had registered


@dataclass
class _Run:
    """Blocks that are contiguous in both the source and the destination."""

    source: int
    destination: int
    blocks: int


class RegistryEngine:
    """The engine behind `CacheManager`: it registers caches, and serves and pulls their blocks."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._lock = threading.Lock()
        self._caches: dict[int, _Cache] = {}
        self._regions: dict[int, Shadow] = {}  # by address
        self.links = Links(options, self._registered, self._serve)
        self._device = Device(options.device)

    def gauges(self) -> dict[str, int]:
        return {"live_links": len(self.links), "regions": len(self._regions)}

    def close(self) -> None:
        self.links.close()
        self._device.close()

    def register(
        self, layout: Layout, addresses: Sequence[int], model_id: int | None, accessible: bool
    ) -> int:
        controls.apply_faults("register_blocks_cache")
        require(len(addresses) == layout.tensors, f"{len(addresses)} addresses for {layout.tensors} tensors")
        require(all(addresses), "an address is zero")
        with self._lock:
            forbid(
                model_id is not None and any(cache.model_id == model_id for cache in self._caches.values()),
                f"model_id {model_id} is in use, and would silently name the new cache",
            )
            owned = self._add_regions(addresses, layout.tensor_bytes) if accessible else frozenset()
            regions = [self._regions[address] for address in addresses] if accessible else []
            entry = CacheEntry(next(_cache_ids), layout, accessible)
            self._caches[entry.cache_id] = _Cache(entry, model_id, regions, owned)
        return entry.cache_id

    def unregister(self, cache_id: int) -> None:
        controls.apply_faults("unregister_cache")
        with self._lock:
            cache = self._caches.get(cache_id)
            if cache is None:
                return
            holders = self.links.holders(cache.owned)
            require(
                not holders, f"the links with clusters {holders} hold this memory; unlink first", "FAILED"
            )
            del self._caches[cache_id]
            for region in cache.owned:
                self._device.remove(self._regions.pop(region.address))

    def pull_blocks(
        self,
        cluster_id: int,
        model_id: int,
        cache_id: int,
        sources: Sequence[int],
        destinations: Sequence[int],
        layers: transfer.Layers,
    ) -> None:
        require(cluster_id != self.options.cluster_id, "a cluster cannot pull from itself")
        cache = self._caches.get(cache_id)
        if cache is None:
            raise StatusError("KV_CACHE_NOT_EXIST", f"the destination, cache {cache_id}, is not registered")
        layout = cache.entry.layout
        require(cache.entry.remote_accessible, "the destination is not remote accessible")
        remote_tensors, local_tensors = layers.select(layout.tensors)
        runs = _merge(sources, destinations, layout.rows)
        entries, limit = len(local_tensors) + 2 * len(runs), cann.release.max_pull_entries
        require(entries <= limit, f"tensors + 2 * runs is {entries}, and one pull allows {limit}")

        with self.links.transfer("pull_blocks", cluster_id) as link:
            remote = self._look_up(link, model_id)
            remote_tensors = remote_tensors or list(range(remote.layout.tensors))
            require(
                len(remote_tensors) == len(local_tensors), "the two ends have different numbers of tensors"
            )
            _check_source(remote.layout, layout, remote_tensors, runs)
            spans = [
                transfer.Span(region, run.destination * layout.stride, run.blocks * layout.stride)
                for region in self._reachable(cache, local_tensors, link)
                for run in runs
            ]
            extents = [(run.source * layout.stride, run.blocks * layout.stride) for run in runs]
            request = ReadBlocks(link.token, remote.cache_id, remote_tensors, extents)
            transfer.pull(link, request, spans, self.options.timeout_s)

    def _registered(self) -> frozenset[Shadow]:
        with self._lock:
            return frozenset(self._regions.values())

    def _add_regions(self, addresses: Sequence[int], size: int) -> frozenset[Shadow]:
        existing = {(region.address, region.size) for region in self._regions.values()}
        new = {(address, size) for address in addresses} - existing
        for (start, length), (next_start, _) in itertools.pairwise(sorted(existing | new)):
            status = "PARAM_INVALID" if self.options.mode == "hixl" else "FAILED"
            require(start + length <= next_start, f"regions {start:#x} and {next_start:#x} overlap", status)
        total, limit = len(existing | new), 4096 if self.options.is_unlimited else 240
        require(
            total <= limit, f"{total} regions are more than the {limit} that a process may have", "FAILED"
        )
        needs_alignment = os.environ.get("HCCL_INTRA_ROCE_ENABLE") != "1" and not controls.settings.is_a5
        for address, _ in new:
            forbid(
                address % _ALIGNMENT and needs_alignment,
                f"region {address:#x} is not aligned to 2 MiB, so a link over HCCS could fail later; "
                "align it, or set HCCL_INTRA_ROCE_ENABLE=1",
            )
        added: list[Shadow] = []
        try:
            added.extend(self._device.add(address, size) for address, _ in new)
        except ViolationError:
            for region in added:
                self._device.remove(region)
            raise
        self._regions.update({region.address: region for region in added})
        return frozenset(added)

    def _look_up(self, link: Link, model_id: int) -> CacheEntry:
        if link.table is None:  # copied once, so later registrations stay unknown to this link
            table = fabric.ask(link.peer.endpoint, GetTable(link.token), self.options.timeout_s)
            link.table = msgspec.convert(table, dict[int, CacheEntry])
        require(
            model_id in link.table, f"the link knows no cache with model_id {model_id}", "KV_CACHE_NOT_EXIST"
        )
        require(link.table[model_id].remote_accessible, "the source is not remote accessible")
        return link.table[model_id]

    def _reachable(self, cache: _Cache, tensors: Sequence[int], link: Link) -> list[Shadow]:
        regions = [cache.regions[tensor] for tensor in tensors]
        forbid(
            not link.memory.issuperset(regions),
            f"cache {cache.entry.cache_id} of cluster {self.options.cluster_id} is out of reach: it was "
            "registered after linking, or the cache that first registered its memory is gone",
        )
        return regions

    def _serve(self, request: Request, link: Link) -> Answer:
        caches = self._caches.copy()
        if not isinstance(request, ReadBlocks):
            return Answer(
                {cache.model_id: cache.entry for cache in caches.values() if cache.model_id is not None}
            )
        forbid(request.cache_id not in caches, "the source was unregistered after this link copied the table")
        regions = self._reachable(caches[request.cache_id], request.tensors, link)
        return Answer(payload=[region.read(*extent) for region in regions for extent in request.extents])


def _merge(sources: Sequence[int], destinations: Sequence[int], local_blocks: int) -> list[_Run]:
    require(len(sources) == len(destinations), "the block lists differ in length")
    require(max(destinations) < local_blocks, f"block {max(destinations)} is past the local {local_blocks}")
    forbid(len(set(destinations)) < len(destinations), "a destination block is named twice")
    runs = [_Run(sources[0], destinations[0], 0)]
    for source, destination in zip(sources, destinations, strict=True):
        last = runs[-1]
        if (source, destination) == (last.source + last.blocks, last.destination + last.blocks):
            last.blocks += 1
        else:
            runs.append(_Run(source, destination, 1))
    return runs


def _check_source(remote: Layout, local: Layout, tensors: Sequence[int], runs: Sequence[_Run]) -> None:
    forbid(
        (remote.stride, remote.dtype) != (local.stride, local.dtype),
        f"the peer's blocks are {remote.stride} bytes of {remote.dtype} and ours {local.stride} bytes of "
        f"{local.dtype}; a device would move the wrong bytes without an error",
    )
    forbid(tensors[-1] >= remote.tensors, f"src_layer_range runs past the peer's {remote.tensors} tensors")
    # The real library checks only where each run starts.
    require(
        all(run.source < remote.rows for run in runs), f"a run starts past the peer's {remote.rows} blocks"
    )
    forbid(
        any(run.source + run.blocks > remote.rows for run in runs),
        f"a run ends past the peer's {remote.rows} blocks",
    )
