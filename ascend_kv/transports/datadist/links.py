"""This process's LLMDataDist links: made when needed, kept while the peer lives, and remade on failure."""

import itertools
import logging
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ascend_kv.base.net import Address
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.errors import CapacityError, DeadlineError, PeerError
from ascend_kv.transports.datadist import library
from ascend_kv.transports.datadist.library import LINK_LOST, TIMEOUTS, Instance, LinkError, StatusError
from ascend_kv.transports.datadist.peers import Announce, Cluster, Generations, Linked, Peer, RequestLink
from ascend_kv.transports.datadist.registry import Registry

log = logging.getLogger(__name__)

MAX_LINKS = 512
_ATTEMPTS = 6
_LINK_TIMEOUTS = 2
_RETRYABLE = LINK_LOST | {"LINK_FAILED", "LINK_BUSY", "PROCESSING_LINK", "ALREADY_LINK"}
# A link registers all memory with the NIC, within its timeout. This allowance is a guess.
_LINK_S_PER_BYTE = 1e-9


@dataclass
class _Link:
    """The state of the link to one peer."""

    info: Any
    peer: Peer
    was_used: bool = True  # since the last call of `idle`
    bound: Generations | None = None  # a lower bound; None until both ends have dropped any older link
    serial: int = 0  # of the link that is up, as the end that dialled it counts; 0 if none is
    lost_serial: int = 0
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)  # for the library's calls
    # Held while we wait for the peer. It is not `lock`, because the peer may be announcing to us meanwhile.
    making: threading.Lock = field(default_factory=threading.Lock)

    def reaches(self, needed: Generations) -> bool:
        return bool(self.serial and self.bound and self.bound.cover(needed))


