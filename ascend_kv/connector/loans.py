"""Leases that pin nothing: each is revoked just before one of its blocks is reused."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from ascend_kv.connector.prefix_index import Entry, PrefixIndex
from ascend_kv.connector.prefixes import DIGEST_BYTES
from ascend_kv.control.wire import Message
from ascend_kv.errors import CapacityError
from ascend_kv.leases.server import Lease, LeaseServer
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Ticket

_MAX_LOANS = 1024

Count = Annotated[int, Meta(ge=0, lt=1 << 32)]


class Borrow(Message):
    """Asks for a lease on the longest match of a prompt. Answered with a Loan, or None."""

    kind = "Borrow"
    digests: bytes  # the prompt's chain
    at_least: Count  # tokens
    at_most: Count


class Loan(Struct, frozen=True):
    """A lease on the KV of a prompt's first `tokens`. Its claim needs the digest of the first `matched`."""

    ticket: Ticket
    tokens: Count
    matched: Count
    is_cacheable_only: bool = False  # see `Entry`


class Serve(Message):
    """Asks a worker to serve a loan's blocks. An idle engine takes no step that could carry this."""

    kind = "Serve"
    ticket: Ticket
    tables: Sequence[Sequence[int]]
    batch: int  # see `Entry`


class _Live(NamedTuple):
    """A loan that has not ended."""

    lease: Lease
    blocks: set[int]


class Loans:
    """The index and the leases on its blocks. Any thread may call it."""

    def __init__(
        self, index: PrefixIndex, lease_server: LeaseServer, secret: bytes, serve: Callable[[Serve], object]
    ) -> None:
        self.provenance = b""
        self._index = index
        self._lease_server = lease_server
        self._secret = secret
        self._serve = serve
        # A block must not be reused between a look-up and its lease.
        self._lock = threading.Lock()
        self._live: dict[str, _Live] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._index

    def add(self, entries: Iterable[tuple[bytes, Entry]]) -> None:
        with self._lock:
            for key, entry in entries:
                self._index.add(key, entry)

    def lend(self, request: Borrow) -> Loan | None:
        data = request.digests
        digests = [data[start : start + DIGEST_BYTES] for start in range(0, len(data), DIGEST_BYTES)]
        with self._lock:
            entry = self._index.longest(digests, request.at_most)
            if not entry or entry.tokens < request.at_least:
                return None
            if len(self._live) >= _MAX_LOANS:
                raise CapacityError(f"{_MAX_LOANS} loans are live, which is the limit")
            lease = self._lease_server.offer(
                [np.array(table, np.int64) for table in entry.tables],
                digest=entry.digest,
                provenance=self.provenance,
                on_end=self._ended,
            )
            ticket = Ticket.parse(lease.ticket, self._secret)
            self._live[ticket.id] = _Live(lease, entry.blocks)
        self._serve(Serve(ticket, entry.tables, entry.batch))
        return Loan(ticket, entry.tokens, entry.matched, entry.is_cacheable_only)

    def on_reuse(self, block: int) -> None:
        """Call it before anything may write to the block. Afterwards no read of it can be confirmed."""
        with self._lock:
            self._index.forget(block)
            overtaken = [each.lease for each in self._live.values() if block in each.blocks]
        for lease in overtaken:
            lease.revoke()

    def clear(self) -> None:
        with self._lock:
            self._index.clear()
            live = list(self._live.values())
        for each in live:
            each.lease.revoke()

    def _ended(self, transfer_id: str, _: Ending) -> None:
        with self._lock:
            del self._live[transfer_id]
