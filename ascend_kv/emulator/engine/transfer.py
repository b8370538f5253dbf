"""The part of a pull that both engines share: selecting tensors and receiving bytes."""

import os
import threading
from collections.abc import Sequence
from io import BufferedReader
from typing import NamedTuple

from .. import controls
from ..errors import forbid, require
from ..shadow import Shadow, address_of
from . import fabric
from .links import Link
from .messages import Request

_CHUNK = 1 << 20


class Span(NamedTuple):
    """The destination of one descriptor."""

    memory: Shadow
    offset: int
    size: int


class Layers(NamedTuple):
    """The layer ranges of a pull. None means all layers."""

    source: range | None
    destination: range | None
    tensors_per_layer: int

    def select(self, local_tensors: int) -> tuple[list[int] | None, list[int]]:
        """Return the indices of the remote tensors (None for all) and of the local tensors."""
        if self.source or self.destination:
            require(
                local_tensors % self.tensors_per_layer == 0,
                f"{local_tensors} tensors are not whole layers of {self.tensors_per_layer}",
            )
        remote = self._tensors(self.source) if self.source else None
        local = self._tensors(self.destination) if self.destination else list(range(local_tensors))
        require(local[-1] < local_tensors, f"dst_layer_range runs past the cache's {local_tensors} tensors")
        require(remote is None or len(remote) == len(local), "the layer ranges differ in length")
        return remote, local

    def _tensors(self, layers: range) -> list[int]:
        return list(range(layers.start * self.tensors_per_layer, layers.stop * self.tensors_per_layer))


def pull(link: Link, request: Request, spans: Sequence[Span], timeout_s: float) -> None:
    """Fill `spans` with the peer's answer.

    The timeout applies to each read and not to the whole pull, because a host is slower than a device link.
    """
    forbid(
        controls.settings.check_destinations
        and not all(span.memory.is_settled(span.offset, span.size) for span in spans),
        "the destination was written after the last synchronisation, so on a device that write could land "
        "on top of the pulled bytes; synchronise before pulling",
    )
    try:
        with fabric.exchange(link.peer.endpoint, request, timeout_s) as (_, stream):
            _receive_into(stream, spans)
    except OSError as error:
        _spoil(spans)  # undefined on hardware, so callers must not rely on the old bytes
        if isinstance(error, TimeoutError):
            late_write = threading.Timer(_retransmission_s() / 2, _spoil, [spans])
            late_write.daemon = True
            late_write.start()
        raise
    controls.count(pulls=1, descriptors=len(spans), bytes=sum(span.size for span in spans))


def _spoil(spans: Sequence[Span]) -> None:
    for span in spans:
        span.memory.spoil_unless_closed(span.offset, span.size)


def _retransmission_s() -> float:
    """How long a NIC goes on retrying: InfiniBand's timeout, for each attempt."""
    exponent, retries = os.environ.get("HCCL_RDMA_TIMEOUT", 20), os.environ.get("HCCL_RDMA_RETRY_CNT", 7)
    return 4.096e-6 * (1 << int(exponent)) * (int(retries) + 1)


def _receive_into(stream: BufferedReader, spans: Sequence[Span]) -> None:
    # Going through a buffer keeps a slow peer from holding the lock that synchronisations need.
    buffer = bytearray(min(_CHUNK, max(span.size for span in spans)))
    address = address_of(buffer)
    for span in spans:
        for done in range(0, span.size, _CHUNK):
            size = min(_CHUNK, span.size - done)
            fabric.read_into(stream, memoryview(buffer)[:size])
            span.memory.land(span.offset + done, address, size)
