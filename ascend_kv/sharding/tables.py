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
    src_shard: int = 0  # of the tokens, on the ranks that hold the sources


class Cut(NamedTuple):
    """How one side holds a prompt that is cut into parts of equal length. Shards take turns at them."""

    parts: int = 1  # in one rank's block
    shards: int = 1
    turn: int = 1  # in parts

    def positions(self, shard: int, held: Blocks) -> Blocks:
        """Where in the prompt those of a shard's parts belong."""
        return (held // self.turn * self.shards + shard) * self.turn + held % self.turn

    def locate(self, positions: Blocks) -> tuple[Blocks, Blocks]:
        """The shard that holds each of the prompt's parts, and its number among that shard's."""
        turns = positions // self.turn
        return turns % self.shards, turns // self.shards * self.turn + positions % self.turn


def covering(tokens: int, groups: Sequence[Group], tables: Sequence[Sequence[int]]) -> list[Blocks]:
    """Cuts each group's table to the first `tokens` tokens, without lookahead and scratch blocks."""
    return [
        np.array(() if group.kind == "nothing" else table[: -(-tokens // group.block_size)], np.int64)
        for group, table in zip(groups, tables, strict=True)
    ]


def pair_tokens(src: Blocks, dst: Blocks, theirs: Cut, ours: Cut, shard: int = 0) -> list[Pairs]:
    """Pairs the parts that our `shard` holds with the peer's parts of the same tokens."""
    entries = np.flatnonzero(dst)
    if not entries.size:
        return []
    their_end = len(src) * theirs.parts * theirs.shards
    if entries[-1] * ours.parts * ours.shards >= their_end:
        raise BlockError(f"the peer's {len(src)} blocks end before our block number {entries[-1]}")
    if theirs == ours == Cut():
        return [Pairs(_require_held(src[entries]), dst[entries])]
    held = (entries[:, None] * ours.parts + np.arange(ours.parts)).ravel()
    # The last part repeats: vLLM does not clear what we are to fill, and stale bytes can read as NaN.
    src_shards, there = theirs.locate(np.minimum(ours.positions(shard, held), their_end - 1))
    sources, destinations = _require_held(src[there // theirs.parts]), dst[held // ours.parts]
    sizes = theirs.parts, ours.parts, theirs.shards
    kinds = np.ravel_multi_index((there % theirs.parts, held % ours.parts, src_shards), sizes)
    return [
        Pairs(sources[kinds == kind], destinations[kinds == kind], *map(int, np.unravel_index(kind, sizes)))
        for kind in np.unique(kinds)
    ]


def pair_state(src: Blocks, dst: Blocks) -> list[Pairs]:
    """Pairs the blocks with the live state or ring: the last of each table, whatever the block size."""
    if not src.size or np.flatnonzero(dst).tolist() != [len(dst) - 1]:
        raise BlockError(
            "only the live recurrent state can be loaded; use the Mamba cache mode align or none"
        )
    return [Pairs(_require_held(src[-1:]), dst[-1:])]


def _require_held(blocks: Blocks) -> Blocks:
    if (blocks == NULL_BLOCK).any():
        raise BlockError("the peer has dropped a block that we need; do both sides use one sliding window?")
    return blocks
