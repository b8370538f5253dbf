"""The two kinds of process in a soak. Every block carries a stamp that says which transfer it belongs to."""

import itertools
import os
import queue
import random
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ascend_kv import KVError, Node, empty, emulator
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.errors import DeadlineError, PeerError
from ascend_kv.leases.server import Lease
from ascend_kv.memory import npu
from benchmarks.soak.split import SplitOwner, SplitReader

LEASE_S = 0.5
PATIENCE_S = 30
"""A pull or a lease that outlasts this, with leases and timeouts of half a second, will never end."""

_BLOCKS = 512
BLOCK_WORDS = (1536, 512)  # two caches; a single block is small enough to go in one message
_LARGE_BLOCKS = 80  # over 1 MiB, where copies stream and the packed route needs many slots
_MAX_LEASES = 128
_UNUSED = -1


class Rig(NamedTuple):
    memory: str  # "ordinary", "mapped" or "emulated"
    transport: str
    route: str = "direct"
    is_split: bool = False  # in vLLM's shape, and not of Nodes
    is_pipe: bool = False  # between the two ends of an AscendPipe
    prepare: Callable[[], object] | None = None  # runs first in each process


class Offer(NamedTuple):
    ticket: dict[str, Any]
    stamp: int
    blocks: list[int]


def settings_of(rig: Rig, port: int, secret: str) -> dict[str, Any]:
    where = {"transport": rig.transport, "route": rig.route, "host": "127.0.0.1", "port": port}
    return where | {
        "secret": secret,
        "lease_s": LEASE_S,
        "timeout_s": LEASE_S,
        "threads": 1,
        "staging_bytes": 2 << 20,
    }


def cut_connections() -> None:
    """Shuts down each of this process's connections."""
    for descriptor in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError), _socket_at(descriptor) as connection:
            # Socket pairs have no name at either end, and only wake threads.
            if any([connection.getpeername(), connection.getsockname()]):
                connection.shutdown(socket.SHUT_RDWR)


class Peer:
    """The base of both kinds: two caches, and the faults that a process can do to itself."""

    _node: Node | SplitOwner | SplitReader
    cut_connections = staticmethod(cut_connections)

    def __init__(self, rig: Rig, device: int, seed: int) -> None:
        torch.set_num_threads(1)
        if rig.prepare:
            rig.prepare()
        if rig.memory == "emulated":
            emulator.install()
        self._device = npu.Device(device) if rig.memory == "emulated" else None
        self._random = random.Random(seed)
        self._tensors = [self._allocate(rig, words) for words in BLOCK_WORDS]
        self._caches = [cache.fill_(_UNUSED).numpy() for cache in self._tensors]

    def usage(self) -> dict[str, int]:
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return {
            "KiB": int(status["RssAnon"].split()[0]),
            "descriptors": len(os.listdir("/proc/self/fd")),  # noqa: PTH208
            "threads": int(status["Threads"]),
            "mappings": Path("/proc/self/maps").read_text().count("memfd:ascend_kv"),
        }

    def close(self) -> None:
        self._node.close()

    def _allocate(self, rig: Rig, words: int) -> torch.Tensor:
        size = _BLOCKS * words * 8
        if self._device:
            buffer = npu.aligned_empty(self._device, size)
        else:
            buffer = (
                empty(size, torch.int8) if rig.memory == "mapped" else torch.empty(size, dtype=torch.int8)
            )
        return buffer.view(torch.int64).view(_BLOCKS, words)

    def _write(self, blocks: list[int], stamp: int | None) -> None:
        for cache in self._caches:
            cache[blocks] = _content(stamp, len(blocks), cache.shape[1])

    def _holds(self, blocks: list[int], stamp: int | None) -> bool:
        return all((c[blocks] == _content(stamp, len(blocks), c.shape[1])).all() for c in self._caches)


