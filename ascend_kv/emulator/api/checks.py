"""Argument checks. As in the real library, a wrong type is a `TypeError` and a wrong range a `ValueError`."""

from typing import Any, Generic, TypeVar

T = TypeVar("T")

UINT16 = range(2**16)
UINT32 = range(2**32)
UINT64 = range(2**64)
INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)


def typed(name: str, value: T, *kinds: type, optional: bool = False) -> T:
    if not isinstance(value, kinds) and not (optional and value is None):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
    return value


def integer(name: str, value: int, bounds: range) -> int:
    if not bounds.start <= typed(name, value, int) < bounds.stop:
        raise ValueError(f"{name} must be from {bounds.start} to {bounds.stop - 1}, not {value}")
    return value


def sequence(name: str, values: Any, item_kind: type, kinds: tuple[type, ...] = (list, tuple)) -> None:
    for value in typed(name, values, *kinds):
        typed(f"each item of {name}", value, item_kind)


def unsigned_sequence(name: str, values: Any, kinds: tuple[type, ...] = (list, tuple)) -> None:
    sequence(name, values, int, kinds)
    if any(not 0 <= value < UINT64.stop for value in values):
        raise TypeError(f"{name} does not convert to unsigned 64-bit integers")


def string_dict(name: str, values: dict[str, str]) -> None:
    for key, value in typed(name, values, dict).items():
        typed(f"each key of {name}", key, str)
        typed(f"{name}[{key!r}]", value, str)


class ReadOnly(Generic[T]):
    """A property that returns the attribute of the same name with a leading underscore."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value: T = self if instance is None else getattr(instance, f"_{self._name}")  # type: ignore[assignment]
        return value

    def __set__(self, instance: object, value: T) -> None:
        raise AttributeError(f"{self._name} is read-only")
