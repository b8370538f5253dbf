"""What the bytes of an engine's cache tensors mean, in a form that two engines can compare."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from msgspec import Struct
from msgspec.structs import replace

from ascend_kv.errors import ConfigError, LayoutError
from ascend_kv.memory.layout import Natural, Positive
from ascend_kv.memory.tensors import dtype_name, require_plain
from ascend_kv.sharding.spec import Attention, EngineSpec, Group, Identity, State

Sharing = Literal["heads", "replicated", "unknown"]
"""How the tensor parallel ranks divide a piece."""

_NZ_WIDTH = 16  # in elements


class Axis(NamedTuple):
    """One dimension of a block."""

    size: Positive = 1
    stride: Natural = 0  # in bytes


class Piece(Struct, frozen=True, array_like=True):
    """Part of a block that ranks divide in one way, as nested loops over heads, pages, tokens and runs."""

    # The dtype, and whatever else must be equal for the bytes to mean the same. Peers compare it as text.
    format: str
    sharing: Sharing
    run_bytes: Natural
    heads: Axis = Axis()
    pages: Axis = Axis()  # the kernel's blocks, where it splits the scheduler's
    tokens: Axis = Axis()
    runs: Axis = Axis()
    offset: Natural = 0
    # The same bytes by head and token. Peers of version 0.1.0 know a paged K or V only as a whole.
    detail: "Piece | None" = None


class Cache(Struct, frozen=True, array_like=True):
    """One cache tensor of a layer."""

    name: str
    group: Natural
    block_bytes: Natural
    pieces: tuple[Piece, ...]


class WorkerLayout(Struct, frozen=True):
    """What one worker's caches hold. It reaches readers in the store's metadata."""

    identity: Identity
    tensor_parallel: Positive
    groups: tuple[Group, ...]
    caches: tuple[Cache, ...]  # in the order of the store's regions
    has_fingerprint: bool = False  # its scheduler has one, which says more than the model's name


_Described = tuple[torch.Tensor, tuple[Piece, ...]]


def describe(engine: EngineSpec, kv_caches: Mapping[str, Any]) -> tuple[WorkerLayout, list[torch.Tensor]]:
    """Reads a worker's layout from its tensors. Also returns each cache's tensor, with blocks on dim 0."""
    caches, tensors = [], []
    for name, layer, views in _owners(engine, kv_caches):
        if engine.groups[layer.group].kind == "nothing":
            continue
        described = _state(layer, views) if isinstance(layer, State) else _attention(engine, layer, views)
        try:
            for index, (tensor, pieces) in enumerate(described):
                caches.append(Cache(f"{name}[{index}]", layer.group, _block_bytes(tensor), pieces))
                tensors.append(tensor)
        except LayoutError as error:
            shapes = " and ".join(f"{dtype_name(view.dtype)} {tuple(view.shape)}" for view in views)
            raise LayoutError(f"unknown cache layout: {name} is {shapes}, but {error}") from None
    layout = WorkerLayout(
        engine.identity, engine.tensor_parallel, engine.groups, tuple(caches), has_fingerprint=True
    )
    return layout, tensors


def head_bytes(engine: EngineSpec, layout: WorkerLayout) -> list[int]:
    """For each cache, the bytes of one head in one page if HND makes them contiguous, and otherwise 0."""

    def of(cache: Cache) -> int:
        layer, piece = engine.layers[cache.name.rpartition("[")[0]], cache.pieces[0]
        is_hnd = isinstance(layer, Attention) and layer.heads_first and piece.sharing == "heads"
        return piece.run_bytes * piece.tokens.size if is_hnd else 0

    return list(map(of, layout.caches))


def _owners(
    engine: EngineSpec, kv_caches: Mapping[str, Any]
) -> Iterator[tuple[str, Attention | State, list[torch.Tensor]]]:
    """Yields the layers that have caches of their own. One that shares another's KV repeats its tensors."""
    groups_at: dict[tuple[int, ...], set[int]] = {}
    for name, value in kv_caches.items():
        given = value if isinstance(value, list | tuple) else [value]
        views = [require_plain(view, name) for view in given]
        groups = groups_at.setdefault(tuple(view.data_ptr() for view in views), set())
        layer = engine.layers.get(name)
        if layer is None and not groups:
            raise LayoutError(f"the cache of {name} is in no cache group")
        if layer is not None and layer.group not in groups:
            groups.add(layer.group)
            yield name, layer, views


