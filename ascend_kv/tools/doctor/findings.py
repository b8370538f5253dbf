"""The results of checks."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """One result of a check, with a remedy if it is a warning or a fault."""

    level: Literal["ok", "warning", "fault"]
    check: str
    message: str
    remedy: str | None = None
    host: str | None = None  # None if it concerns several


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding("warning", check, message, remedy)


def fault(check: str, message: str, remedy: str) -> Finding:
    return Finding("fault", check, message, remedy)
