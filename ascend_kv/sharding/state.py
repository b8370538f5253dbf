"""Describes the caches of a recurrent layer."""

import math
from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace

from ascend_kv.errors import LayoutError
from ascend_kv.memory.tensors import dtype_name
from ascend_kv.sharding.layout import Axis, Described, Piece, block_bytes
from ascend_kv.sharding.spec import State


def describe_state(layer: State, views: Sequence[torch.Tensor]) -> Iterator[Described]:
    """Raises LayoutError if the views are not the layer's states."""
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
    if len(views) != 1 or views[0].itemsize != 1 or block_bytes(views[0]) != start:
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


def _state_bytes(layer: State, index: int) -> int:
    dtype: torch.dtype = getattr(torch, layer.dtypes[index])
    return math.prod(layer.shapes[index]) * dtype.itemsize
