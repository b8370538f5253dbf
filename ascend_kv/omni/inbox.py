"""The receiving side: finds a key's note, on this host's shelf or on another's, and takes its payload."""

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
from ascend_kv.omni import shelf
from ascend_kv.omni.config import StageSettings
from ascend_kv.omni.outbox import FindNotes
from ascend_kv.omni.shelf import Note, Shelf

log = logging.getLogger(__name__)

_TAKES_PER_PEER = 4
_MAX_ARRIVING = 1024
_MAX_WANTED = 1 << 14
_RETRY_S = 0.25
_SWEEP_S = 1.0


class Received(NamedTuple):
    data: torch.Tensor
    skeleton_at: int
    seconds: float


class _Arriving(NamedTuple):
    outcome: "Future[Received | None]"
    expires_at: float


@dataclass(slots=True)
class _Search:
    """What to ask one host next. One question is in flight at a time, however often Omni polls."""

    wanted: set[str] = field(default_factory=set)
    is_running: bool = False


class Inbox:
    def __init__(self, settings: StageSettings, mailbox: Mailbox, notes: Shelf) -> None:
        self._expiry_s = settings.expiry_s
        self._mailbox = mailbox
        self._shelf = notes
        self._lock = threading.Lock()
        self._arriving: dict[str, _Arriving] = {}
        self._searches = {address: _Search() for address in settings.addresses}
        self._lanes = KeyedExecutor("ascend_kv-stage", _TAKES_PER_PEER)
        mailbox.endpoint.loop.every(_SWEEP_S, self._sweep)

    def poll(self, name: str) -> Received | None:
        """Waits for no other host. What is found there arrives in the background, for a later call."""
        if name in self._arriving:
            return self._collect(name, 0)
        if note := self._shelf.read(name):
            return self._take(note)
        self._search(name)
        return None

    def wait(self, name: str, sender: Address | None, timeout_s: float) -> Received | None:
        """Waits for a payload that has been found, or that is at `sender`. A late one is kept."""
        if sender:
            self._begin(name, sender, partial(self._ask_and_fetch, sender, name))
        elif name not in self._arriving:
            if note := self._shelf.read(name):
                self._begin(name, note.location.metadata, partial(self._take, note))
            else:
                self._search(name)
        return self._collect(name, timeout_s)

    def discard(self, name: str) -> None:
        self._shelf.discard(name)
        with self._lock:
            self._arriving.pop(name, None)

    def close(self) -> None:
        """After the mailbox, which ends every wait."""
        self._lanes.close()
        self._arriving = {}

    def _take(self, note: Note) -> Received | None:
        began = time.perf_counter()
        data = self._mailbox.empty(note.size)
        try:
            self._mailbox.read(note.ticket, note.location, data)
        except KVError:
            if note.expires_at < time.time():
                self._shelf.take(note.id)  # its sender was killed
            if self._shelf.holds(note.id):
                raise
        if not self._shelf.take(note.id):
            return None
        return Received(data, note.skeleton_at, time.perf_counter() - began)

    def _fetch(self, note: Note) -> Received | None:
        began = time.perf_counter()
        data = self._mailbox.empty(note.size)
        try:
            self._mailbox.fetch(note.ticket, data).result()
        except LeaseError:
            return None  # it has just expired, or gone to another reader
        return Received(data, note.skeleton_at, time.perf_counter() - began)

    def _ask(self, host: Address, names: list[str]) -> dict[str, Note]:
        question = FindNotes(names, self._shelf.identity, shelf.VERSION)
        notes = self._mailbox.endpoint.call(host, question, dict[str, Note] | None).result()
        if notes is None:
            self._searches = {other: search for other, search in self._searches.items() if other != host}
        return notes or {}

    def _ask_and_fetch(self, sender: Address, name: str) -> Received | None:
        note = self._ask(sender, [name]).get(name)
        return self._fetch(note) if note else None

    def _begin(self, name: str, peer: object, receive: Callable[[], Received | None]) -> None:
        """When too many are uncollected, the payload stays with its sender until a later call."""
        with self._lock:
            if name not in self._arriving and len(self._arriving) < _MAX_ARRIVING:
                outcome = self._lanes.submit(peer, receive)
                self._arriving[name] = _Arriving(outcome, time.monotonic() + self._expiry_s)

    def _collect(self, name: str, timeout_s: float) -> Received | None:
        arriving = self._arriving.get(name)
        if not arriving or not (arriving.outcome.done() or futures.wait([arriving.outcome], timeout_s).done):
            return None
        with self._lock:
            if self._arriving.get(name) is not arriving:
                return None  # another thread has collected it
            del self._arriving[name]
        return arriving.outcome.result()

    def _search(self, name: str) -> None:
        for host, search in self._searches.items():
            with self._lock:
                if len(search.wanted) < _MAX_WANTED:
                    search.wanted.add(name)
                if not search.is_running:
                    names, search.wanted = search.wanted - self._arriving.keys(), set()
                    self._lanes.submit((host, "search"), partial(self._run_search, host, search, list(names)))
                    search.is_running = True

    def _run_search(self, host: Address, search: _Search, names: list[str]) -> None:
        try:
            for name, note in self._ask(host, names).items():
                self._begin(name, note.location.metadata, partial(self._fetch, note))
        except KVError as error:
            warn_once(f"cannot look for payloads at {host}: {error}")
            time.sleep(_RETRY_S)
        finally:
            search.is_running = False

    def _sweep(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._arriving = {name: each for name, each in self._arriving.items() if each.expires_at > now}


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Omni polls a thousand times a second."""
    log.warning("%s", message)
