"""Objects that live in child processes, because `install` changes torch for a whole process."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import psutil

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "pytest", "msgspec"])


class ChildError(Exception):
    """An exception in the child. The message starts with its status, or else its class."""


class Child:
    """Builds `factory(*args)` in a new process. Calling a method here calls it there."""

    def __init__(self, factory: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, partial(factory, *args, **kwargs)))
        self._process.start()
        theirs.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            self.begin(method, *args, **kwargs)
            return self.result()

        return call

    def begin(self, method: str, *args: object, **kwargs: object) -> None:
        self._pipe.send((method, args, kwargs))

    def result(self) -> Any:
        succeeded, value = self._pipe.recv()
        if not succeeded:
            raise ChildError(value)
        return value

    def freeze(self) -> None:
        os.kill(self._process.pid, signal.SIGSTOP)
        while psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED:
            os.sched_yield()

    def thaw(self) -> None:
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, build: Callable[[], object]) -> None:
    def answer(call: Callable[[], object], *, send_value: bool = True) -> object:
        try:
            value = call()
        except BaseException as error:  # noqa: BLE001 - pytest's failures are not Exceptions
            kind = error.status_code.name if hasattr(error, "status_code") else type(error).__name__
            return pipe.send((False, f"{kind}: {error}\n{traceback.format_exc()}"))
        pipe.send((True, value if send_value else None))
        return value

    target = answer(build, send_value=False)
    while True:
        method, args, kwargs = pipe.recv()
        answer(partial(getattr(target, method), *args, **kwargs))
