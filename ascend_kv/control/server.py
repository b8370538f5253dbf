"""Answers other peers' calls."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from socket import socket as Listener  # noqa: N812
from typing import Any, NamedTuple, TypeVar

import zmq

from ascend_kv.base.net import Address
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
    """A handler's answer that parks the request. `Server.wake(topic)` hands it to the handler again."""

    topic: Hashable
    otherwise: object  # the answer once the caller will wait no longer


class _Caller(NamedTuple):
    identity: bytes
    request: wire.Request
    deadline: float
    size: int


class Server:
    """Handlers run on the loop. One returns an answer, a future of one, or NotYet; or raises a KVError."""

    def __init__(self, loop: Loop, listeners: Sequence[Listener], secret: bytes) -> None:
        """On the loop. Takes the listening sockets over."""
        self._loop = loop
        self._handlers: dict[str, tuple[type[wire.Message], Callable[[Any], object]]] = {}
        self._parked: dict[Hashable, list[tuple[_Caller, object]]] = {}
        self._parked_bytes = 0
        socket = loop.context.socket(zmq.ROUTER)
        wire.configure(socket, secret, serving=True)
        self._limiter = ConnectionLimiter(loop, socket, listeners)
        for listener in listeners:
            address = Address(*listener.getsockname()[:2])
            socket.ipv6 = ":" in address.host
            socket.set(zmq.USE_FD, listener.detach())
            socket.bind(f"tcp://{address}")
        self._port = loop.attach(socket, self._receive)
        loop.every(TICK_S, self._expire)

    def handle(self, message: type[BodyT], handler: Callable[[BodyT], object]) -> None:
        self._handlers[message.kind] = message, handler
        self.wake((Server, message.kind))

    def wake(self, topic: Hashable) -> None:
        """Any thread may call this."""
        self._loop.post(self._retry, topic)

    def close(self, linger_ms: int) -> None:
        """On the loop."""
        self._limiter.close()
        self._port.close(linger_ms)

    def _receive(self, frames: list[bytes]) -> None:
        try:
            request = wire.decode(frames[-1], wire.Request)
        except ProtocolError as error:
            log.debug("dropped a %s", error)
            return
        # The port opens a moment before its handlers are in place.
        wait_s = request.wait_s if request.kind in self._handlers else max(request.wait_s, _START_S)
        self._answer(
            _Caller(frames[0], request, time.monotonic() + wait_s, len(frames[-1]) + _OVERHEAD_BYTES)
        )

    def _answer(self, caller: _Caller) -> None:
        outcome = _outcome_of(lambda: self._dispatch(caller.request))
        if isinstance(outcome, NotYet):
            self._park(caller, outcome)
        elif isinstance(outcome, Future):
            outcome.add_done_callback(
                lambda done: self._loop.post(self._reply, caller, _outcome_of(done.result))
            )
        else:
            self._reply(caller, outcome)

    def _dispatch(self, request: wire.Request) -> object:
        wire.require_version(request.version)
        if request.kind not in self._handlers:
            unknown = ProtocolError(f"the peer does not take {request.kind!r:.40} requests")
            return NotYet(
                (Server, request.kind), unknown if self._handlers else PeerError("the peer is starting")
            )
        message, handler = self._handlers[request.kind]
        return handler(wire.decode(request.body, message))

    def _reply(self, caller: _Caller, outcome: object) -> None:
        if not self._port.socket.closed:
            self._port.send(caller.identity, wire.reply_to(caller.request, outcome))

    def _park(self, caller: _Caller, not_yet: NotYet) -> None:
        if caller.deadline <= time.monotonic():
            self._reply(caller, not_yet.otherwise)
        elif self._parked_bytes + caller.size > _MAX_PARKED_BYTES:
            full = f"{_MAX_PARKED_BYTES} bytes of requests are waiting at the peer, which is the limit"
            self._reply(caller, CapacityError(full))
        else:
            self._parked.setdefault(not_yet.topic, []).append((caller, not_yet.otherwise))
            self._parked_bytes += caller.size

    def _retry(self, topic: Hashable) -> None:
        for caller, _ in self._unpark(topic):
            self._answer(caller)

    def _expire(self) -> None:
        now = time.monotonic()
        for topic in [t for t, parked in self._parked.items() if any(c.deadline <= now for c, _ in parked)]:
            for caller, otherwise in self._unpark(topic):
                self._park(caller, NotYet(topic, otherwise))

    def _unpark(self, topic: Hashable) -> list[tuple[_Caller, object]]:
        parked = self._parked.pop(topic, [])
        self._parked_bytes -= sum(caller.size for caller, _ in parked)
        return parked


def _outcome_of(function: Callable[[], object]) -> object:
    try:
        return function()
    except KVError as error:
        return error
    except Exception as error:
        # A fault fails one request, never the thread that serves the others.
        log.exception("a request failed unexpectedly")
        return KVError(f"the peer failed unexpectedly, with {type(error).__name__}; see its log")
