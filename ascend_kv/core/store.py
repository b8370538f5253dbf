"""One rank's memory, and the choice between the direct and the packed route."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from itertools import compress
from typing import NamedTuple

from msgspec.structs import replace

from ascend_kv import transports
from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.core.orders import OrderServer, read_ordered
from ascend_kv.core.packed import Packer, Unpacker
from ascend_kv.core.staging import Staging
from ascend_kv.errors import (
    BlockError,
    ClosedError,
    ConfigError,
    DeadlineError,
    KVError,
    LayoutError,
    PeerError,
)
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.leases.ticket import read_key, receipt
from ascend_kv.memory import _native
from ascend_kv.memory.layout import native_regions
from ascend_kv.memory.plan import Groups, Plan, chunks, require_in_range, require_leased
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import Claimant, Link, StoreMetadata, Transfer, TwoSidedTransport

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

    source: StoreMetadata
    size: int
    began_at: float  # on the monotonic clock
    link_s: float = 0


class PreparedRead(NamedTuple):
    """A read that its store will confirm, and that needs no Python while it runs."""

    transfer: Transfer
    source: StoreMetadata
    link: Link
    into: Memory

    def finish(self) -> None:
        try:
            self.transfer.finish()
        except (PeerError, DeadlineError) as error:
            raise _naming_the_peer(error, self.source, self.link) from None

    def stats(self) -> ReadStats:
        """Says what the read did. Raises if its destination has moved meanwhile."""
        self.into.require_in_place()
        return ReadStats(self.source, self.transfer.size, self.transfer.began_at)


@lru_cache(maxsize=1024)
def _decode_metadata(
    data: bytes, server_boot: str, server_host: str
) -> tuple[StoreMetadata, _native.Regions]:
    metadata = wire.decode(data, StoreMetadata)
    # A store beside its lease server is reached as the server was, whatever address it knows itself by.
    if metadata.boot == server_boot:
        metadata = replace(metadata, address=metadata.address._replace(host=server_host))
    return metadata, native_regions(metadata.layout)


class Store:
    """Lets peers read the blocks of live leases, and carries out plans that read their stores."""

    def __init__(self, endpoint: Endpoint, caches: Memory, adapter_info: bytes = b"") -> None:
        """Starts the transport. `adapter_info` reaches every reader, in the store's metadata."""
        self._caches: Memory | None = caches
        self._endpoint = endpoint
        self._settings = settings = endpoint.settings
        self._leased: dict[bytes, Groups] = {}  # by key
        transport = transports.choose(settings.transport, on_npu=bool(caches.device))
        self._staging = Staging(settings.staging_bytes, caches, transport.buffer_device(caches.device))
        arena = self._staging.memory
        self._transport = transport(endpoint, caches, arena)
        self._packer = Packer(endpoint, caches, self._staging, self._transport, self._leased.get)
        self._two_sided = self._transport if isinstance(self._transport, TwoSidedTransport) else None
        self._orders = OrderServer(self._staging, self._packer)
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

    @property
    def caches(self) -> Memory:
        if not (caches := self._caches):
            raise ClosedError("this side has been closed")
        return caches

    def require_own(self, groups: Groups) -> None:
        """Raises unless these are block ids of our caches."""
        counts = self.caches.block_counts
        if len(groups) != len(counts):
            raise BlockError(f"{len(groups)} block lists were given for {len(counts)} cache groups")
        for blocks, count in zip(groups, counts, strict=True):
            require_in_range(blocks, count)

    def listen(self, on_release: Callable[[], object]) -> None:
        """Takes orders from now on. `on_release` runs when a claim has been released at this store."""
        if self._two_sided:
            self._two_sided.listen(on_release, self._orders.take)

    def grant_access(
        self,
        transfer_id: str,
        groups: Groups,
        when_ready: Callable[[], object],
        leases: _native.LeaseTable | None = None,
        *,
        is_pinned: bool = True,
    ) -> None:
        """Serves the blocks, and calls `when_ready` once the writes that this thread queued have landed.

        If `is_pinned`, they stay untouched until `revoke_access`, so this store can confirm reads itself.
        `leases` has the lease, if its server is beside us.
        """
        key, caches, blocks = self._key(transfer_id), self.caches, dict(enumerate(groups))
        self._leased[key] = groups
        if self._two_sided and caches.stays_allocated and is_pinned:
            self._two_sided.grant_access(key, blocks, self._receipt(transfer_id), leases, transfer_id)
        else:
            self._transport.grant_access(key, blocks)
        if written := caches.fence():
            self._fences.submit(None, written).add_done_callback(partial(_after_fence, when_ready))
        else:
            when_ready()

    def revoke_access(self, transfer_id: str) -> None:
        """Stops serving the blocks, also in mid-read."""
        key = self._key(transfer_id)
        self._leased.pop(key, None)
        self._transport.revoke_access(key)
        self._packer.revoke_access(transfer_id)
        self._orders.revoke_access(key)

    def is_confirmed_by(self, source: StoreMetadata) -> bool:
        """Whether we have a link to that store, over which it confirms reads."""
        link = self._two_sided and self._two_sided.find_link(source.boot)
        return bool(link and link.confirms)

    def prepare(
        self, source: RemoteStore, plan: Plan, into: Memory | None = None, *, claimant: Claimant | None
    ) -> PreparedRead | None:
        """Makes a plan ready to run, if its store confirms reads and `into` is host memory."""
        into, metadata, transfer_id = into or self.caches, source.metadata, source.leased.ticket.id
        link = self._two_sided and self._two_sided.find_link(metadata.boot)
        if into.device or not (link and link.confirms):
            return None
        if not claimant:  # else the plan has positions, which name only leased blocks
            _native.measure(plan, source.bounds, into.regions)
            require_leased(plan, metadata.layout, source.leased.groups)
        into.require_in_place()
        packed = self._chunks(plan, metadata) if self._settings.route == "packed" else []
        key, proof = self._key(transfer_id), self._receipt(transfer_id)
        transfer = link.prepare(key, proof, packed or [plan], bool(packed), into.regions, claimant)
        return PreparedRead(transfer, metadata, link, into)

    def read(self, source: RemoteStore, plan: Plan, into: Memory | None = None) -> ReadStats:
        """Carries out a plan, and returns or raises only once no more bytes can land.

        The bytes are good only if the lease is confirmed afterwards. No device work may be queued on the
        destination: see `Memory.fence`.
        """
        into = into or self.caches
        metadata, transfer_id, began_at = source.metadata, source.leased.ticket.id, time.monotonic()
        if not (size := _native.measure(plan, source.bounds, into.regions)):
            return ReadStats(metadata, 0, began_at)
        # A one-sided transport reads whatever it is told to.
        require_leased(plan, metadata.layout, source.leased.groups)
        into.require_in_place()
        link = self._transport.link(metadata)
        link_s = time.monotonic() - began_at
        direct, packed = self._route(link, plan, into)
        try:
            if direct:
                link.read(self._key(transfer_id), direct, into)
            if packed:
                self._read_packed(link, metadata, transfer_id, self._chunks(packed, metadata), into)
        except (PeerError, DeadlineError) as error:
            raise _naming_the_peer(error, metadata, link) from None
        finally:
            into.require_in_place()
        return ReadStats(metadata, size, began_at, link_s)

    def connect(self, metadata: bytes) -> Address:
        """Makes the link to a store now, so that the first read need not wait for it. Returns its address."""
        store = wire.decode(metadata, StoreMetadata)
        self._transport.link(store).connect()
        return store.address

    def interrupt(self) -> None:
        """Makes our reads, present and future, end soon."""
        self._transport.interrupt()
        self._staging.interrupt()

    def close(self) -> None:
        """Lets go of the memory. Call it once no thread is in `read`."""
        self.interrupt()
        for part in (
            self._fences,
            self._unpacking,
            self._orders,
            self._packer,
            self._transport,
            self._staging,
        ):
            part.close()
        # The memory must go now, not with the last reference or the next garbage collection.
        self._caches = None

    def _route(self, link: Link, plan: Plan, into: Memory) -> tuple[Plan, Plan]:
        """Divides a plan into the copies that go direct, and those that go packed."""
        route = self._settings.route
        if route == "packed":
            return [], plan
        direct, packed = plan, []
        if reason := link.why_not_direct(plan, into):
            if route == "direct":
                raise ConfigError(f"the route is set to direct, but {reason}")
            reasons = [link.why_not_direct([copy], into) for copy in plan]
            direct = [copy for copy, reason in zip(plan, reasons, strict=True) if not reason]
            packed = list(compress(plan, reasons))
        if direct and route == "auto" and link.prefers_packed(direct, self._staging.slot_bytes):
            return [], plan
        return direct, packed

    def _chunks(self, plan: Plan, source: StoreMetadata) -> list[Plan]:
        return list(chunks(plan, min(self._staging.slot_bytes, source.slot_bytes)))

    def _read_packed(
        self, link: Link, source: StoreMetadata, transfer_id: str, parts: list[Plan], into: Memory
    ) -> None:
        if self._two_sided and (two_sided := self._two_sided.link(source)).takes_orders:
            read_ordered(two_sided, self._key(transfer_id), parts, into, self._staging, self._settings)
        else:
            unpacker = Unpacker(self._endpoint, self._staging, link, source, transfer_id, into)
            self._unpacking.submit(source.boot, partial(unpacker.read, parts)).result()

    def _receipt(self, transfer_id: str) -> bytes:
        return receipt(transfer_id, self._settings.secret_bytes)

    def _key(self, transfer_id: str) -> bytes:
        return read_key(transfer_id, self._settings.secret_bytes)


def _naming_the_peer(error: KVError, source: StoreMetadata, link: Link) -> KVError:
    return type(error)(f"reading from {source.address} over {link.name}: {error}")


def _after_fence(when_ready: Callable[[], object], fence: "Future[None]") -> None:
    if error := fence.exception():
        log.error("a lease stays pending, because its blocks' writes did not land: %s", error)
    else:
        when_ready()
