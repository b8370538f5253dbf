"""The packed route: the owner gathers into a slot, the reader pulls the slot whole and scatters it.

Chunks overlap: while one travels, the owner gathers the next and the reader scatters the last. Here a reader
asks for each chunk, as a one-sided transport and release 0.1.0 need. orders.py has the way to ask only once.
"""

import secrets
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct, field

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.control.loop import TICK_S
from ascend_kv.control.wire import Message
from ascend_kv.core.staging import PAGE_BYTES, Slot, Staging, pages_from
from ascend_kv.errors import BlockError, LeaseError, PeerError
from ascend_kv.leases.messages import blocks_from
from ascend_kv.leases.table import Ending, LeaseTable
from ascend_kv.leases.ticket import Id, read_key
from ascend_kv.memory import _native, npu
from ascend_kv.memory.layout import Natural
from ascend_kv.memory.plan import Copy, Groups, Plan, require_leased
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import Link, StoreMetadata, Transport

SLOTS_PER_PEER = 2
"""Enough to fill one while the other travels."""

# For how long a reader asks to keep a slot that others want, on its first attempt and on its second.
_HOLDS_S = 0.25, 2.0
_request_numbers = count()


class Gather(Struct, array_like=True):
    """The source side of a Copy, which the owner gathers into a slot."""

    region: Natural
    blocks: bytes
    offset: Natural
    length: Natural
    repeat: Natural
    stride: Natural


class Pack(Message):
    """Asks a store to gather one chunk of a lease's bytes into a slot. Answered with Packed."""

    kind = "Pack"
    id: Id
    reader: Id
    gathers: list[Gather] = field(name="strips")
    number: Natural = 0  # the reader's count of its requests, by which a repeated one is known
    hold_s: float | None = None  # after this, the slot may go to another reader, if none is free


class Packed(Struct):
    """Where a gathered chunk lies in the owner's staging arena."""

    slot: Id  # the slot's own lease
    first_page: Natural


class FreeSlot(Message):
    """Gives a slot back. It fails unless the slot was still the reader's, which confirms the read."""

    kind = "FreeSlot"
    slot: Id
    reader: Id


class _Filled(NamedTuple):
    """A slot that awaits its reader."""

    request: Pack
    answer: Packed
    slot: Slot


