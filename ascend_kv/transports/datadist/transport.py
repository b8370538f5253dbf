"""The `datadist` transport: pulls blocks between the callers' own NPU tensors."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch
from msgspec import Struct, field

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.errors import ClosedError, ConfigError, KVError, PeerError, ProtocolError
from ascend_kv.memory import device_copy, npu
from ascend_kv.memory.layout import Natural
from ascend_kv.memory.plan import Blocks, Plan, chunks
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import Link, StoreMetadata
from ascend_kv.transports.datadist import cost, library, peers, profiles, pulls
from ascend_kv.transports.datadist.library import StatusError
from ascend_kv.transports.datadist.peers import Announce, Cluster, Generations, Peer, Ping, RequestLink
from ascend_kv.transports.datadist.registry import Locations
from ascend_kv.transports.datadist.shared import RegisteredStore, SharedDatadist

log = logging.getLogger(__name__)

NAME = "datadist"
_SAME_PROCESS_CHUNK_BYTES = 8 << 20


class _ConnectionInfo(Struct, frozen=True):
    """What a reader needs to pull from this store. It travels in StoreMetadata."""

    cluster: Cluster
    generation: int
    locations: Locations = field(name="places")  # the caches', then the arena's
    registered_bytes: Natural = 0


class DatadistTransport:
    """Moves one store's blocks between NPUs with LLMDataDist.

    A linked peer can reach all registered memory, so only the control channel guards the blocks.
    """

    def __init__(self, endpoint: Endpoint, caches: Memory, arena: Memory) -> None:
        if caches.tensors and not caches.device:
            raise ConfigError("the transport datadist moves NPU tensors, but the caches are on the CPU")
        device = self.buffer_device(arena.device)
        settings = endpoint.settings
        self.endpoint = endpoint
        self.profile = profiles.load(settings.link_profile) if settings.link_profile else None
        self.shared = SharedDatadist.acquire(
            endpoint.boot, endpoint.address.host, settings, caches, arena, device
        )
        self.store = store = self.shared.stores[endpoint.boot]
        self.interrupted = False
        self._link_executor = KeyedExecutor("ascend_kv-link", width=1)
        info = _ConnectionInfo(
            self.shared.cluster,
            store.generation,
            store.cache_locations + store.arena_locations,
            self.shared.registry.size,
        )
        self.connection_info = {NAME: wire.encode(info)}
        submit = self._link_executor.submit
        endpoint.server.handle(Announce, lambda r: submit(r.cluster.id, partial(self._handle_announce, r)))
        endpoint.server.handle(
            RequestLink, lambda r: submit(r.peer.cluster.id, partial(self._handle_request, r))
        )
        cluster_id = self.shared.cluster.id
        endpoint.server.handle(Ping, lambda _: cluster_id)
        endpoint.loop.every(settings.timeout_s, self._ping_idle_peers)
        if refusal := next(
            (location for location in store.cache_locations if isinstance(location, str)), None
        ):
            log.warning("some caches can take only the packed route: %s", refusal)
        log.info(
            "transferring over datadist in %s mode, from %s",
            self.shared.mode,
            self.shared.cluster.description,
        )

    @staticmethod
    def buffer_device(preferred: npu.Device | None) -> npu.Device:
        library.load()
        return preferred or npu.Device()

    def grant_access(self, key: bytes, blocks_by_group: Mapping[int, Blocks]) -> None:
        """Does nothing, because reads are one-sided and LLMDataDist has no access control."""

    def revoke_access(self, key: bytes) -> None:
        """Does nothing, because a one-sided read cannot be stopped. The reader's lease check fails it."""

    def link(self, metadata: StoreMetadata) -> Link:
        if NAME not in metadata.connection_info:
            raise ConfigError(
                f"the peer at {metadata.address} serves over {' and '.join(metadata.connection_info)}, "
                f"but our transport is {NAME}"
            )
        info = wire.decode(metadata.connection_info[NAME], _ConnectionInfo)
        theirs, ours = info.cluster, self.shared.cluster
        if len(info.locations) != len(metadata.layout) + 1:
            raise ProtocolError(f"the peer at {metadata.address} does not say where each of its caches is")
        peers.require_same_mode(ours, theirs)
        if theirs.id != ours.id:
            return _RemoteLink(self, metadata, info)
        if peer_store := self.shared.stores.get(metadata.boot):
            return _SameProcessLink(peer_store, self.shared.device)
        raise PeerError(f"the Node at {metadata.address} has been closed")

    def interrupt(self) -> None:
        self.interrupted = True

    def close(self) -> None:
        self._link_executor.close()
        self.shared.release(self.endpoint.boot)
        del self.store, self.shared

    def _handle_announce(self, request: Announce) -> int:
        return self.shared.links.handle_announce(request)

    def _handle_request(self, request: RequestLink) -> peers.Linked:
        return self.shared.links.handle_request(self.endpoint, request)

    def _ping_idle_peers(self) -> None:
        def on_reply(peer_id: int, answer: "Future[int]") -> None:
            error = answer.exception()
            # A timeout does not prove that the peer is dead, and an unlink stalls every link.
            if isinstance(error, PeerError) if error else answer.result() != peer_id:
                with suppress(KVError):
                    self._link_executor.submit(None, lambda: self.shared.links.remove_peer(peer_id))

        for peer_id, control in self.shared.links.idle().items():
            self.endpoint.call(control, Ping(), int).add_done_callback(partial(on_reply, peer_id))