class Prefill(Peer):
    """A thread waits on each lease, and overwrites its blocks the moment that it ends."""

    _node: Node | SplitOwner

    def __init__(self, rig: Rig, device: int, seed: int, settings: dict[str, Any]) -> None:
        """If the rig is split, the settings' port is that of our Scheduler."""
        super().__init__(rig, device, seed)
        if rig.is_split:
            scheduler = Address(settings["host"], settings["port"])
            self._node = SplitOwner(self._tensors, Settings(**{**settings, "port": 0}), scheduler)
            self._store_address = self._node.agents[0].endpoint.address
        else:
            self._node = Node(self._tensors, **settings)
            self._store_address = Address(settings["host"], settings["port"])
        self._free = list(range(_BLOCKS))
        self._live: dict[Lease, list[int]] = {}
        self._changed = threading.Condition()
        self._unwatched: queue.SimpleQueue[tuple[Lease, float | None]] = queue.SimpleQueue()
        for _ in range(_MAX_LEASES):
            threading.Thread(target=self._watch, daemon=True).start()

    def offer(self, count: int, impatience: float = 0) -> list[Offer]:
        """As many as there is room for. A share of them is taken back after a few milliseconds."""
        offers = []
        for _ in range(count):
            size = _LARGE_BLOCKS if self._random.random() < 0.01 else self._random.randint(1, 4)
            with self._changed:
                if len(self._free) < size or len(self._live) == _MAX_LEASES:
                    break
                blocks = [self._free.pop(self._random.randrange(len(self._free))) for _ in range(size)]
                stamp = secrets.randbits(40)
                self._write(blocks, stamp)
                try:
                    lease = self._node.offer(blocks)
                except (PeerError, DeadlineError):  # our Scheduler is out of reach
                    self._free += blocks
                    break
                self._live[lease] = blocks
            offers.append((lease, Offer(lease.ticket, stamp, blocks)))
        for lease, _ in offers:
            self._unwatched.put(
                (lease, self._random.uniform(0, 0.1) if self._random.random() < impatience else None)
            )
        return [offer for _, offer in offers]

    def store_address(self) -> Address:
        return self._store_address

    def revoke_all(self) -> None:
        for lease in list(self._live):
            lease.revoke()

    def stranded_blocks(self) -> int:
        with self._changed:
            self._changed.wait_for(lambda: not self._live, PATIENCE_S)
            return _BLOCKS - len(self._free)

    def _watch(self) -> None:
        while True:
            lease, revoke_after_s = self._unwatched.get()
            if not lease.wait(revoke_after_s):
                lease.revoke()
            self._write(self._live[lease], None)
            if self._device:
                self._device.fence()()  # only now can a peer see it
            with self._changed:
                self._free += self._live.pop(lease)
                self._changed.notify()


class Decode(Peer):
    """Checks each pull as it settles, then blanks its blocks, so that a late write shows too."""

    _node: Node | SplitReader

    def __init__(self, rig: Rig, device: int, seed: int, settings: dict[str, Any]) -> None:
        super().__init__(rig, device, seed)
        is_split = rig.is_split
        self._node = (
            SplitReader(self._tensors, Settings(**settings)) if is_split else Node(self._tensors, **settings)
        )
        self._pulls: list[Future[None]] = []
        self._outcomes: queue.SimpleQueue[str] = queue.SimpleQueue()

    def start(self, offers: list[Offer]) -> None:
        free = iter(self._random.sample(range(_BLOCKS), _BLOCKS))
        for offer in offers:
            blocks = list(itertools.islice(free, len(offer.blocks)))
            if len(blocks) == len(offer.blocks):  # else its lease is left to expire
                self._pulls.append(self._node.pull(offer.ticket, blocks))
                self._pulls[-1].add_done_callback(partial(self._settled, blocks, offer.stamp))

    def cancel_all(self) -> None:
        for pull in self._pulls:
            pull.cancel()

    def outcomes(self) -> Counter[str]:
        """Of the pulls started since the last call."""
        counts: Counter[str] = Counter()
        deadline = time.monotonic() + PATIENCE_S
        for _ in self._pulls:
            try:
                counts[self._outcomes.get(timeout=max(deadline - time.monotonic(), 0))] += 1
            except queue.Empty:
                counts["hung"] += 1
        self._pulls = []
        if not counts["hung"] and any((cache != _UNUSED).any() for cache in self._caches):
            counts["stray write"] += 1
        return counts

    def _settled(self, blocks: list[int], stamp: int, pull: "Future[None]") -> None:
        if pull.cancelled():
            outcome = "cancelled"
        elif error := pull.exception():
            outcome = type(error).__name__ if isinstance(error, KVError) else f"unexpected {error!r}"
        else:
            outcome = "right" if self._holds(blocks, stamp) else "wrong bytes"
        self._write(blocks, None)
        self._outcomes.put(outcome)


def _socket_at(descriptor: Path) -> socket.socket:
    copy = os.dup(int(descriptor.name))
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _content(stamp: int | None, blocks: int, words: int) -> Any:
    """Each word names its transfer, and its place in it."""
    return (
        _UNUSED
        if stamp is None
        else np.arange(stamp << 20, (stamp << 20) + blocks * words).reshape(-1, words)
    )
