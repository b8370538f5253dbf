"""A thread pool with a queue for each key, so that a slow peer delays only its own work."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ascend_kv.base.resources import capacity_errors, translated
from ascend_kv.errors import CapacityError, ClosedError

T = TypeVar("T")

_MAX_KEYS = 4096
_MAX_QUEUED = 1 << 16
_IDLE_S = 2.0


@dataclass(slots=True)
class _Queue:
    """One key's waiting tasks, and its threads."""

    work_arrived: threading.Condition
    tasks: deque[tuple["Future[Any]", Callable[[], Any]]] = field(default_factory=deque)
    workers: int = 0
    idle: int = 0


class KeyedExecutor:
    """Runs up to `width` tasks at once for each key. Threads start on demand, and end when idle."""

    def __init__(self, name: str, width: int) -> None:
        self._name = name
        self._width = width
        self._lock = threading.Lock()
        self._queues: dict[Hashable, _Queue] = {}
        self._threads: list[threading.Thread] = []
        self._closed = False

    def submit(self, key: Hashable, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise ClosedError("this side has been closed")
            if key not in self._queues and len(self._queues) >= _MAX_KEYS:
                raise CapacityError(f"transfers with {_MAX_KEYS} peers are under way, which is the limit")
            queue = self._queues.get(key) or _Queue(threading.Condition(self._lock))
            if len(queue.tasks) >= _MAX_QUEUED:
                raise CapacityError(f"{_MAX_QUEUED} transfers are queued for one peer, which is the limit")
            if len(queue.tasks) >= queue.idle and queue.workers < self._width:
                self._start_worker(key, queue)
            queue.tasks.append((future, work))
            queue.work_arrived.notify()
        return future

    def close(self) -> None:
        """Fails what is queued, and waits for what is running."""
        with self._lock:
            self._closed = True
            queued = [future for queue in self._queues.values() for future, _ in queue.tasks]
            for queue in self._queues.values():
                queue.tasks.clear()
                queue.work_arrived.notify_all()
        for future in queued:
            if future.set_running_or_notify_cancel():
                future.set_exception(ClosedError("this side was closed before the transfer began"))
        for thread in self._threads:
            if thread is not threading.current_thread():  # a future's callback may be the closer
                thread.join()

    def _start_worker(self, key: Hashable, queue: _Queue) -> None:
        thread = threading.Thread(target=self._work, args=(key, queue), name=self._name, daemon=True)
        with capacity_errors():
            thread.start()
        self._queues[key] = queue
        queue.workers += 1
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _work(self, key: Hashable, queue: _Queue) -> None:
        while self._run_next(key, queue):
            pass

    def _run_next(self, key: Hashable, queue: _Queue) -> bool:
        with self._lock:
            queue.idle += 1
            queue.work_arrived.wait_for(lambda: queue.tasks or self._closed, _IDLE_S)
            queue.idle -= 1
            if not queue.tasks:
                queue.workers -= 1
                if not queue.workers:
                    del self._queues[key]
                return False
            future, work = queue.tasks.popleft()
        if future.set_running_or_notify_cancel():
            settle(future, work)
        return True


def settle(future: "Future[T]", function: Callable[[], T]) -> None:
    """Gives `future` the outcome of `function`, whatever it is."""
    try:
        result = function()
    except Exception as error:  # noqa: BLE001
        future.set_exception(translated(error))
    else:
        future.set_result(result)
