"""Plans how one of D's workers fills its blocks from P's, whose parallel sizes and block size may differ."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from ascend_kv.errors import LayoutError
from ascend_kv.memory.plan import Copy, Groups
from ascend_kv.sharding import tables
from ascend_kv.sharding.heads import Share, Split, shares
from ascend_kv.sharding.layout import Cache, Piece, Shard, WorkerLayout, require_equal
from ascend_kv.sharding.loops import Loop, Side, cut_into_parts, nest, shifts
from ascend_kv.sharding.spec import Identity


class _Pairing(NamedTuple):
    """The arguments that decide which blocks pair."""

    src_group: int
    dst_group: int
    src_cut: tables.Cut
    dst_cut: tables.Cut
    dst_shard: int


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


class _Source(NamedTuple):
    """One cache of P's, and the stores that hold each share of it."""

    region: int
    cache: Cache  # as one of them describes it
    head_shards: int
    stores: dict[tuple[int, int], list[int]]  # by the number of their head shard and of their token shard


_Holders = tuple[tuple[int, ...], ...]
"""For each of P's token shards, the stores that hold some heads. Any one of them will do."""


class ReshardPlanner:
    """Compares our layout with P's once, and then makes each request's plans cheaply."""

    def __init__(self, stores: Sequence[WorkerLayout], ours: WorkerLayout) -> None:
        """`stores` has all of P's workers, by rank."""
        self._theirs, self._ours = stores[0], ours
        self._templates: dict[tuple[_Holders, _Pairing], list[_CopyTemplate]] = defaultdict(list)
        for field in structs.fields(Identity):
            values = [getattr(side.identity, field.name) for side in (self._theirs, ours)]
            if None not in values and not (field.name == "model" and self._theirs.has_fingerprint):
                require_equal(field.encode_name, *values)
        found = defaultdict(list)
        for store, layout in enumerate(stores):
            for region, cache in enumerate(layout.caches):
                found[cache.name].append((store, region, cache))
        stage_size = self._theirs.tensor_parallel * self._theirs.prefill_context_parallel
        for region, cache in enumerate(ours.caches):
            if len(found[cache.name]) != stage_size:
                raise LayoutError(
                    f"the layers differ: the peer has {len(found[cache.name]) / stage_size:g} caches named "
                    f"{cache.name}, and we have 1; do both sides run one model, with a draft of one depth?"
                )
            try:
                self._add(self._source(found[cache.name]), region, cache)
            except LayoutError as error:
                raise LayoutError(f"cannot load {cache.name}: {error}") from None

    @property
    def stores(self) -> list[int]:
        """The ranks of all P's stores that a plan may read."""
        return sorted({store for holders, _ in self._templates for stores in holders for store in stores})

    def plans(self, src: Groups, dst: Groups, replica: int = 0) -> dict[int, list[Copy]]:
        """Makes a plan for each of P's stores that we read. `replica` picks among equal stores."""
        plans: dict[int, list[Copy]] = defaultdict(list)
        paired = {pairing: self._pair(pairing, src, dst) for pairing in {key[1] for key in self._templates}}
        for (holders, pairing), templates in self._templates.items():
            for pairs in paired[pairing]:
                stores = holders[pairs.src_shard]
                plans[stores[replica % len(stores)]] += _copies(templates, pairs)
        return plans

    def _pair(self, pairing: _Pairing, src: Groups, dst: Groups) -> list[tables.Pairs]:
        theirs, ours = src[pairing.src_group], dst[pairing.dst_group]
        if not len(ours):  # a group that the engine rebuilds, as after a hit in its own cache
            return []
        if self._ours.groups[pairing.dst_group].is_one_block:
            return tables.pair_state(theirs, ours)
        return tables.pair_tokens(theirs, ours, pairing.src_cut, pairing.dst_cut, pairing.dst_shard)

    def _source(self, found: list[tuple[int, int, Cache]]) -> _Source:
        (_, region, first), ranks = found[0], self._theirs.tensor_parallel
        source = _Source(region, first, first.head_shard.of if first.head_shard else ranks, defaultdict(list))
        for store, its_region, cache in found:
            if (its_region, cache.pieces) != (region, first.pieces):
                raise LayoutError("the peer's ranks lay it out in different ways")
            heads = cache.head_shard.number if cache.head_shard else store % ranks
            source.stores[heads, cache.token_shard.number].append(store)
        return source

    def _add(self, source: _Source, dst_region: int, ours: Cache) -> None:
        theirs = source.cache
        their_group, our_group = self._theirs.groups[theirs.group], self._ours.groups[ours.group]
        require_equal("what it keeps of a prompt", their_group.kind, our_group.kind)
        require_equal("the number of its parts", len(theirs.pieces), len(ours.pieces))
        heads = ours.head_shard or Shard()
        pieces = [_in_common_terms(*pair) for pair in zip(theirs.pieces, ours.pieces, strict=True)]
        if len(pieces) > 1 and theirs.pieces == ours.pieces and source.head_shards == heads.of:
            whole = Piece("", "unknown", ours.block_bytes)  # which every link can move without packing
            pieces = [(whole, whole)]
        for src, dst in pieces:
            require_equal("the KV format", src.format, dst.format)
            require_equal("the bytes in a head", src.runs.size * src.run_bytes, dst.runs.size * dst.run_bytes)
            parts = cut_into_parts(Side(src, theirs, their_group), Side(dst, ours, our_group))
            pairing = _Pairing(theirs.group, ours.group, parts.src_cut, parts.dst_cut, parts.dst_shard)
            for share in _shares(src, dst, source.head_shards, heads):
                holders = tuple(_holders(source, share, shard) for shard in parts.src_shards)
                head_loop = Loop(share.heads, src.heads.stride, dst.heads.stride)
                length, repeated, unrolled = nest([head_loop, *parts.loops], src, dst)
                for src_shift, dst_shift in shifts(unrolled):
                    src_offset = src.offset + share.src_head * src.heads.stride + src_shift
                    dst_offset = dst.offset + share.dst_head * dst.heads.stride + dst_shift
                    src_offsets = [src_offset + at for at in parts.src_starts]
                    dst_offsets = [dst_offset + at for at in parts.dst_starts]
                    self._templates[holders, pairing].append(
                        _CopyTemplate(source.region, dst_region, length, src_offsets, dst_offsets, *repeated)
                    )


