"""The `local` and `tcp` transports, for host memory. csrc/ moves their bytes."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ascend_kv.base import net
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.errors import ClosedError, ConfigError, PeerError
from ascend_kv.memory import _native, npu
from ascend_kv.memory.layout import Layout, native_regions
from ascend_kv.memory.plan import Blocks, Plan
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import StoreMetadata

log = logging.getLogger(__name__)

_FIRST_READ_S = 2.0
_SWEEP_S = 0.5


class _ConnectionInfo(Struct):
    """Where a store's native server listens. It travels in StoreMetadata."""

    port: Annotated[int, Meta(ge=0, le=65535)]  # 0 for the Unix socket
    serves_caches: bool
    # The name is random. If a ticket revealed it, anyone on the reader's host could listen there and serve
    # other bytes.
    socket_name: Annotated[str, Meta(pattern=r"^ascend_kv-[0-9a-f]{32}\Z")] | None = None
    confirms: bool = False
    takes_orders: bool = False


class HostLink:
    """A link to one store over a Unix socket (`local`) or TCP."""

    def __init__(self, name: str, native: _native.Link, info: _ConnectionInfo) -> None:
        self.name = name
        self.native = native
        self.confirms, self.takes_orders = info.confirms, info.takes_orders
        self.prepare = native.prepare
        self._serves_caches = info.serves_caches
        self._made_at = time.monotonic()

    @property
    def is_alive(self) -> bool:
        """A new link counts as alive, although it has no connection until its first read."""
        return self.native.alive() or time.monotonic() < self._made_at + _FIRST_READ_S

    def connect(self) -> None:
        """Does nothing, because a connection takes only a moment."""

    def why_not_direct(self, plan: Plan, into: Memory) -> str | None:
        if into.device or not self._serves_caches:
            return f"{self.name} cannot reach NPU memory"
        return None

    def prefers_packed(self, plan: Plan, slot_bytes: int) -> bool:
        return False  # the native path gathers and scatters at no extra cost

    def read(self, key: bytes, plan: Plan, into: Memory) -> None:
        self.native.read(key, plan, into.regions)

    def order(self, key: bytes, chunks: Sequence[Plan]) -> _native.PackedRead:
        return self.native.order(key, chunks)


class HostTransport:
    """Serves one store's host memory with the native server, and keeps a link to each peer that it reads."""

    def __init__(self, endpoint: Endpoint, caches: Memory, arena: Memory) -> None:
        self._settings = settings = endpoint.settings
        self._loop = endpoint.loop
        self._names = ["local", "tcp"] if settings.transport == "auto" else [settings.transport]
        self._lock = threading.Lock()
        self._links: dict[str, HostLink] = {}
        self._interrupted = False
        self.connection_info: dict[str, bytes] = {}

        serves_caches = caches.device is None
        served = (*(caches.layout if serves_caches else _without_blocks(caches.layout)), *arena.layout)
        abilities = _ConnectionInfo(0, serves_caches, confirms=caches.stays_allocated, takes_orders=True)
        with ExitStack() as originals:  # the server keeps copies of the descriptors
            listeners = []
            for name in self._names:
                if name == "local":
                    info = replace(abilities, socket_name=f"ascend_kv-{secrets.token_hex(16)}")
                    opened = [_listen_locally(info)]
                else:
                    opened = net.listen(endpoint.ips, settings.free_ports)
                    info = replace(abilities, port=opened[0].getsockname()[1])
                listeners += [originals.enter_context(listener) for listener in opened]
                self.connection_info[name] = wire.encode(info)
            self._server = _native.Server(
                native_regions(served, caches.addresses + arena.addresses),
                [region.group for region in served],
                [listener.fileno() for listener in listeners],
                settings.timeout_s,
            )
        endpoint.loop.every(_SWEEP_S, self._drop_dead_links)
        endpoint.loop.when_short_of_descriptors(self._drop_idle)

    @staticmethod
    def buffer_device(preferred: npu.Device | None) -> None:
        return None

    def listen(self, on_release: Callable[[], object], on_order: Callable[[_native.Order], object]) -> None:
        def on_event() -> None:
            for order in self._server.take_orders():
                on_order(order)
            on_release()

        self._loop.post(self._loop.watch, self._server.events, on_event)

    def grant_access(
        self,
        key: bytes,
        blocks_by_group: Mapping[int, Blocks],
        receipt: bytes | None = None,
        leases: _native.LeaseTable | None = None,
        lease_id: str = "",
    ) -> None:
        self._server.grant_access(key, blocks_by_group, receipt, leases, lease_id)

    def revoke_access(self, key: bytes) -> None:
        self._server.revoke_access(key)

    def link(self, metadata: StoreMetadata) -> HostLink:
        link = self._links.get(metadata.boot) or self._connect(metadata)
        with self._lock:
            if self._interrupted:
                raise ClosedError("this side has been closed")
            return self._links.setdefault(metadata.boot, link)

    def find_link(self, boot: str) -> HostLink | None:
        return self._links.get(boot)

    def interrupt(self) -> None:
        with self._lock:
            self._interrupted = True
            for link in self._links.values():
                link.native.close()

    def close(self) -> None:
        self._links = {}
        self._server.close()

    def _connect(self, metadata: StoreMetadata) -> HostLink:
        name = self._choose(metadata)
        info = wire.decode(metadata.connection_info[name], _ConnectionInfo)
        host = info.socket_name or net.resolve(metadata.address.host)
        remote = native_regions((*metadata.layout, metadata.arena))
        settings, is_here = self._settings, name == "local" or net.is_ours(host)
        native = _native.Link(host, info.port, remote, settings.threads, settings.timeout_s, is_here)
        log.info("reading from %s over %s", metadata.address, name)
        return HostLink(name, native, info)

    def _choose(self, metadata: StoreMetadata) -> str:
        common = [name for name in self._names if name in metadata.connection_info]
        if not common:
            raise ConfigError(
                f"the peer at {metadata.address} serves over {' and '.join(metadata.connection_info)}, "
                f"but our transport is {' or '.join(self._names)}"
            )
        if "local" in common and _is_listening_locally(
            wire.decode(metadata.connection_info["local"], _ConnectionInfo)
        ):
            return "local"
        if "tcp" in common:
            return "tcp"
        raise PeerError(
            f"the peer at {metadata.address} cannot be reached over local: it is dead, on another host or in "
            "another network namespace; use the transport tcp or auto between hosts"
        )

    def _drop_idle(self) -> None:
        self._server.drop_idle()
        with self._lock:
            for link in self._links.values():
                link.native.drop_idle()

    def _drop_dead_links(self) -> None:
        # Our mapping would keep a dead peer's whole cache in memory.
        with self._lock:
            self._links = {boot: link for boot, link in self._links.items() if link.is_alive}


def _without_blocks(layout: Layout) -> Layout:
    return tuple(replace(region, blocks=0) for region in layout)


def _listen_locally(info: _ConnectionInfo) -> socket.socket:
    """Listens on an abstract Unix socket, which needs no file and disappears with its process."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{info.socket_name}")
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def _is_listening_locally(info: _ConnectionInfo) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(f"\0{info.socket_name}")
        except OSError as error:
            return isinstance(error, BlockingIOError)  # it listens, but its backlog is full
    return True
