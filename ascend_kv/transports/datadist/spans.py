"""How cache tensors become memory that LLMDataDist will register. Pure functions.

It takes dense arrays that do not overlap, so views that share memory merge into one span, which is
declared in units that divide every block, stride and offset inside it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ascend_kv.memory.layout import Region


class Placed(NamedTuple):
    region: Region
    address: int
    storage: int  # memory between two regions is known to exist only inside one storage


class Span(NamedTuple):
    address: int
    size: int
    unit: int

    def overlaps(self, other: "Span") -> bool:
        return self.address < other.address + other.size and other.address < self.address + self.size


def spans_of(regions: Sequence[Placed], alignment: int, at_most: int) -> list[Span]:
    """Each region's span. Whole storages merge only if there would otherwise be too many."""
    spans = _merge(regions, alignment, whole_storages=False)
    return spans if len(set(spans)) <= at_most else _merge(regions, alignment, whole_storages=True)


def _merge(regions: Sequence[Placed], alignment: int, *, whole_storages: bool) -> list[Span]:
    families: list[list[Placed]] = []
    end = 0
    for placed in sorted(set(regions), key=lambda placed: placed.address):
        is_neighbour = bool(families) and placed.storage == families[-1][-1].storage
        if not (placed.address < end or (is_neighbour and (whole_storages or placed.address % alignment))):
            families.append([])
        families[-1].append(placed)
        end = max(end, placed.address + placed.region.extent)
    span_of = {placed: span for family in families for span in [_covering(family)] for placed in family}
    return [span_of[placed] for placed in regions]


def _covering(family: Sequence[Placed]) -> Span:
    start = family[0].address
    size = max(placed.address + placed.region.extent for placed in family) - start
    unit = math.gcd(
        *(n for p in family for n in (p.address - start, p.region.form.size, p.region.block_stride))
    )
    return Span(start, size, unit)