def _shares(src: Piece, dst: Piece, their_shards: int, ours: Shard) -> list[Share]:
    require_equal("the way that ranks share it", src.sharing, dst.sharing)
    if dst.sharing == "replicated":
        require_equal("the head count", src.heads.size, dst.heads.size)
        return [Share(range(their_shards), 0, 0, dst.heads.size)]
    if dst.sharing == "unknown":
        require_equal("it cannot be split, and the tensor parallel size", their_shards, ours.of)
    return shares(Split(their_shards, src.heads.size), Split(ours.of, dst.heads.size), ours.number)


def _holders(source: _Source, share: Share, token_shard: int) -> tuple[int, ...]:
    stores = tuple(store for heads in share.holders for store in source.stores.get((heads, token_shard), ()))
    if not stores:
        raise LayoutError(f"none of the peer's ranks is known to hold our heads of token shard {token_shard}")
    return stores


def _in_common_terms(src: Piece, dst: Piece) -> tuple[Piece, Piece]:
    """Gives both pieces in detail, unless one side knows its piece only as a whole."""
    if src.format == dst.format and not (src.detail and dst.detail):
        return src, dst
    return src.detail or src, dst.detail or dst


def _copies(templates: list[_CopyTemplate], pairs: tables.Pairs) -> list[Copy]:
    src, dst, src_part, dst_part, _ = pairs
    new = tuple.__new__  # twice as fast as Copy(), and NZ takes thousands
    return [
        new(Copy, (there, here, src, dst, length, src_at[src_part], dst_at[dst_part], repeat, src_by, dst_by))
        for there, here, length, src_at, dst_at, repeat, src_by, dst_by in templates
    ]