class Links:
    """The links to all peers. At the limit, the least recently used one is dropped.

    In listen mode one link serves both directions, and counts towards the limit at both ends. Two ends that
    dial each other at once block until their timeout, so only the one with the lower cluster id dials.
    """

    def __init__(
        self, instance: Instance, local: Cluster, registry: Registry, timeout_s: float, limit: int | None
    ) -> None:
        self._instance = instance
        self._local = local
        self._registry = registry
        self._timeout_s = timeout_s
        self._limit = limit
        self._serials = itertools.count(1)
        self._lock = threading.Lock()
        self._links: OrderedDict[int, _Link] = OrderedDict()  # least recently used first

    def transfer(
        self, endpoint: Endpoint, peer: Peer, needed: Generations, action: Callable[[], object]
    ) -> None:
        """Runs `action` over a link that reaches the `needed` memory, linking and retrying as necessary.

        `action` must be safe to repeat. It returns or raises only once no more bytes can land.
        """
        link_timeouts = 0
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with self._using(peer) as link:
                    self._make(link, endpoint, needed)
                    with _held(link.lock, 2 * self._timeout_s):
                        self._run(link, needed, action)
                return
            except LinkError as error:
                link_timeouts += error.name in TIMEOUTS
                is_hopeless = peer.cluster.shares_npu_with(self._local) or error.name not in _RETRYABLE
                if is_hopeless or link_timeouts == _LINK_TIMEOUTS or attempt == _ATTEMPTS:
                    raise
            except StatusError as error:
                if error.name in TIMEOUTS:
                    time.sleep(library.retransmission_s())
                if error.name not in _RETRYABLE or error.name in TIMEOUTS or attempt == _ATTEMPTS:
                    raise
            # At random, or two peers could upset each other's links in step. vLLM seeds `random` alike.
            time.sleep(random.SystemRandom().uniform(0, 0.01 * 2**attempt))

    @property
    def is_full(self) -> bool:
        return self._limit is not None and len(self._links) >= self._limit

    def handle_announce(self, request: Announce) -> int:
        """Drops our end of the link, because the peer has dropped its own and is about to dial."""
        if request.to not in (None, self._local.id):
            raise PeerError("the peer has restarted")
        try:
            with self._instance.calling():  # which awaits a restart, or repeats one that failed
                generation = self._registry.generation
        except StatusError as error:
            raise error.explained(f"{self._local.description} restarted its library") from error
        if self._local.mode == "listen":  # a hixl listener has no end of its own
            peer = Peer(request.cluster, request.control)
            with self._using(peer) as link, _held(link.lock, 2 * self._timeout_s):
                self._drop(link)
                link.bound = Generations(generation, request.generation)
        return generation

    def handle_request(self, endpoint: Endpoint, request: RequestLink) -> Linked:
        """Dials a peer that may not dial us, unless a link that it can use is up."""
        needed = request.needed.reversed()
        with self._using(request.peer) as link, _held(link.making, 2 * self._link_timeout_s(link)):
            if not link.reaches(needed) or link.serial == request.lost_serial:
                try:
                    self._dial(link, endpoint)
                except LinkError as error:
                    return Linked(failure=error.name)
            return Linked(link.serial, link.bound)

    def idle(self) -> dict[int, Address]:
        """Returns the control address of each peer whose link has not been used since the last call.

        It takes no lock, so that it never blocks the control thread.
        """
        links = list(self._links.items())
        found = {peer_id: link.peer.control for peer_id, link in links if not link.was_used}
        for _, link in links:
            link.was_used = False
        return found

    def remove_peer(self, peer_id: int) -> None:
        """Drops the link to a dead peer. It would otherwise hold device memory until it was evicted."""
        with self._lock:
            if (link := self._links.get(peer_id)) and not link.users:
                self._drop(self._links.pop(peer_id))

    def drop_all(self) -> None:
        for link in list(self._links.values()):
            with link.lock:
                self._drop(link)

    def _make(self, link: _Link, endpoint: Endpoint, needed: Generations) -> None:
        if link.reaches(needed):
            return
        timeout_s, cluster = self._link_timeout_s(link), link.peer.cluster
        with _held(link.making, 2 * timeout_s):
            if link.reaches(needed):
                return
            if not (
                self._local.mode == "listen" and cluster.dials_on_request and cluster.id < self._local.id
            ):
                self._dial(link, endpoint)
                return
            ours = Peer(self._local, endpoint.address, self._registry.size)
            request = RequestLink(ours, needed, link.lost_serial)
            made: Linked = endpoint.call(link.peer.control, request, Linked, timeout_s).result()
            if made.failure:
                raise LinkError(made.failure)
            link.serial, link.bound = made.serial, made.bound and made.bound.reversed()

    def _dial(self, link: _Link, endpoint: Endpoint) -> None:
        """Drops both ends of any older link, and makes a new one."""
        cluster = link.peer.cluster
        # hixl knows a link by its address, so that to a peer's predecessor would pass for this one.
        for other in list(self._links.values()):
            if other is link or (other.serial and other.peer.cluster.address == cluster.address):
                with _held(other.lock, 2 * self._timeout_s):
                    self._drop(other)
        ours = self._registry.generation
        announcement = Announce(self._local, ours, endpoint.address, cluster.id)
        announce = partial(endpoint.call, link.peer.control, announcement, int)
        bound = Generations(ours, announce().result())
        with _held(link.lock, 2 * self._timeout_s):
            is_new = self._instance.link(link.info, self._link_timeout_s(link))
            # In listen mode, a peer of release 0.1.0 has dialled us meanwhile.
            if is_new or self._local.mode == "listen":
                # A hixl peer that restarted meanwhile may have had only part of its memory registered.
                if self._local.mode == "hixl" and announce().result() != bound.theirs:
                    self._drop(link)
                    raise LinkError("NOT_YET_LINK")
                link.serial, link.bound = next(self._serials), bound
                return
        self._restart(cluster)
        raise LinkError("ALREADY_LINK")

    def _restart(self, cluster: Cluster) -> None:
        """Cures a hixl link whose second step failed. No unlink ends it, and no pull can use it."""
        log.warning("restarting LLMDataDist, because its link to %s is half made", cluster.description)
        try:
            self._instance.restart(self._registry.register_again)
        finally:
            for link in list(self._links.values()):
                link.serial = 0

    def _link_timeout_s(self, link: _Link) -> float:
        return self._timeout_s + max(self._registry.size, link.peer.registered_bytes) * _LINK_S_PER_BYTE

    def _run(self, link: _Link, needed: Generations, action: Callable[[], object]) -> None:
        if not link.reaches(needed):
            raise StatusError("NOT_YET_LINK")  # another thread dropped it while we waited
        try:
            with self._instance.calling():
                action()
        except StatusError as error:
            if error.name in LINK_LOST:
                self._drop(link)
            raise

    def _drop(self, link: _Link) -> None:
        link.bound, link.serial, link.lost_serial = None, 0, link.serial or link.lost_serial
        for _ in range(_ATTEMPTS):
            if self._instance.unlink(link.info, self._timeout_s):
                return

    @contextmanager
    def _using(self, peer: Peer) -> Iterator[_Link]:
        cluster = peer.cluster
        with self._lock:
            if cluster.id not in self._links:
                self._make_room()
                info = self._instance.cluster(cluster.id, self._local.address.host, cluster.address)
                self._links[cluster.id] = _Link(info, peer)
            link = self._links[cluster.id]
            self._links.move_to_end(cluster.id)
            link.users += 1
            link.peer = Peer(cluster, peer.control, max(peer.registered_bytes, link.peer.registered_bytes))
            link.was_used = True
        try:
            yield link
        finally:
            with self._lock:
                link.users -= 1

    def _make_room(self) -> None:
        if not self.is_full:
            return
        idle = next((cluster_id for cluster_id, link in self._links.items() if not link.users), None)
        if idle is None:
            raise CapacityError(f"LLMDataDist allows {self._limit} links a device, and all are in use")
        self._drop(self._links.pop(idle))


@contextmanager
def _held(lock: threading.Lock, timeout_s: float) -> Iterator[None]:
    # The library would serialise the calls too, but with no deadline.
    if not lock.acquire(timeout=timeout_s):
        raise DeadlineError(f"timed out: the link stayed busy for {timeout_s:g} s")
    try:
        yield
    finally:
        lock.release()
