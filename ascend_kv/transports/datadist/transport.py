"""The `datadist` transport: pulls blocks between the callers' own NPU tensors."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from msgspec import Struct

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.control.wire import Message
from ascend_kv.errors import ClosedError, ConfigError, KVError, PeerError, ProtocolError
from ascend_kv.memory import npu, tensors
from ascend_kv.memory.plan import Blocks, Plan, chunks
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import Link, StoreMetadata
from ascend_kv.transports.datadist import cost, library, profiles, pulls
from ascend_kv.transports.datadist.library import StatusError
from ascend_kv.transports.datadist.links import Cluster, Generations
from ascend_kv.transports.datadist.registry import Places
from ascend_kv.transports.datadist.shared import RegisteredStore, SharedDatadist

log = logging.getLogger(__name__)

NAME = "datadist"
_NEIGHBOUR_CHUNK_BYTES = 8 << 20


class _ConnectionInfo(Struct, frozen=True):
    cluster: Cluster
    generation: int
    places: Places  # the caches', then the arena's


class Announce(Message):
    """Comes before dialling. Answered with the listener's generation."""

    kind = "Announce"
    cluster: Cluster
    generation: int
    control: Address


class Ping(Message):
    """Answered with the cluster id. The library itself cannot tell whether an idle link's peer lives."""

    kind = "Hail"


class DatadistTransport:
    """A linked peer can reach all registered memory, so here only the control channel guards the blocks."""

    def __init__(self, endpoint: Endpoint, caches: Memory, arena: Memory) -> None:
        if caches.tensors and not caches.device:
            raise ConfigError("the transport datadist moves NPU tensors, but the caches are on the CPU")
        device = self.buffer_device(arena.device)
        settings = endpoint.settings
        self.endpoint = endpoint
        self.profile = profiles.load(settings.link_profile) if settings.link_profile else None
        self.engine = SharedDatadist.join(
            endpoint.boot, endpoint.address.host, settings, caches, arena, device
        )
        self.tenant = tenant = self.engine.tenants[endpoint.boot]
        self.interrupted = False
        self._listening = KeyedExecutor("ascend_kv-link", width=1)
        contact = _ConnectionInfo(
            self.engine.cluster, tenant.generation, tenant.cache_places + tenant.arena_places
        )
        self.connection_info = {NAME: wire.encode(contact)}
        endpoint.server.handle(
            Announce, lambda r: self._listening.submit(r.cluster.id, partial(self._expect, r))
        )
        cluster_id = self.engine.cluster.id
        endpoint.server.handle(Ping, lambda _: cluster_id)
        endpoint.loop.every(settings.timeout_s, self._hail_the_idle)
        if refusal := next((place for place in tenant.cache_places if isinstance(place, str)), None):
            log.warning("some caches can take only the packed route: %s", refusal)
        log.info("transferring over datadist, from %s", self.engine.cluster.description)

    @staticmethod
    def buffer_device(preferred: npu.Device | None) -> npu.Device:
        library.load()
        return preferred or npu.Device()

    def grant_access(self, key: bytes, blocks_by_group: Mapping[int, Blocks]) -> None:
        """The library reads one-sidedly, so there is nobody to tell."""

    def revoke_access(self, key: bytes) -> None:
        """Nor can a read be stopped. It fails when its lease is not confirmed."""

    def link(self, metadata: StoreMetadata) -> Link:
        if NAME not in metadata.connection_info:
            raise ConfigError(
                f"the peer at {metadata.address} serves over {' and '.join(metadata.connection_info)}, "
                f"but our transport is {NAME}"
            )
        contact = wire.decode(metadata.connection_info[NAME], _ConnectionInfo)
        theirs, ours = contact.cluster, self.engine.cluster
        if len(contact.places) != len(metadata.layout) + 1:
            raise ProtocolError(f"the peer at {metadata.address} does not say where each of its caches is")
        if theirs.mode != ours.mode:
            raise ConfigError(f"datadist_mode is {theirs.mode} on {theirs.description} and {ours.mode} here")
        if theirs.id != ours.id:
            return _RemoteLink(self, metadata, contact)
        if neighbour := self.engine.tenants.get(metadata.boot):
            return _NeighbourLink(neighbour, self.engine.device)
        raise PeerError(f"the Node at {metadata.address} has been closed")

    def interrupt(self) -> None:
        self.interrupted = True

    def close(self) -> None:
        self._listening.close()
        self.engine.leave(self.endpoint.boot)
        del self.tenant, self.engine

    def _expect(self, request: Announce) -> int:
        generation = self.engine.registry.generation
        self.engine.links.expect(
            request.cluster, request.control, Generations(generation, request.generation)
        )
        return generation

    def _hail_the_idle(self) -> None:
        def answered(peer_id: int, answer: "Future[int]") -> None:
            error = answer.exception()
            # Silence is not death, and an unlink stalls every link.
            if isinstance(error, PeerError) if error else answer.result() != peer_id:
                with suppress(KVError):
                    self._listening.submit(None, lambda: self.engine.links.forget(peer_id))

        for peer_id, control in self.engine.links.idle().items():
            self.endpoint.call(control, Ping(), int).add_done_callback(partial(answered, peer_id))


