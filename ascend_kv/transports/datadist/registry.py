"""The memory that this process has registered with LLMDataDist, shared by its Nodes."""

import itertools
import logging
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct

from ascend_kv.memory import npu
from ascend_kv.memory.layout import Natural
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.datadist.library import Instance, StatusError, statuses
from ascend_kv.transports.datadist.spans import AddressedRegion, Span, spans_of

log = logging.getLogger(__name__)

_MAX_BYTES = 50 * 10**9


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


class Registry:
    """Registers memory with LLMDataDist, and counts its users. It is not thread-safe.

    `generation` counts the registrations, because a link reaches only memory registered before it.
    """

    def __init__(self, instance: Instance, cluster_id: int, max_regions: int) -> None:
        self._instance = instance
        self._cluster_id = cluster_id
        self._max_regions = max_regions
        self._model_ids = itertools.count()
        self._caches: dict[int, _Cache] = {}
        self.generation = 0

    def handle(self, model_id: int) -> object:
        return self._caches[model_id].handle

    def add(self, memory: Memory) -> Locations:
        # Only HCCS needs the alignment, and this variable forces RoCE.
        alignment = 1 if os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "1" else npu.HCCS_ALIGNMENT
        regions = [
            AddressedRegion(region, address, tensor.untyped_storage().data_ptr())
            for region, address, tensor in zip(memory.layout, memory.addresses, memory.tensors, strict=True)
        ]
        taken = list(self._located())
        spans = spans_of(regions, alignment, self._max_regions - len(taken))
        refusals: dict[Span, str] = {}
        alike: dict[tuple[int, int], list[Span]] = defaultdict(list)
        for span in dict.fromkeys(spans):
            if span in taken:
                continue
            if refusal := self._refusal(span, taken, alignment):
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
                with statuses():
                    self._instance.datadist.cache_manager.unregister_cache(cache.handle.cache_id)
            except StatusError as error:
                log.info("a closed Node's memory stays registered for now: %s", error.name)
            else:
                del self._caches[cache.model_id]

    def _located(self) -> dict[Span, tuple[int, int]]:
        return {
            span: (c.model_id, index) for c in self._caches.values() for index, span in enumerate(c.spans)
        }

    def _used_by(self, locations: Locations) -> set[_Cache]:
        return {self._caches[location.cache] for location in locations if isinstance(location, Location)}

    def _refusal(self, span: Span, taken: list[Span], alignment: int) -> str | None:
        if span.address % alignment:
            return "its memory does not start on a 2 MiB boundary, as HCCS needs"
        if any(span.overlaps(other) for other in taken):
            return "it overlaps memory that another Node registered in another shape"
        if len(taken) >= self._max_regions:
            return f"LLMDataDist registers at most {self._max_regions} regions a process"
        if span.size + sum(other.size for other in taken) > _MAX_BYTES:
            return "LLMDataDist registers at most 50 GB a process"
        return None

    def _register(self, spans: list[Span], memory: Memory) -> None:
        model_id, (_, size, unit) = next(self._model_ids), spans[0]
        with statuses():
            handle = self._instance.datadist.cache_manager.register_blocks_cache(
                self._instance.bytes_desc(len(spans), size // unit, unit),
                [span.address for span in spans],
                self._instance.api.BlocksCacheKey(self._cluster_id, model_id),
            )
        self._caches[model_id] = _Cache(model_id, handle, spans, memory.tensors)
        self.generation += 1
