"""This process's LLMDataDist links: made on first use, kept while their peer lives, and remade unaided."""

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
_PASSING = LINK_LOST | {"LINK_FAILED", "LINK_BUSY", "PROCESSING_LINK"}


class Cluster(Struct, frozen=True):
    """One process, as LLMDataDist knows it."""

    id: Natural
    address: Address
    mode: str
    description: str


class Generations(Struct, frozen=True):
    """How many registrations, at each end, a link has bound or a transfer needs."""

    ours: int
    theirs: int

    def cover(self, needed: "Generations") -> bool:
        return self.ours >= needed.ours and self.theirs >= needed.theirs


@dataclass
class _Link:
    info: Any
    control: Address  # where to ask whether the peer is still there
    was_used: bool = True  # since the last look for idle links
    bound: Generations | None = None  # at least; None until both ends have dropped any older link
    dialled: bool = False
    users: int = 0
    turn: threading.Lock = field(default_factory=threading.Lock)


class Links:
    """In listen mode one link serves both directions, and counts towards the limit at both ends."""

    def __init__(self, instance: Instance, us: Cluster, timeout_s: float, limit: int | None) -> None:
        self._instance = instance
        self._us = us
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
        """Runs `action`, which must be safe to repeat, over a link that has bound the `needed` memory.

        `announce` calls the peer's `expect`. After a failure the link is down, so no more bytes can land.
        """
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with self._using(peer, control) as link:
                    if not (link.bound and link.bound.cover(needed)):
                        with self._turn(link):
                            self._drop(link)
                        # Not during our turn: the peer may be announcing itself to us at this moment.
                        link.bound = announce()
                    with self._turn(link):
                        self._run(link, needed, action)
                return
            except StatusError as error:
                if error.name not in _PASSING or error.name in TIMEOUTS or attempt == _ATTEMPTS:
                    raise
            # Two peers that dial each other both fail. vLLM may have seeded their `random` alike.
            time.sleep(random.SystemRandom().uniform(0, 0.01 * 2**attempt))

    def expect(self, peer: Cluster, control: Address, generations: Generations) -> None:
        """`peer` has dropped its end and is about to dial."""
        if self._us.mode == "listen":  # a hixl listener has no end of its own
            with self._using(peer, control) as link, self._turn(link):
                self._drop(link)
                link.bound = generations

    def idle(self) -> dict[int, Address]:
        """The peers whose links we have not used since the last call. It never waits for the lock."""
        links = list(self._links.items())
        found = {peer_id: link.control for peer_id, link in links if not link.was_used}
        for _, link in links:
            link.was_used = False
        return found

    def forget(self, peer_id: int) -> None:
        """The peer has gone, and its link would hold device memory until the limit evicted it."""
        with self._lock:
            if (link := self._links.get(peer_id)) and not link.users:
                self._drop(self._links.pop(peer_id))

    def drop_all(self) -> None:
        with self._lock:
            links = list(self._links.values())
        for link in links:
            with link.turn:
                self._drop(link)

    def _run(self, link: _Link, needed: Generations, action: Callable[[], object]) -> None:
        if not (link.bound and link.bound.cover(needed)):
            raise StatusError("NOT_YET_LINK")  # another thread dropped it while we waited
        if not link.dialled:
            self._instance.link(link.info, self._timeout_s)
            link.dialled = True
        try:
            with statuses():
                action()
        except StatusError as error:
            if error.name in LINK_LOST:
                self._drop(link)
            raise

    def _drop(self, link: _Link) -> None:
        link.bound, link.dialled = None, False
        for _ in range(_ATTEMPTS):
            if self._instance.unlink(link.info, self._timeout_s):
                return

    @contextmanager
    def _turn(self, link: _Link) -> Iterator[None]:
        # The library would queue us too, but with no deadline.
        if not link.turn.acquire(timeout=2 * self._timeout_s):
            raise DeadlineError(f"timed out: the link stayed busy for {2 * self._timeout_s:g} s")
        try:
            yield
        finally:
            link.turn.release()

    @contextmanager
    def _using(self, peer: Cluster, control: Address) -> Iterator[_Link]:
        with self._lock:
            if peer.id not in self._links:
                self._make_room()
                self._links[peer.id] = _Link(
                    self._instance.cluster(peer.id, self._us.address.host, peer.address), control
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
