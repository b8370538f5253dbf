"""The thread that owns a peer's control sockets."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import zmq

from ascend_kv.errors import ClosedError

T = TypeVar("T")

TICK_S = 0.05
_MAX_SOCKETS = 1 << 14
_MESSAGES_PER_TURN = 256
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Loop:
    """Callbacks run one at a time and must not block."""

    def __init__(self) -> None:
        # Our own context, so that closing it ends ZeroMQ's threads too.
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._events = asyncio.SelectorEventLoop()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(
            target=self._events.run_forever, name="ascend_kv-control", daemon=True
        )
        self._thread.start()

    def post(self, callback: Callable[..., object], *args: Any) -> bool:
        """Runs `callback` on the loop, unless it is closed. Any thread may call this."""
        with self._lock:
            if not self._closed:
                self._events.call_soon_threadsafe(callback, *args)
            return not self._closed

    def run(self, function: Callable[[], T]) -> T:
        """Runs `function` on the loop and waits for it."""
        outcome: Future[T] = Future()
        if not self.post(settle, outcome, function):
            raise ClosedError("already closed")
        return outcome.result()

    def after(self, delay_s: float, callback: Callable[[], object]) -> None:
        self.post(self._events.call_later, delay_s, callback)

    def every(self, period_s: float, callback: Callable[[], object]) -> None:
        def tick() -> None:
            self._events.call_later(period_s, tick)
            callback()

        self.post(tick)

    def attach(self, socket: "zmq.Socket[bytes]", receive: Callable[[list[bytes]], None]) -> "Port":
        return Port(self._events, socket, receive)

    def close(self, last: Callable[[], None]) -> None:
        """Runs what was posted, then `last`, which must close every socket."""

        def finish() -> None:
            self._events.stop()
            last()

        with self._lock:
            self._closed = True
            self._events.call_soon_threadsafe(finish)
        self._thread.join()
        self._events.close()
        self.context.term()


class Port:
    """A ZeroMQ socket that delivers its messages on the loop. Use it only there."""

    def __init__(
        self,
        events: asyncio.AbstractEventLoop,
        socket: "zmq.Socket[bytes]",
        receive: Callable[[list[bytes]], None],
    ) -> None:
        self.socket = socket
        self._events = events
        self._receive = receive
        self._draining = False
        events.add_reader(socket.fileno(), self.drain)
        events.call_soon(self.drain)

    def send(self, *frames: bytes) -> None:
        """Raises zmq.Again if the queue is full."""
        self.socket.send_multipart(frames, zmq.NOBLOCK)
        # The descriptor signals only changes, and a send can swallow the signal.
        if not self._draining and self._has_message():
            self._events.call_soon(self.drain)

    def drain(self, at_most: int = _MESSAGES_PER_TURN) -> None:
        self._draining = True
        try:
            for _ in range(at_most):
                if not self._has_message():
                    return
                self._receive(self.socket.recv_multipart())
            self._events.call_soon(self.drain)
        finally:
            self._draining = False

    def close(self, linger_ms: int = 0) -> None:
        self._events.remove_reader(self.socket.fileno())
        self.socket.close(linger_ms)

    def _has_message(self) -> bool:
        return not self.socket.closed and bool(int(self.socket.get(_EVENTS)) & _POLLIN)


def settle(future: "Future[T]", function: Callable[[], T]) -> None:
    """Gives `future` the outcome of `function`, whatever it is."""
    try:
        result = function()
    except Exception as error:  # noqa: BLE001
        future.set_exception(error)
    else:
        future.set_result(result)
