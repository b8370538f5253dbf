"""Worker threads in separate lanes, so that a slow peer delays only its own work."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ascend_kv.errors import CapacityError, ClosedError

T = TypeVar("T")

_MAX_LANES = 4096
_MAX_QUEUED = 1 << 16
_IDLE_S = 2.0


@dataclass(slots=True)
class _Lane:
    work_arrived: threading.Condition
    queue: deque[tuple["Future[Any]", Callable[[], Any]]] = field(default_factory=deque)
    workers: int = 0
    idle: int = 0


class KeyedExecutor:
    """Threads start on demand, up to `width` a lane, and end when idle."""

    def __init__(self, name: str, width: int) -> None:
        self._name = name
        self._width = width
        self._lock = threading.Lock()
        self._lanes: dict[Hashable, _Lane] = {}
        self._threads: list[threading.Thread] = []
        self._closed = False

    def submit(self, key: Hashable, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise ClosedError("this side has been closed")
            if key not in self._lanes and len(self._lanes) >= _MAX_LANES:
                raise CapacityError(f"transfers with {_MAX_LANES} peers are under way, which is the limit")
            lane = self._lanes.get(key) or _Lane(threading.Condition(self._lock))
            if len(lane.queue) >= _MAX_QUEUED:
                raise CapacityError(f"{_MAX_QUEUED} transfers are queued for one peer, which is the limit")
            if len(lane.queue) >= lane.idle and lane.workers < self._width:
                self._start_worker(key, lane)
            lane.queue.append((future, work))
            lane.work_arrived.notify()
        return future

    def close(self) -> None:
        """Fails what is queued, and waits for what is running."""
        with self._lock:
            self._closed = True
            queued = [future for lane in self._lanes.values() for future, _ in lane.queue]
            for lane in self._lanes.values():
                lane.queue.clear()
                lane.work_arrived.notify_all()
        for future in queued:
            if future.set_running_or_notify_cancel():
                future.set_exception(ClosedError("this side was closed before the transfer began"))
        for thread in self._threads:
            if thread is not threading.current_thread():  # a future's callback may be the closer
                thread.join()

    def _start_worker(self, key: Hashable, lane: _Lane) -> None:
        thread = threading.Thread(target=self._work, args=(key, lane), name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise CapacityError(
                f"cannot start a thread ({error}); is the limit on processes too low?"
            ) from None
        self._lanes[key] = lane
        lane.workers += 1
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _work(self, key: Hashable, lane: _Lane) -> None:
        while self._run_next(key, lane):
            pass

    def _run_next(self, key: Hashable, lane: _Lane) -> bool:
        with self._lock:
            lane.idle += 1
            lane.work_arrived.wait_for(lambda: lane.queue or self._closed, _IDLE_S)
            lane.idle -= 1
            if not lane.queue:
                lane.workers -= 1
                if not lane.workers:
                    del self._lanes[key]
                return False
            future, work = lane.queue.popleft()
        if future.set_running_or_notify_cancel():
            settle(future, work)
        return True


def settle(future: "Future[T]", function: Callable[[], T]) -> None:
    """Gives `future` the outcome of `function`, whatever it is."""
    try:
        result = function()
    except Exception as error:  # noqa: BLE001
        future.set_exception(error)
    else:
        future.set_result(result)