class _RemoteLink:
    """A link to a store in another process."""

    name = NAME

    def __init__(self, transport: DatadistTransport, metadata: StoreMetadata, info: _ConnectionInfo) -> None:
        self._transport = transport
        self._shared = transport.shared
        self._metadata = metadata
        self._info = info
        self._source = pulls.Side((*metadata.layout, metadata.arena), info.locations)

    def connect(self) -> None:
        if not self._shared.links.is_full:  # or it would evict a link that is known to be needed
            self._over_link(lambda: None)

    def why_not_direct(self, plan: Plan, into: Memory) -> str | None:
        return pulls.why_not_direct(plan, self._source, self._destination(into))

    def prefers_packed(self, plan: Plan, slot_bytes: int) -> bool:
        same_host = self._info.cluster.address.host == self._shared.cluster.address.host
        profile = self._transport.profile or profiles.likely(
            self._shared.device.name, same_host=same_host, hixl_cs=self._shared.mode.uses_hixl_cs
        )
        runs = cost.runs_of(plan, self._metadata.layout, self._transport.store.caches.layout)
        return cost.estimate(runs, profile, slot_bytes, len(plan)).prefers_packed

    def read(self, key: bytes, plan: Plan, into: Memory) -> None:
        destination = self._destination(into)
        if reason := pulls.why_not_direct(plan, self._source, destination):
            raise ProtocolError(reason)
        for pull in pulls.pulls(plan, self._source, destination):
            self._over_link(partial(self._pull, pull))

    def _over_link(self, action: Callable[[], None]) -> None:
        shared, peer = (
            self._shared,
            Peer(self._info.cluster, self._metadata.address, self._info.registered_bytes),
        )
        needed = Generations(self._transport.store.generation, self._info.generation)
        try:
            shared.links.transfer(self._transport.endpoint, peer, needed, action)
        except StatusError as error:
            raise peers.explain(error, shared.cluster, peer, shared.registry.size) from error

    def _destination(self, into: Memory) -> pulls.Side:
        store = self._transport.store
        if into is store.caches:
            return pulls.Side(into.layout, store.cache_locations)
        if into is store.arena:
            return pulls.Side(into.layout, store.arena_locations)
        return pulls.Side(into.layout, ("it is a loose tensor",) * len(into.layout))

    def _pull(self, pull: pulls.Pull) -> None:
        if self._transport.interrupted:
            raise ClosedError("this side has been closed")
        instance = self._shared.instance
        instance.datadist.cache_manager.pull_blocks(
            instance.api.BlocksCacheKey(self._info.cluster.id, pull.src_cache),
            self._shared.registry.handle(pull.dst_cache),
            pull.src_units,
            pull.dst_units,
            src_layer_range=pull.src_tensors,
            dst_layer_range=pull.dst_tensors,
            tensor_num_per_layer=1,
        )


class _SameProcessLink:
    """A link to another Node of this process.

    It copies on the device, because LLMDataDist refuses to pull from itself.
    """

    name = NAME

    def __init__(self, peer_store: RegisteredStore, device: npu.Device) -> None:
        self._source = Memory(peer_store.caches.tensors + peer_store.arena.tensors, device)
        self._device = device

    def connect(self) -> None:
        """Does nothing, because no link is needed."""

    def why_not_direct(self, plan: Plan, into: Memory) -> None:
        return None

    def prefers_packed(self, plan: Plan, slot_bytes: int) -> bool:
        return False

    def read(self, key: bytes, plan: Plan, into: Memory) -> None:
        with self._device.side_stream():
            try:
                # Copy in chunks, to bound the size of the temporary tensors.
                for chunk in chunks(plan, _SAME_PROCESS_CHUNK_BYTES):
                    size = sum(copy.size for copy in chunk)
                    buffer = torch.empty(size, dtype=torch.int8, device=into.tensors[0].device)
                    device_copy.gather(chunk, self._source, buffer)
                    device_copy.scatter(chunk, buffer, into)
            finally:
                self._device.fence()()