class _RemoteLink:
    name = NAME

    def __init__(
        self, transport: DatadistTransport, metadata: StoreMetadata, contact: _ConnectionInfo
    ) -> None:
        self._transport = transport
        self._engine = transport.engine
        self._metadata = metadata
        self._contact = contact
        self._source = pulls.Side((*metadata.layout, metadata.arena), contact.places)

    def why_not_direct(self, plan: Plan, into: Memory) -> str | None:
        return pulls.why_not_direct(plan, self._source, self._destination(into))

    def prefers_packed(self, plan: Plan, slot_bytes: int) -> bool:
        same_host = self._contact.cluster.address.host == self._engine.cluster.address.host
        profile = self._transport.profile or profiles.likely(
            self._engine.device.name, same_host=same_host, hixl_cs=self._engine.uses_hixl_cs
        )
        runs = cost.runs_of(plan, self._metadata.layout, self._transport.tenant.caches.layout)
        return cost.estimate(runs, profile, slot_bytes).packs

    def read(self, key: bytes, plan: Plan, into: Memory) -> None:
        peer = self._contact.cluster
        destination = self._destination(into)
        if why_not_direct := pulls.why_not_direct(plan, self._source, destination):
            raise ProtocolError(why_not_direct)
        needed = Generations(self._transport.tenant.generation, self._contact.generation)
        try:
            for pull in pulls.pulls(plan, self._source, destination):
                self._engine.links.transfer(
                    peer, self._metadata.address, needed, self._announce, partial(self._pull, pull)
                )
        except StatusError as error:
            raise error.explained(
                f"{self._engine.cluster.description} pulled from {peer.description}"
            ) from error

    def _destination(self, into: Memory) -> pulls.Side:
        tenant = self._transport.tenant
        if into is tenant.caches:
            return pulls.Side(into.layout, tenant.cache_places)
        if into is tenant.arena:
            return pulls.Side(into.layout, tenant.arena_places)
        return pulls.Side(into.layout, ("it is a loose tensor",) * len(into.layout))

    def _announce(self) -> Generations:
        ours = self._engine.registry.generation
        request = Announce(self._engine.cluster, ours, self._transport.endpoint.address)
        return Generations(ours, self._transport.endpoint.call(self._metadata.address, request, int).result())

    def _pull(self, pull: pulls.Pull) -> None:
        if self._transport.interrupted:
            raise ClosedError("this side has been closed")
        instance = self._engine.instance
        instance.datadist.cache_manager.pull_blocks(
            instance.api.BlocksCacheKey(self._contact.cluster.id, pull.src_cache),
            self._engine.registry.handle(pull.dst_cache),
            pull.src_units,
            pull.dst_units,
            src_layer_range=pull.src_tensors,
            dst_layer_range=pull.dst_tensors,
            tensor_num_per_layer=1,
        )


class _NeighbourLink:
    """To another Node of this process. LLMDataDist refuses to pull from itself, so the device copies."""

    name = NAME

    def __init__(self, neighbour: RegisteredStore, device: npu.Device) -> None:
        self._source = Memory(neighbour.caches.tensors + neighbour.arena.tensors, device)
        self._device = device

    def why_not_direct(self, plan: Plan, into: Memory) -> None:
        return None

    def prefers_packed(self, plan: Plan, slot_bytes: int) -> bool:
        return False

    def read(self, key: bytes, plan: Plan, into: Memory) -> None:
        with self._device.side_stream():
            try:
                # In chunks, which bound the temporary tensors.
                for chunk in chunks(plan, _NEIGHBOUR_CHUNK_BYTES):
                    tensors.copy(chunk, self._source, into, threads=1)
            finally:
                self._device.fence()()
