"""Answers readers of release 0.1.0, which ask for a tiny pull's bytes in one control message."""

import ctypes
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ascend_kv.control.endpoint import Endpoint
from ascend_kv.errors import CapacityError
from ascend_kv.leases import messages
from ascend_kv.leases.server import LeaseServer
from ascend_kv.memory.plan import require_equal_counts
from ascend_kv.memory.tensors import Memory

MAX_BYTES = 16 << 10
_ANSWERS_KEPT = 256  # so that a request can be repeated after its lease has ended


class InlineServer:
    """Claims, copies and releases for a reader that sends Take. It serves host caches in one group."""

    def __init__(self, endpoint: Endpoint, lease_server: LeaseServer, caches: Memory) -> None:
        self._lease_server = lease_server
        self._caches = caches
        self._rows = _as_rows(caches)
        self._block_bytes = sum(region.form.size for region in caches.layout)
        self._answers: dict[str, bytes] = {}  # by holder
        endpoint.server.handle(messages.Take, self._answer)

    def close(self) -> None:
        """Lets go of the caches. Call it after the endpoint has closed."""
        del self._caches

    def _answer(self, request: messages.Take) -> bytes:
        if request.holder not in self._answers:
            self._answers[request.holder] = self._lease_server.read_and_release(
                request, partial(self._gather, request.count)
            )
            if len(self._answers) > _ANSWERS_KEPT:
                del self._answers[next(iter(self._answers))]
        return self._answers[request.holder]

    def _gather(self, count: int, groups: list[bytes]) -> bytes:
        blocks = messages.blocks_from(groups[0])
        require_equal_counts(len(blocks), count)
        if count * self._block_bytes > MAX_BYTES:
            raise CapacityError(f"only a lease of up to {MAX_BYTES} bytes can be taken in one message")
        self._caches.require_in_place()
        return b"".join([rows[blocks].tobytes() for rows in self._rows])


def _as_rows(caches: Memory) -> list[NDArray[np.uint8]]:
    """Views each cache as a row of bytes for each block. The views do not keep the memory alive."""
    return [
        np.ndarray(
            (region.blocks, region.form.size),
            np.uint8,
            memoryview((ctypes.c_char * region.extent).from_address(address)),
            strides=(region.block_stride, 1),
        )
        for address, region in zip(caches.addresses, caches.layout, strict=True)
    ]
