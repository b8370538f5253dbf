"""Error responses, and helpers that encode JSON responses and events."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

BAD_JSON = msgspec.DecodeError, UnicodeError, RecursionError
_JSON = {"Content-Type": "application/json"}
_QUOTED_BYTES = 2000


class ClientLeftError(Exception):
    """The client closed its connection before the response was complete."""


class ReplyError(Exception):
    """An error response for the client, from an engine or from the proxy."""

    def __init__(self, status: int, body: bytes, headers: Mapping[str, str], code: int = 0) -> None:
        self.status, self.body, self.headers = status, body, headers
        self.code = code or status  # an error event has a code of its own, under status 200

    @classmethod
    def from_message(cls, status: int, message: str) -> "ReplyError":
        return cls(status, msgspec.json.encode(_error(status, message)), _JSON)

    def as_response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, headers=self.headers)

    def as_event(self) -> bytes:
        """Encodes the error as a server-sent event, for a stream whose status has already been sent."""
        if self.status == 200:
            return self.body
        with suppress(*BAD_JSON):
            if (document := msgspec.json.decode(self.body, type=dict)).get("error"):
                return event_of(document)
        return event_of(_error(self.status, self.body[:_QUOTED_BYTES].decode(errors="replace")))


def json_response(document: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(document), headers=_JSON)


def event_of(document: object) -> bytes:
    return b"data: " + msgspec.json.encode(document) + b"\n\n"


def _error(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
