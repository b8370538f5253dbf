"""The frames of the control protocol.

Unknown fields are ignored, so a new field with a default needs no new version. A field's name travels: to
rename one, keep the old name with `msgspec.field(name=...)`. tests/compat/ holds all of them to a recording.
"""

import hashlib
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import zmq
from msgspec import Meta, Raw, Struct
from zmq.utils import z85

from ascend_kv import errors
from ascend_kv.errors import CapacityError, KVError, ProtocolError

VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20
MAX_CALLS_IN_FLIGHT = 1 << 16

T = TypeVar("T")
encode = msgspec.msgpack.encode
_NOTHING = Raw(encode(None))


class Message(Struct):
    """The body of a request. Each subclass has a `kind` of its own, which names it on the wire for good."""

    kind: ClassVar[str]


class Request(Struct):
    """The frame around a Message."""

    version: int
    call: int
    kind: str = ""
    body: Raw = _NOTHING
    wait_s: Annotated[float, Meta(ge=0, le=1e6)] = 0  # how long the answer may be held back


class Reply(Struct):
    """The frame around an answer or an error."""

    version: int
    call: int
    body: Raw = _NOTHING
    error: tuple[str, str] | None = None  # a class of ascend_kv.errors, and the message

    def outcome(self, expected: Any) -> Any:
        require_version(self.version)
        if self.error is None:
            return decode(self.body, expected)
        name, message = self.error
        kind = getattr(errors, name, None)
        raise (kind if isinstance(kind, type) and issubclass(kind, KVError) else KVError)(message)


def frame(message: Request | Reply) -> bytes:
    """Encodes a frame, and refuses one that is too long. The peer would silently drop the connection."""
    data = encode(message)
    if len(data) > MAX_MESSAGE_BYTES:
        raise CapacityError(
            f"a control message of {len(data)} bytes is over the limit of {MAX_MESSAGE_BYTES}"
        )
    return data


def reply_to(request: Request, outcome: object) -> bytes:
    if isinstance(outcome, KVError):
        return encode(Reply(VERSION, request.call, error=(type(outcome).__name__, str(outcome))))
    try:
        return frame(Reply(VERSION, request.call, Raw(encode(outcome))))
    except CapacityError as error:
        return reply_to(request, error)


def decode(data: bytes | Raw, expected: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=expected)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"malformed control message: {error}") from None


def require_version(theirs: int) -> None:
    if theirs != VERSION:
        raise ProtocolError(f"one side speaks control protocol version {theirs}, the other {VERSION}")


def configure(socket: "zmq.Socket[bytes]", secret: bytes, *, serving: bool) -> None:
    """Sets a control socket's limits, and with a secret turns on ZeroMQ's CURVE encryption."""
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.sndhwm = MAX_CALLS_IN_FLIGHT
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 30, 5
    if not secret:
        return
    # CURVE never sends the server's public key, and a client cannot begin without it.
    # So deriving the pair from the secret authenticates both ends.
    private = z85.encode(hashlib.sha256(b"ascend_kv control\0" + secret).digest())
    if serving:
        socket.curve_server, socket.curve_secretkey = True, private
    else:
        socket.curve_serverkey = zmq.curve_public(private)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