def _attention(engine: EngineSpec, layer: Attention, views: Sequence[torch.Tensor]) -> Iterator[_Described]:
    if any(view.dim() != 4 for view in views):
        raise LayoutError("attention caches have four dimensions")
    on_cpu = engine.cpu_packing is not None
    heads_first = on_cpu or layer.heads_first
    # From vllm-ascend 0.30, K and V take turns in one allocation. So do DeepSeek V4's caches.
    shares_pages = not on_cpu and not all(view.is_contiguous() for view in views)
    outermost = _outermost(views)
    is_opaque = shares_pages and (layer.latent or len(outermost) < len(views))
    is_pair = len(views) == 2 and not layer.indexer
    is_nz = engine.latent_nz and layer.latent and is_pair
    if is_pair and views[0].dtype == torch.int8 and not is_opaque:
        raise ConfigError(
            "this model's int8 KV cache (C8 or FA quantisation) cannot be loaded: vllm-ascend gives a "
            "producer 16 bits and a consumer 8, and nothing is quantised on the way; use weights without it"
        )
    for view in outermost:
        _, tokens, heads, _ = view.transpose(1, 2).shape if heads_first else view.shape
        if heads != layer.heads or max(layer.rows, tokens) % min(layer.rows, tokens):
            raise LayoutError(f"its layer has {layer.heads} heads, and {layer.rows} token rows in a block")
        pages = max(layer.rows // tokens, 1)
        blocks = view[: len(view) // pages * pages].view(-1, pages, *view.shape[1:])
        _, page, *inner, _ = (_axis(blocks, dim) for dim in range(5))
        head, token = inner if heads_first else reversed(inner)
        sharing: Sharing = "replicated" if layer.latent else "heads"
        piece = Piece(dtype_name(view.dtype), sharing, view.shape[3] * view.itemsize, head, page, token)
        if on_cpu:
            # Inside a head the shape misleads: K is transposed, and V follows it.
            packing = f"{piece.format} in {engine.cpu_packing} pages of {tokens} tokens"
            piece = replace(piece, format=packing, run_bytes=piece.run_bytes * tokens, tokens=Axis())
        elif is_opaque or (shares_pages and not heads_first):
            packing = f"{piece.format} in shared pages of {tokens} rows" + " in NZ" * is_nz
            whole = Piece(packing, sharing if layer.latent else "unknown", _block_bytes(view), pages=page)
            piece = whole if is_opaque else replace(whole, detail=piece)
        elif is_nz:  # no shape shows it
            piece = _in_nz_order(piece, _NZ_WIDTH * view.itemsize)
        yield _with_gaps(blocks) if shares_pages and pages > 1 else blocks, (piece,)


def _with_gaps(blocks: torch.Tensor) -> torch.Tensor:
    """Views each block from its first page to its last, gaps included, since a region's blocks are dense."""
    count, pages = blocks.shape[:2]
    span = (pages - 1) * blocks.stride(1) + blocks[0, 0].numel()
    return blocks.as_strided((count, span), (blocks.stride(0), 1))


def _in_nz_order(piece: Piece, run_bytes: int) -> Piece:
    """Reorders a piece from [token, head, channel] to [head, channel / width, token, width]."""
    if piece.run_bytes % run_bytes:
        raise LayoutError(f"NZ needs heads that divide into runs of {run_bytes} bytes")
    tokens = piece.tokens.size
    return replace(
        piece,
        run_bytes=run_bytes,
        heads=Axis(piece.heads.size, tokens * piece.run_bytes),
        runs=Axis(piece.run_bytes // run_bytes, tokens * run_bytes),
        tokens=Axis(tokens, run_bytes),
    )


def _state(layer: State, views: Sequence[torch.Tensor]) -> Iterator[_Described]:
    states = [_state_pieces(layer, index) for index in range(len(layer.shapes))]
    found = [(tuple(view.shape[1:]), dtype_name(view.dtype)) for view in views]
    if found == list(zip(layer.shapes, layer.dtypes, strict=True)) and all(
        v[0].is_contiguous() for v in views
    ):
        yield from zip(views, states, strict=True)
        return
    # Otherwise it is one page of bytes, with the states end to end.
    pieces: list[Piece] = []
    start = 0
    for index, state in enumerate(states):
        pieces += [replace(piece, offset=start + piece.offset) for piece in state]
        start += _state_bytes(layer, index) + -_state_bytes(layer, index) % layer.alignment
    if len(views) != 1 or views[0].itemsize != 1 or _block_bytes(views[0]) != start:
        raise LayoutError(f"its layer has states of the shapes {layer.shapes} and dtypes {layer.dtypes}")
    yield views[0], tuple(pieces)


def _state_pieces(layer: State, index: int) -> tuple[Piece, ...]:
    shape, dtype, size = layer.shapes[index], layer.dtypes[index], _state_bytes(layer, index)
    projections = None if layer.replicated else _conv_projections(layer)
    if not projections:
        return (Piece(f"{dtype} {shape}", "replicated" if layer.replicated else "unknown", size),)
    if index == 1:
        return (Piece(f"{dtype} {shape[1:]}", "heads", size // shape[0], Axis(shape[0], size // shape[0])),)

    channels, steps = shape if layer.channels_first else reversed(shape)
    rows = Axis() if layer.channels_first else Axis(steps, size // steps)
    channel_bytes = size // rows.size // channels
    form = f"{dtype} conv state of {steps} steps, {'DS' if layer.channels_first else 'SD'}"
    pieces, offset = [], 0
    for heads, width in projections:
        head_bytes = width * channel_bytes
        pieces.append(Piece(form, "heads", head_bytes, Axis(heads, head_bytes), runs=rows, offset=offset))
        offset += heads * head_bytes
    return tuple(pieces)


def _conv_projections(layer: State) -> list[tuple[int, int]] | None:
    """The heads and width of each projection in a conv state. They lie side by side, each sharded alone."""
    if len(layer.shapes) != 2 or len(layer.shapes[0]) != 2:
        return None
    channels = layer.shapes[0][0 if layer.channels_first else 1]
    if layer.mixer == "MAMBA1":
        return [(channels, 1)]
    if layer.mixer not in ("MAMBA2", "GDN_ATTN") or len(layer.shapes[1]) != 3:
        return None
    heads, value_width, key_width = layer.shapes[1]
    key_heads, rest = divmod(channels - heads * value_width, 2 * key_width)
    if rest or key_heads < 1:
        return None
    value, key = (heads, value_width), (key_heads, key_width)
    return [value, key, key] if layer.mixer == "MAMBA2" else [key, key, value]  # x, B, C; or Q, K, V


def _outermost(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Leaves out the views whose bytes a wider one covers."""

    def covers(outer: torch.Tensor, inner: torch.Tensor) -> bool:
        spare = _block_bytes(outer) - _block_bytes(inner)
        return spare > 0 and 0 <= inner.data_ptr() - outer.data_ptr() <= spare

    return [view for view in views if not any(covers(other, view) for other in views)]


def _axis(tensor: torch.Tensor, dim: int) -> Axis:
    return Axis(tensor.shape[dim], tensor.stride(dim) * tensor.itemsize)


def _block_bytes(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize


def _state_bytes(layer: State, index: int) -> int:
    dtype: torch.dtype = getattr(torch, layer.dtypes[index])
    return math.prod(layer.shapes[index]) * dtype.itemsize
