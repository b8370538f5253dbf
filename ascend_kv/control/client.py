"""Calls to other peers, over one connection each, made on first use and remade when lost."""

import itertools
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq
from msgspec import Raw
from zmq.utils.monitor import parse_monitor_message

from ascend_kv.base import net, resources
from ascend_kv.base.executor import KeyedExecutor, settle
from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.control.loop import TICK_S, Channel, Loop
from ascend_kv.errors import CapacityError, ClosedError, DeadlineError, KVError, PeerError, ProtocolError

_MAX_PEERS = 4096
_DESCRIPTORS_PER_PEER = 4  # the socket, the two ends of its monitor, and the connection
_WATCHED_EVENTS = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
# The share of the timeout after which a silent connection is probed, and again after which it is remade.
_SILENT_SHARE = 0.2
# Every release refuses this version at once, and no call has this number.
_PROBE = wire.frame(wire.Request(version=0, call=-1))


@dataclass
class _Call:
    """A request that awaits its reply."""

    number: int
    frame: bytes
    expected: Any
    deadline: float
    future: "Future[Any]"
    sent_at: float = 0
    resent: bool = False


@dataclass
class _Connection:
    """The socket to one peer, and the calls that are in flight on it."""

    channel: Channel
    monitor: Channel
    lookup: "Future[Address] | None"  # until its host name is resolved, its calls wait unsent
    calls: dict[int, _Call] = field(default_factory=dict)
    opened_at: float = field(default_factory=time.monotonic)
    heard_at: float | None = None
    probed_at: float | None = None  # if nothing has been heard since


