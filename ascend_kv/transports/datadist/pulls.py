"""Translates a plan into calls of LLMDataDist's `pull_blocks`. It does no I/O.

`pull_blocks` moves only whole units, which are the blocks of a registered cache, and validates almost
nothing. So the checks are made here.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ascend_kv.memory.layout import Layout
from ascend_kv.memory.plan import Blocks, Copy, Plan
from ascend_kv.transports.datadist.registry import Location, Locations

_MAX_WORDS = 7160  # tensors + 2 * runs, in one call
_MAX_TENSORS = 1024
# The timeout is for a whole call, and the slowest link that the vendor lists moves 0.7 GB/s.
_MAX_CALL_BYTES = 1 << 30
# Each unit's index goes into a Python list, so very small units would be too slow.
_MAX_UNITS_PER_BLOCK = 4096


class Side(NamedTuple):
    """One side of a transfer: its layout, and where each region is registered."""

    layout: Layout
    locations: Locations

    def location(self, region: int) -> Location:
        location = self.locations[region]
        assert isinstance(location, Location), "why_not_direct() lets only registered regions through"
        return location


class Pull(NamedTuple):
    """The arguments of one `pull_blocks` call."""

    src_cache: int
    dst_cache: int
    src_tensors: range
    dst_tensors: range
    src_units: list[int]
    dst_units: list[int]


def why_not_direct(plan: Plan, source: Side, destination: Side) -> str | None:
    for copy in plan:
        theirs, ours = source.locations[copy.src_region], destination.locations[copy.dst_region]
        if isinstance(theirs, str):
            return f"the peer's cache {copy.src_region} is not registered: {theirs}"
        if isinstance(ours, str):
            return f"our cache {copy.dst_region} is not registered: {ours}"
        # The library would use our unit on both sides, and silently move the wrong bytes.
        if theirs.unit != ours.unit:
            return (
                f"cache {copy.dst_region} is in units of {theirs.unit} bytes on the peer and {ours.unit} here"
            )
        strides = (copy.src_stride, copy.dst_stride) if copy.repeat > 1 else ()
        if any(size % ours.unit for size in (copy.length, copy.src_offset, copy.dst_offset, *strides)):
            return f"LLMDataDist cannot move parts of cache {copy.dst_region}'s {ours.unit}-byte units"
        if copy.bytes_per_block // ours.unit > _MAX_UNITS_PER_BLOCK:
            return f"cache {copy.dst_region} shares its memory in units of only {ours.unit} bytes"
    return None


def pulls(plan: Plan, source: Side, destination: Side) -> Iterator[Pull]:
    """Yields the calls that carry out a plan, which must have passed `why_not_direct`.

    Copies that differ only in their tensor, as a model's layers do, share calls.
    """
    alike: dict[Hashable, list[Copy]] = defaultdict(list)
    for copy in plan:
        theirs, ours = source.location(copy.src_region), destination.location(copy.dst_region)
        strides = (
            source.layout[copy.src_region].block_stride,
            destination.layout[copy.dst_region].block_stride,
        )
        where = theirs.cache, theirs.offset, ours.cache, ours.offset, strides
        alike[where, id(copy.src_blocks), id(copy.dst_blocks), copy[4:]].append(copy)

    for copies in alike.values():
        first = copies[0]
        theirs, ours = source.location(first.src_region), destination.location(first.dst_region)
        # The library merges adjacent units only when both ids rise, and does not sort them.
        order = np.argsort(first.src_blocks, kind="stable")
        src = _units(
            source, first.src_region, first.src_blocks[order], first.src_offset, first.src_stride, first
        )
        dst = _units(
            destination, first.dst_region, first.dst_blocks[order], first.dst_offset, first.dst_stride, first
        )
        pairs = {
            (source.location(c.src_region).tensor, destination.location(c.dst_region).tensor) for c in copies
        }
        for src_tensors, dst_tensors in _ranges(sorted(pairs)):
            for part in _within_limits(src, dst, len(src_tensors), ours.unit):
                yield Pull(
                    theirs.cache, ours.cache, src_tensors, dst_tensors, src[part].tolist(), dst[part].tolist()
                )


def run_starts(src: Blocks, dst: Blocks) -> Blocks:
    """Returns the index of each pair that starts a new contiguous run."""
    continues = (np.diff(src) == 1) & (np.diff(dst) == 1)
    return np.flatnonzero(np.concatenate([[len(src) > 0], ~continues]))


def _units(side: Side, region: int, blocks: Blocks, offset: int, stride: int, copy: Copy) -> Blocks:
    location = side.location(region)
    pieces = location.offset + offset + np.arange(copy.repeat) * stride
    starts = (blocks[:, None] * side.layout[region].block_stride + pieces) // location.unit
    return (starts[..., None] + np.arange(copy.length // location.unit)).ravel()


def _ranges(pairs: list[tuple[int, int]]) -> Iterator[tuple[range, range]]:
    src, dst = np.array(pairs).T
    starts = run_starts(src, dst).tolist()
    for start, stop in zip(starts, [*starts[1:], len(pairs)], strict=True):
        for at in range(start, stop, _MAX_TENSORS):
            count, (first_src, first_dst) = min(_MAX_TENSORS, stop - at), pairs[at]
            yield range(first_src, first_src + count), range(first_dst, first_dst + count)


def _within_limits(src: Blocks, dst: Blocks, tensors: int, unit: int) -> Iterator[slice]:
    by_runs = run_starts(src, dst)[:: (_MAX_WORDS - tensors) // 2].tolist()
    by_bytes = range(0, len(src), max(_MAX_CALL_BYTES // (tensors * unit), 1))
    cuts = sorted({*by_runs, *by_bytes, len(src)})
    return map(slice, cuts, cuts[1:])
