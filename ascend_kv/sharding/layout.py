"""What the bytes of a worker's caches mean, in a form that two engines can compare."""

import math
from typing import Literal, NamedTuple

import torch
from msgspec import Struct

from ascend_kv.errors import LayoutError
from ascend_kv.memory.layout import Natural, Positive
from ascend_kv.sharding.spec import Group, Identity

Sharing = Literal["heads", "replicated", "unknown"]
"""How the ranks divide a piece, apart from its tokens."""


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


class Shard(NamedTuple):
    """Which of several equal shares a rank holds."""

    number: Natural = 0
    of: Positive = 1


class Cache(Struct, frozen=True, array_like=True):
    """One cache tensor of a layer, on one worker."""

    name: str
    group: Natural
    block_bytes: Natural
    pieces: tuple[Piece, ...]
    head_shard: Shard | None = None  # None from version 0.1.0, where it is the tensor parallel rank
    token_shard: Shard = Shard()
    interleave: Positive = 1  # the tokens that one shard takes before it is the next one's turn


class WorkerLayout(Struct, frozen=True):
    """What one worker's caches hold. It reaches readers in the store's metadata."""

    identity: Identity
    tensor_parallel: Positive
    groups: tuple[Group, ...]
    caches: tuple[Cache, ...]  # in the order of the store's regions
    has_fingerprint: bool = False  # its scheduler has one, which says more than the model's name
    prefill_context_parallel: Positive = 1


Described = tuple[torch.Tensor, tuple[Piece, ...]]
"""A tensor with blocks on dim 0, and the pieces of one block."""


def axis_of(tensor: torch.Tensor, dim: int) -> Axis:
    return Axis(tensor.shape[dim], tensor.stride(dim) * tensor.itemsize)


def block_bytes(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize


def require_equal(field: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise LayoutError(f"{field} differs: {theirs!r} on the peer and {ours!r} here")
