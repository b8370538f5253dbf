"""Plans how one of D's workers fills its blocks from P's, whose parallel sizes and block size may differ."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from ascend_kv.errors import LayoutError
from ascend_kv.memory.plan import Copy, Groups
from ascend_kv.sharding import tables
from ascend_kv.sharding.caches import Axis, Cache, Piece, WorkerLayout
from ascend_kv.sharding.heads import Share, Split, shares
from ascend_kv.sharding.spec import Group, Identity


class _Pairing(NamedTuple):
    """The arguments that decide which blocks pair."""

    src_group: int
    dst_group: int
    src_parts: int
    dst_parts: int


class _CopyTemplate(NamedTuple):
    """A Copy without its blocks, and with an offset for each part of a block."""

    src_region: int
    dst_region: int
    length: int
    src_offsets: list[int]
    dst_offsets: list[int]
    repeat: int
    src_stride: int
    dst_stride: int


class _Loop(NamedTuple):
    """One level of a nested copy."""

    size: int
    src_stride: int
    dst_stride: int


class ReshardPlanner:
    """Compares two layouts once, and then makes each request's plans cheaply."""

    def __init__(self, stages: Sequence[WorkerLayout], ours: WorkerLayout, rank: int) -> None:
        """`stages` has one worker of each of P's pipeline stages. `rank` is our tensor parallel rank."""
        self._theirs, self._ours, self._rank = stages[0], ours, rank
        self._templates: dict[tuple[range, _Pairing], list[_CopyTemplate]] = defaultdict(list)
        for field in structs.fields(Identity):
            values = [getattr(side.identity, field.name) for side in (self._theirs, ours)]
            if None not in values and not (field.name == "model" and self._theirs.has_fingerprint):
                _require_equal(field.encode_name, *values)
        found = defaultdict(list)
        for stage, layout in enumerate(stages):
            for region, cache in enumerate(layout.caches):
                found[cache.name].append((stage, region, cache))
        for region, cache in enumerate(ours.caches):
            if len(found[cache.name]) != 1:
                raise LayoutError(
                    f"the layers differ: the peer has {len(found[cache.name])} caches named {cache.name}, "
                    "and we have 1; do both sides run one model, with a draft model of one depth?"
                )
            try:
                self._add(*found[cache.name][0], region, cache)
            except LayoutError as error:
                raise LayoutError(f"cannot load {cache.name}: {error}") from None

    @property
    def stores(self) -> list[int]:
        """The ranks of all P's stores that a plan may read."""
        return sorted({store for stores, _ in self._templates for store in stores})

    def plans(self, src: Groups, dst: Groups, replica: int = 0) -> dict[int, list[Copy]]:
        """Makes a plan for each of P's stores that we read. `replica` picks among equal stores."""
        plans: dict[int, list[Copy]] = defaultdict(list)
        paired = {pairing: self._pair(pairing, src, dst) for pairing in {key[1] for key in self._templates}}
        for (stores, pairing), templates in self._templates.items():
            for pairs in paired[pairing]:
                plans[stores[(replica + self._rank) % len(stores)]] += _copies(templates, pairs)
        return plans

    def _pair(self, pairing: _Pairing, src: Groups, dst: Groups) -> list[tables.Pairs]:
        theirs, ours = src[pairing.src_group], dst[pairing.dst_group]
        if self._ours.groups[pairing.dst_group].kind == "state":
            return tables.pair_state(theirs, ours)
        return tables.pair_tokens(theirs, ours, pairing.src_parts, pairing.dst_parts)

    def _add(self, stage: int, src_region: int, theirs: Cache, dst_region: int, ours: Cache) -> None:
        their_group, our_group = self._theirs.groups[theirs.group], self._ours.groups[ours.group]
        _require_equal("what it keeps of a prompt", their_group.kind, our_group.kind)
        _require_equal("the number of its parts", len(theirs.pieces), len(ours.pieces))
        ranks = self._theirs.tensor_parallel
        pieces = [_in_common_terms(*pair) for pair in zip(theirs.pieces, ours.pieces, strict=True)]
        if len(pieces) > 1 and theirs.pieces == ours.pieces and ranks == self._ours.tensor_parallel:
            whole = Piece("", "unknown", ours.block_bytes)  # which every link can move without packing
            pieces = [(whole, whole)]
        for src, dst in pieces:
            _require_equal("the KV format", src.format, dst.format)
            _require_equal(
                "the bytes in a head", src.runs.size * src.run_bytes, dst.runs.size * dst.run_bytes
            )
            token_loops, src_starts, dst_starts = _parts(src, dst, their_group, our_group)
            pairing = _Pairing(theirs.group, ours.group, len(src_starts), len(dst_starts))
            for share in self._shares(src, dst):
                stores = range(stage * ranks + share.holders.start, stage * ranks + share.holders.stop)
                heads = _Loop(share.heads, src.heads.stride, dst.heads.stride)
                length, repeated, unrolled = _nest([heads, *token_loops], src, dst)
                for src_shift, dst_shift in _shifts(unrolled):
                    src_offset = src.offset + share.src_head * src.heads.stride + src_shift
                    dst_offset = dst.offset + share.dst_head * dst.heads.stride + dst_shift
                    offsets = [src_offset + at for at in src_starts], [dst_offset + at for at in dst_starts]
                    template = _CopyTemplate(src_region, dst_region, length, *offsets, *repeated)
                    self._templates[stores, pairing].append(template)

    def _shares(self, src: Piece, dst: Piece) -> list[Share]:
        their_ranks, our_ranks = self._theirs.tensor_parallel, self._ours.tensor_parallel
        _require_equal("the way that ranks share it", src.sharing, dst.sharing)
        if dst.sharing == "replicated":
            _require_equal("the head count", src.heads.size, dst.heads.size)
            return [Share(range(their_ranks), 0, 0, dst.heads.size)]
        if dst.sharing == "unknown":
            _require_equal("it cannot be split, and the tensor parallel size", their_ranks, our_ranks)
        return shares(Split(their_ranks, src.heads.size), Split(our_ranks, dst.heads.size), self._rank)


