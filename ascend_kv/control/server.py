"""Answers other peers' calls."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from socket import socket as Listener  # noqa: N812
from typing import Any, NamedTuple, TypeVar

import zmq

from ascend_kv.base.net import Address
from ascend_kv.base.resources import translated
from ascend_kv.control import wire
from ascend_kv.control.limiter import ConnectionLimiter
from ascend_kv.control.loop import TICK_S, Loop
from ascend_kv.errors import CapacityError, KVError, PeerError, ProtocolError

log = logging.getLogger(__name__)

BodyT = TypeVar("BodyT", bound=wire.Message)
_MAX_PARKED_BYTES = 256 << 20
_OVERHEAD_BYTES = 768  # of a parked request
_START_S = 1.0


class NotYet(NamedTuple):
    """A handler's answer that puts the request off. `Server.wake(topic)` hands it to the handler again."""

    topic: Hashable
    otherwise: object  # the answer once the caller will wait no longer


class _Incoming(NamedTuple):
    """A request, with who sent it and how long they will wait."""

    identity: bytes
    request: wire.Request
    deadline: float
    size: int


class Server:
    """Passes each request to the handler of its kind, on the loop.

    A handler returns an answer, a future of one or NotYet, or raises a KVError.
    """

    def __init__(self, loop: Loop, listeners: Sequence[Listener], secret: bytes) -> None:
        """Takes the listening sockets over. Call it on the loop."""
        self._loop = loop
        self._handlers: dict[str, tuple[type[wire.Message], Callable[[Any], object]]] = {}
        self._parked: dict[Hashable, list[tuple[_Incoming, object]]] = {}
        self._parked_bytes = 0
        socket = loop.context.socket(zmq.ROUTER)
        wire.configure(socket, secret, serving=True)
        self._limiter = ConnectionLimiter(loop, socket, listeners)
        for listener in listeners:
            address = Address(*listener.getsockname()[:2])
            socket.ipv6 = ":" in address.host
            socket.set(zmq.USE_FD, listener.detach())
            socket.bind(f"tcp://{address}")
        self._channel = loop.attach(socket, self._receive)
        loop.every(TICK_S, self._expire)

    def handle(self, message: type[BodyT], handler: Callable[[BodyT], object]) -> None:
        self._handlers[message.kind] = message, handler
        self.wake((Server, message.kind))

    def wake(self, topic: Hashable) -> None:
        """Retries the requests that were put off under `topic`. Any thread may call it."""
        self._loop.post(self._retry, topic)

    def close(self, linger_ms: int) -> None:
        """Closes the socket. Call it on the loop."""
        self._limiter.close()
        self._channel.close(linger_ms)

    def _receive(self, frames: list[bytes]) -> None:
        try:
            request = wire.decode(frames[-1], wire.Request)
        except ProtocolError as error:
            log.debug("dropped a %s", error)
            return
        # The port opens a moment before its handlers are in place.
        wait_s = request.wait_s if request.kind in self._handlers else max(request.wait_s, _START_S)
        self._answer(
            _Incoming(frames[0], request, time.monotonic() + wait_s, len(frames[-1]) + _OVERHEAD_BYTES)
        )

    def _answer(self, incoming: _Incoming) -> None:
        outcome = _outcome_of(lambda: self._dispatch(incoming.request))
        if isinstance(outcome, NotYet):
            self._park(incoming, outcome)
        elif isinstance(outcome, Future):
            outcome.add_done_callback(
                lambda done: self._loop.post(self._reply, incoming, _outcome_of(done.result))
            )
        else:
            self._reply(incoming, outcome)

    def _dispatch(self, request: wire.Request) -> object:
        wire.require_version(request.version)
        if request.kind not in self._handlers:
            unknown = ProtocolError(f"the peer does not take {request.kind!r:.40} requests")
            return NotYet(
                (Server, request.kind), unknown if self._handlers else PeerError("the peer is starting")
            )
        message, handler = self._handlers[request.kind]
        return handler(wire.decode(request.body, message))

    def _reply(self, incoming: _Incoming, outcome: object) -> None:
        if not self._channel.socket.closed:
            self._channel.send(incoming.identity, wire.reply_to(incoming.request, outcome))

    def _park(self, incoming: _Incoming, not_yet: NotYet) -> None:
        if incoming.deadline <= time.monotonic():
            self._reply(incoming, not_yet.otherwise)
        elif self._parked_bytes + incoming.size > _MAX_PARKED_BYTES:
            full = f"{_MAX_PARKED_BYTES} bytes of requests are waiting at the peer, which is the limit"
            self._reply(incoming, CapacityError(full))
        else:
            self._parked.setdefault(not_yet.topic, []).append((incoming, not_yet.otherwise))
            self._parked_bytes += incoming.size

    def _retry(self, topic: Hashable) -> None:
        for incoming, _ in self._unpark(topic):
            self._answer(incoming)

    def _expire(self) -> None:
        now = time.monotonic()
        for topic in [t for t, parked in self._parked.items() if any(c.deadline <= now for c, _ in parked)]:
            for incoming, otherwise in self._unpark(topic):
                self._park(incoming, NotYet(topic, otherwise))

    def _unpark(self, topic: Hashable) -> list[tuple[_Incoming, object]]:
        parked = self._parked.pop(topic, [])
        self._parked_bytes -= sum(incoming.size for incoming, _ in parked)
        return parked


def _outcome_of(function: Callable[[], object]) -> object:
    try:
        return function()
    except Exception as error:
        if isinstance(known := translated(error), KVError):
            return known
        # A fault fails one request, never the thread that serves the others.
        log.exception("a request failed unexpectedly")
        return KVError(f"the peer failed unexpectedly, with {type(error).__name__}; see its log")
