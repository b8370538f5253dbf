"""The store: one rank's memory. It serves the blocks of live leases, and reads other stores' into its own."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.core.packed import Packer, Unpacker
from ascend_kv.core.staging import Staging
from ascend_kv.errors import BlockError, ConfigError, DeadlineError, LayoutError, PeerError
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.leases.ticket import read_key
from ascend_kv.memory import _native, npu
from ascend_kv.memory.layout import native_regions
from ascend_kv.memory.plan import Groups, Plan, require_in_range, require_leased
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import Link, StoreMetadata, Transport
from ascend_kv.transports.datadist import library
from ascend_kv.transports.datadist.transport import DatadistTransport
from ascend_kv.transports.host.transport import HostTransport

log = logging.getLogger(__name__)


class RemoteStore(NamedTuple):
    """One of a lease's stores, as its reader sees it."""

    leased: LeasedBlocks
    metadata: StoreMetadata
    bounds: _native.Regions

    @classmethod
    def of(cls, leased: LeasedBlocks, rank: int = 0) -> "RemoteStore":
        if not 0 <= rank < len(leased.stores):
            raise LayoutError(f"the lease has {len(leased.stores)} stores, so none of rank {rank}")
        return cls(leased, *_decode_metadata(leased.stores[rank], leased.ticket.boot, leased.ticket.host))


class ReadStats(NamedTuple):
    """What one read did."""

    size: int = 0
    transport: str = ""
    packed: bool = False
    link_s: float = 0
    copy_s: float = 0


@lru_cache(maxsize=1024)
def _decode_metadata(data: bytes, book_boot: str, book_host: str) -> tuple[StoreMetadata, _native.Regions]:
    metadata = wire.decode(data, StoreMetadata)
    # A store beside its book is reached as the book was, whatever address it knows itself by.
    if metadata.boot == book_boot:
        metadata = replace(metadata, address=metadata.address._replace(host=book_host))
    return metadata, native_regions(metadata.layout)


class Store:
    def __init__(self, endpoint: Endpoint, caches: Memory, adapter_info: bytes = b"") -> None:
        """`about` reaches every reader, on the store's card."""
        self.caches = caches
        self._endpoint = endpoint
        self._settings = settings = endpoint.settings
        self._leased: dict[str, Groups] = {}
        device = _datadist_device(settings, caches)
        self._staging = Staging(settings.staging_bytes, caches, device)
        arena = self._staging.memory
        self._transport: Transport = (
            DatadistTransport(endpoint, caches, arena, device)
            if device
            else HostTransport(endpoint, caches, arena)
        )
        self._packer = Packer(endpoint, caches, self._staging, self._transport, self._leased.get)
        self._fences = KeyedExecutor("ascend_kv-fence", width=1)
        self._unpacking = KeyedExecutor("ascend_kv-unpack", width=1)
        self.metadata = wire.encode(
            StoreMetadata(
                endpoint.boot,
                endpoint.address,
                caches.layout,
                arena.layout[0],
                self._staging.slot_bytes,
                self._transport.connection_info,
                adapter_info,
            )
        )

    def require_own(self, groups: Groups) -> None:
        counts = self.caches.block_counts
        if len(groups) != len(counts):
            raise BlockError(f"{len(groups)} block lists were given for {len(counts)} cache groups")
        for blocks, count in zip(groups, counts, strict=True):
            require_in_range(blocks, count)

    def grant_access(self, transfer_id: str, groups: Groups, when_ready: Callable[[], object]) -> None:
        """Serves the blocks, and calls `when_ready` once the writes that this thread queued have landed."""
        self._leased[transfer_id] = groups
        self._transport.grant_access(self._key(transfer_id), dict(enumerate(groups)))
        if written := self.caches.fence():
            self._fences.submit(None, written).add_done_callback(partial(_after_fence, when_ready))
        else:
            when_ready()

    def revoke_access(self, transfer_id: str) -> None:
        """Stops serving the blocks, also in mid-read."""
        self._leased.pop(transfer_id, None)
        self._transport.revoke_access(self._key(transfer_id))
        self._packer.revoke_access(transfer_id)

    def read(self, source: RemoteStore, plan: Plan, into: Memory | None = None) -> ReadStats:
        """Blocks until no more bytes can land. They are good only if the lease is confirmed afterwards.

        No device work may be queued on the destination: see `Memory.fence`.
        """
        into = into or self.caches
        metadata, transfer_id = source.metadata, source.leased.ticket.id
        if not (size := _native.measure(plan, source.bounds, into.regions)):
            return ReadStats()
        # A mapped or LLMDataDist peer checks nothing for us.
        require_leased(plan, metadata.layout, source.leased.groups)
        began = time.perf_counter()
        link = self._transport.link(metadata)
        linked = time.perf_counter()
        packed = self._goes_packed(link, plan, into)
        try:
            if packed:
                unpacker = Unpacker(self._endpoint, self._staging, link, metadata, transfer_id, into)
                self._unpacking.submit(metadata.boot, partial(unpacker.read, plan)).result()
            else:
                link.read(self._key(transfer_id), plan, into)
        except (PeerError, DeadlineError) as error:
            raise type(error)(f"reading from {metadata.address} over {link.name}: {error}") from None
        return ReadStats(size, link.name, packed, linked - began, time.perf_counter() - linked)

    def interrupt(self) -> None:
        """Makes our reads, present and future, end soon."""
        self._transport.interrupt()
        self._staging.interrupt()

    def close(self) -> None:
        """Once no thread is in `read`."""
        self.interrupt()
        for part in (self._fences, self._unpacking, self._packer, self._transport, self._staging):
            part.close()
        # Like each part: memory must go now, not with the last reference or the next garbage collection.
        del self.caches

    def _goes_packed(self, link: Link, plan: Plan, into: Memory) -> bool:
        route = self._settings.route
        if route == "packed":
            return True
        why_not_direct = link.why_not_direct(plan, into)
        if route == "direct" and why_not_direct:
            raise ConfigError(f"the route is set to direct, but {why_not_direct}")
        return bool(why_not_direct) or (
            route == "auto" and link.prefers_packed(plan, self._staging.slot_bytes)
        )

    def _key(self, transfer_id: str) -> bytes:
        return read_key(transfer_id, self._settings.secret_bytes)


def _datadist_device(settings: Settings, caches: Memory) -> npu.Device | None:
    """The device to run LLMDataDist on, if that is the transport."""
    if settings.transport != "datadist":
        return caches.device if settings.transport == "auto" else None
    library.load()
    device = caches.device or npu.Device()
    if caches.tensors and not caches.device:
        raise ConfigError("the transport datadist moves NPU tensors, but the caches are on the CPU")
    return device


def _after_fence(when_ready: Callable[[], object], fence: "Future[None]") -> None:
    if error := fence.exception():
        log.error("a lease stays pending, because its blocks' writes did not land: %s", error)
    else:
        when_ready()