class Packer:
    """The owner's end of the packed route: gathers chunks into slots, and leases each slot.

    A slot is freed by its reader, by that reader's later requests, with the lease on its blocks, or for
    another reader once its `hold_s` has passed.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        caches: Memory,
        staging: Staging,
        transport: Transport,
        leased: Callable[[bytes], Groups | None],
    ) -> None:
        self._settings = settings = endpoint.settings
        self._caches = caches
        self._staging = staging
        self._transport = transport
        self._leased = leased
        self._executor = KeyedExecutor("ascend_kv-pack", width=1)
        self._lock = threading.Lock()
        # A slot may wait behind the reader's other one, and each has a timeout to travel in.
        self._term_s = SLOTS_PER_PEER * settings.timeout_s
        self._slots: LeaseTable[str] = LeaseTable(self._term_s, self._term_s, self._reclaim)
        self._filled: dict[str, _Filled] = {}  # by the slot's lease, oldest first
        endpoint.server.handle(Pack, self._on_pack)
        endpoint.server.handle(FreeSlot, self._free)
        endpoint.loop.every(TICK_S, self._expire)

    def fill(self, slot: Slot, gathers: list[Gather], key: bytes) -> int:
        """Gathers a chunk of the blocks that `key` opens, waits until it has landed, and returns its size."""
        gather = [_gathering(index, each) for index, each in enumerate(gathers)]
        size = sum(copy.size for copy in gather)
        if not (gather and all(copy.size for copy in gather) and size <= self._staging.slot_bytes):
            raise BlockError(f"a chunk must have no empty part, and at most {self._staging.slot_bytes} bytes")
        _native.measure(gather, self._caches.regions, slot.regions_for(gather))
        require_leased(gather, self._caches.layout, self._blocks_of(key))
        self._caches.require_in_place()
        device = self._caches.device
        with device.side_stream() if device else nullcontext(), torch.inference_mode():
            self._staging.gather(gather, self._caches, slot, self._settings.threads)
            # The last page travels whole, and must not show what an earlier lease left there.
            if size % PAGE_BYTES:
                slot.buffer[size : size + -size % PAGE_BYTES].zero_()
            gathered = self._caches.fence()
        if gathered:
            gathered()
        return size

    def revoke_access(self, transfer_id: str) -> None:
        """Frees a lease's staging slots. Call it after the lease has ended."""
        with self._lock:
            for slot_id in [key for key, filled in self._filled.items() if filled.request.id == transfer_id]:
                self._slots.revoke(slot_id)

    def close(self) -> None:
        self._executor.close()
        with self._lock:
            self._slots.revoke_all()
        del self._caches

    def _on_pack(self, request: Pack) -> "Future[Packed]":
        self._blocks_of(self._key(request.id))  # so that a stranger costs no thread
        return self._executor.submit(request.reader, partial(self._pack, request))

    def _key(self, lease_id: str) -> bytes:
        return read_key(lease_id, self._settings.secret_bytes)

    def _blocks_of(self, key: bytes) -> Groups:
        if (leased := self._leased(key)) is None:
            raise LeaseError("the store holds no such lease; it has ended")
        return leased

    def _pack(self, request: Pack) -> Packed:
        with self._lock:
            held = [filled for filled in self._filled.values() if filled.request.reader == request.reader]
            if repeated := next((filled for filled in held if filled.request == request), None):
                return repeated.answer
            # A reader never asks for more slots than it may hold, so it has given the oldest up.
            if len(held) == SLOTS_PER_PEER:
                self._slots.revoke(held[0].answer.slot)
        slot = self._staging.outbound.take(self._settings.timeout_s)
        try:
            return self._lease(slot, self.fill(slot, request.gathers, self._key(request.id)), request)
        except Exception:
            self._staging.outbound.give_back(slot)
            raise

    def _lease(self, slot: Slot, size: int, request: Pack) -> Packed:
        answer = Packed(secrets.token_hex(16), slot.first_page)
        with self._lock:
            self._blocks_of(self._key(request.id))  # or the lease ended while we gathered
            self._transport.grant_access(self._key(answer.slot), {self._staging.group: slot.pages(size)})
            self._filled[answer.slot] = _Filled(request, answer, slot)
            self._slots.open(answer.slot, answer.slot, self._term_s)
            self._slots.claim(answer.slot, request.reader)
            self._staging.outbound.allow_preemption(slot, request.hold_s, partial(self._revoke, answer.slot))
        return answer

    def _free(self, request: FreeSlot) -> None:
        with self._lock:
            self._slots.release(request.slot, request.reader)

    def _revoke(self, slot_id: str) -> None:
        with self._lock:
            self._slots.revoke(slot_id)

    def _expire(self) -> None:
        with self._lock:
            self._slots.expire()

    def _reclaim(self, slot_id: str, _: Ending) -> None:
        self._transport.revoke_access(self._key(slot_id))
        self._staging.outbound.give_back(self._filled.pop(slot_id).slot)


class Scatterer:
    """Empties one read's slots into its destination."""

    def __init__(self, staging: Staging, into: Memory, settings: Settings) -> None:
        self._staging = staging
        self._into = into
        self._threads = settings.threads
        self._device = into.device or staging.memory.device
        self._scattered: npu.Fence | None = None

    def scatter(self, slot: Slot, chunk: Plan) -> None:
        self._into.require_in_place()
        scatter = [_scattering(index, copy) for index, copy in enumerate(chunk)]
        with self._device.side_stream() if self._device else nullcontext():
            try:
                self._staging.scatter(scatter, slot, self._into, self._threads)
            finally:
                self._scattered = slot.scattered = self._device.fence() if self._device else None

    def close(self) -> None:
        """Waits until the last scatter has landed."""
        if self._scattered:
            self._scattered()


