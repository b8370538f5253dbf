"""Links between engines, with each mode's rules for making and ending them."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from .. import controls
from ..errors import StatusError, ViolationError, forbid, require
from ..shadow import Shadow
from . import fabric, hardware
from .fabric import Answer
from .messages import CacheEntry, Connect, Disconnect, GetTableAddress, Identity, Ping, Request
from .options import Options

_MAX_POOL_CLUSTERS_PER_CALL = 16
_LINK_ENDING_STATUSES = ("TIMEOUT", "WAIT_PROCESS_TIMEOUT", "FAILED", "SUSPECT_REMOTE_ERROR")

Outcome = tuple[str, list[str]]  # the overall status, and one for each cluster


class Cluster(NamedTuple):
    """A peer's cluster id and addresses, as the caller gave them in an `LLMClusterInfo`."""

    id: int
    local_addresses: list[str]
    remote_addresses: list[str]

    @property
    def ips(self) -> list[str]:
        return [address.partition(":")[0] for address in self.local_addresses + self.remote_addresses]


@dataclass
class Link:
    """This engine's end of a link to one peer."""

    token: str
    peer: Identity
    dialled: Cluster | None  # None if the peer made the link
    memory: frozenset[Shadow]  # the local regions that were registered when the link was made
    client_ip: str = ""
    busy: threading.Lock = field(default_factory=threading.Lock)
    failure: str | None = None
    table: dict[int, CacheEntry] | None = None


