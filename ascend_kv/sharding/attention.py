"""Describes the caches of an attention layer: its keys, values, latents, scales and indexer keys."""

from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace

from ascend_kv.errors import ConfigError, LayoutError
from ascend_kv.memory.tensors import dtype_name
from ascend_kv.sharding.layout import Axis, Described, Piece, axis_of, block_bytes
from ascend_kv.sharding.spec import Attention, EngineSpec

_NZ_WIDTH = 16  # in elements


def describe_attention(
    engine: EngineSpec, layer: Attention, views: Sequence[torch.Tensor]
) -> Iterator[Described]:
    """Raises LayoutError for a view whose pages are not by head and token."""
    on_cpu = engine.cpu_packing is not None
    heads_first = on_cpu or layer.heads_first
    # From vllm-ascend 0.30, K and V take turns in one allocation. So do DeepSeek V4's caches.
    shares_pages = not on_cpu and not all(view.is_contiguous() for view in views)
    distinct = outermost(views)
    is_opaque = shares_pages and (layer.latent or len(distinct) < len(views))
    # Such a page may hold all its codes and then all their scales, whatever its shape says.
    is_opaque |= layer.latent and layer.compressed and views[0].itemsize == 1
    is_pair = len(views) == 2 and not layer.indexer
    is_nz = engine.latent_nz and layer.latent and is_pair
    if is_pair and views[0].dtype == torch.int8 and not is_opaque:
        raise ConfigError(
            "this model's int8 KV cache (C8 or FA quantisation) cannot be loaded: vllm-ascend gives a "
            "producer 16 bits and a consumer 8, and nothing is quantised on the way; use weights without it"
        )
    for view in distinct:
        piece = _page(layer, view, heads_first=heads_first)
        tokens = piece.tokens.size
        blocks, pages = in_blocks(view, max(layer.rows // tokens, 1))
        if engine.blocks and len(blocks) >= 2 * engine.blocks:  # the rest might be V, and would never travel
            raise LayoutError(f"that makes {len(blocks)} blocks")
        piece = replace(piece, pages=pages)
        if on_cpu:
            # Inside a head the shape misleads: K is transposed, and V follows it.
            packing = f"{piece.format} in {engine.cpu_packing} pages of {tokens} tokens"
            piece = replace(piece, format=packing, run_bytes=piece.run_bytes * tokens, tokens=Axis())
        elif is_opaque or (shares_pages and not heads_first and len(views) <= 2):
            # Peers of version 0.1.0 know a paged K and V only as a whole, and none with scales beside them.
            packing = f"{piece.format} in shared pages of {tokens} rows" + " in NZ" * is_nz
            whole = Piece(
                packing, "replicated" if layer.latent else "unknown", block_bytes(view), pages=pages
            )
            piece = whole if is_opaque else replace(whole, detail=piece)
        elif is_nz:  # no shape shows it
            piece = _in_nz_order(piece, _NZ_WIDTH * view.itemsize)
        yield blocks, (piece,)


def _page(layer: Attention, view: torch.Tensor, *, heads_first: bool) -> Piece:
    """Finds the heads, tokens and runs of one of the kernel's pages."""
    if layer.indexer and view.dim() == 4 and 1 not in view.shape[1:3]:
        view = view.flatten(2)  # the MX scales of an indexer's keys
    heads, tokens, runs = Axis(), Axis(), Axis()
    axes = [axis_of(view, dim) for dim in range(1, view.dim() - 1)]
    if len(axes) == 1:  # [token, channel]: an indexer's keys, or a ring
        (tokens,) = axes
    elif len(axes) == 2:
        # The scales of int8 keys have the heads first, whatever K and V have.
        is_scales = view.shape[3] == 1 and view.dtype == torch.float32 and not layer.latent
        heads, tokens = axes if heads_first or is_scales else reversed(axes)
        if heads.size != layer.heads:  # some kernels name no order, and themselves go by the one that fits
            heads, tokens = tokens, heads
    elif len(axes) == 3 and view.dtype == torch.int8:  # [head, channel / 32, token, 32]
        heads, runs, tokens = axes
    else:
        raise LayoutError("no known page has that many dimensions")
    if heads.size != layer.heads or max(layer.rows, tokens.size) % min(layer.rows, tokens.size):
        raise LayoutError(f"its layer has {layer.heads} heads, and {layer.rows} token rows in a block")
    run_bytes = view.shape[-1] * view.itemsize
    return Piece(
        dtype_name(view.dtype),
        "replicated" if layer.latent else "heads",
        run_bytes,
        heads,
        Axis(),
        tokens,
        runs,
    )


def in_blocks(view: torch.Tensor, pages: int) -> tuple[torch.Tensor, Axis]:
    """Views each `pages` of the kernel's pages as one block. Also returns the axis of those pages."""
    blocks = view[: len(view) // pages * pages].view(-1, pages, *view.shape[1:])
    axis = axis_of(blocks, 1)
    if pages > 1 and axis.stride > block_bytes(view):
        # A region's blocks are dense, so each runs from its first page to its last, gaps included.
        span = (pages - 1) * blocks.stride(1) + view[0].numel()
        blocks = blocks.as_strided((len(blocks), span), (blocks.stride(0), 1))
    return blocks, axis


def outermost(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Leaves out the views whose bytes a wider one covers."""

    def covers(outer: torch.Tensor, inner: torch.Tensor) -> bool:
        spare = block_bytes(outer) - block_bytes(inner)
        return spare > 0 and 0 <= inner.data_ptr() - outer.data_ptr() <= spare

    return [view for view in views if not any(covers(other, view) for other in views)]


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