class Unpacker:
    """The reader's end of one packed read. Only one at a time may run against a store."""

    def __init__(
        self,
        endpoint: Endpoint,
        staging: Staging,
        link: Link,
        metadata: StoreMetadata,
        transfer_id: str,
        into: Memory,
    ) -> None:
        self._endpoint = endpoint
        self._settings = endpoint.settings
        self._staging = staging
        self._link = link
        self._metadata = metadata
        self._transfer_id = transfer_id
        self._scatterer = Scatterer(staging, into, self._settings)

    def read(self, chunks: list[Plan]) -> None:
        """Carries out the chunks. It returns or raises only once the last scatter has landed."""
        unconfirmed = deque(chunks)
        try:
            for hold_s in _HOLDS_S:
                with suppress(LeaseError):  # we were slow, and a slot went to another reader
                    return self._read_chunks(unconfirmed, hold_s)
            self._read_chunks(unconfirmed, None)
        finally:
            self._scatterer.close()

    def _read_chunks(self, unconfirmed: deque[Plan], hold_s: float | None) -> None:
        """Reads the chunks in order, and removes each once its slot has been confirmed."""
        requests = ((chunk, self._request(chunk, hold_s)) for chunk in list(unconfirmed))
        requested = deque(islice(requests, SLOTS_PER_PEER))
        confirmations: deque[Future[None]] = deque()
        try:
            while requested:
                chunk, answer = requested[0]
                self._fetch(chunk, answer.result())
                requested.popleft()
                confirmations.append(self._free(answer.result()))
                requested.extend(islice(requests, 1))
                while confirmations and (confirmations[0].done() or not requested):
                    confirmations.popleft().result()
                    unconfirmed.popleft()
        finally:
            for _, answer in requested:
                answer.add_done_callback(lambda done: done.exception() or self._free(done.result()))

    def _request(self, chunk: Plan, hold_s: float | None) -> "Future[Packed]":
        gathers = [
            Gather(c.src_region, c.src_blocks.tobytes(), c.src_offset, c.length, c.repeat, c.src_stride)
            for c in chunk
        ]
        request = Pack(self._transfer_id, self._endpoint.boot, gathers, next(_request_numbers), hold_s)
        return self._endpoint.call(self._metadata.address, request, Packed)

    def _free(self, packed: Packed) -> "Future[None]":
        return self._endpoint.call(self._metadata.address, FreeSlot(packed.slot, self._endpoint.boot))

    def _fetch(self, chunk: Plan, packed: Packed) -> None:
        size = sum(copy.size for copy in chunk)
        with self._staging.receiving(self._settings.timeout_s) as slot:
            theirs = pages_from(packed.first_page, size)
            whole = Copy(len(self._metadata.layout), 0, theirs, slot.pages(size), PAGE_BYTES)
            try:
                self._link.read(read_key(packed.slot, self._settings.secret_bytes), [whole], slot.arena)
            except PeerError:
                # An owner that takes a slot back in mid-read just closes the connection.
                if isinstance(cause := self._free(packed).exception(), LeaseError):
                    raise cause from None
                raise
            self._scatterer.scatter(slot, chunk)


def _gathering(index: int, gather: Gather) -> Copy:
    """The copy from the caches into region `index` of `Slot.regions_for`."""
    blocks = blocks_from(gather.blocks)
    return Copy(
        gather.region,
        index,
        blocks,
        np.arange(len(blocks)),
        gather.length,
        src_offset=gather.offset,
        repeat=gather.repeat,
        src_stride=gather.stride,
        dst_stride=gather.length,
    )


def _scattering(index: int, copy: Copy) -> Copy:
    """The copy from region `index` of `Slot.regions_for` to the given copy's destination."""
    packed_blocks = np.arange(len(copy.src_blocks))
    return copy._replace(src_region=index, src_blocks=packed_blocks, src_offset=0, src_stride=copy.length)
