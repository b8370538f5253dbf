"""The row formats and helpers that the two ends of a pool pipe share."""

import hashlib
import time
from collections.abc import Callable
from typing import TypeVar

import torch
from msgspec import Struct, field

from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control import wire
from ascend_kv.errors import (
    LayoutError,
    ProtocolError,
)
from ascend_kv.memory.tensor_meta import TensorMeta
from ascend_kv.pipe.config import PipeConfig
from ascend_kv.transports.datadist.library import LINK_LOST, StatusError
from ascend_kv.transports.datadist.pool import Pool

T = TypeVar("T")

SMALL_ROW = TensorMeta("int8", (1, 512))  # the pool's alignment
BUSY = frozenset(
    {"LINK_FAILED", "LINK_BUSY", "PROCESSING_LINK", "DEVICE_OUT_OF_MEMORY", "WAIT_PROCESS_TIMEOUT"}
)
"""Statuses that may clear by themselves, and so are retried."""
MISSING = "KV_CACHE_NOT_EXIST"
RETRYABLE = BUSY | LINK_LOST
PROGRESS, HAS_PROGRESS = "progress", "ready progress"

_DIGEST_BYTES = 16


class _Record(Struct):
    """The content of a small row. It carries a digest, because a row can be pulled before it is written."""

    def as_row(self, name: str) -> torch.Tensor:
        body = wire.encode(self)
        text = (len(body).to_bytes(2, "little") + body).ljust(SMALL_ROW.size - _DIGEST_BYTES, b"\0")
        if len(text) + _DIGEST_BYTES > SMALL_ROW.size:
            raise LayoutError(f"{name} has too many dimensions for the pool")
        return torch.frombuffer(bytearray(_digest(name, text) + text), dtype=torch.int8)

    @classmethod
    def from_row(cls: type[T], row: torch.Tensor, name: str) -> T:
        content = row.cpu().numpy().tobytes()
        digest, text = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != _digest(name, text):
            raise ProtocolError(f"the header of {name} is damaged, or was read before it was written")
        return wire.decode(text[2 : 2 + int.from_bytes(text[:2], "little")], cls)


class Header(_Record):
    """The content of a header row: the tensor's metadata, and the nonce that names its data and seal rows."""

    meta: TensorMeta = field(name="parcel")
    nonce: str
    batch: str = ""


class Progress(_Record):
    """The content of the progress row: how far the producer has come with the tensors in order."""

    boot: str
    sent: int = 0  # at least so many; the row lags a little
    expired: int = 0  # every earlier position has been taken or has expired
    forgotten: int = 0  # no earlier position has a tombstone


def open_pool(cluster_id: int, here: Address, config: PipeConfig, settings: Settings, device: int) -> Pool:
    return Pool(
        cluster_id,
        here,
        listens=config.listens,
        device_index=device,
        size=config.kv_buffer_size,
        timeout_s=settings.timeout_s,
        secret=settings.secret_bytes,
    )


def retry(attempt: Callable[[], T], timeout_s: float, statuses: frozenset[str]) -> T:
    """Repeats `attempt` while it fails with one of `statuses`, for up to `timeout_s`.

    The library itself never waits for a key, a producer or room in the pool.
    """
    deadline, pause_s = time.monotonic() + timeout_s, 0.0005
    while True:
        try:
            return attempt()
        except StatusError as error:
            if error.name not in statuses or time.monotonic() > deadline:
                raise
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.02)


def fifo_name(position: int) -> str:
    return f"tensor {position} in order"


def _digest(name: str, text: bytes) -> bytes:
    return hashlib.blake2b(name.encode() + text, digest_size=_DIGEST_BYTES).digest()
