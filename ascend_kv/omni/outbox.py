"""The sending side: payloads wait in the mailbox, each with an entry in the host's directory."""

import logging
import math
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from itertools import islice

from msgspec import field

from ascend_kv.base.net import Address
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.control.loop import TICK_S
from ascend_kv.control.wire import Message
from ascend_kv.core.mailbox import Mailbox, Posted
from ascend_kv.errors import ConfigError
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Id
from ascend_kv.omni import host_directory
from ascend_kv.omni.codec import EncodedPayload
from ascend_kv.omni.config import StageSettings
from ascend_kv.omni.host_directory import DirectoryEntry, HostDirectory

log = logging.getLogger(__name__)

_REAPED_PER_PUT = 4
_REAPED_PER_TICK = 1024
_LISTEN_RETRY_S = 1.0


class FindEntries(Message):
    """Looks names up in a host's directory.

    The reply has the entries that were found, or is None if the caller shares that directory.
    """

    kind = "FindNotes"
    names: list[Id]
    directory: str = field(name="shelf")  # the caller's HostDirectory.identity
    version: int


@dataclass(slots=True, eq=False)
class _Sent:
    """The state of one payload that has been put."""

    name: str
    posted: Posted | None = None  # set once its directory entry exists
    ended: bool = False


class Outbox:
    """Publishes payloads, frees them once they are read, and answers other hosts' lookups."""

    def __init__(self, settings: StageSettings, mailbox: Mailbox, directory: HostDirectory) -> None:
        self._settings = settings
        self._mailbox = mailbox
        self._directory = directory
        self._lock = threading.Lock()
        self._sent: OrderedDict[_Sent, Posted] = OrderedDict()  # the one longest unchecked comes first
        self._listeners: dict[Address, Endpoint | None] = dict.fromkeys(settings.own_addresses)
        self._listened_at = -math.inf
        self.expired = 0
        mailbox.endpoint.server.handle(FindEntries, self._find)
        mailbox.endpoint.loop.every(TICK_S, self.reap)

    def put(self, name: str, encoded: EncodedPayload) -> None:
        self.reap(_REAPED_PER_PUT)  # reuse pages that were just read, which are still in the CPU's cache
        if None in self._listeners.values():
            self._listen()
        sent = _Sent(name)
        posted = self._mailbox.post(encoded.parts, partial(self._on_lease_end, sent), outlives_claims=True)
        expires_at = time.time() + self._settings.expiry_s
        entry = DirectoryEntry(
            posted.ticket["id"],
            posted.ticket,
            posted.location,
            encoded.size,
            encoded.msgpack_offset,
            expires_at,
        )
        try:
            with self._lock:
                if not sent.ended:
                    sent.posted = self._sent[sent] = posted
                    self._directory.add(name, entry)
        except OSError:
            posted.revoke()
            raise

    def reap(self, at_most: int = _REAPED_PER_TICK) -> None:
        """Frees the payloads whose directory entries are gone.

        A reader on this host removes the entry without telling the sender.
        """
        with self._lock:
            checked = list(islice(self._sent.items(), at_most))
            for sent, _ in checked:
                self._sent.move_to_end(sent)
        for _, posted in checked:
            if not self._directory.contains(posted.ticket["id"]):
                posted.revoke()

    def close(self) -> None:
        """Stops listening. Close the mailbox first, because readers may still look up its last payloads."""
        with self._lock:
            listeners, self._listeners = self._listeners, {}
        for listener in filter(None, listeners.values()):
            listener.close()

    def _on_lease_end(self, sent: _Sent, ending: Ending) -> None:
        with self._lock:
            sent.ended = True
            self._sent.pop(sent, None)
            was_unread = sent.posted and self._directory.withdraw(sent.name, sent.posted.ticket["id"])
            self.expired += bool(was_unread and ending == "expired")

    def _listen(self) -> None:
        """Tries to listen at this host's configured addresses.

        Any one sender can answer for its whole host, and another takes the address over when that one exits.
        """
        with self._lock:
            if time.monotonic() < self._listened_at + _LISTEN_RETRY_S:
                return
            self._listened_at = time.monotonic()
            for address in [address for address, listener in self._listeners.items() if not listener]:
                try:
                    listener = Endpoint(self._settings.model_copy(update=address._asdict()))
                except ConfigError as error:
                    log.debug("another process answers for this host: %s", error)
                else:
                    listener.server.handle(FindEntries, self._find)
                    self._listeners[address] = listener

    def _find(self, request: FindEntries) -> dict[str, DirectoryEntry] | None:
        if request.version != host_directory.VERSION:
            raise ConfigError(
                f"one stage writes payloads of version {host_directory.VERSION}, the other {request.version}"
            )
        if request.directory == self._directory.identity:
            return None  # otherwise it could receive one payload both locally and remotely
        return {name: entry for name in request.names if (entry := self._directory.read(name))}
