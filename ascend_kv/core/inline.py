"""Tiny pulls in one round trip: the owner claims, copies and releases, and answers with the bytes.

Below a few pages, a pull's time is all messages and hand-overs between threads.
"""

import ctypes
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.errors import CapacityError, KVError, LayoutError, ProtocolError
from ascend_kv.leases import messages
from ascend_kv.leases.client import reader_name
from ascend_kv.leases.server import LeaseServer
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Blocks, require_equal_counts
from ascend_kv.memory.tensors import Memory

MAX_BYTES = 16 << 10
_IN_FLIGHT = 8
_ANSWERS_KEPT = 256  # so that a request can be repeated after its lease has ended
_PEERS_KEPT = 4096


class InlinePull:
    """Both ends of a pull whose bytes come in the control reply. It serves host caches in one group."""

    def __init__(self, endpoint: Endpoint, lease_server: LeaseServer, caches: Memory) -> None:
        self._endpoint = endpoint
        self._lease_server = lease_server
        self._caches = caches
        self._rows = _as_rows(caches)
        self._block_bytes = sum(region.form.size for region in caches.layout)
        self._name = reader_name()
        self._answers: dict[str, bytes] = {}  # by holder
        self._trusted: set[str] = set()
        self._in_flight: set[_InlineFuture] = set()
        self._callbacks = KeyedExecutor("ascend_kv-pull", _IN_FLIGHT)
        endpoint.server.handle(messages.Take, self._answer)

    @property
    def is_pulling(self) -> bool:
        return bool(self._in_flight)

    def trust(self, boot: str) -> None:
        """Allows inline pulls from a peer. Call it after an ordinary pull, which has checked its layout."""
        if len(self._trusted) >= _PEERS_KEPT:
            self._trusted.clear()
        self._trusted.add(boot)

    def can_pull(self, ticket: Ticket, blocks: Blocks) -> bool:
        is_tiny = len(blocks) * self._block_bytes <= MAX_BYTES
        return is_tiny and ticket.boot in self._trusted and len(self._in_flight) < _IN_FLIGHT

    def pull(self, ticket: Ticket, blocks: Blocks) -> "Future[None]":
        pull = _InlineFuture()
        self._in_flight.add(pull)
        request = messages.Take(
            ticket.boot, ticket.id, secrets.token_hex(16), reader=self._name, count=len(blocks)
        )
        self._endpoint.call(ticket.address, request, bytes).add_done_callback(
            partial(self._on_answer, pull, blocks)
        )
        return pull

    def close(self) -> None:
        """Waits for callbacks. Call it after the endpoint has closed."""
        self._callbacks.close()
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

    def _scatter(self, data: bytes, blocks: Blocks) -> KVError | None:
        if len(data) != len(blocks) * self._block_bytes:
            return ProtocolError(f"the peer sent {len(data)} bytes for {len(blocks)} blocks")
        try:
            self._caches.require_in_place()
        except LayoutError as error:
            return error
        at = 0
        for rows in self._rows:
            shape = len(blocks), rows.shape[1]
            rows[blocks] = np.ndarray(shape, np.uint8, data, at)
            at += shape[0] * shape[1]
        return None

    def _on_answer(self, pull: "_InlineFuture", blocks: Blocks, answer: "Future[bytes]") -> None:
        finish = partial(self._finish, pull, answer.exception() or self._scatter(answer.result(), blocks))
        with pull.lock:
            if not pull.has_callbacks:
                finish()
                return
        # They may block, which the control thread must not. If we are closing, the closer runs them.
        self._callbacks.submit(None, finish).add_done_callback(lambda _: pull.done() or finish())

    def _finish(self, pull: "_InlineFuture", error: BaseException | None) -> None:
        self._in_flight.discard(pull)
        if error:
            pull.set_exception(error)
        else:
            pull.set_result(None)


class _InlineFuture(Future[None]):
    """A future that knows whether it has callbacks. Without any, the control thread may settle it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.lock = threading.Lock()
        self.has_callbacks = False

    def add_done_callback(self, fn: Callable[["Future[None]"], object]) -> None:
        with self.lock:
            self.has_callbacks = True
        super().add_done_callback(fn)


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
