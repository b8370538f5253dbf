# ruff: noqa: N818
"""Status codes and exceptions, and the guard against calls during or after `finalize`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from .. import cann
from ..errors import StatusError, forbid
from .checks import ReadOnly
from .enums import ReleaseEnum


def _status_enum(base: Any) -> Any:
    return base("LLMStatusCode", {f"LLM_{name}": value for name, value in cann.STATUS_VALUES.items()})


def _exception_class(codes: Any) -> Any:
    class LLMException(RuntimeError):
        """The exception that a failed call raises, with its status code."""

        status_code = ReadOnly[Enum]()

        def __init__(self, *args: object, status_code: Enum = codes.LLM_SUCCESS) -> None:
            super().__init__(*args)
            self._status_code = status_code

    LLMException.__qualname__ = LLMException.__name__
    return LLMException


LLMStatusCode = _status_enum(ReleaseEnum)
LLMException = _exception_class(LLMStatusCode)

# From 9.1 v1 has its own classes: `except LLMException` misses its errors, and codes compare unequal.
V1StatusCode = _status_enum(Enum) if cann.release.has_separate_v1_types else LLMStatusCode
V1Exception = _exception_class(V1StatusCode) if cann.release.has_separate_v1_types else LLMException


class Status:
    """A status code with `is_ok`, as the real library exports it."""

    status_code = ReadOnly[Enum]()

    def __init__(self, status: Enum) -> None:
        self._status_code = status

    def is_ok(self) -> bool:
        return bool(self._status_code == LLMStatusCode.LLM_SUCCESS)


def code(status: str) -> Enum:
    member: Enum = LLMStatusCode[f"LLM_{status}"]
    return member


@contextmanager
def reported(call_name: str, *, v1: bool = False) -> Iterator[None]:
    """Turn a `StatusError` into the exception that the real call would raise."""
    try:
        yield
    except StatusError as error:
        exception, codes = (V1Exception, V1StatusCode) if v1 else (LLMException, LLMStatusCode)
        name = f"LLM_{error.status}"
        raise exception(f"{call_name} failed with {name}: {error}", status_code=codes[name]) from None


class Gate:
    """Tracks the calls in progress, to reject a call after `finalize` and a `finalize` during a call."""

    def __init__(self) -> None:
        self.is_open = True
        self._lock = threading.Lock()
        self._calls: list[str] = []

    @contextmanager
    def call(self, name: str, *, v1: bool = False) -> Iterator[None]:
        with self._lock:
            forbid(not self.is_open, f"{name} was called after finalize")
            self._calls.append(name)
        try:
            with reported(name, v1=v1):
                yield
        finally:
            with self._lock:
                self._calls.remove(name)

    def close(self) -> None:
        with self._lock:
            forbid(self._calls, f"finalize was called while {', '.join(self._calls)} was running")
            self.is_open = False
