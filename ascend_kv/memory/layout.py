"""What a cache looks like, in a form that peers can exchange and compare."""

from typing import Annotated

from msgspec import Meta, Struct

from ascend_kv.errors import LayoutError
from ascend_kv.memory import _native

Natural = Annotated[int, Meta(ge=0, lt=1 << 62)]
Positive = Annotated[int, Meta(gt=0, lt=1 << 62)]


class BlockFormat(Struct, frozen=True, array_like=True):
    """The dtype, shape and strides of one block. It has no gaps, but its axes may lie in any order."""

    dtype: str
    shape: tuple[Natural, ...]
    strides: tuple[Natural, ...]  # in bytes; 0 for an axis of size 1
    size: Natural  # in bytes


class Region(Struct, frozen=True, array_like=True):
    """One cache tensor. The regions of a group share their block ids."""

    form: BlockFormat
    blocks: Natural
    block_stride: Natural
    group: Natural = 0

    @property
    def extent(self) -> int:
        """The bytes from the start of the first block to the end of the last."""
        return (self.blocks - 1) * self.block_stride + self.form.size


Layout = tuple[Region, ...]


def require_same_blocks(theirs: Layout, ours: Layout) -> None:
    """Raises unless whole blocks can move between the two. Block counts and gaps may differ."""
    if len(theirs) != len(ours):
        raise LayoutError(f"layouts differ: the peer has {len(theirs)} caches, we have {len(ours)}")
    for index, (their, our) in enumerate(zip(theirs, ours, strict=True)):
        if their.form == our.form and their.group == our.group:
            continue
        fields = {
            "dtype": (their.form.dtype, our.form.dtype),
            "block shape": (their.form.shape, our.form.shape),
            "strides inside a block": (their.form.strides, our.form.strides),
            "block size": (their.form.size, our.form.size),
            "group": (their.group, our.group),
        }
        name, (there, here) = next(field for field in fields.items() if field[1][0] != field[1][1])
        raise LayoutError(f"layouts differ: cache {index} has {name} {there} on the peer and {here} here")


def native_regions(layout: Layout, addresses: list[int] | None = None) -> _native.Regions:
    """The layout as a table for csrc/. Without addresses, it serves only to check bounds."""
    placed = zip(addresses or [0] * len(layout), layout, strict=True)
    return _native.Regions([(at, r.blocks, r.form.size, r.block_stride) for at, r in placed])
