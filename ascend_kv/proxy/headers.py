"""Which headers cross the proxy, and the ids by which a request is known on each side."""

import re
import secrets
from collections.abc import Mapping
from itertools import count

Headers = list[tuple[str, str]]

REQUEST_ID = "X-Request-Id"
_HOP_BY_HOP = (
    "connection keep-alive proxy-authenticate proxy-authorization te trailer transfer-encoding upgrade"
)
_SET_HERE = "content-length content-encoding x-request-id host expect accept-encoding date server"
_DROPPED = frozenset(f"{_HOP_BY_HOP} {_SET_HERE}".split())
_MAX_ID_LENGTH = 256
_MAX_ENGINE_ID_LENGTH = 64  # of the caller's part
# A V0 engine dials what follows "___prefill_addr_" in an id. Without these characters it cannot be spelt.
_UNSAFE = re.compile(r"[^A-Za-z0-9]")


def end_to_end(headers: Mapping[str, str]) -> Headers:
    """Picks the headers that the next hop gets, of a request or a response."""
    named = headers.get("Connection", "").lower().replace(",", " ").split()
    return [
        (name, value)
        for name, value in headers.items()
        if (lower := name.lower()) not in _DROPPED and lower not in named and value.isprintable()
    ]


def of_json_request(headers: Mapping[str, str]) -> Headers:
    """The headers for a body that the proxy has read as JSON, whatever type the client gave it."""
    kept = [each for each in end_to_end(headers) if each[0].lower() != "content-type"]
    return [*kept, ("Content-Type", "application/json")]


class RequestId:
    """A request's id for its caller, and for the engines in each attempt."""

    def __init__(self, given: str) -> None:
        given = given[:_MAX_ID_LENGTH] if given.isascii() and given.isprintable() else ""
        self._random = secrets.token_hex(12)  # two callers may give the same id
        self._attempts = count()
        self._label = f"{_UNSAFE.sub('-', given[:_MAX_ENGINE_ID_LENGTH])}-" if given else ""
        self.text = given or self._random

    def next_attempt(self) -> tuple[str, str]:
        """Gives the engines' id, and the 32 hex digits at its end, which no other attempt has."""
        unique = f"{self._random}{next(self._attempts):08x}"
        return self._label + unique, unique
