"""Runs an object in a child process, for the commands that need a separate producer and consumer."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from ascend_kv.errors import DeadlineError, PeerError

_CLOSE_S = 15


class Child:
    """A proxy for `factory(*args)` in a new process. `child.method(...)` calls it there and waits."""

    def __init__(
        self,
        factory: Callable[..., object],
        *args: object,
        env: Mapping[str, str] | None = None,
        timeout_s: float = 600,
    ) -> None:
        # Children fork from one server that has imported torch, which saves seconds on each.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["ascend_kv.core.node"])
        child_calls, self._calls = context.Pipe(duplex=False)
        self._replies, child_replies = context.Pipe(duplex=False)
        self._timeout_s = timeout_s
        self._pending = 1  # the constructor replies too
        self._process = context.Process(
            target=_serve,
            args=(partial(factory, *args), {**os.environ, **(env or {})}, child_calls, child_replies),
            daemon=True,
        )
        with child_calls, child_replies:
            self._process.start()
        self.pid = self._process.pid or 0

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            self.begin(method, *args, **kwargs)
            return self.finish()

        return call

    def begin(self, method: str, *args: object, **kwargs: object) -> None:
        """Starts a call without waiting for it."""
        with suppress(BrokenPipeError):  # `finish` reports that the child has ended
            self._calls.send((method, args, kwargs))
        self._pending += 1

    def finish(self) -> Any:
        """Waits for the constructor and all pending calls. Returns the last result, or raises an error."""
        result = None
        while self._pending:
            if not self._replies.poll(self._timeout_s):
                raise self._timeout_error()
            try:
                result, error, trace = self._replies.recv()
            except EOFError:
                self._process.join(_CLOSE_S)
                raise PeerError(f"process {self.pid} ended with status {self._process.exitcode}") from None
            self._pending -= 1
            if error:
                raise error from ChildProcessError(trace)
        return result

    @staticmethod
    def finish_all(children: Sequence["Child"]) -> list[Any]:
        """Calls `finish` on each child as it replies, and returns the results in the children's order.

        Use it for children that wait for each other, so that one's error is not hidden by another's timeout.
        """
        results: dict[int, Any] = {}
        while busy := {child._replies: child for child in children if child.pid not in results}:
            late = next(iter(busy.values()))
            if not (answered := wait(list(busy), late._timeout_s)):
                raise late._timeout_error()
            results |= {child.pid: child.finish() for pipe, child in busy.items() if pipe in answered}
        return [results[child.pid] for child in children]

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        """Lets an idle child close its object and exit, and kills a busy one."""
        self._calls.close()
        self._process.join(0 if self._pending else _CLOSE_S)
        self.kill()
        self._replies.close()

    def _timeout_error(self) -> DeadlineError:
        return DeadlineError(f"process {self.pid} did not answer in {self._timeout_s:g} s")


def _serve(build: Callable[[], Any], env: Mapping[str, str], calls: Connection, replies: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent stops its children
    os.dup2(2, 1)  # CANN and others log to stdout, which would corrupt the parent's report
    os.environ.clear()
    os.environ.update(env)
    threading.Thread(target=_end_if_orphaned, name="ascend_kv-orphan", daemon=True).start()
    built: list[Any] = []

    def answer(function: Callable[[], object]) -> None:
        try:
            replies.send((function(), None, ""))
        except Exception as error:  # noqa: BLE001
            replies.send((None, error, traceback.format_exc()))

    answer(lambda: built.append(build()))
    for instance in built:
        with suppress(EOFError, BrokenPipeError):
            while True:
                method, args, kwargs = calls.recv()
                answer(partial(getattr(instance, method), *args, **kwargs))
        if hasattr(instance, "close"):
            instance.close()


def _end_if_orphaned() -> None:
    """Exits this process after its parent dies, or a busy child would keep its caches and its NPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        time.sleep(_CLOSE_S)
        os._exit(1)
