"""Decoding that stops at a limit, and encoding that copies no large value.

All streams wait while one body is decoded, so a limit must not be checked only afterwards.
"""

from collections.abc import Mapping
from functools import cache
from itertools import count
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from ascend_kv.proxy.replies import ReplyError

_COPIED_BYTES = 64 << 10
_MAX_KEY_LENGTH = 128
_Impossible = Annotated[int, Meta(gt=0, lt=1)]


class _Key(str):
    """A type that msgspec does not know, so that it calls our hook for each key."""

    __slots__ = ()


def fields_of(data: bytes | bytearray | memoryview, max_keys: int) -> dict[str, Raw]:
    """Splits a JSON object into its fields."""
    numbers = count(1)

    def make_key(_: type, text: str) -> _Key:
        if next(numbers) > max_keys or len(text) > _MAX_KEY_LENGTH:
            limits = f"{max_keys} keys, of at most {_MAX_KEY_LENGTH} characters"
            raise ReplyError.from_message(400, f"the body's limit is {limits}")
        return _Key(text)

    fields = msgspec.json.decode(data, type=dict[_Key, Raw], dec_hook=make_key)
    return {str(key): value for key, value in fields.items()}


def is_longer(array: Raw, length: int) -> bool:
    """Whether a JSON array has more than `length` items."""
    try:
        if len(array) > length:
            _failing_at(length).decode(array)
    except msgspec.ValidationError as error:
        return f"$[{length}]" in str(error)
    return False


def pieces_of(fields: Mapping[str, Raw]) -> list[bytes | memoryview]:
    """Encodes a JSON object. A large one's values stay views, so it is held once however often it is sent."""
    if sum(map(len, fields.values())) <= _COPIED_BYTES:
        return [msgspec.json.encode(fields)]
    pieces: list[bytes | memoryview] = []
    for key, value in fields.items():
        pieces += (b"," if pieces else b"{") + msgspec.json.encode(key) + b":", memoryview(value)
    return [*pieces, b"}"]


@cache
def _failing_at(index: int) -> "msgspec.json.Decoder[Any]":
    items: Any = (*[Raw] * index, _Impossible)
    return msgspec.json.Decoder(tuple[items])
