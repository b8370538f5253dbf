"""Plans: which bytes go where. Pure functions; layouts in, copies out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_kv.errors import BlockError
from ascend_kv.memory.layout import Layout, require_same_blocks

Blocks = NDArray[np.int64]
Groups = Sequence[Blocks]
"""A block list for each cache group."""

_FEW = 256  # below this many ids, Python is done before numpy has begun


class Copy(NamedTuple):
    """A strided copy between two regions, done for each pair of blocks.

    It moves `repeat` pieces of `length` bytes, which start at an offset and lie a stride apart.
    csrc/module.cpp reads the fields by position.
    """

    src_region: int
    dst_region: int
    src_blocks: Blocks
    dst_blocks: Blocks
    length: int
    src_offset: int = 0
    dst_offset: int = 0
    repeat: int = 1
    src_stride: int = 0
    dst_stride: int = 0

    @property
    def bytes_per_block(self) -> int:
        return self.length * self.repeat

    @property
    def size(self) -> int:
        return len(self.src_blocks) * self.bytes_per_block


Plan = Sequence[Copy]


def as_blocks(ids: Any) -> Blocks:
    """Copies a list, range, array or tensor of block ids into an int64 array."""
    try:
        blocks = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
    except (TypeError, ValueError):
        blocks = np.asarray(None)
    if blocks.ndim != 1 or (blocks.size and blocks.dtype.kind not in "iu"):
        raise BlockError(f"block ids must be a flat list of 64-bit integers, not {ids!r:.80}")
    return blocks.astype(np.int64)


def require_in_range(blocks: Blocks, count: int) -> None:
    unsigned = blocks.view(np.uint64)  # so that a negative id is too large as well
    if blocks.size and (max(unsigned.tolist()) if blocks.size < _FEW else unsigned.max()) >= count:
        stray = blocks[unsigned >= count][0]
        raise BlockError(f"block {stray} is out of range: the caches have {count} blocks")


def require_distinct(blocks: Blocks) -> None:
    if blocks.size < _FEW and len(set(blocks.tolist())) == blocks.size:
        return
    ordered = np.sort(blocks)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if repeated.size:
        raise BlockError(f"destination block {repeated[0]} is repeated")


def require_equal_counts(leased: int, ours: int) -> None:
    if leased != ours:
        raise BlockError(f"block counts differ: the lease has {leased} blocks, the destination {ours}")


def require_leased(plan: Plan, source: Layout, leased: Groups) -> None:
    """Raises unless every source block of the plan is in the lease."""
    lists = {(source[copy.src_region].group, id(copy.src_blocks)): copy.src_blocks for copy in plan}
    for (group, _), blocks in lists.items():
        allowed = leased[group] if group < len(leased) else blocks[:0]
        if blocks is allowed or (allowed.size < _FEW and set(blocks.tolist()).issubset(allowed.tolist())):
            continue
        if (strays := blocks[~np.isin(blocks, allowed)]).size:
            raise BlockError(f"block {strays[0]} of group {group} is not in the lease")


def whole_blocks(source: Layout, destination: Layout, src: Groups, dst: Groups) -> Plan:
    """Plans a copy of whole blocks between caches of one format, pairing each group's ids in order."""
    require_same_blocks(source, destination)
    _require_pairs(source, src, dst)
    return [
        Copy(index, index, src[region.group], dst[region.group], region.form.size)
        for index, region in enumerate(source)
    ]


def chunks(plan: Plan, limit: int) -> Iterator[Plan]:
    """Splits a plan into plans of at most `limit` bytes, which move the same bytes in the same order."""
    chunk: list[Copy] = []
    room = limit
    for copy in (part for whole in plan for part in _with_blocks_within(whole, limit)):
        done = 0
        while done < len(copy.src_blocks):
            if room < copy.bytes_per_block:
                yield chunk
                chunk, room = [], limit
            taken = slice(done, done + room // copy.bytes_per_block)
            chunk.append(copy._replace(src_blocks=copy.src_blocks[taken], dst_blocks=copy.dst_blocks[taken]))
            done = taken.stop
            room -= chunk[-1].size
    if chunk:
        yield chunk


def _with_blocks_within(copy: Copy, limit: int) -> Iterator[Copy]:
    """Splits a copy whose share of one block is over the limit, between pieces if that is enough."""
    if copy.bytes_per_block <= limit:
        yield copy
        return
    pieces_at_once = max(limit // copy.length, 1)
    for block in range(len(copy.src_blocks)):
        for piece in range(0, copy.repeat, pieces_at_once):
            for byte in range(0, copy.length, limit):
                yield copy._replace(
                    src_blocks=copy.src_blocks[block : block + 1],
                    dst_blocks=copy.dst_blocks[block : block + 1],
                    length=min(limit, copy.length - byte),
                    src_offset=copy.src_offset + piece * copy.src_stride + byte,
                    dst_offset=copy.dst_offset + piece * copy.dst_stride + byte,
                    repeat=min(pieces_at_once, copy.repeat - piece),
                )


def _require_pairs(layout: Layout, src: Groups, dst: Groups) -> None:
    needed = max((region.group + 1 for region in layout), default=0)
    if len(src) != len(dst) or len(src) < needed:
        raise BlockError(
            f"the caches have {needed} groups, the source {len(src)}, the destination {len(dst)}"
        )
    for theirs, ours in zip(src, dst, strict=True):
        require_equal_counts(len(theirs), len(ours))
