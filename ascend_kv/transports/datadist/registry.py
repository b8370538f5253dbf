"""The memory that this process has registered with LLMDataDist, shared by its Nodes."""

import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from ascend_kv.errors import KVError
from ascend_kv.memory.layout import Natural
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.datadist.library import Instance, StatusError
from ascend_kv.transports.datadist.spans import AddressedRegion, Span, spans_of

log = logging.getLogger(__name__)


class Location(Struct, frozen=True, array_like=True):
    """Where a region starts among the registered caches."""

    cache: Natural  # the model_id of its key
    tensor: Natural
    unit: Natural
    offset: Natural


Locations = tuple[Location | str, ...]
"""For each region, its location, or else the reason why it could not be registered."""


@dataclass(eq=False)
class _Cache:
    """One registered LLMDataDist cache: spans of one size and unit, which a single call can pull."""

    model_id: int
    handle: Any
    spans: list[Span]
    kept_alive: tuple[torch.Tensor, ...]  # the library holds no reference
    users: int = 0


class Limits(NamedTuple):
    """What a process may register."""

    regions: int
    size: float
    alignment: int


class Registry:
    """Registers memory with LLMDataDist, and counts its users. It is not thread-safe.

    `generation` counts the registrations, because a link reaches only memory registered before it.
    """

    def __init__(self, instance: Instance, cluster_id: int, limits: Limits) -> None:
        self._instance = instance
        self._cluster_id = cluster_id
        self._limits = limits
        self._model_ids = itertools.count()
        self._caches: dict[int, _Cache] = {}
        self.generation = 0

    @property
    def size(self) -> int:
        return sum(cache.spans[0].size * len(cache.spans) for cache in list(self._caches.values()))

    def handle(self, model_id: int) -> object:
        return self._caches[model_id].handle

    def add(self, memory: Memory) -> Locations:
        storages = [tensor.untyped_storage().data_ptr() for tensor in memory.tensors]
        regions = list(map(AddressedRegion, memory.layout, memory.addresses, storages, memory.slice_bytes))
        taken = list(self._located())
        spans = spans_of(regions, self._limits.alignment, self._limits.regions - len(taken))
        refusals: dict[Span, str] = {}
        alike: dict[tuple[int, int], list[Span]] = defaultdict(list)
        for span in dict.fromkeys(spans):
            if span in taken:
                continue
            if refusal := self._refusal(span, taken):
                refusals[span] = refusal
            else:
                taken.append(span)
                alike[span.size, span.unit].append(span)
        for group in alike.values():
            try:
                self._register(group, memory)
            except StatusError as error:
                refusals |= dict.fromkeys(group, f"LLMDataDist gave {error.name} on registering it")

        located = self._located()
        locations = tuple(
            refusals.get(span) or Location(*located[span], span.unit, entry.address - span.address)
            for span, entry in zip(spans, regions, strict=True)
        )
        for cache in self._used_by(locations):
            cache.users += 1
        return locations

    def remove(self, locations: Locations) -> bool:
        """Drops one store's references, and returns whether any memory can now be unregistered."""
        for cache in self._used_by(locations):
            cache.users -= 1
        return any(not cache.users for cache in self._caches.values())

    def unregister_unused(self) -> None:
        """Unregisters the caches that have no users.

        The library refuses those that a link still holds, and they stay alive until the next call.
        """
        for cache in [cache for cache in self._caches.values() if not cache.users]:
            try:
                with self._instance.calling():
                    self._instance.datadist.cache_manager.unregister_cache(cache.handle.cache_id)
                    del self._caches[cache.model_id]
            except (StatusError, KVError) as error:
                log.info("a closed Node's memory stays registered for now: %s", error)

    def register_again(self) -> None:
        """Registers every cache with a library that has just restarted, under the key that peers know."""
        for cache in self._caches.values():
            cache.handle = self._handle_for(cache.spans, cache.model_id)
        self.generation += 1

    def _located(self) -> dict[Span, tuple[int, int]]:
        return {
            span: (c.model_id, index) for c in self._caches.values() for index, span in enumerate(c.spans)
        }

    def _used_by(self, locations: Locations) -> set[_Cache]:
        return {self._caches[location.cache] for location in locations if isinstance(location, Location)}

    def _refusal(self, span: Span, taken: list[Span]) -> str | None:
        if span.address % self._limits.alignment:
            return "its memory does not start on a 2 MiB boundary, as HCCS needs"
        if any(span.overlaps(other) for other in taken):
            return "it overlaps memory that another Node registered in another shape"
        if len(taken) >= self._limits.regions:
            return f"LLMDataDist registers at most {self._limits.regions} regions a process"
        if span.size + sum(other.size for other in taken) > self._limits.size:
            return f"max_registered_bytes is {self._limits.size:.0f}"
        return None

    def _register(self, spans: list[Span], memory: Memory) -> None:
        model_id = next(self._model_ids)
        with self._instance.calling():
            self._caches[model_id] = _Cache(
                model_id, self._handle_for(spans, model_id), spans, memory.tensors
            )
        self.generation += 1

    def _handle_for(self, spans: list[Span], model_id: int) -> Any:
        _, size, unit = spans[0]
        return self._instance.datadist.cache_manager.register_blocks_cache(
            self._instance.bytes_desc(len(spans), size // unit, unit),
            [span.address for span in spans],
            self._instance.api.BlocksCacheKey(self._cluster_id, model_id),
        )
