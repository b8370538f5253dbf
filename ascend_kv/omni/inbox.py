"""The receiving side: looks a key up in this host's directory or another's, and reads its payload."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.net import Address
from ascend_kv.core.mailbox import Mailbox
from ascend_kv.errors import KVError, LeaseError
from ascend_kv.omni import host_directory
from ascend_kv.omni.config import StageSettings
from ascend_kv.omni.host_directory import DirectoryEntry, HostDirectory
from ascend_kv.omni.outbox import FindEntries

log = logging.getLogger(__name__)

_FETCHES_PER_PEER = 4
_MAX_PENDING = 1024
_MAX_WANTED = 1 << 14
_RETRY_S = 0.25
_SWEEP_S = 1.0


class Received(NamedTuple):
    """A payload's encoded bytes, and how long they took to read."""

    data: torch.Tensor
    msgpack_offset: int
    seconds: float


class _PendingFetch(NamedTuple):
    """A background fetch whose result has not been collected."""

    outcome: "Future[Received | None]"
    expires_at: float


@dataclass(slots=True)
class _Search:
    """The names to look up on one host next. One query is in flight at a time, however often Omni polls."""

    wanted: set[str] = field(default_factory=set)
    is_running: bool = False


class Inbox:
    """Receives payloads by name, from this host or from the hosts in `addresses`."""

    def __init__(self, settings: StageSettings, mailbox: Mailbox, directory: HostDirectory) -> None:
        self._expiry_s = settings.expiry_s
        self._mailbox = mailbox
        self._directory = directory
        self._lock = threading.Lock()
        self._pending: dict[str, _PendingFetch] = {}
        self._searches = {address: _Search() for address in settings.addresses}
        self._executor = KeyedExecutor("ascend_kv-stage", _FETCHES_PER_PEER)
        mailbox.endpoint.loop.every(_SWEEP_S, self._sweep)

    def poll(self, name: str) -> Received | None:
        """Returns the payload if it is on this host or has been fetched, and never waits for another host.

        A payload found on another host is fetched in the background, for a later call.
        """
        if name in self._pending:
            return self._collect(name, 0)
        if entry := self._directory.read(name):
            return self._read_local(entry)
        self._search(name)
        return None

    def wait(self, name: str, sender: Address | None, timeout_s: float) -> Received | None:
        """Waits for a payload that has been found, or that is at `sender`.

        One that arrives after the timeout is kept for a later call.
        """
        if sender:
            self._start_fetch(name, sender, partial(self._query_and_fetch, sender, name))
        elif name not in self._pending:
            if entry := self._directory.read(name):
                self._start_fetch(name, entry.location.metadata, partial(self._read_local, entry))
            else:
                self._search(name)
        return self._collect(name, timeout_s)

    def discard(self, name: str) -> None:
        self._directory.discard(name)
        with self._lock:
            self._pending.pop(name, None)

    def close(self) -> None:
        """Stops the background fetches. Close the mailbox first, because that ends their waits."""
        self._executor.close()
        self._pending = {}

    def _read_local(self, entry: DirectoryEntry) -> Received | None:
        began = time.perf_counter()
        data = self._mailbox.empty(entry.size)
        try:
            self._mailbox.read(entry.ticket, entry.location, data)
        except KVError:
            if entry.expires_at < time.time():
                self._directory.remove(entry.id)  # its sender was killed
            if self._directory.contains(entry.id):
                raise
        if not self._directory.remove(entry.id):
            return None
        return Received(data, entry.msgpack_offset, time.perf_counter() - began)

    def _fetch_remote(self, entry: DirectoryEntry) -> Received | None:
        began = time.perf_counter()
        data = self._mailbox.empty(entry.size)
        try:
            self._mailbox.fetch(entry.ticket, data).result()
        except LeaseError:
            return None  # it has just expired, or gone to another reader
        return Received(data, entry.msgpack_offset, time.perf_counter() - began)

    def _query(self, host: Address, names: list[str]) -> dict[str, DirectoryEntry]:
        request = FindEntries(names, self._directory.identity, host_directory.VERSION)
        entries = self._mailbox.endpoint.call(host, request, dict[str, DirectoryEntry] | None).result()
        if entries is None:
            self._searches = {other: search for other, search in self._searches.items() if other != host}
        return entries or {}

    def _query_and_fetch(self, sender: Address, name: str) -> Received | None:
        entry = self._query(sender, [name]).get(name)
        return self._fetch_remote(entry) if entry else None

    def _start_fetch(self, name: str, peer: object, receive: Callable[[], Received | None]) -> None:
        """Starts a background fetch.

        If too many are uncollected, the payload stays with its sender until a later call.
        """
        with self._lock:
            if name not in self._pending and len(self._pending) < _MAX_PENDING:
                outcome = self._executor.submit(peer, receive)
                self._pending[name] = _PendingFetch(outcome, time.monotonic() + self._expiry_s)

    def _collect(self, name: str, timeout_s: float) -> Received | None:
        pending = self._pending.get(name)
        if not pending or not (pending.outcome.done() or futures.wait([pending.outcome], timeout_s).done):
            return None
        with self._lock:
            if self._pending.get(name) is not pending:
                return None  # another thread has collected it
            del self._pending[name]
        return pending.outcome.result()

    def _search(self, name: str) -> None:
        for host, search in self._searches.items():
            with self._lock:
                if len(search.wanted) < _MAX_WANTED:
                    search.wanted.add(name)
                if not search.is_running:
                    names, search.wanted = search.wanted - self._pending.keys(), set()
                    self._executor.submit(
                        (host, "search"), partial(self._run_search, host, search, list(names))
                    )
                    search.is_running = True

    def _run_search(self, host: Address, search: _Search, names: list[str]) -> None:
        try:
            for name, entry in self._query(host, names).items():
                self._start_fetch(name, entry.location.metadata, partial(self._fetch_remote, entry))
        except KVError as error:
            warn_once(f"cannot look for payloads at {host}: {error}")
            time.sleep(_RETRY_S)
        finally:
            search.is_running = False

    def _sweep(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._pending = {name: each for name, each in self._pending.items() if each.expires_at > now}


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Logs each distinct warning once, because Omni polls a thousand times a second."""
    log.warning("%s", message)
