"""The sending side: payloads wait in the mailbox, each with a note on the shelf."""

import logging
import math
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from itertools import islice

from ascend_kv.base.net import Address
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.control.loop import TICK_S
from ascend_kv.control.wire import Message
from ascend_kv.core.mailbox import Mailbox, Posted
from ascend_kv.errors import ConfigError
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Id
from ascend_kv.omni import shelf
from ascend_kv.omni.codec import Packed
from ascend_kv.omni.config import StageSettings
from ascend_kv.omni.shelf import Note, Shelf

log = logging.getLogger(__name__)

_REAPED_PER_PUT = 4
_REAPED_PER_TICK = 1024
_LISTEN_RETRY_S = 1.0


class FindNotes(Message):
    """Answered with those of the notes that are on this host's shelf, or None if the asker shares it."""

    kind = "FindNotes"
    names: list[Id]
    shelf: str
    version: int


@dataclass(slots=True, eq=False)
class _Sent:
    name: str
    posted: Posted | None = None  # once its note is on the shelf
    ended: bool = False


class Outbox:
    def __init__(self, settings: StageSettings, mailbox: Mailbox, notes: Shelf) -> None:
        self._settings = settings
        self._mailbox = mailbox
        self._shelf = notes
        self._lock = threading.Lock()
        self._sent: OrderedDict[_Sent, Posted] = OrderedDict()  # the one longest unchecked comes first
        self._desks: dict[Address, Endpoint | None] = dict.fromkeys(settings.own_addresses)
        self._listened_at = -math.inf
        self.expired = 0
        mailbox.endpoint.server.handle(FindNotes, self._find)
        mailbox.endpoint.loop.every(TICK_S, self.reap)

    def put(self, name: str, packed: Packed) -> None:
        self.reap(_REAPED_PER_PUT)  # pages that were just read are still in the processor's cache
        if None in self._desks.values():
            self._listen()
        sent = _Sent(name)
        posted = self._mailbox.post(packed.parts, partial(self._end, sent))
        expires_at = time.time() + self._settings.expiry_s
        note = Note(
            posted.ticket["id"],
            posted.ticket,
            posted.location,
            packed.size,
            packed.skeleton_at,
            expires_at,
        )
        try:
            with self._lock:
                if not sent.ended:
                    sent.posted = self._sent[sent] = posted
                    self._shelf.place(name, note)
        except OSError:
            posted.revoke()
            raise

    def reap(self, at_most: int = _REAPED_PER_TICK) -> None:
        """A reader on this host takes the note and tells nobody, so the pages are freed here."""
        with self._lock:
            checked = list(islice(self._sent.items(), at_most))
            for sent, _ in checked:
                self._sent.move_to_end(sent)
        for _, posted in checked:
            if not self._shelf.holds(posted.ticket["id"]):
                posted.revoke()

    def close(self) -> None:
        """After the mailbox, whose last entries may still be looked for."""
        with self._lock:
            desks, self._desks = self._desks, {}
        for desk in filter(None, desks.values()):
            desk.close()

    def _end(self, sent: _Sent, ending: Ending) -> None:
        with self._lock:
            sent.ended = True
            self._sent.pop(sent, None)
            was_unread = sent.posted and self._shelf.withdraw(sent.name, sent.posted.ticket["id"])
            self.expired += bool(was_unread and ending == "expired")

    def _listen(self) -> None:
        """Any one sender can answer for its whole host. Another takes the address over when that one ends."""
        with self._lock:
            if time.monotonic() < self._listened_at + _LISTEN_RETRY_S:
                return
            self._listened_at = time.monotonic()
            for address in [address for address, desk in self._desks.items() if not desk]:
                try:
                    desk = Endpoint(self._settings.model_copy(update=address._asdict()))
                except ConfigError as error:
                    log.debug("another process answers for this host: %s", error)
                else:
                    desk.server.handle(FindNotes, self._find)
                    self._desks[address] = desk

    def _find(self, request: FindNotes) -> dict[str, Note] | None:
        if request.version != shelf.VERSION:
            raise ConfigError(
                f"one stage writes payloads of version {shelf.VERSION}, the other {request.version}"
            )
        if request.shelf == self._shelf.identity:
            return None  # or it could get one payload by both ways
        return {name: note for name in request.names if (note := self._shelf.read(name))}
