"""The messages between a publisher and its readers, and the split into buckets that both compute."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from ascend_kv.control.wire import Message
from ascend_kv.leases.ticket import Id
from ascend_kv.memory.tensor_meta import TensorMeta, aligned


class DescribeWeights(Message):
    """Asks for a version's Manifest."""

    kind = "DescribeWeights"
    version: str


class Manifest(Struct):
    """Describes a published version: its tensors, and how to pull them."""

    id: Id  # new with each publication, even of the same version
    names: list[str]
    metas: list[TensorMeta] = field(name="parcels")
    bucket_bytes: Annotated[int, Meta(gt=0)]
    datadist_mode: Literal["listen", "hixl"] | None  # None on the other transports
    timeout_s: Annotated[float, Meta(gt=0, le=1e6)]
    transport: str = "auto"


class FillBucket(Message):
    """Asks the publisher to copy a bucket into one of its slots, and to lease that.

    The reply is the lease's ticket, or None if the reader should ask again.
    """

    kind = "FillBucket"
    publication: Id
    number: int
    request: Id
    hold_s: float | None = None  # after this, the slot may go to another reader, if none is free


FillReply = dict[str, Any] | None


class Batch(NamedTuple):
    """Tensors that share one buffer on the reader: as many as fit a bucket, or one that is larger."""

    offsets: dict[int, int]  # by the tensor's place in the manifest
    size: int


class Bucket(NamedTuple):
    """The range of a batch's bytes that one transfer moves."""

    batch: Batch
    start: int
    stop: int


def split(metas: Sequence[TensorMeta], bucket_bytes: int) -> list[Bucket]:
    return [
        Bucket(batch, start, min(start + bucket_bytes, batch.size))
        for batch in _batches(metas, bucket_bytes)
        for start in range(0, max(batch.size, 1), bucket_bytes)
    ]


def _batches(metas: Sequence[TensorMeta], bucket_bytes: int) -> Iterator[Batch]:
    offsets: dict[int, int] = {}
    end = 0
    for index, meta in enumerate(metas):
        if offsets and aligned(end) + meta.size > bucket_bytes:
            yield Batch(offsets, end)
            offsets, end = {}, 0
        offsets[index] = aligned(end)
        end = offsets[index] + meta.size
    if offsets:
        yield Batch(offsets, end)