def _in_common_terms(src: Piece, dst: Piece) -> tuple[Piece, Piece]:
    """Gives both pieces in detail, unless one side knows its piece only as a whole."""
    if src.format == dst.format and not (src.detail and dst.detail):
        return src, dst
    return src.detail or src, dst.detail or dst


def _copies(templates: list[_CopyTemplate], pairs: tables.Pairs) -> list[Copy]:
    src, dst, src_part, dst_part = pairs
    new = tuple.__new__  # twice as fast as Copy(), and NZ takes thousands
    return [
        new(Copy, (there, here, src, dst, length, src_at[src_part], dst_at[dst_part], repeat, src_by, dst_by))
        for there, here, length, src_at, dst_at, repeat, src_by, dst_by in templates
    ]


def _parts(src: Piece, dst: Piece, theirs: Group, ours: Group) -> tuple[list[_Loop], list[int], list[int]]:
    """Cuts both sides' blocks into equal parts. Gives the loops over one part, and where each part starts."""
    same_size = theirs.block_size == ours.block_size or ours.kind == "state"
    if same_size and (src.pages.size, src.tokens.size) == (dst.pages.size, dst.tokens.size):
        return [_along(src.pages, dst.pages), _along(src.tokens, dst.tokens)], [0], [0]
    their_rows, our_rows = src.pages.size * src.tokens.size, dst.pages.size * dst.tokens.size
    # Our oldest block in a window is cached whole, so it must lie inside one that the peer still has.
    straddles = ours.kind == "window" and theirs.block_size % ours.block_size
    if straddles or their_rows * ours.block_size != our_rows * theirs.block_size:
        raise LayoutError(
            f"the block size is {theirs.block_size} on the peer and {ours.block_size} here, "
            "and this cache cannot be cut that way"
        )
    rows = math.gcd(src.tokens.size, dst.tokens.size)
    return [_Loop(rows, src.tokens.stride, dst.tokens.stride)], _starts(src, rows), _starts(dst, rows)


def _starts(piece: Piece, rows: int) -> list[int]:
    places = itertools.product(range(piece.pages.size), range(0, piece.tokens.size, rows))
    return [page * piece.pages.stride + token * piece.tokens.stride for page, token in places]


def _along(src: Axis, dst: Axis) -> _Loop:
    return _Loop(dst.size, src.stride, dst.stride)


def _nest(outer: list[_Loop], src: Piece, dst: Piece) -> tuple[int, _Loop, list[_Loop]]:
    """The fewest, longest copies: their length, the one loop that a Copy can repeat, and the other loops."""
    run = min(src.run_bytes, dst.run_bytes)
    runs = [Axis(p.run_bytes // run, run) if p.runs.size == 1 else p.runs for p in (src, dst)]
    _require_equal("the NZ width", runs[0].size, runs[1].size)
    merged = [_Loop(run, 1, 1)]
    for loop in sorted([*outer, _along(*runs)], key=lambda loop: loop.dst_stride):
        last = merged[-1]
        if loop[1:] == (last.size * last.src_stride, last.size * last.dst_stride):
            merged[-1] = last._replace(size=last.size * loop.size)
        elif loop.size > 1:
            merged.append(loop)
    contiguous, *strided = merged
    *unrolled, repeated = sorted(strided) or [_Loop(1, 0, 0)]
    return contiguous.size, repeated, unrolled


def _shifts(loops: list[_Loop]) -> Iterator[tuple[int, int]]:
    for counts in itertools.product(*(range(loop.size) for loop in loops)):
        steps = list(zip(counts, loops, strict=True))
        yield sum(n * loop.src_stride for n, loop in steps), sum(n * loop.dst_stride for n, loop in steps)


def _require_equal(field: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise LayoutError(f"{field} differs: {theirs!r} on the peer and {ours!r} here")