class Links:
    """An engine's links: it listens, links and unlinks. It passes requests for data to `serve`."""

    def __init__(
        self,
        options: Options,
        registered: Callable[[], frozenset[Shadow]],
        serve: Callable[[Request, Link], Answer],
    ) -> None:
        self._options, self._registered, self._serve = options, registered, serve
        self._mode = options.mode
        self._identity = Identity(
            options.cluster_id,
            options.mode,
            secrets.token_hex(16),
            (options.listen_address or "").partition(":")[0],
            hardware.physical_id(options.device),
            options.is_unlimited,
        )
        self._state = threading.Lock()
        self._by_cluster: dict[int, Link] = {}
        self._by_token: dict[str, Link] = {}  # also has pending links, and those that hixl accepted
        self._connecting: list[int] = []
        self._half_linked: set[str] = set()  # hixl addresses that only `finalize` forgets
        self._closed = threading.Event()
        self._unlinking = threading.Lock()  # stalls new transfers on every link
        self._pool_call = threading.Lock()
        self._servers = (
            [fabric.Server(options.listen_address, self._handle)] if options.listen_address else []
        )
        self._servers.append(fabric.Server(self._identity.endpoint, self._handle))

    def __len__(self) -> int:
        return len(self._by_token)

    def close(self) -> None:
        self._closed.set()
        for server in self._servers:
            server.close()

    def link(self, clusters: Sequence[Cluster], timeout_s: float) -> Outcome:
        if self._mode == "pool" and (
            self._options.role != "DECODER" or not _share_one_local_address(clusters)
        ):
            return "PARAM_INVALID", []
        return self._for_each("link_clusters", clusters, lambda cluster: self._link(cluster, timeout_s))

    def unlink(self, clusters: Sequence[Cluster], timeout_s: float, force: bool) -> Outcome:
        return self._for_each(
            "unlink_clusters", clusters, lambda cluster: self._unlink(cluster, timeout_s, force)
        )

    def check(self, cluster_id: int) -> None:
        require(not self._find(cluster_id).busy.locked(), "a transfer is using the link", "LINK_BUSY")
        with self.transfer("check_link_status", cluster_id) as link:
            fabric.ask(link.peer.endpoint, Ping(link.token), self._options.timeout_s)

    @contextmanager
    def transfer(self, call_name: str, cluster_id: int) -> Iterator[Link]:
        """Hold the link for one transfer. A timeout or a lost peer during it marks the link as dead."""
        with self._unlinking:
            link = self._find(cluster_id)
        with link.busy:
            require(self._find(cluster_id) is link, f"cluster {cluster_id} was unlinked", "NOT_YET_LINK")
            if link.failure:
                raise StatusError(
                    link.failure, "the link is dead: unlink it with force=True, then link again"
                )
            try:
                controls.apply_faults(call_name)
                yield link
            except TimeoutError:
                link.failure = "WAIT_PROCESS_TIMEOUT" if self._mode == "pool" else "TIMEOUT"
                raise StatusError(link.failure, f"cluster {cluster_id} did not answer in time") from None
            except OSError:
                link.failure = "FAILED"
                raise StatusError(link.failure, f"cluster {cluster_id} is gone") from None
            except StatusError as error:
                link.failure = error.status if error.status in _LINK_ENDING_STATUSES else None
                raise

    def holders(self, memory: frozenset[Shadow]) -> list[int]:
        """Return the clusters whose links were made while any of this memory was registered."""
        with self._state:
            self._drop_dead_hixl_clients()
            return [link.peer.cluster_id for link in self._by_token.values() if link.memory & memory]

    def _for_each(
        self, call_name: str, clusters: Sequence[Cluster], act: Callable[[Cluster], None]
    ) -> Outcome:
        def attempt(cluster: Cluster) -> str:
            try:
                controls.apply_faults(call_name)
                act(cluster)
            except StatusError as error:
                return error.status
            return "SUCCESS"

        if not clusters:
            return "PARAM_INVALID", []
        if self._mode != "pool":
            return _summarise([attempt(cluster) for cluster in clusters], harmless=("SUCCESS",))
        if len(clusters) > _MAX_POOL_CLUSTERS_PER_CALL:
            return "CLUSTER_NUM_EXCEED_LIMIT", []
        if not self._pool_call.acquire(blocking=False):
            return "PROCESSING_LINK", []
        try:
            return _summarise(
                [attempt(cluster) for cluster in clusters], harmless=("SUCCESS", "ALREADY_LINK")
            )
        finally:
            self._pool_call.release()

    def _link(self, cluster: Cluster, timeout_s: float) -> None:
        require(len(cluster.remote_addresses) == 1, "a cluster has exactly one remote address")
        if self._mode == "listen":
            require(self._options.resource_version != "1.3", "a version 1.3 resource needs hixl")
            require(self._options.resource_version or len(cluster.local_addresses) == 1, "one local address")
        address = cluster.remote_addresses[0]
        link = Link(secrets.token_hex(16), Identity(cluster.id, self._mode, ""), cluster, self._registered())
        with self._state:
            already_linked = cluster.id in self._by_cluster
            if self._mode != "listen":  # listen mode finds out by asking the peer
                dialled = [
                    other.dialled.remote_addresses for other in self._by_token.values() if other.dialled
                ]
                is_connected = [address] in dialled or address in self._half_linked
                require(not (already_linked or is_connected), "linked before", "ALREADY_LINK")
            if not already_linked:
                self._add_by_token(link)  # the peer may use the link before its answer arrives
            self._connecting.append(cluster.id)
        try:
            request = Connect(self._with_memory(), cluster.ips[0], link.token, already_linked, timeout_s)
            link.peer = self._connect(address, request, timeout_s)
            if self._mode == "hixl":
                self._half_linked.add(address)
                self._ask_listener(address, GetTableAddress(), timeout_s)
                self._half_linked.remove(address)
            self._add_by_cluster(link.peer.cluster_id if self._mode == "listen" else cluster.id, link)
        except (StatusError, ViolationError):
            with self._state:
                self._by_token.pop(link.token, None)
            raise
        finally:
            self._connecting.remove(cluster.id)

    def _connect(self, address: str, request: Connect, timeout_s: float) -> Identity:
        return msgspec.convert(self._ask_listener(address, request, timeout_s), Identity)

    def _ask_listener(self, address: str, request: Request, timeout_s: float) -> object:
        try:
            return fabric.ask(_listener_at(address), request, timeout_s)
        except OSError as error:
            is_silent = isinstance(error, TimeoutError) and self._mode != "pool"
            raise StatusError(
                "TIMEOUT" if is_silent else "LINK_FAILED", f"nobody answers at {address}"
            ) from None

    def _with_memory(self) -> Identity:
        return msgspec.structs.replace(
            self._identity, registered_bytes=sum(each.size for each in self._registered())
        )

    def _add_by_cluster(self, cluster_id: int, link: Link) -> None:
        with self._state:
            require(cluster_id not in self._by_cluster, "linked before", "ALREADY_LINK")
            self._by_cluster[cluster_id] = link
        controls.count(links_made=1)

    def _unlink(self, cluster: Cluster, timeout_s: float, force: bool) -> None:
        link = self._by_cluster.get(cluster.id)
        disconnect = Disconnect(self._identity.cluster_id, link.token if link else None)
        if self._mode == "hixl":
            self._drop_when_idle(cluster.id)
            if link:
                with suppress(OSError):
                    fabric.ask(link.peer.endpoint, disconnect, timeout_s)
            return
        if self._mode == "pool" and link and link.dialled:
            require(cluster.ips == link.dialled.ips, "an unlink must give the IPs of the link")
            require(not link.busy.locked(), "a transfer is using the link", "LINK_BUSY")
        if force or (self._mode == "pool" and not (link and link.dialled)):
            self._drop_when_idle(cluster.id)
            return
        require(len(cluster.remote_addresses) == 1, "an unforced unlink needs the remote address")
        listener = _listener_at(cluster.remote_addresses[0])
        require(fabric.is_listening(listener), "nobody listens at the address", "UNLINK_FAILED")
        require(not (link and link.failure), "only force ends a dead link", "UNLINK_FAILED")
        self._drop_when_idle(cluster.id)
        try:
            fabric.ask(listener, disconnect, timeout_s)
        except OSError:
            status = "NOTIFY_PROMPT_UNLINK_FAILED" if self._mode == "pool" else "UNLINK_FAILED"
            raise StatusError(status, "the peer was not told") from None

    def _drop_when_idle(self, cluster_id: int) -> None:
        with self._unlinking:
            if link := self._by_cluster.get(cluster_id):
                with link.busy, self._state:
                    self._drop(cluster_id)

    def _find(self, cluster_id: int) -> Link:
        link = self._by_cluster.get(cluster_id)
        if link is None:
            raise StatusError("NOT_YET_LINK", f"no link to cluster {cluster_id}")
        return link

    def _handle(self, request: Request) -> Answer:
        if isinstance(request, Connect):
            self._accept(request)
            return Answer(self._identity)
        if isinstance(request, GetTableAddress):
            controls.apply_faults("send_cache_table")
            return Answer()
        if isinstance(request, Disconnect):
            with self._state:
                if self._mode == "hixl":
                    self._by_token.pop(request.token or "", None)
                else:
                    self._drop(request.cluster_id)
            return Answer()
        link = self._by_token.get(request.token)
        if link is None:
            raise StatusError(
                "FAILED", f"cluster {self._identity.cluster_id} has dropped its end of the link"
            )
        return Answer() if isinstance(request, Ping) else self._serve(request, link)

    def _accept(self, request: Connect) -> None:
        client = request.client
        require(client.mode == self._mode, f"the listener is in {self._mode} mode", "LINK_FAILED")
        require(not request.already_linked, "linked before", "ALREADY_LINK")
        if self._mode != "pool":
            require(client.cluster_id != self._identity.cluster_id, "both ends have the same cluster id")
            hardware.check_link(client, self._with_memory())
        self._take_time(request)
        link = Link(request.token, client, None, self._registered(), request.client_ip)
        with self._state:
            if self._mode == "listen":
                require(self._options.resource_version != "1.3", "a version 1.3 resource needs hixl")
            elif self._mode == "pool":
                self._drop_replaced_decoder(link)
            if self._mode == "hixl":
                self._add_by_token(link)
            else:
                self._drop(client.cluster_id)
                self._add_by_token(link)
                self._by_cluster[client.cluster_id] = link
        controls.count(links_made=1)

    def _take_time(self, request: Connect) -> None:
        """Spend the time that a link takes, and fail if the client has given up by then."""
        deadline = time.monotonic() + (request.timeout_s or math.inf)
        was_crossed = request.client.cluster_id in self._connecting
        controls.apply_faults("accept")
        registered = max(request.client.registered_bytes, self._with_memory().registered_bytes)
        self._closed.wait(registered / 1e9 * controls.settings.link_s_per_gb)
        # Each end makes one communicator at a time. Of two that dial each other, one waits in vain.
        if self._mode == "listen" and (was_crossed or request.client.cluster_id in self._connecting):
            require(
                request.client.cluster_id < self._identity.cluster_id, "both dialled at once", "ALREADY_LINK"
            )
            self._closed.wait(request.timeout_s)
        require(time.monotonic() < deadline, "the client has given up", "TIMEOUT")

    # The methods below need `_state` to be held.

    def _drop_replaced_decoder(self, new: Link) -> None:
        # A PROMPT identifies decoders by device IP, so a restarted decoder replaces its old link.
        for cluster_id, old in list(self._by_cluster.items()):
            if old.client_ip == new.client_ip:
                self._drop(cluster_id)
            elif cluster_id == new.peer.cluster_id:
                forbid(
                    fabric.is_listening(old.peer.endpoint), f"two decoders have the cluster id {cluster_id}"
                )

    def _add_by_token(self, link: Link) -> None:
        if not self._options.is_unlimited and len(self) >= controls.settings.max_links:
            self._drop_dead_hixl_clients()
            require(len(self) < controls.settings.max_links, "the device has no link to spare", "LINK_FAILED")
        self._by_token[link.token] = link

    def _drop(self, cluster_id: int) -> None:
        if link := self._by_cluster.pop(cluster_id, None):
            del self._by_token[link.token]

    def _drop_dead_hixl_clients(self) -> None:
        # A hixl listener has no call that ends a client's link, so a dead client must not hold it for ever.
        if self._mode == "hixl":
            for link in list(self._by_token.values()):
                if link.dialled is None and not fabric.is_listening(link.peer.endpoint):
                    del self._by_token[link.token]


def _listener_at(address: str) -> str:
    wildcard = f"0.0.0.0:{address.partition(':')[2]}"
    return address if fabric.is_listening(address) else wildcard


def _share_one_local_address(clusters: Sequence[Cluster]) -> bool:
    return all(
        len(one.local_addresses) == 1 and one.local_addresses == clusters[0].local_addresses
        for one in clusters
    )


def _summarise(statuses: list[str], harmless: tuple[str, ...]) -> Outcome:
    return next((status for status in reversed(statuses) if status not in harmless), "SUCCESS"), statuses
