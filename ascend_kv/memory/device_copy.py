"""Copies between an NPU's caches and a flat buffer, with few operators, all of which run on the AI Core.

A buffer holds a plan's bytes without gaps, one copy after another. The work is only queued, on the current
stream, and nothing waits for the model's. A call uploads its indices once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ascend_kv.memory import npu
from ascend_kv.memory.plan import Blocks, Plan
from ascend_kv.memory.tensors import Memory

_WORD = 4


class _Pieces(NamedTuple):
    """One side of a Copy."""

    region: int
    blocks: Blocks
    offset: int
    stride: int
    length: int
    repeat: int


class _Launch(NamedTuple):
    """What one operator moves: rows of a dense view of the caches, and their place in the buffer."""

    view: torch.Tensor
    rows: torch.Tensor | None  # None for all of the view
    packed: torch.Tensor


# vLLM may have made the caches in inference mode, and only there can they be written.
@torch.inference_mode()
def gather(plan: Plan, caches: Memory, buffer: torch.Tensor) -> None:
    """Copies the source side of a plan into `buffer`. The plan's bounds must have been checked."""
    sides = [
        _Pieces(c.src_region, c.src_blocks, c.src_offset, c.src_stride, c.length, c.repeat) for c in plan
    ]
    for view, rows, packed in _launches(sides, caches, buffer):
        if rows is None:
            packed.copy_(view)
        else:
            torch.index_select(view, 0, rows, out=packed)


@torch.inference_mode()
def scatter(plan: Plan, buffer: torch.Tensor, caches: Memory) -> None:
    """Copies `buffer` into the destination side of a plan. The plan's bounds must have been checked."""
    sides = [
        _Pieces(c.dst_region, c.dst_blocks, c.dst_offset, c.dst_stride, c.length, c.repeat) for c in plan
    ]
    for view, rows, packed in _launches(sides, caches, buffer):
        if rows is None:
            view.copy_(packed)
        else:
            npu.scatter_rows(view, rows, packed)


def _launches(sides: Sequence[_Pieces], caches: Memory, buffer: torch.Tensor) -> list[_Launch]:
    sides = [_merged(side) for side in sides if len(side.blocks) * side.length * side.repeat]
    found = [_as_rows(group, caches) for group in _grouped(sides, caches)]
    uploaded = _upload([rows for _, rows in found if rows is not None], buffer.device)
    launches, at = [], 0
    for view, rows in found:
        count = len(view if rows is None else rows)
        packed = buffer[at : at + count * view.shape[1]].view(count, -1)
        at += packed.numel()
        if not any(n % _WORD for n in (view.shape[1], view.storage_offset(), packed.storage_offset())):
            view, packed = view.view(torch.int32), packed.view(torch.int32)
        launches.append(_Launch(view, None if rows is None else uploaded[rows.tobytes()], packed))
    return launches


def _upload(lists: Sequence[Blocks], device: torch.device) -> dict[bytes, torch.Tensor]:
    """Uploads the distinct lists of rows in one piece. A model's layers all have the same."""
    if not (distinct := {rows.tobytes(): rows for rows in lists}):
        return {}
    joined = torch.from_numpy(np.concatenate(list(distinct.values()))).pin_memory()
    parts = joined.to(device, non_blocking=True).split_with_sizes([len(rows) for rows in distinct.values()])
    return dict(zip(distinct, parts, strict=True))


def _merged(side: _Pieces) -> _Pieces:
    """Joins a block's pieces into one, if they have no gaps between them."""
    is_dense = side.repeat == 1 or side.stride == side.length
    return side._replace(stride=0, length=side.length * side.repeat, repeat=1) if is_dense else side


def _unit(side: _Pieces, caches: Memory) -> int:
    """The longest row into which both the region and the pieces divide."""
    return math.gcd(side.length, side.stride, caches.layout[side.region].block_stride)


def _grouped(sides: Sequence[_Pieces], caches: Memory) -> Iterator[list[_Pieces]]:
    """Groups neighbours that are rows of one view, as a K and a V in one allocation are."""
    group: list[_Pieces] = []
    last = None
    for side in sides:
        tensor, unit = caches.tensors[side.region], _unit(side, caches)
        lead = (caches.addresses[side.region] + side.offset) % unit
        if (kind := (tensor.untyped_storage().data_ptr(), tensor.dtype, unit, lead)) != last and group:
            yield group
            group = []
        group.append(side)
        last = kind
    if group:
        yield group


def _as_rows(group: Sequence[_Pieces], caches: Memory) -> tuple[torch.Tensor, Blocks | None]:
    """Returns a dense int8 view that holds the group's pieces, and their rows in it, unless that is all.

    Given a strided view, torch_npu would copy all of it out and back, over other requests' blocks.
    """
    first = min(group, key=lambda side: caches.addresses[side.region])
    base, tensor, unit = caches.addresses[first.region], caches.tensors[first.region], _unit(first, caches)
    extent = max(caches.addresses[side.region] + caches.layout[side.region].extent for side in group) - base
    flat = tensor.as_strided((extent // tensor.itemsize,), (1,)).view(torch.int8)
    lead = first.offset % unit
    view = flat[lead : lead + (extent - lead) // unit * unit].view(-1, unit)
    parts = []
    for region, blocks, offset, stride, length, repeat in group:
        pieces = caches.addresses[region] - base + offset + np.arange(repeat) * stride
        starts = (blocks[:, None] * caches.layout[region].block_stride + pieces) // unit
        parts.append((starts[..., None] + np.arange(length // unit)).ravel())
    rows = np.concatenate(parts)
    return (view[rows[0] : rows[-1] + 1], None) if (np.diff(rows) == 1).all() else (view, rows)
