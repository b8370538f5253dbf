"""What a publisher and its readers say to each other, and the cut into buckets that both work out."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from ascend_kv.control.wire import Message
from ascend_kv.leases.ticket import Id
from ascend_kv.memory.tensor_meta import TensorMeta, aligned


class DescribeWeights(Message):
    """Answered with a Manifest."""

    kind = "DescribeWeights"
    version: str


class Manifest(Struct):
    id: Id  # new with each publication, even of the same version
    names: list[str]
    metas: list[TensorMeta] = field(name="parcels")
    bucket_bytes: Annotated[int, Meta(gt=0)]
    datadist_mode: Literal["listen", "hixl"] | None  # None on the other transports
    timeout_s: Annotated[float, Meta(gt=0, le=1e6)]


class FillBucket(Message):
    """Answered with the ticket of a mailbox entry, or with None if it is to be asked again."""

    kind = "FillBucket"
    publication: Id
    number: int
    request: Id


Filled = dict[str, Any] | None


class Batch(NamedTuple):
    """Tensors that share one buffer on the reader: as many as fit a bucket, or one that is larger."""

    offsets: dict[int, int]  # by the tensor's place in the manifest
    size: int


class Bucket(NamedTuple):
    """Part of a batch's bytes."""

    batch: Batch
    start: int
    stop: int


def cut(metas: Sequence[TensorMeta], bucket_bytes: int) -> list[Bucket]:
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
