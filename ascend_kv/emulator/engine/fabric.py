"""The emulated network: one request per connection, over abstract Unix sockets.

An `ip:port` is used only as a socket's name. Abstract sockets have no files, and vanish with their process.
"""

import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import Any, NamedTuple

import msgspec

from ..errors import StatusError, ViolationError
from .messages import Request

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")
_VIOLATION = "VIOLATION"


class Answer(NamedTuple):
    """A handler's result: a body to encode, and raw bytes to send after it."""

    body: Any = None
    payload: Sequence[bytes | memoryview] = ()


class _Reply(msgspec.Struct):
    """The encoded header of an answer: a status, and the body or an error message."""

    status: str
    body: Any


@contextmanager
def exchange(name: str, request: Request, timeout_s: float) -> Iterator[tuple[Any, BufferedReader]]:
    """Yield the answer's body and a stream of its payload. A silent or absent peer is an `OSError`."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        connection.connect(_socket_name(name))
        _send(connection, request)
        with connection.makefile("rb") as stream:
            reply = msgspec.msgpack.decode(_receive(stream), type=_Reply)
            if reply.status == _VIOLATION:
                raise ViolationError(reply.body)
            if reply.status != "SUCCESS":
                raise StatusError(reply.status, reply.body)
            yield reply.body, stream


def ask(name: str, request: Request, timeout_s: float) -> Any:
    with exchange(name, request, timeout_s) as (body, _):
        return body


def is_listening(name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(_socket_name(name)) == 0


def read_into(stream: BufferedReader, buffer: bytearray | memoryview) -> None:
    if stream.readinto(buffer) < len(buffer):
        raise ConnectionResetError("the peer hung up")


class Server:
    """Answers each connection to `name` on a thread of its own."""

    def __init__(self, name: str, handle: Callable[[Request], Answer]) -> None:
        self._handle = handle
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(_socket_name(name))
        except OSError as error:
            self._listener.close()
            raise StatusError("FAILED", f"cannot listen on {name}: {error.strerror}") from None
        self._listener.listen(socket.SOMAXCONN)
        _listeners.add(self._listener)
        self._workers: dict[threading.Thread, socket.socket] = {}
        self._acceptor = threading.Thread(target=self._accept, name="emulator-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        _interrupt(self._listener)
        self._acceptor.join()
        self._listener.close()
        for worker, connection in self._workers.items():
            _interrupt(connection)
            worker.join()

    def _accept(self) -> None:
        with suppress(OSError):  # `close` ends the loop by making `accept` fail
            while True:
                connection, _ = self._listener.accept()
                connection.settimeout(None)
                self._workers = {worker: peer for worker, peer in self._workers.items() if worker.is_alive()}
                worker = threading.Thread(
                    target=self._serve, args=[connection], name="emulator-serve", daemon=True
                )
                self._workers[worker] = connection
                worker.start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as stream, suppress(OSError, msgspec.DecodeError):
            if not _is_same_user(connection):
                return
            request = msgspec.msgpack.decode(_receive(stream), type=Request)
            # An empty send fails if the caller has timed out, so a stale request is never handled.
            connection.send(b"", socket.MSG_NOSIGNAL)
            try:
                answer = self._handle(request)
            except StatusError as error:
                _send(connection, _Reply(error.status, str(error)))
            except ViolationError as error:
                _send(connection, _Reply(_VIOLATION, str(error)))
            else:
                _send(connection, _Reply("SUCCESS", answer.body))
                for piece in answer.payload:
                    connection.sendall(piece, socket.MSG_NOSIGNAL)


def _socket_name(name: str) -> str:
    return f"\0ascend-kv-emulator/{os.getuid()}/{name}"


def _is_same_user(connection: socket.socket) -> bool:
    # Abstract sockets have no permissions of their own.
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _send(connection: socket.socket, message: object) -> None:
    encoded = msgspec.msgpack.encode(message)
    connection.sendall(_LENGTH.pack(len(encoded)) + encoded, socket.MSG_NOSIGNAL)


def _receive(stream: BufferedReader) -> bytearray:
    length = bytearray(_LENGTH.size)
    read_into(stream, length)
    message = bytearray(_LENGTH.unpack(length)[0])
    read_into(stream, message)
    return message


def _interrupt(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _close_inherited_listeners() -> None:
    # A forked child would keep the names bound, and its dead parent would look frozen.
    for listener in _listeners:
        listener.close()


_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited_listeners)
