"""Cuts two sides' blocks into parts that pair up, and finds the loops that copy one part."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ascend_kv.errors import LayoutError
from ascend_kv.sharding import tables
from ascend_kv.sharding.layout import Axis, Cache, Piece, require_equal
from ascend_kv.sharding.spec import Group


class Loop(NamedTuple):
    """One level of a nested copy."""

    size: int
    src_stride: int
    dst_stride: int


class Side(NamedTuple):
    """A piece, as one of the two engines holds it."""

    piece: Piece
    cache: Cache
    group: Group

    @property
    def rows(self) -> int:
        """The token rows of a block, on all ranks together."""
        return self.piece.pages.size * self.piece.tokens.size * self.cache.token_shard.of

    @property
    def geometry(self) -> tuple[int, ...]:
        """All that decides which tokens lie in a block."""
        size = 0 if self.group.is_one_block else self.group.block_size
        piece, cache = self.piece, self.cache
        return size, piece.pages.size, piece.tokens.size, cache.token_shard.of, cache.interleave

    def cut(self, rows: int) -> tables.Cut:
        """Says how it holds parts of that many rows."""
        shards, parts = self.cache.token_shard.of, self.rows // rows
        turn = self.cache.interleave * parts // self.group.block_size
        return tables.Cut(parts // shards, shards, max(turn, 1))


class Parts(NamedTuple):
    """How the parts of two sides' blocks pair up."""

    loops: list[Loop]  # over one part
    src_starts: list[int]  # of each part in its block
    dst_starts: list[int]
    src_cut: tables.Cut
    dst_cut: tables.Cut
    src_shards: Sequence[int]  # the token shards that `src_cut` counts
    dst_shard: int


def cut_into_parts(theirs: Side, ours: Side) -> Parts:
    """Cuts both sides' blocks into parts that hold equally many tokens."""
    src, dst, shard = theirs.piece, ours.piece, ours.cache.token_shard
    if theirs.geometry == ours.geometry:  # whole blocks then pair up, shard to shard
        loops = [_along(src.pages, dst.pages), _along(src.tokens, dst.tokens)]
        return Parts(loops, [0], [0], tables.Cut(), tables.Cut(), [shard.number], 0)
    if ours.group.is_one_block:
        raise LayoutError(
            f"its ring has {theirs.rows} rows on the peer and {ours.rows} here; "
            "do both sides draft equally many tokens?"
        )
    if dst.sharing == "unknown":
        what = "it cannot be split, and the number of ranks that divide its tokens"
        require_equal(what, theirs.cache.token_shard.of, shard.of)
    their_size, our_size = theirs.group.block_size, ours.group.block_size
    # Our oldest block in a window is cached whole, so it must lie inside one that the peer still has.
    straddles = ours.group.kind == "window" and their_size % our_size
    if straddles or theirs.rows * our_size != ours.rows * their_size:
        raise LayoutError(
            f"the block size is {their_size} on the peer and {our_size} here, "
            "and this cache cannot be cut that way"
        )
    rows = math.gcd(src.tokens.size, dst.tokens.size)
    return Parts(
        [Loop(rows, src.tokens.stride, dst.tokens.stride)],
        _starts(src, rows),
        _starts(dst, rows),
        theirs.cut(rows),
        ours.cut(rows),
        range(theirs.cache.token_shard.of),
        shard.number,
    )


def _starts(piece: Piece, rows: int) -> list[int]:
    places = itertools.product(range(piece.pages.size), range(0, piece.tokens.size, rows))
    return [page * piece.pages.stride + token * piece.tokens.stride for page, token in places]


def _along(src: Axis, dst: Axis) -> Loop:
    return Loop(dst.size, src.stride, dst.stride)


def nest(outer: list[Loop], src: Piece, dst: Piece) -> tuple[int, Loop, list[Loop]]:
    """The fewest, longest copies: their length, the one loop that a Copy can repeat, and the other loops."""
    run = min(src.run_bytes, dst.run_bytes)
    runs = [Axis(p.run_bytes // run, run) if p.runs.size == 1 else p.runs for p in (src, dst)]
    require_equal("the NZ width", runs[0].size, runs[1].size)
    merged = [Loop(run, 1, 1)]
    for loop in sorted([*outer, _along(*runs)], key=lambda loop: loop.dst_stride):
        last = merged[-1]
        if loop[1:] == (last.size * last.src_stride, last.size * last.dst_stride):
            merged[-1] = last._replace(size=last.size * loop.size)
        elif loop.size > 1:
            merged.append(loop)
    contiguous, *strided = merged
    *unrolled, repeated = sorted(strided) or [Loop(1, 0, 0)]
    return contiguous.size, repeated, unrolled


def shifts(loops: list[Loop]) -> Iterator[tuple[int, int]]:
    """Unrolls the loops into each step's offsets in the source and the destination."""
    for counts in itertools.product(*(range(loop.size) for loop in loops)):
        steps = list(zip(counts, loops, strict=True))
        yield sum(n * loop.src_stride for n, loop in steps), sum(n * loop.dst_stride for n, loop in steps)
