"""A streamed answer. Each event goes on as it comes, and unchanged unless the request has several legs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import ClientError, web

from ascend_kv.errors import PeerError
from ascend_kv.proxy import legs, metrics
from ascend_kv.proxy.answers import Answer, Upstream, require_bounded
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.legs import RECOMPUTED, Leg
from ascend_kv.proxy.replies import ClientLeftError, ReplyError, event_of

_LAST_WRITE_S = 5
_CANNOT_GO_ON = "the decode engine ran out of KV blocks, and this answer cannot be taken up where it stopped"


class Stream(Answer):
    def __init__(self, body: Body, request: web.BaseRequest) -> None:
        super().__init__(body)
        self._request = request
        self._asked_at = time.monotonic()
        self._response = web.StreamResponse()
        self._first_event = b""
        self._is_seamed = False  # the client has had events of an earlier leg or attempt
        self._has_finished = False

    async def relay(self, leg: Leg, upstream: Upstream, on_output: Callable[[], None]) -> None:
        if upstream.response.status != 200:
            await upstream.read_all()
        self._is_seamed, self._has_finished = self._response.prepared, False
        if not self._is_seamed:
            self._first_event = b""
        unfinished = b""
        while data := await self._read(upstream):
            # Half an event is of no use to the client, and an error event could not follow it.
            events, unfinished = _split(unfinished + data)
            require_bounded(unfinished)
            await self._pass_on(leg, events, upstream)
            if leg.has_output:
                on_output()
        if unfinished and (self._has_finished or unfinished.rstrip().endswith(b"[DONE]")):
            await self._pass_on(leg, [unfinished], upstream)
        if not self._has_finished:
            raise PeerError("its stream ended early")
        self.is_leg_complete = True
        self._count(leg)
        for index in leg.handed_back:
            if not (sequel := leg.sequel(index)):
                raise ReplyError.saying(503, _CANNOT_GO_ON)
            self._go_on(sequel, is_setback=not leg.has_written(index))

    async def end(self, error: ReplyError | None) -> web.StreamResponse:
        if error and not self._response.prepared:
            return error.as_response()
        if error:
            with suppress(asyncio.TimeoutError):  # the error may be that the client does not read
                await asyncio.wait_for(self._write(error.as_event()), _LAST_WRITE_S)
        return self._response

    async def _read(self, upstream: Upstream) -> bytes:
        try:
            return await upstream.read_some()
        except ClientError:
            if self.is_leg_complete:
                return b""
            raise

    async def _pass_on(self, leg: Leg, events: list[bytes], upstream: Upstream) -> None:
        shown = []
        try:
            for event in events:
                shown.append(self._edit(leg, event, upstream))
        except ReplyError:
            self.can_retry = not leg.has_output
            if leg.has_output:
                await self._send(b"".join(shown), upstream)
            raise
        if data := b"".join(shown):
            self.can_retry = self._is_seamed and not leg.has_output
            await self._send(data, upstream)

    async def _send(self, data: bytes, upstream: Upstream) -> None:
        if not self._response.prepared:
            metrics.first_byte_seconds.observe(time.monotonic() - self._asked_at)
            self._response.headers.update(upstream.headers)
        await self._write(data)

    async def _write(self, data: bytes) -> None:
        """Waits for a slow client, which leaves the rest of the output with D."""
        try:
            if not self._response.prepared:
                await self._response.prepare(self._request)
            await self._response.write(data)
        except ConnectionError:
            raise ClientLeftError from None

    def _edit(self, leg: Leg, event: bytes, upstream: Upstream) -> bytes:
        """What the client gets of one event."""
        payload = event.partition(b"data:")[2]
        if (output := legs.read(payload)) is None:
            if payload.strip() == b"[DONE]":
                self._has_finished = self.is_leg_complete = True
                return b"" if leg.handed_back or self.legs else event
            return self.censored(event)
        if output.error:  # as for a failed load of KV, which comes under status 200
            code = output.error.get("code") if isinstance(output.error, dict) else None
            raise ReplyError(
                200, event + b"data: [DONE]\n\n", upstream.headers, code if type(code) is int else 500
            )
        self._first_event = self._first_event or payload
        if self._is_seamed and not leg.starts_as_required(output):
            raise ReplyError.saying(503, _CANNOT_GO_ON)
        leg.note(output)
        needs_mending = self._is_seamed or bool(leg.handed_back)
        for choice in output.choices:
            if choice.finish_reason:
                self._has_finished = leg.body.has_one_choice
                needs_mending |= choice.stop_reason == RECOMPUTED
        if not needs_mending:
            return self.censored(event)
        if not output.choices and (leg.handed_back or self.legs):
            return b""  # the usage comes once, at the very end
        mended = self._mend(leg, payload)
        if self._is_seamed:
            _hide_seam(mended, msgspec.json.decode(self._first_event), leg.index)
        return event_of(mended)


def _split(data: bytes) -> tuple[list[bytes], bytes]:
    ending = b"\r\n\r\n" if b"\r" in data and b"\r\n\r\n" in data else b"\n\n"
    *events, rest = data.split(ending)
    return [event + ending for event in events], rest


def _hide_seam(event: dict[str, Any], first: dict[str, Any], index: int | None) -> None:
    event.update({key: first[key] for key in ("id", "created") if key in first})
    event.pop("prompt_token_ids", None)
    for choice in event.get("choices", ()):
        choice.pop("prompt_token_ids", None)
        (choice.get("delta") or {}).pop("role", None)
        if index is not None:
            choice["index"] = index
