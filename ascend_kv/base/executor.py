"""A thread pool with a queue for each key, so that a slow peer delays only its own work."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from ascend_kv.base.resources import capacity_errors, translated
from ascend_kv.errors import CapacityError, ClosedError

T = TypeVar("T")

_MAX_KEYS = 4096
_MAX_QUEUED = 1 << 16
_IDLE_S = 2.0


class _Task(NamedTuple):
    """Work, and the future of its outcome."""

    future: "Future[Any]"
    work: Callable[[], Any]
    head_start: Sequence[object]


class TaskQueue(Protocol):
    """What an executor uses of queue.SimpleQueue."""

    def put(self, task: Any, /) -> None: ...
    def get(self, *, timeout: float) -> Any: ...
    def get_nowait(self) -> Any: ...


@dataclass(slots=True)
class _Queue:
    """One key's waiting tasks, and its threads."""

    tasks: TaskQueue
    workers: int = 0
    unfinished: int = 0  # tasks that are waiting or running


class KeyedExecutor:
    """Runs up to `width` tasks at once for each key. Threads start on demand, and end when idle."""

    def __init__(
        self,
        name: str,
        width: int,
        new_queue: Callable[[], TaskQueue] = SimpleQueue,
        new_future: Callable[[], "Future[Any]"] = Future,
    ) -> None:
        self._name = name
        self._width = width
        self._new_queue = new_queue
        self._new_future = new_future
        self._lock = threading.Lock()
        self._queues: dict[Hashable, _Queue] = {}
        self._threads: list[threading.Thread] = []
        self._closed = False

    def submit(self, key: Hashable, work: Callable[[], T], head_start: Sequence[object] = ()) -> "Future[T]":
        """If a thread is free, the queue may carry out `head_start` before that thread needs the GIL."""
        future: Future[T] = self._new_future()
        with self._lock:
            if self._closed:
                raise ClosedError("this side has been closed")
            if key not in self._queues and len(self._queues) >= _MAX_KEYS:
                raise CapacityError(f"transfers with {_MAX_KEYS} peers are under way, which is the limit")
            queue = self._queues.get(key) or _Queue(self._new_queue())
            if queue.unfinished >= queue.workers + _MAX_QUEUED:
                raise CapacityError(f"{_MAX_QUEUED} transfers are queued for one peer, which is the limit")
            if queue.workers <= queue.unfinished < self._width:
                self._start_worker(key, queue)
            if head_start and queue.unfinished < self._width:
                future.set_running_or_notify_cancel()
            else:
                head_start = ()  # it can still be cancelled
            queue.unfinished += 1
            queue.tasks.put(_Task(future, work, head_start))
        return future

    def close(self) -> None:
        """Fails what is queued, and waits for what is running."""
        queued: list[_Task | None] = []
        with self._lock:
            self._closed = True
            for queue in self._queues.values():
                with suppress(Empty):
                    while True:
                        queued.append(queue.tasks.get_nowait())
                for _ in range(queue.workers):
                    queue.tasks.put(None)
        for task in filter(None, queued):
            if task.head_start or task.future.set_running_or_notify_cancel():
                task.future.set_exception(ClosedError("this side was closed before the transfer began"))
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
        try:
            task: _Task | None = queue.tasks.get(timeout=_IDLE_S)
        except Empty:
            with self._lock:
                if queue.unfinished >= queue.workers:  # a task has just come
                    return True
                queue.workers -= 1
                if not queue.workers:
                    del self._queues[key]
                return False
        if not task:
            return False
        if task.head_start or task.future.set_running_or_notify_cancel():
            settle(task.future, task.work)
        with self._lock:
            queue.unfinished -= 1
        return True


def settle(future: "Future[T]", function: Callable[[], T]) -> None:
    """Gives `future` the outcome of `function`, whatever it is."""
    try:
        result = function()
    except Exception as error:  # noqa: BLE001
        future.set_exception(translated(error))
    else:
        future.set_result(result)
