"""The relay for a stream of named events, as `/v1/messages` and `/v1/responses` send."""

from collections.abc import Callable

from aiohttp import ClientError

from ascend_kv.errors import PeerError
from ascend_kv.proxy import events
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.relay import Relay
from ascend_kv.proxy.replies import ReplyError
from ascend_kv.proxy.segments import CANNOT_CONTINUE, Segment
from ascend_kv.proxy.streaming import EventStream
from ascend_kv.proxy.upstream import Upstream

_RECOMPUTED = b'"stop_sequence":"recomputed"'  # in a text, the quotes would be escaped
_FINAL_USAGE = b"message_delta"


class NamedEventRelay(Relay):
    """Forwards each event as it arrives.

    The opening events wait for the first output. They come before D has loaded its KV, and once the client
    has had them the request cannot be retried.
    """

    def __init__(self, body: Body, stream: EventStream) -> None:
        super().__init__(body)
        assert body.api.events
        self._opening, self._closing = body.api.events
        self._stream = stream
        self._held: list[bytes] = []

    async def forward(self, segment: Segment, upstream: Upstream, on_output: Callable[[], None]) -> None:
        if upstream.status != 200:
            await upstream.read_all()
        self._held, splitter = [], events.EventSplitter()
        while data := await self._read(upstream):
            shown: list[bytes] = []
            try:
                for event in splitter.feed(data):
                    shown += self._take(segment, self.redact(event), upstream)
            finally:
                if not self.can_retry:
                    on_output()
                if shown:
                    await self._stream.send_events(shown, upstream.headers)
            if self.segments:
                self.is_segment_complete = True
                return
        if self.can_retry:  # this is how a failed load ends a stream of /v1/responses
            raise ReplyError.from_message(500, "the decode instance's stream ended before any output")
        if not self.is_segment_complete:
            raise PeerError("its stream ended early")

    async def _read(self, upstream: Upstream) -> bytes:
        try:
            return await upstream.read_some()
        except ClientError:
            return b""

    def _take(self, segment: Segment, event: bytes, upstream: Upstream) -> list[bytes]:
        """Returns the events that the client gets now."""
        name = events.name_of(event)
        if self.segments or name is None:  # a comment keeps the connection alive
            return [] if self.segments else [event]
        if name == b"error":
            raise ReplyError(200, event, upstream.headers, 500)
        if name in self._opening:
            self._held.append(event)
            return []
        if name == _FINAL_USAGE and _RECOMPUTED in event and segment.may_be_recomputed:
            if not self.can_retry:
                raise ReplyError.from_message(503, CANNOT_CONTINUE)
            self._queue_continuation(Segment(self._body), is_restart=True)
            return []
        if name == _FINAL_USAGE or name in self._closing:
            event = events.with_payload(event, self.usage.corrected(events.payload_of(event)))
        self.can_retry, self.is_segment_complete = False, self.is_segment_complete or name in self._closing
        self.answer_tokens += 1
        shown, self._held = [*self._held, event], []
        return shown
