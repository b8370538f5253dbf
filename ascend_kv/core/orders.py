"""The packed route over a two-sided transport, where a reader orders all chunks at once.

The owner gathers the next chunk while one travels. Its transport sends them, so it knows when a slot is free.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.resources import translated
from ascend_kv.base.settings import Settings
from ascend_kv.core.packed import SLOTS_PER_PEER, Gather, Packer, Scatterer
from ascend_kv.core.staging import Slot, Staging
from ascend_kv.errors import ClosedError, KVError, LeaseError
from ascend_kv.memory import _native
from ascend_kv.memory.plan import Plan
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import TwoSidedLink

log = logging.getLogger(__name__)

_ORDERS_AT_ONCE = 256


class OrderServer:
    """Fills each order's chunks as the transport asks for them."""

    def __init__(self, staging: Staging, packer: Packer) -> None:
        self._staging = staging
        self._packer = packer
        self._executor = KeyedExecutor("ascend_kv-pack", _ORDERS_AT_ONCE)
        self._lock = threading.Lock()
        self._orders: dict[_native.Order, bytes] = {}  # that have not ended, each with its lease's key

    def take(self, order: _native.Order) -> None:
        with self._lock:
            self._orders[order] = order.key
        try:
            self._executor.submit(None, partial(self._serve, order))
        except KVError as error:
            self._stop(order, error)

    def revoke_access(self, key: bytes) -> None:
        if self._orders:
            self._stop_all(lambda its: its == key, LeaseError("the store holds no such lease; it has ended"))

    def close(self) -> None:
        self._stop_all(lambda _: True, ClosedError("the peer has been closed"))
        self._executor.close()

    def _stop_all(self, is_meant: Callable[[bytes], bool], error: KVError) -> None:
        with self._lock:
            meant = [order for order, key in self._orders.items() if is_meant(key)]
        for order in meant:
            self._stop(order, error)

    def _stop(self, order: _native.Order, error: BaseException) -> None:
        order.stop(error)
        with self._lock:
            self._orders.pop(order, None)

    def _serve(self, order: _native.Order) -> None:
        with ExitStack() as borrowed:
            try:
                slots = borrowed.enter_context(self._staging.sending(min(len(order), SLOTS_PER_PEER)))
                self._fill(order, slots)
            except Exception as error:
                if not isinstance(known := translated(error), KVError):
                    log.exception("packing failed unexpectedly")
                self._stop(order, known)
            order.await_delivery(len(order))  # or its end: only then are the slots out of use
            with self._lock:
                self._orders.pop(order, None)

    def _fill(self, order: _native.Order, slots: list[Slot]) -> None:
        for index in range(len(order)):
            if index >= len(slots) and not order.await_delivery(index + 1 - len(slots)):
                return
            slot = slots[index % len(slots)]
            size = self._packer.fill(slot, [Gather(*row) for row in order.gathers(index)], order.key)
            order.supply(slot.buffer.data_ptr(), size)


def read_ordered(
    link: TwoSidedLink, key: bytes, chunks: list[Plan], into: Memory, staging: Staging, settings: Settings
) -> None:
    """Orders the chunks and takes them in. It returns or raises only once the last scatter has landed."""
    with closing(link.order(key, chunks)) as order, closing(Scatterer(staging, into, settings)) as scatterer:
        for chunk in chunks:
            if not into.device:  # which the transport reaches, so no slot is needed
                order.receive(chunk, into.regions)
                continue
            with staging.receiving(settings.timeout_s) as slot:
                order.receive(slot.filling(chunk), slot.regions_for(chunk))
                scatterer.scatter(slot, chunk)
