"""Groups cache tensors into spans of memory that LLMDataDist will register. It does no I/O.

LLMDataDist takes dense arrays that do not overlap, so views that share memory merge into one span. A span is
declared in units that divide every block, stride and offset inside it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ascend_kv.memory.layout import Region


class AddressedRegion(NamedTuple):
    """A region with its address and the address of its tensor's storage."""

    region: Region
    address: int
    storage: int  # memory between two regions is known to exist only inside one storage
    slice_bytes: int = 0  # a part of a block that must be whole units too


class Span(NamedTuple):
    """Contiguous memory that is registered as one array of `unit`-byte blocks."""

    address: int
    size: int
    unit: int

    def overlaps(self, other: "Span") -> bool:
        return self.address < other.address + other.size and other.address < self.address + self.size


def spans_of(regions: Sequence[AddressedRegion], alignment: int, at_most: int) -> list[Span]:
    """Returns each region's span. Whole storages are merged only if there would otherwise be too many."""
    spans = _merge(regions, alignment, whole_storages=False)
    return spans if len(set(spans)) <= at_most else _merge(regions, alignment, whole_storages=True)


def _merge(regions: Sequence[AddressedRegion], alignment: int, *, whole_storages: bool) -> list[Span]:
    groups: list[list[AddressedRegion]] = []
    end = 0
    for entry in sorted(set(regions), key=lambda entry: entry.address):
        shares_storage = bool(groups) and entry.storage == groups[-1][-1].storage
        if not (entry.address < end or (shares_storage and (whole_storages or entry.address % alignment))):
            groups.append([])
        groups[-1].append(entry)
        end = max(end, entry.address + entry.region.extent)
    span_of = {entry: span for group in groups for span in [_covering(group)] for entry in group}
    return [span_of[entry] for entry in regions]


def _covering(group: Sequence[AddressedRegion]) -> Span:
    start = group[0].address
    size = max(entry.address + entry.region.extent for entry in group) - start
    unit = math.gcd(
        *(
            n
            for e in group
            for n in (e.address - start, e.region.form.size, e.region.block_stride, e.slice_bytes)
        )
    )
    return Span(start, size, unit)
