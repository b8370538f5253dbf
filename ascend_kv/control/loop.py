"""The thread that owns a peer's control sockets."""

import heapq
import itertools
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import zmq

from ascend_kv.base import resources
from ascend_kv.base.executor import settle
from ascend_kv.errors import ClosedError

log = logging.getLogger(__name__)

T = TypeVar("T")

TICK_S = 0.05
_MAX_SOCKETS = 1 << 14
_DESCRIPTORS_TO_START = 24  # a whole Node's
_THREADS_TO_START = 3  # ours and ZeroMQ's
_SPARE_DESCRIPTORS = 32
_SWEEP_S = 0.5
_MESSAGES_PER_TURN = 256
# As plain integers, because arithmetic on pyzmq's enums takes microseconds.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_LAST_FRAME, _EARLIER_FRAME = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


class Loop:
    """An event loop on a thread of its own. Callbacks run one at a time and must not block.

    It is on bare epoll, because asyncio's dispatch took a fifth of a pull's fixed cost.
    """

    @resources.capacity_errors()
    def __init__(self) -> None:
        # ZeroMQ aborts the process if it runs out of either while it starts.
        resources.require_descriptors(_DESCRIPTORS_TO_START)
        resources.require_threads(_THREADS_TO_START)
        # Our own context, so that closing it ends ZeroMQ's threads too.
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self.context.socket(zmq.PAIR).close()  # its first socket starts it
        self._epoll = select.epoll()
        self._wakeup = os.eventfd(0)
        self._epoll.register(self._wakeup, select.EPOLLIN | select.EPOLLET)  # so it need never be read
        self._readers: dict[int, Callable[[], None]] = {}
        self._ready: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []  # a heap
        self._tiebreak = itertools.count()
        self._drop_idle: list[Callable[[], object]] = []
        self._lock = threading.Lock()
        self._closed = False
        self._running = True
        self._thread = threading.Thread(target=self._run, name="ascend_kv-control", daemon=True)
        self._thread.start()
        self.every(_SWEEP_S, self.make_room)

    def post(self, callback: Callable[..., object], *args: Any) -> bool:
        """Runs `callback` on the loop, unless it is closed. Any thread may call this."""
        with self._lock:
            if not self._closed:
                self._ready.append((callback, args))
                os.eventfd_write(self._wakeup, 1)
            return not self._closed

    def run(self, function: Callable[[], T]) -> T:
        """Runs `function` on the loop and waits for it."""
        outcome: Future[T] = Future()
        if not self.post(settle, outcome, function):
            raise ClosedError("already closed")
        return outcome.result()

    def after(self, delay_s: float, callback: Callable[[], object]) -> None:
        self.post(self._at, time.monotonic() + delay_s, callback)

    def every(self, period_s: float, callback: Callable[[], object]) -> None:
        def tick() -> None:
            # On multiples of the period, so that one wake-up serves all who share it.
            self._at((time.monotonic() // period_s + 1) * period_s, tick)
            callback()

        self.post(tick)

    def when_short_of_descriptors(self, drop_idle: Callable[[], object]) -> None:
        """Has `make_room` call `drop_idle`, which must close the connections that can be remade later."""
        self._drop_idle.append(drop_idle)

    def make_room(self) -> None:
        """Drops idle connections if the process has few descriptors left. Call it on the loop."""
        if not resources.has_descriptors(_SPARE_DESCRIPTORS):
            for drop_idle in self._drop_idle:
                drop_idle()

    def attach(self, socket: "zmq.Socket[bytes]", receive: Callable[[list[bytes]], None]) -> "Channel":
        return Channel(self, socket, receive)

    def watch(self, descriptor: int, on_readable: Callable[[], None]) -> None:
        """Calls `on_readable` whenever the descriptor can be read. Call it on the loop."""
        self._epoll.register(descriptor, select.EPOLLIN)
        self._readers[descriptor] = on_readable

    def unwatch(self, descriptor: int) -> None:
        """Undoes `watch`. Call it on the loop."""
        self._epoll.unregister(descriptor)
        del self._readers[descriptor]

    def close(self, last: Callable[[], None]) -> None:
        """Runs what was posted, then `last`. Sockets that it leaves open lose their unsent messages."""

        def finish() -> None:
            self._running = False
            last()

        with self._lock:
            self._closed = True
            self._ready.append((finish, ()))
            os.eventfd_write(self._wakeup, 1)
        self._thread.join()
        self._timers.clear()
        self._drop_idle.clear()
        self._epoll.close()
        os.close(self._wakeup)
        self.context.destroy(linger=0)

    def _at(self, when: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (when, next(self._tiebreak), callback))

    def _run(self) -> None:
        ready, timers = self._ready, self._timers
        while self._running:
            sleep_s = max(timers[0][0] - time.monotonic(), 0) if timers else None
            for descriptor, _ in self._epoll.poll(sleep_s, _MESSAGES_PER_TURN):
                if on_readable := self._readers.get(descriptor):
                    ready.append((on_readable, ()))
            now = time.monotonic()
            while timers and timers[0][0] <= now:
                ready.append((heapq.heappop(timers)[2], ()))
            for _ in range(len(ready)):
                if self._running:
                    _call(*ready.popleft())
        ready.clear()


def _call(callback: Callable[..., object], args: tuple[Any, ...]) -> None:
    try:
        callback(*args)
    except Exception:
        log.exception("a callback failed on the control thread")


class Channel:
    """A ZeroMQ socket that delivers its messages on the loop. Use it only there."""

    def __init__(
        self, loop: Loop, socket: "zmq.Socket[bytes]", receive: Callable[[list[bytes]], None]
    ) -> None:
        self.socket = socket
        self._loop = loop
        self._receive = receive
        self._draining = False
        loop.watch(socket.fileno(), self.drain)
        loop.post(self.drain)

    def send(self, *frames: bytes) -> None:
        """Sends one message, or raises zmq.Again if the queue is full."""
        for frame in frames[:-1]:
            self.socket.send(frame, _EARLIER_FRAME)
        self.socket.send(frames[-1], _LAST_FRAME)
        # The descriptor signals only changes, and a send can swallow the signal.
        if not self._draining and self._has_message():
            self._loop.post(self.drain)

    def drain(self, at_most: int = _MESSAGES_PER_TURN) -> None:
        self._draining = True
        try:
            for _ in range(at_most):
                if not self._has_message():
                    return
                self._receive(self.socket.recv_multipart())
            self._loop.post(self.drain)
        finally:
            self._draining = False

    def close(self, linger_ms: int = 0) -> None:
        self._loop.unwatch(self.socket.fileno())
        self.socket.close(linger_ms)

    def _has_message(self) -> bool:
        return not self.socket.closed and bool(int(self.socket.get(_EVENTS)) & _POLLIN)