class Client:
    """Sends requests and matches their replies. A call fails when its deadline passes or its peer is lost."""

    def __init__(self, loop: Loop, secret: bytes, timeout_s: float) -> None:
        self._loop = loop
        self._secret = secret
        self._timeout_s = timeout_s
        self._numbers = itertools.count()
        self._connections: dict[Address, _Connection] = {}
        self._lookups = KeyedExecutor("ascend_kv-resolve", width=1)  # never closed: one may hang
        self._closed = False
        loop.every(TICK_S, self._expire)
        loop.when_short_of_descriptors(self._drop_idle)

    def call(
        self, address: Address, body: wire.Message, expected: Any = None, wait_s: float = 0
    ) -> "Future[Any]":
        """Sends a request that is safe to repeat. The peer may hold its answer back for `wait_s`.

        Any thread may call this, and it never blocks: a host name is resolved in the background, once for
        each connection. The future's callbacks run on the loop.
        """
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        number = next(self._numbers)
        request = wire.Request(wire.VERSION, number, body.kind, Raw(wire.encode(body)), wait_s)
        # A held answer needs a moment to travel after the peer's own deadline.
        deadline = time.monotonic() + max(self._timeout_s, wait_s + 1)
        try:
            call = _Call(number, wire.frame(request), expected, deadline, future)
            if not self._loop.post(self._send, address, call):
                raise ClosedError("this side has been closed")
        except KVError as error:
            future.set_exception(error)
        return future

    def close(self, linger_ms: int) -> None:
        """Fails every call, present and future. Call it on the loop."""
        self._closed = True
        for address in list(self._connections):
            for call in self._disconnect(address, linger_ms):
                call.future.set_exception(ClosedError("this side was closed before the peer answered"))

    def _send(self, address: Address, call: _Call) -> None:
        try:
            if self._closed:
                raise ClosedError("this side has been closed")
            connection = self._connections.get(address) or self._connect(address)
            if len(connection.calls) >= wire.MAX_CALLS_IN_FLIGHT:
                raise CapacityError(f"{len(connection.calls)} calls to {address} are unanswered")
            if not connection.lookup:
                connection.channel.send(call.frame)
        except zmq.ZMQError as error:
            call.future.set_exception(PeerError(f"cannot reach the peer at {address}: {error}"))
        except KVError as error:
            call.future.set_exception(error)
        else:
            call.sent_at = time.monotonic()
            connection.calls[call.number] = call

    @resources.capacity_errors()
    def _connect(self, address: Address) -> _Connection:
        if len(self._connections) >= _MAX_PEERS:
            self._evict()
        self._loop.make_room()
        resources.require_descriptors(_DESCRIPTORS_PER_PEER)  # or ZeroMQ would report a refused connection
        socket = self._loop.context.socket(zmq.DEALER)
        monitor = lookup = None
        try:
            wire.configure(socket, self._secret, serving=False)
            monitor = socket.get_monitor_socket(_WATCHED_EVENTS, f"inproc://monitor-{next(self._numbers)}")
            if net.is_numeric(address.host):
                _dial(socket, address)
            else:
                lookup = self._lookups.submit(address.host, address.resolved)
        except (zmq.ZMQError, KVError):
            for opened in filter(None, (socket, monitor)):
                opened.close(0)
            raise
        connection = self._connections[address] = _Connection(
            self._loop.attach(socket, partial(self._receive, address)),
            self._loop.attach(monitor, partial(self._lose, address)),
            lookup,
        )
        if lookup:
            lookup.add_done_callback(partial(self._loop.post, self._resolved, address, connection))
        return connection

    def _resolved(self, address: Address, connection: _Connection, lookup: "Future[Address]") -> None:
        if self._connections.get(address) is not connection:
            return
        try:
            _dial(connection.channel.socket, lookup.result())
            connection.lookup = None
            for call in connection.calls.values():
                connection.channel.send(call.frame)
        except (zmq.ZMQError, KVError) as error:
            for call in self._disconnect(address):
                call.future.set_exception(PeerError(f"cannot reach the peer at {address}: {error}"))

    def _evict(self) -> None:
        idle = {address: c.heard_at or 0 for address, c in self._connections.items() if not c.calls}
        if not idle:
            raise CapacityError(f"calls to {_MAX_PEERS} peers are in flight, which is the limit")
        self._disconnect(min(idle, key=idle.__getitem__))

    def _drop_idle(self) -> None:
        for address in [address for address, connection in self._connections.items() if not connection.calls]:
            self._disconnect(address)

    def _receive(self, address: Address, frames: list[bytes]) -> None:
        connection = self._connections[address]
        try:
            reply = wire.decode(frames[-1], wire.Reply)
        except ProtocolError as error:
            for call in self._disconnect(address):
                call.future.set_exception(ProtocolError(f"the peer at {address} sent a {error}"))
            return
        connection.heard_at, connection.probed_at = time.monotonic(), None
        if answered := connection.calls.pop(reply.call, None):
            settle(answered.future, partial(reply.outcome, answered.expected))

    def _lose(self, address: Address, event: list[bytes]) -> None:
        connection = self._connections[address]
        connection.channel.drain(wire.MAX_CALLS_IN_FLIGHT)  # a peer may answer and then leave
        if address not in self._connections:
            return
        if parse_monitor_message(event)["event"] == zmq.EVENT_CONNECT_RETRIED:
            cause = "the connection was refused or is unreachable; the peer is dead or not yet started"
        elif connection.heard_at is None:
            cause = "it closed the connection unanswered; it died, or its secret differs from ours"
        else:
            cause = "the connection was lost"
        for call in self._disconnect(address):
            # The peer may be well and only the connection gone.
            if connection.heard_at is not None and not call.resent:
                call.resent = True
                self._send(address, call)
            else:
                call.future.set_exception(PeerError(f"cannot reach the peer at {address}: {cause}"))

    def _expire(self) -> None:
        now = time.monotonic()
        for address, connection in list(self._connections.items()):
            late = [call for call in connection.calls.values() if call.deadline < now]
            for call in late:
                del connection.calls[call.number]
            # A silent connection may be half open, so it is remade. But calls that were already old when
            # it was opened say nothing about it: they would end each new one before it could connect.
            had_time = connection.opened_at < now - self._timeout_s / 2
            is_silent = late and had_time and (connection.heard_at or 0) < late[-1].sent_at
            if is_silent or self._fails_probe(connection, now):
                for call in self._disconnect(address):
                    self._send(address, call)
            for call in late:
                call.future.set_exception(DeadlineError(f"timed out: the peer at {address} did not answer"))

    def _fails_probe(self, connection: _Connection, now: float) -> bool:
        """Probes a connection that has fallen silent, and returns whether the answer is overdue.

        A firewall that forgets a flow tells neither end. Silence alone proves nothing, because a peer may
        hold its answers back.
        """
        if connection.heard_at is None or not connection.calls:
            return False
        since = now - self._timeout_s * _SILENT_SHARE
        if connection.probed_at is not None:
            return connection.probed_at < since
        if max(connection.heard_at, next(iter(connection.calls.values())).sent_at) < since:
            connection.probed_at = now
            with suppress(zmq.Again):
                connection.channel.send(_PROBE)
        return False

    def _disconnect(self, address: Address, linger_ms: int = 0) -> list[_Call]:
        connection = self._connections.pop(address)
        if connection.lookup:
            connection.lookup.cancel()
        connection.channel.socket.disable_monitor()
        connection.monitor.close()
        connection.channel.close(linger_ms if connection.heard_at else 0)
        return list(connection.calls.values())


def _dial(socket: "zmq.Socket[bytes]", address: Address) -> None:
    socket.ipv6 = ":" in address.host
    socket.connect(f"tcp://{address}")
