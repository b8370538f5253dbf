"""Block tables, and which of P's blocks fills which of D's. They pair by token position."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ascend_kv.errors import BlockError
from ascend_kv.memory.plan import Blocks
from ascend_kv.sharding.spec import Group

NULL_BLOCK = 0
"""vLLM's placeholder. In D's tables it also stands for the blocks that must not be written."""


class Pairs(NamedTuple):
    """Blocks that pair up: part `src_part` of each source goes to part `dst_part` of its destination."""

    src: Blocks
    dst: Blocks
    src_part: int = 0
    dst_part: int = 0


def covering(tokens: int, groups: Sequence[Group], tables: Sequence[Sequence[int]]) -> list[Blocks]:
    """Cuts each group's table to the first `tokens` tokens, without lookahead and scratch blocks."""
    return [
        np.array(() if group.kind == "nothing" else table[: -(-tokens // group.block_size)], np.int64)
        for group, table in zip(groups, tables, strict=True)
    ]


def pair_tokens(src: Blocks, dst: Blocks, src_parts: int, dst_parts: int) -> list[Pairs]:
    """Pairs blocks by token position. Each side's block is that many parts, all of one size."""
    positions = np.flatnonzero(dst)
    if not positions.size:
        return []
    if positions[-1] * dst_parts >= len(src) * src_parts:
        raise BlockError(f"the peer's {len(src)} blocks end before our block number {positions[-1]}")
    if src_parts == dst_parts == 1:
        return [Pairs(_require_held(src[positions]), dst[positions])]
    ours = (positions[:, None] * dst_parts + np.arange(dst_parts)).ravel()
    # The last part repeats: vLLM does not clear what we are to fill, and stale bytes can read as NaN.
    theirs = np.minimum(ours, len(src) * src_parts - 1)
    sources, destinations = _require_held(src[theirs // src_parts]), dst[ours // dst_parts]
    kinds = theirs % src_parts * dst_parts + ours % dst_parts
    return [
        Pairs(sources[kinds == kind], destinations[kinds == kind], *divmod(kind, dst_parts))
        for kind in np.unique(kinds).tolist()
    ]


def pair_state(src: Blocks, dst: Blocks) -> list[Pairs]:
    """Pairs the blocks with the live recurrent state: the last of each table, whatever the block size."""
    if not src.size or np.flatnonzero(dst).tolist() != [len(dst) - 1]:
        raise BlockError(
            "only the live recurrent state can be loaded; use the Mamba cache mode align or none"
        )
    return [Pairs(_require_held(src[-1:]), dst[-1:])]


def _require_held(blocks: Blocks) -> Blocks:
    if (blocks == NULL_BLOCK).any():
        raise BlockError("the peer has dropped a block that we need; do both sides use one sliding window?")
    return blocks
