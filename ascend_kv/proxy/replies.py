"""Error responses, and helpers that encode JSON responses and events."""

from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from ascend_kv.proxy.headers import Headers

BAD_JSON = msgspec.DecodeError, UnicodeError, RecursionError
_JSON = [("Content-Type", "application/json")]
_RETRY_AFTER = ("Retry-After", "1")
_QUOTED_BYTES = 2000


class ClientLeftError(Exception):
    """The client closed its connection before the response was complete."""


class ReplyError(Exception):
    """An error response for the client, from an engine or from the proxy."""

    def __init__(self, status: int, body: bytes, headers: Headers, code: int = 0) -> None:
        self.status, self.body, self.headers = status, body, headers
        self.code = code or status  # an error event has a code of its own, under status 200

    @classmethod
    def from_message(cls, status: int, message: str) -> "ReplyError":
        return cls(status, msgspec.json.encode(_error(status, message)), _JSON)

    def as_response(self) -> web.Response:
        response = web.Response(status=self.status, body=self.body, headers=self.headers)
        if self.status in (429, 503):
            response.headers.setdefault(*_RETRY_AFTER)
        return response

    def as_event(self, *, is_named: bool) -> bytes:
        """Encodes the error as a server-sent event, for a stream whose status has already been sent."""
        if self.status == 200:
            return self.body
        document = _error(self.status, self.body[:_QUOTED_BYTES].decode(errors="replace"))
        with suppress(*BAD_JSON):
            if (given := msgspec.json.decode(self.body, type=dict)).get("error"):
                document = given
        return b"event: error\n" + event_of(document | {"type": "error"}) if is_named else event_of(document)


def json_response(document: object, headers: Headers = _JSON) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), headers=headers)


def event_of(document: object) -> bytes:
    return b"data: " + msgspec.json.encode(document) + b"\n\n"


def _error(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
