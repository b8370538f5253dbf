"""Reads a worker's layout from the cache tensors that its engine has registered."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ascend_kv.errors import ConfigError, LayoutError
from ascend_kv.memory.tensors import dtype_name, require_plain
from ascend_kv.sharding.attention import describe_attention, in_blocks, outermost
from ascend_kv.sharding.layout import Cache, Described, Piece, Shard, WorkerLayout, block_bytes
from ascend_kv.sharding.spec import Attention, Coordinates, EngineSpec, State
from ascend_kv.sharding.state import describe_state

log = logging.getLogger(__name__)

_FIRST_WORKER = Coordinates()


def describe(
    engine: EngineSpec, kv_caches: Mapping[str, Any], place: Coordinates = _FIRST_WORKER
) -> tuple[WorkerLayout, list[torch.Tensor]]:
    """Returns the layout of the worker at `place`, and each cache's tensor with blocks on dim 0."""
    caches, tensors, unknown = [], [], []
    for name, layer, views in _owners(engine, kv_caches):
        if engine.groups[layer.group].kind == "nothing":
            continue
        try:
            described = list(
                describe_state(layer, views)
                if isinstance(layer, State)
                else describe_attention(engine, layer, views)
            )
        except LayoutError as error:
            shapes = " and ".join(f"{dtype_name(view.dtype)} {tuple(view.shape)}" for view in views)
            unknown.append(f"unknown cache layout: {name} is {shapes}, but {error}")
            described = [_as_a_whole(engine, layer, view, unknown[-1]) for view in outermost(views)]
        for index, (tensor, pieces) in enumerate(described):
            shards = _head_shard(engine, layer, place), *_token_shard(engine, layer, place, pieces[0])
            caches.append(Cache(f"{name}[{index}]", layer.group, block_bytes(tensor), pieces, *shards))
            tensors.append(tensor)
    if unknown:
        log.warning("%s. It is copied whole, so P and D need equal parallel and block sizes", unknown[0])
    layout = WorkerLayout(
        engine.identity,
        engine.tensor_parallel,
        engine.groups,
        tuple(caches),
        has_fingerprint=True,
        prefill_context_parallel=engine.prefill_context_parallel,
    )
    return layout, tensors


def head_bytes(engine: EngineSpec, layout: WorkerLayout) -> list[int]:
    """For each cache, the bytes of one head in one page if HND makes them contiguous, and otherwise 0."""

    def of(cache: Cache) -> int:
        layer, piece = engine.layers[cache.name.rpartition("[")[0]], cache.pieces[0]
        is_hnd = isinstance(layer, Attention) and layer.heads_first and piece.sharing == "heads"
        return piece.run_bytes * piece.runs.size * piece.tokens.size if is_hnd else 0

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


def _as_a_whole(engine: EngineSpec, layer: Attention | State, view: torch.Tensor, why: str) -> Described:
    """Describes a view of unknown form by all that is known of it, so that only its like can be loaded."""
    pages, rest = divmod(len(view), engine.blocks or len(view))
    # Several pages must each show their share of the tokens. Otherwise dim 0 might be all K and then all V.
    shows_tokens = isinstance(layer, Attention) and any(pages * size == layer.rows for size in view.shape[1:])
    if rest or view.dim() < 2 or not engine.blocks or not (pages == 1 or shows_tokens):
        raise LayoutError(f"{why}, and its first dimension is not the engine's {engine.blocks} blocks")
    traits = [
        dtype_name(view.dtype),
        f"pages of shape {tuple(view.shape[1:])} and strides {view.stride()[1:]}",
    ]
    if isinstance(layer, Attention):
        traits += [
            f"{layer.rows} rows in a block",
            engine.cpu_packing or ("HND" if layer.heads_first else "NHD"),
        ]
        traits += ["NZ"] * (engine.latent_nz and layer.latent)
    blocks, axis = in_blocks(view, pages)
    return blocks, (Piece(", ".join(traits), "unknown", block_bytes(view), pages=axis),)


def _head_shard(engine: EngineSpec, layer: Attention | State, place: Coordinates) -> Shard:
    """Prefill context parallel ranks repeat attention, but divide each tensor parallel share of a state."""
    if isinstance(layer, Attention):
        return Shard(place.tensor, engine.tensor_parallel)
    ranks = engine.prefill_context_parallel
    return Shard(place.tensor * ranks + place.prefill_context, engine.tensor_parallel * ranks)


def _token_shard(
    engine: EngineSpec, layer: Attention | State, place: Coordinates, piece: Piece
) -> tuple[Shard, int]:
    """Returns the worker's share of a cache's tokens, and how many it takes at a time."""
    if isinstance(layer, State) or not layer.tokens_divided_by:
        return Shard(), 1
    if layer.tokens_divided_by == "tensor":
        shard = Shard(place.tensor, engine.tensor_parallel)
    else:
        shard = Shard(place.decode_context, engine.decode_context_parallel)
    tokens = engine.groups[layer.group].block_size // shard.of
    if tokens % engine.interleave or engine.interleave % (tokens // piece.pages.size):
        raise ConfigError(
            f"--cp-kv-cache-interleave-size is {engine.interleave}, so ranks would share a page; make it "
            f"{tokens}, the tokens that a rank has of a block"
        )
    return shard, engine.interleave
