"""This process's LLMDataDist links: made on first use, kept while the peer lives, and remade on failure."""

import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from ascend_kv.base.net import Address
from ascend_kv.errors import CapacityError, DeadlineError
from ascend_kv.memory.layout import Natural
from ascend_kv.transports.datadist.library import LINK_LOST, TIMEOUTS, Instance, StatusError, statuses

MAX_LINKS = 512
_ATTEMPTS = 6
_RETRYABLE = LINK_LOST | {"LINK_FAILED", "LINK_BUSY", "PROCESSING_LINK"}


class Cluster(Struct, frozen=True):
    """One process's identity and address in LLMDataDist, which calls it a cluster."""

    id: Natural
    address: Address
    mode: str
    description: str


class Generations(Struct, frozen=True):
    """The number of memory registrations at each end of a link.

    A link reaches only memory that was registered before it was made, so a transfer compares the generations
    that it needs with the link's.
    """

    ours: int
    theirs: int

    def cover(self, needed: "Generations") -> bool:
        return self.ours >= needed.ours and self.theirs >= needed.theirs


@dataclass
class _Link:
    """The state of the link to one peer."""

    info: Any
    control: Address  # the peer's control address, for pings
    was_used: bool = True  # since the last call of `idle`
    bound: Generations | None = None  # a lower bound; None until both ends have dropped any older link
    connected: bool = False
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Links:
    """The links to all peers. At the limit, the least recently used one is dropped.

    In listen mode one link serves both directions, and counts towards the limit at both ends.
    """

    def __init__(self, instance: Instance, local: Cluster, timeout_s: float, limit: int | None) -> None:
        self._instance = instance
        self._local = local
        self._timeout_s = timeout_s
        self._limit = limit
        self._lock = threading.Lock()
        self._links: OrderedDict[int, _Link] = OrderedDict()  # least recently used first

    def transfer(
        self,
        peer: Cluster,
        control: Address,
        needed: Generations,
        announce: Callable[[], Generations],
        action: Callable[[], object],
    ) -> None:
        """Runs `action` over a link that reaches the `needed` memory, linking and retrying as necessary.

        `action` must be safe to repeat. `announce` calls the peer's `handle_announce`. After a failure the
        link is down, so no more bytes can land.
        """
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with self._using(peer, control) as link:
                    if not (link.bound and link.bound.cover(needed)):
                        with self._locked(link):
                            self._drop(link)
                        # Without the link's lock: the peer may be announcing to us now, which needs it.
                        link.bound = announce()
                    with self._locked(link):
                        self._run(link, needed, action)
                return
            except StatusError as error:
                if error.name not in _RETRYABLE or error.name in TIMEOUTS or attempt == _ATTEMPTS:
                    raise
            # Two peers that connect to each other at once both fail, so back off at random. vLLM may have
            # given their `random` the same seed.
            time.sleep(random.SystemRandom().uniform(0, 0.01 * 2**attempt))

    def handle_announce(self, peer: Cluster, control: Address, generations: Generations) -> None:
        """Drops our end of the link, because `peer` has dropped its own and is about to connect."""
        if self._local.mode == "listen":  # a hixl listener has no end of its own
            with self._using(peer, control) as link, self._locked(link):
                self._drop(link)
                link.bound = generations

    def idle(self) -> dict[int, Address]:
        """Returns the control address of each peer whose link has not been used since the last call.

        It takes no lock, so that it never blocks the control thread.
        """
        links = list(self._links.items())
        found = {peer_id: link.control for peer_id, link in links if not link.was_used}
        for _, link in links:
            link.was_used = False
        return found

    def remove_peer(self, peer_id: int) -> None:
        """Drops the link to a dead peer. It would otherwise hold device memory until it was evicted."""
        with self._lock:
            if (link := self._links.get(peer_id)) and not link.users:
                self._drop(self._links.pop(peer_id))

    def drop_all(self) -> None:
        with self._lock:
            links = list(self._links.values())
        for link in links:
            with link.lock:
                self._drop(link)

    def _run(self, link: _Link, needed: Generations, action: Callable[[], object]) -> None:
        if not (link.bound and link.bound.cover(needed)):
            raise StatusError("NOT_YET_LINK")  # another thread dropped it while we waited
        if not link.connected:
            self._instance.link(link.info, self._timeout_s)
            link.connected = True
        try:
            with statuses():
                action()
        except StatusError as error:
            if error.name in LINK_LOST:
                self._drop(link)
            raise

    def _drop(self, link: _Link) -> None:
        link.bound, link.connected = None, False
        for _ in range(_ATTEMPTS):
            if self._instance.unlink(link.info, self._timeout_s):
                return

    @contextmanager
    def _locked(self, link: _Link) -> Iterator[None]:
        # The library would serialise the calls too, but with no deadline.
        if not link.lock.acquire(timeout=2 * self._timeout_s):
            raise DeadlineError(f"timed out: the link stayed busy for {2 * self._timeout_s:g} s")
        try:
            yield
        finally:
            link.lock.release()

    @contextmanager
    def _using(self, peer: Cluster, control: Address) -> Iterator[_Link]:
        with self._lock:
            if peer.id not in self._links:
                self._make_room()
                self._links[peer.id] = _Link(
                    self._instance.cluster(peer.id, self._local.address.host, peer.address), control
                )
            link = self._links[peer.id]
            self._links.move_to_end(peer.id)
            link.users += 1
            link.control, link.was_used = control, True
        try:
            yield link
        finally:
            with self._lock:
                link.users -= 1

    def _make_room(self) -> None:
        if self._limit is None or len(self._links) < self._limit:
            return
        idle = next((cluster_id for cluster_id, link in self._links.items() if not link.users), None)
        if idle is None:
            raise CapacityError(f"LLMDataDist allows {self._limit} links a device, and all are in use")
        self._drop(self._links.pop(idle))
