"""Limits a ZeroMQ listener's connections. By itself it accepts them until no descriptor is left."""

import os
import resource
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

from ascend_kv.control.loop import Loop

MAX_CONNECTIONS = 16384
_TCP_INFO = struct.Struct("52xI")  # up to tcpi_last_data_recv

_listening: set[int] = set()


class ConnectionLimiter:
    """Drops the connections that have been silent longest, past a limit. A real peer reconnects."""

    def __init__(self, loop: Loop, router: "zmq.Socket[bytes]", listeners: Sequence[socket.socket]) -> None:
        """Call it on the loop, before `router` takes the listeners over."""
        self._loop = loop
        self._router = router
        self._port_number = listeners[0].getsockname()[1]
        self._listeners = {listener.fileno() for listener in listeners}
        self._accepted: set[int] = set()
        # Opened now, because they are needed just when no descriptor can be had.
        self._probe, self._blank = socket.socket(listeners[0].family), socket.socket()
        router.monitor("inproc://limiter", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        events = loop.context.socket(zmq.PAIR)
        events.rcvhwm = 0  # a full queue would stop ZeroMQ's own thread
        events.connect("inproc://limiter")
        self._events = loop.attach(events, self._note)
        _listening.update(self._listeners)

    def close(self) -> None:
        _listening.difference_update(self._listeners)
        self._router.disable_monitor()
        self._events.close()
        self._probe.close()
        self._blank.close()

    def _note(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)
        if event["event"] == zmq.EVENT_DISCONNECTED:
            self._accepted.discard(event["value"])
            return
        self._accepted.add(event["value"])
        self._loop.make_room()
        limit = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
        if len(self._accepted) > limit:
            for descriptor in sorted(self._accepted, key=self._silent_ms, reverse=True)[: limit // 4]:
                self._accepted.remove(descriptor)
                with suppress(OSError):
                    self._duplicate(descriptor).shutdown(socket.SHUT_RDWR)
            os.dup2(self._blank.fileno(), self._probe.fileno(), inheritable=False)

    def _silent_ms(self, descriptor: int) -> float:
        try:
            info = self._duplicate(descriptor).getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:
            return float("inf")
        return float(_TCP_INFO.unpack(info)[0])

    def _duplicate(self, descriptor: int) -> socket.socket:
        """Copies one of ZeroMQ's descriptors, and checks that it is still a connection to our port.

        ZeroMQ may close the original at any moment, and its number may then be reused.
        """
        os.dup2(descriptor, self._probe.fileno(), inheritable=False)
        if self._probe.getsockname()[1:2] != (self._port_number,) or not self._probe.getpeername():
            raise ConnectionError
        return self._probe


def _stop_listening() -> None:
    """Closes the listeners in a forked child, which would otherwise keep a dead parent's port."""
    while _listening:
        with socket.socket() as blank:
            os.dup2(blank.fileno(), _listening.pop(), inheritable=False)


os.register_at_fork(after_in_child=_stop_listening)
