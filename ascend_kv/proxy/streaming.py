"""Forwards a streamed response to the client."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import msgspec
from aiohttp import ClientError, web

from ascend_kv.errors import PeerError
from ascend_kv.proxy import metrics, segments
from ascend_kv.proxy.apis import Api
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.events import EventSplitter, payload_of, with_payload
from ascend_kv.proxy.headers import Headers
from ascend_kv.proxy.relay import Relay
from ascend_kv.proxy.replies import ClientLeftError, ReplyError, event_of
from ascend_kv.proxy.request_log import RequestLog
from ascend_kv.proxy.segments import CANNOT_CONTINUE, RECOMPUTED, Segment
from ascend_kv.proxy.upstream import Upstream

DONE = b"data: [DONE]\n\n"

_LAST_WRITE_S = 5


class EventStream(Protocol):
    """Where a StreamRelay's events go."""

    @property
    def has_begun(self) -> bool: ...

    async def send_events(self, events: list[bytes], headers: Headers) -> None: ...


class ClientStream:
    """The EventStream that is the client's response."""

    def __init__(self, request: web.BaseRequest, api: Api, record: RequestLog) -> None:
        self._request = request
        self._api = api
        self._record = record
        self._response = web.StreamResponse()
        self._lock = asyncio.Lock()  # the prompts of a list share one stream

    @property
    def has_begun(self) -> bool:
        return self._response.prepared

    async def send_events(self, events: list[bytes], headers: Headers) -> None:
        """Waiting for a slow client applies backpressure to D. The first call's `headers` are sent."""
        try:
            async with self._lock:
                if not self._response.prepared:
                    metrics.first_byte_seconds.observe(time.monotonic() - self._record.began_at)
                    self._response.headers.extend([*headers, *self._record.headers])
                    await self._response.prepare(self._request)
                await self._response.write(b"".join(events))
        except ConnectionError:
            raise ClientLeftError from None

    async def end(self, error: ReplyError | None) -> web.StreamResponse:
        if error and not self.has_begun:
            return error.as_response()
        if error:
            with suppress(asyncio.TimeoutError):  # the error may be that the client does not read
                await asyncio.wait_for(
                    self.send_events([error.as_event(is_named=bool(self._api.events))], []), _LAST_WRITE_S
                )
        return self._response


class StreamRelay(Relay):
    """The relay for server-sent events.

    It forwards each event as it arrives, and rewrites events only where a request has several segments or
    attempts.
    """

    def __init__(self, body: Body, stream: EventStream) -> None:
        super().__init__(body)
        self._stream = stream
        self._first_event = b""
        self._is_resumed = False  # the client has had events of an earlier segment or attempt
        self._has_finished = False

    async def forward(self, segment: Segment, upstream: Upstream, on_output: Callable[[], None]) -> None:
        if upstream.status != 200:
            await upstream.read_all()
        self._is_resumed, self._has_finished = self._stream.has_begun, False
        if not self._is_resumed:
            self._first_event = b""
        splitter = EventSplitter()
        while data := await self._read(upstream):
            await self._forward_events(segment, splitter.feed(data), upstream, on_output)
        unfinished = bytes(splitter.unfinished)
        if unfinished and (self._has_finished or unfinished.rstrip().endswith(b"[DONE]")):
            await self._forward_events(segment, [unfinished], upstream, on_output)
        if not self._has_finished:
            raise PeerError("its stream ended early")
        self.is_segment_complete, self.answer_tokens = True, segment.events
        on_output()
        self._count(segment)
        for index in segment.recomputed_choices:
            if not (continuation := segment.continuation(index)):
                raise ReplyError.from_message(503, CANNOT_CONTINUE)
            self._queue_continuation(continuation, is_restart=not segment.has_written(index))

    async def _read(self, upstream: Upstream) -> bytes:
        try:
            return await upstream.read_some()
        except ClientError:
            if self.is_segment_complete:
                return b""
            raise

    async def _forward_events(
        self, segment: Segment, events: list[bytes], upstream: Upstream, on_output: Callable[[], None]
    ) -> None:
        shown = []
        try:
            for event in events:
                shown.append(self._edit(segment, event, upstream))
        except ReplyError:
            self.can_retry = not segment.has_output
            if segment.has_output:
                on_output()
                await self._stream.send_events(shown, upstream.headers)
            raise
        if segment.has_output:
            on_output()
        if any(shown):
            self.can_retry = self._is_resumed and not segment.has_output
            await self._stream.send_events(shown, upstream.headers)

    def _edit(self, segment: Segment, event: bytes, upstream: Upstream) -> bytes:
        """Returns the event as the client should see it, or b"" to drop it."""
        payload = payload_of(event)
        if (output := segments.read(payload)) is None:
            if payload.strip() == b"[DONE]":
                self._has_finished = self.is_segment_complete = True
                return b"" if segment.recomputed_choices or self.segments else event
            return self.redact(event)
        if output.error:  # as for a failed load of KV, which comes under status 200
            code = output.error.get("code") if isinstance(output.error, dict) else None
            raise ReplyError(200, event + DONE, upstream.headers, code if type(code) is int else 500)
        self._first_event = self._first_event or self.redact(payload)
        if self._is_resumed and not segment.starts_as_required(output):
            raise ReplyError.from_message(503, CANNOT_CONTINUE)
        segment.note(output)
        needs_rewrite = self._is_resumed or bool(segment.recomputed_choices)
        for choice in output.choices:
            if choice.finish_reason:
                self._has_finished = segment.body.samples == 1
                needs_rewrite |= choice.stop_reason == RECOMPUTED
        if not needs_rewrite:
            is_final_usage = output.usage and not output.choices
            return self.redact(
                with_payload(event, self.usage.corrected(payload)) if is_final_usage else event
            )
        if not output.choices and (segment.recomputed_choices or self.segments):
            return b""  # the usage comes once, at the very end
        rewritten = self._rewrite(segment, payload)
        if self._is_resumed:
            _match_first_event(rewritten, msgspec.json.decode(self._first_event), segment.index)
        return event_of(rewritten)


def _match_first_event(event: dict[str, Any], first: dict[str, Any], index: int | None) -> None:
    """Edits a later segment's event so that it reads as part of the stream that `first` began."""
    event.update({key: first[key] for key in ("id", "request_id", "created") if key in first})
    event.pop("prompt_token_ids", None)
    for choice in event.get("choices", ()):
        choice.pop("prompt_token_ids", None)
        (choice.get("delta") or {}).pop("role", None)
        if index is not None:
            choice["index"] = index
