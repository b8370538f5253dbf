"""What an engine and a proxy say to each other. Unknown fields are ignored.

With a secret, a beat must quote a recent challenge of the proxy's, and have a higher number than the
last. So a recorded one is useless, even after the proxy restarts, and no two clocks need agree.
"""

import hmac
import re
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator, model_validator

from ascend_kv.base import net
from ascend_kv.base.config import Config, Port
from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.control.wire import Message
from ascend_kv.leases.ticket import Id

VERSION = 1
MAX_FRAME_BYTES = 4096
_SIGNATURE_LENGTH = 32

Role = Literal["P", "D"]
Word = Annotated[str, Meta(pattern=r"^[!-~]{1,300}\Z")]
"""Safe in a header and in a log."""


class Beat(Struct, omit_defaults=True):
    """An engine's heartbeat. Other proxies read the first three fields, and other connectors send no more."""

    kind: ClassVar[str] = "Beat"  # signed with it, so that one message cannot pass for the other
    type: Role | Literal["lender"]  # the latter from a data parallel rank that does not register
    http_address: Word
    zmq_address: Word
    version: int = 0
    boot: Id | None = None
    number: int = 0
    has_lease_server: bool = field(default=False, name="has_book")  # at zmq_address
    recomputes: bool = False  # it may hand a request back with the stop reason "recomputed"
    prefills: bool = True  # otherwise this D fails a request whose prompt it would have to compute
    draining: bool = False
    leaving: bool = False  # a goodbye; a `type` of its own would upset other proxies
    challenge: Id | None = None
    links_ahead: bool = False  # a P answers ListStores; a D wants to hear of such Ps
    drained: bool | None = None  # no work is left, from any proxy; None if it leaves its drain to the proxy
    stopping: bool = False  # its drain cannot be undone
    lender: Word | None = None  # its name as one, if it shares prefixes
    api_server: Id | None = None  # with `lender`: the same for all data parallel ranks behind one
    signature: Id | None = None


class Prefiller(Struct, frozen=True, array_like=True):
    """A P that a D may link to ahead of its first request."""

    boot: Id
    lease_server: Word


class BeatReply(Struct, omit_defaults=True):
    """The proxy's reply to one heartbeat."""

    kind: ClassVar[str] = "Answer"
    version: int
    boot: Id
    number: int
    challenge: Id
    draining: bool  # an order, if the beat said otherwise
    again: bool = False  # the beat's challenge was stale
    prefillers: tuple[Prefiller, ...] = ()  # a few at a time, in turn
    proxy: Id | None = None  # its boot id; one that gives none does not follow the beats' `draining`
    busy: bool = False  # it has requests for this draining engine, sent or not
    signature: Id | None = None


class ListStores(Message):
    """Asks P's lease server for the metadata of its workers' stores, by rank: all or none."""

    kind = "ListStores"


class Withdraw(Message):
    """Asks P's lease server to end the unclaimed leases of a request whose id contains `request`.

    A proxy needs it for a ticket that it never got, and for those of a list's later prompts.
    """

    kind = "Withdraw"
    request: Id


def _split_entries(value: object) -> object:
    """Splits comma-separated text, which may be a list in brackets. Other brackets enclose IPv6 addresses."""
    if isinstance(value, str):
        is_bracketed = re.fullmatch(r"\[.*\]", value) and not re.match(r"\[[\w:.%]+\]", value)
        value = (value[1:-1] if is_bracketed else value).split(",")
    if not isinstance(value, list | tuple):
        return value
    entries = [each.strip(" \t\r\n'\"") if isinstance(each, str) else each for each in value]
    return [entry for entry in entries if entry != ""]


def _host_and_port(entry: str) -> tuple[str, int | None]:
    if net.is_numeric(entry):
        return entry, None
    match = re.fullmatch(r"(\[[\w:.%-]+\]|\w[\w.-]*)(?::(\d{1,5}))?", entry, re.ASCII)
    if not match or not 0 < int(match[2] or 1) < 65536:
        raise ValueError(f"{entry!r} is neither a host nor host:port")
    return match[1].strip("[]"), int(match[2]) if match[2] else None


def _require_host(entry: str) -> str:
    _host_and_port(entry)
    return entry


class Registration(Config):
    """The keys of `kv_connector_extra_config` that make an engine register with proxies."""

    proxy_ip: Annotated[
        tuple[Annotated[str, AfterValidator(_require_host)], ...], BeforeValidator(_split_entries)
    ] = ()
    proxy_port: Port | None = None  # of each entry that has none
    http_port: Port | None = None

    @property
    def proxies(self) -> list[Address]:
        entries = [(host, port or self.proxy_port) for host, port in map(_host_and_port, self.proxy_ip)]
        return [Address(host, port) for host, port in entries if port]

    @model_validator(mode="after")
    def _require_ports(self) -> "Registration":
        if 0 < len(self.proxies) < len(self.proxy_ip):
            raise ValueError("proxy_port must be set, since only some entries of proxy_ip have a port")
        if self.proxies and not self.http_port:
            raise ValueError("http_port must be set, to vLLM's --port, when proxy_ip and proxy_port are")
        return self


def seal(message: Beat | BeatReply, secret: bytes) -> bytes:
    """Encodes and signs a message. The signature is the frame's tail, so it also covers unknown fields."""
    if not secret:
        return wire.encode(message)
    head = wire.encode(replace(message, signature="0" * _SIGNATURE_LENGTH))[:-_SIGNATURE_LENGTH]
    return head + _signature(head, message.kind, secret)


def is_authentic(frame: bytes, expected: type[Beat | BeatReply], secret: bytes) -> bool:
    head, tail = frame[:-_SIGNATURE_LENGTH], frame[-_SIGNATURE_LENGTH:]
    return not secret or hmac.compare_digest(tail, _signature(head, expected.kind, secret))


def _signature(head: bytes, kind: str, secret: bytes) -> bytes:
    digest = hmac.digest(secret, f"{kind} ".encode() + head, "sha256")
    return digest.hex()[:_SIGNATURE_LENGTH].encode()
