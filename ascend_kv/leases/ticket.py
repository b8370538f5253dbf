"""Tickets name a lease. They pass through routers and clients, so they are untrusted input."""

import hmac
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ascend_kv.base.net import Address
from ascend_kv.errors import TicketError

VERSION = 1

Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
"""128 random bits. A string, because routers turn wide integers into floats."""


class Ticket(Struct, frozen=True, omit_defaults=True):
    """The address and boot id of a lease server, and the id of one of its leases."""

    version: int
    host: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._:%-]{1,253}\Z")]
    port: Annotated[int, Meta(ge=1, le=65535)]
    boot: Id
    id: Id
    signature: Id | None = None

    @classmethod
    def issue(cls, server: Address, boot: str, transfer_id: str, secret: bytes) -> "Ticket":
        ticket = cls(VERSION, server.host, server.port, boot, transfer_id)
        return replace(ticket, signature=ticket._sign(secret)) if secret else ticket

    @classmethod
    def parse(cls, value: object, secret: bytes) -> "Ticket":
        try:
            ticket = msgspec.convert(value, cls, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise TicketError(f"malformed ticket: {error}") from None
        if ticket.version != VERSION:
            raise TicketError(f"the ticket has version {ticket.version}; this side reads version {VERSION}")
        if ticket.signature and not secret:
            raise TicketError("the ticket is signed, but this side has no secret")
        if secret and not hmac.compare_digest(ticket.signature or "", ticket._sign(secret)):
            raise TicketError("the ticket is forged, or its owner has another secret than ours")
        return ticket

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)

    def as_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def _sign(self, secret: bytes) -> str:
        return _mac(secret, f"ticket {self.host} {self.port} {self.boot} {self.id}").hex()


def read_key(transfer_id: str, secret: bytes) -> bytes:
    """The key that opens a lease's blocks on a data connection. With a secret, no ticket reveals it."""
    return _mac(secret, f"read {transfer_id}") if secret else bytes.fromhex(transfer_id)


def receipt(transfer_id: str, secret: bytes) -> bytes:
    """What a store shows to confirm a read. Without the secret, a stranger at its port cannot."""
    return _mac(secret, f"receipt {transfer_id}") if secret else bytes(16)


def _mac(secret: bytes, text: str) -> bytes:
    return hmac.digest(secret, text.encode(), "sha256")[:16]
