"""The receiving side: looks a key up in this host's directory or another's, and reads its payload."""

import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.net import Address
from ascend_kv.core.mailbox import Mailbox
from ascend_kv.errors import DeadlineError, KVError, LeaseError
from ascend_kv.omni import host_directory
from ascend_kv.omni.arrivals import Arrivals, Received
from ascend_kv.omni.config import StageSettings
from ascend_kv.omni.host_directory import DirectoryEntry, HostDirectory
from ascend_kv.omni.outbox import FindEntries
from ascend_kv.omni.problems import Problems

_FETCHES_PER_PEER = 4
_MAX_WANTED = 1 << 14
_RETRY_S = 0.25
_SWEEP_S = 1.0

_Reader = Callable[[DirectoryEntry], Received | None]


@dataclass(slots=True)
class _Search:
    """The names to look up on one host next. One query is in flight at a time, however often Omni polls."""

    wanted: set[str] = field(default_factory=set)
    is_running: bool = False


class Inbox:
    """Receives payloads by name, from this host or from the hosts in `addresses`."""

    def __init__(
        self, settings: StageSettings, mailbox: Mailbox, directory: HostDirectory, problems: Problems
    ) -> None:
        self._timeout_s = settings.timeout_s
        self._mailbox = mailbox
        self._directory = directory
        self._problems = problems
        self._lock = threading.Lock()
        self._fetches: dict[str, Future[None]] = {}  # that are queued or running
        self._searches = {address: _Search() for address in settings.addresses}
        self._executor = KeyedExecutor("ascend_kv-stage", _FETCHES_PER_PEER)
        self.arrivals = Arrivals(settings.arena_bytes, settings.expiry_s, problems)
        mailbox.endpoint.loop.every(_SWEEP_S, self.arrivals.expire)

    def poll(self, name: str) -> Received | None:
        """Returns the payload if it is on this host or has been fetched, and never waits for another host.

        A payload found on another host is fetched in the background, for a later call.
        """
        is_on_its_way = name in self._fetches
        if (received := self.arrivals.take(name)) or is_on_its_way:
            return received
        if entry := self._directory.read(name):
            return self._read_local(entry)
        self._search(name)
        return None

    def wait(self, name: str, sender: Address | None, timeout_s: float) -> Received | None:
        """Waits for a payload that has been found, or that is at `sender`.

        One that arrives after the timeout is kept for a later call.
        """
        deadline = time.monotonic() + timeout_s
        # An earlier call's fetch may bring it. If that fails, ours may still succeed.
        if earlier := self._fetches.get(name):
            futures.wait([earlier], timeout_s)
        if received := self.arrivals.take(name):
            return received
        if sender:
            fetch = self._start(name, sender, partial(self._query_and_fetch, sender, name))
        elif entry := self._directory.read(name):
            fetch = self._start_fetch(name, entry, self._read_local)
        else:
            self._search(name)
            return None
        if futures.wait([fetch], deadline - time.monotonic()).done:
            fetch.result()
        return self.arrivals.take(name)

    def discard(self, name: str) -> None:
        self._directory.discard(name)
        self.arrivals.discard(name)

    def close(self) -> None:
        """Stops the background fetches. Close the mailbox first, because that ends their waits."""
        self._executor.close()
        self.arrivals.clear()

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

    def _read_remote(self, entry: DirectoryEntry) -> Received | None:
        began = time.perf_counter()
        data = self._mailbox.empty(entry.size)
        try:
            self._mailbox.fetch(entry.ticket, data).result()
        except LeaseError:
            return None  # our claim has lapsed, or the payload has expired or is another reader's
        return Received(data, entry.msgpack_offset, time.perf_counter() - began)

    def _fetch(self, name: str, entry: DirectoryEntry, read: _Reader) -> bool:
        """Reads a payload into the arrivals, and says whether it did. With no room, the sender keeps it."""
        if not self.arrivals.reserve(name, entry.size):
            return False
        received = None
        try:
            received = read(entry)
        finally:
            self.arrivals.land(name, received)
        return received is not None

    def _query(self, host: Address, names: list[str]) -> dict[str, DirectoryEntry]:
        request = FindEntries(names, self._directory.identity, host_directory.VERSION)
        entries = self._mailbox.endpoint.call(host, request, dict[str, DirectoryEntry] | None).result()
        if entries is None:
            self._searches = {other: search for other, search in self._searches.items() if other != host}
        return entries or {}

    def _query_and_fetch(self, sender: Address, name: str) -> None:
        """Keeps trying while the sender has the payload, because with metadata Omni asks only once."""
        # Counted, not timed, so that our own freeze does not use the attempts up.
        for _ in range(math.ceil(self._timeout_s / _RETRY_S) + 1):
            entry = self._query(sender, [name]).get(name)
            if not entry or self._fetch(name, entry, self._read_remote):
                return
            time.sleep(_RETRY_S)
        raise DeadlineError(f"timed out: another reader holds it at {sender}, or buffer_bytes is too small")

    def _start_fetch(self, name: str, entry: DirectoryEntry, read: _Reader) -> "Future[None]":
        return self._start(name, entry.location.metadata, partial(self._fetch, name, entry, read))

    def _start(self, name: str, peer: object, fetch: Callable[[], object]) -> "Future[None]":
        """Starts a background fetch, or returns the one that is under way for that name."""

        def run() -> None:
            try:
                fetch()
            except KVError as error:
                self._problems.note("get", f"a payload could not be fetched: {error}")
                raise
            finally:
                with self._lock:
                    del self._fetches[name]

        with self._lock:
            if name not in self._fetches:
                self._fetches[name] = self._executor.submit(peer, run)
            return self._fetches[name]

    def _search(self, name: str) -> None:
        for host, search in self._searches.items():
            with self._lock:
                if len(search.wanted) < _MAX_WANTED:
                    search.wanted.add(name)
                if not search.is_running:
                    names, search.wanted = search.wanted - self._fetches.keys(), set()
                    self._executor.submit(
                        (host, "search"), partial(self._run_search, host, search, list(names))
                    )
                    search.is_running = True

    def _run_search(self, host: Address, search: _Search, names: list[str]) -> None:
        try:
            for name, entry in self._query(host, names).items():
                self._start_fetch(name, entry, self._read_remote)
            self._problems.clear(host)
        except KVError as error:
            self._problems.note(host, f"cannot look for payloads at {host}: {error}")
            time.sleep(_RETRY_S)
        finally:
            search.is_running = False
