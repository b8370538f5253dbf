"""Estimates the time of the direct and the packed route from run lengths and a link profile."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ascend_kv.memory.layout import Layout
from ascend_kv.memory.plan import Plan
from ascend_kv.transports.datadist.profiles import Profile
from ascend_kv.transports.datadist.pulls import run_starts

# All three are guesses, which `ascend-kv accept` puts to the test. They are meant to overestimate the cost of
# packing, so that a close call goes direct.
PACKING_BYTES_PER_S = 200e9  # a gather and a scatter together
CHUNK_OVERHEAD_S = 300e-6  # control messages, an upload of indices on each side, and waits
LAUNCH_S = 30e-6  # of one operator, from Python

Runs = Mapping[int, int]
"""How many contiguous runs there are of each length in bytes. Each is one descriptor."""


class Estimate(NamedTuple):
    """The estimated seconds of each route. The packed route takes `packed_link_s + packing_s`."""

    direct_s: float
    packed_link_s: float
    packing_s: float

    @property
    def prefers_packed(self) -> bool:
        return self.packed_link_s + self.packing_s < self.direct_s


def estimate(runs: Runs, profile: Profile, slot_bytes: int, copies: int) -> Estimate:
    """Estimates a plan of so many `copies`. Each is a launch on both sides, in each of its chunks."""
    size = sum(length * count for length, count in runs.items())
    full, rest = divmod(size, slot_bytes)
    chunks = Counter({slot_bytes: full}) + Counter({rest: 1} if rest else {})
    launches = 2 * (copies + chunks.total())
    packing_s = size / PACKING_BYTES_PER_S + chunks.total() * CHUNK_OVERHEAD_S + launches * LAUNCH_S
    return Estimate(link_seconds(runs, profile), link_seconds(chunks, profile), packing_s)


def link_seconds(runs: Runs, profile: Profile) -> float:
    """Returns the time that these runs take on the link.

    A run below the profile's range takes as long as its smallest segment, and one above it has the largest
    segment's bandwidth.
    """
    lengths = np.maximum(list(runs), profile.segment_bytes[0])
    gb_per_s = np.interp(np.log(lengths), np.log(profile.segment_bytes), profile.gb_per_s)
    return float((lengths / (gb_per_s * 1e9) * list(runs.values())).sum())


def runs_of(plan: Plan, source: Layout, destination: Layout) -> Runs:
    """Counts a plan's runs by length, merging blocks that are adjacent on both sides."""
    runs: Counter[int] = Counter()
    by_lists: dict[tuple[int, int], Counter[int]] = {}
    for copy in plan:
        if (
            not source[copy.src_region].block_stride
            == destination[copy.dst_region].block_stride
            == copy.length
        ):
            runs[copy.length] += len(copy.src_blocks) * copy.repeat
            continue
        lists = id(copy.src_blocks), id(copy.dst_blocks)
        if lists not in by_lists:
            order = np.argsort(copy.src_blocks, kind="stable")
            starts = run_starts(copy.src_blocks[order], copy.dst_blocks[order])
            by_lists[lists] = Counter(np.diff(starts, append=len(order)).tolist())
        for blocks, count in by_lists[lists].items():
            runs[blocks * copy.length] += count
    return runs
