"""What a check has to say."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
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
