"""Forwards D's output to the client: the base class, and the relay for responses that are not streamed."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from aiohttp import web

from ascend_kv.errors import PeerError
from ascend_kv.proxy import metrics, segments
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.headers import Headers
from ascend_kv.proxy.replies import ReplyError
from ascend_kv.proxy.segments import RECOMPUTED, Segment
from ascend_kv.proxy.upstream import Upstream
from ascend_kv.proxy.usage import PrefillUsage

_MAX_RESTARTS = 16
_BYTES_PER_TOKEN = 4
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens":\s*(\d{1,9})')
_OBJECT = re.compile(rb"\s{0,64}\{")
_TICKET_TOKEN = re.compile(r"[0-9a-f]{32}")
# Inside a JSON string the quotes would be escaped, so this finds only keys.
_TOKEN_IDS = re.compile(rb'(?<=[{,])(\s*"(?:prompt_)?token_ids":\s*)\[[\d,\s]*\]')


class Relay(ABC):
    """Builds the client's one response from D's output for each segment of a request."""

    def __init__(self, body: Body) -> None:
        self.segments = [Segment(body)]  # still to be served
        self.can_retry = True
        self.is_segment_complete = False
        self.usage = PrefillUsage(body.api)
        self.answer_tokens = 0  # of this segment; an estimate, for routing
        self._body = body
        self._addresses = b""
        self._hides_ids = False
        self._ticket_tokens: list[bytes] = []
        self._prompt_tokens: int | None = None
        self._earlier_tokens = 0
        self._restarts = 0

    @property
    def is_complete(self) -> bool:
        return self.is_segment_complete and not self.segments

    @property
    def answer_size(self) -> int:
        return self.answer_tokens * _BYTES_PER_TOKEN

    def hide(self, addresses: str) -> None:
        """Names the part of the engines' request id that the client must not see."""
        self._addresses = addresses.encode()

    def begin(self, segment: Segment, ticket: Mapping[str, Any], *, may_recompute: bool) -> Body:
        """Starts an attempt, and returns the body to send to D.

        It asks for token ids only if a continuation is likely, because they make one exact but cost time.
        """
        self.is_segment_complete, self.answer_tokens = False, 0
        self._ticket_tokens = [
            v.encode() for v in ticket.values() if isinstance(v, str) and _TICKET_TOKEN.fullmatch(v)
        ]
        wants_ids = segment.can_be_continued and (may_recompute or segment.index is not None)
        self._hides_ids = wants_ids and not any(
            self._body.get(key, bool) for key in ("return_token_ids", "echo")
        )
        return segment.body.edited(return_token_ids=True) if self._hides_ids else segment.body

    @abstractmethod
    async def forward(self, segment: Segment, upstream: Upstream, on_output: Callable[[], None]) -> None:
        """Reads D's response to one segment, and queues a continuation for each unfinished choice."""

    def redact(self, data: bytes) -> bytes:
        """Hides the addresses, the ticket and the token ids that the proxy added to the request.

        vLLM's error quotes the whole of a request that it cannot parse.
        """
        if self._addresses:
            data = data.replace(self._addresses, b"")
        for token in self._ticket_tokens:
            data = data.replace(token, b"<hidden>")
        return _TOKEN_IDS.sub(rb"\1null", data) if self._hides_ids else data

    def _queue_continuation(self, continuation: Segment, *, is_restart: bool) -> None:
        metrics.recomputed.inc()
        self.usage.is_final = True
        self._restarts += is_restart
        if self._restarts > _MAX_RESTARTS:
            self.can_retry = False
            raise ReplyError.from_message(
                503, "the decode engines keep running out of KV blocks for this request"
            )
        self.segments.append(continuation)

    def _count(self, segment: Segment) -> None:
        self._prompt_tokens = self._prompt_tokens or segment.usage.prompt_tokens
        self._earlier_tokens += segment.usage.completion_tokens or 0

    def _rewrite(self, segment: Segment, data: bytes) -> dict[str, Any]:
        """Decodes an event or response, removes its "recomputed" stop and adds earlier segments' usage."""
        output: dict[str, Any] = msgspec.json.decode(self.usage.corrected(self.redact(data)))
        for choice in output.get("choices", ()):
            if choice.get("stop_reason") == RECOMPUTED and segment.may_be_recomputed:
                goes_on = choice.get("index", 0) in segment.recomputed_choices
                choice.update(finish_reason=None if goes_on else "length", stop_reason=None)
        if usage := output.get("usage"):
            prompt = self._prompt_tokens or usage.get("prompt_tokens") or 0
            completion = self._earlier_tokens + (usage.get("completion_tokens") or 0)
            usage.update(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
            if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
                details["cached_tokens"] = min(details["cached_tokens"], prompt)
        return output


class BufferedRelay(Relay):
    """The relay for a request that is not streamed. It joins the segments into one JSON body."""

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self.data = b""
        self.headers: Headers = []

    async def forward(self, segment: Segment, upstream: Upstream, on_output: Callable[[], None]) -> None:
        data = await upstream.read_all()
        if not _OBJECT.match(data):
            raise PeerError("its answer is not a JSON object")
        self.headers = upstream.headers
        on_output()
        if counted := _OUTPUT_TOKENS.search(data, max(data.rfind(b'"usage"'), 0)):
            self.answer_tokens = int(counted[1])
        if segment.index is None and not (segment.may_be_recomputed and _was_recomputed(data)):
            self.data = self.usage.corrected(self.redact(data))
        elif segment.can_be_continued:
            self._join(segment, data)
        else:
            self._queue_continuation(Segment(self._body), is_restart=True)
        self.is_segment_complete = True

    async def end(self, error: ReplyError | None) -> web.StreamResponse:
        return error.as_response() if error else web.Response(body=self.data, headers=self.headers)

    def _join(self, segment: Segment, data: bytes) -> None:
        if not ((output := segments.read(data)) and output.choices):
            raise PeerError("its answer has no choices")
        segment.note(output)
        answer = self._rewrite(segment, data)
        if segment.index is not None:
            _prepend(msgspec.json.decode(self.data), answer)
        self.data = msgspec.json.encode(answer)
        self._count(segment)
        if not segment.recomputed_choices:
            return
        has_logprobs = self._body.has("logprobs") and bytes(self._body.raw("logprobs")) != b"false"
        continuation = segment.continuation(0) if self._body.samples == 1 and not has_logprobs else None
        if continuation and not continuation.required_prompt:
            self._queue_continuation(continuation, is_restart=not segment.has_written(0))
        else:  # the segments cannot be joined as text; the client has seen nothing yet, so start again
            self._prompt_tokens, self._earlier_tokens = None, 0
            self._queue_continuation(Segment(self._body), is_restart=True)


def _was_recomputed(data: bytes) -> bool:
    output = segments.read(data) if RECOMPUTED.encode() in data else None
    return bool(output and RECOMPUTED in (output.stop_sequence, *(c.stop_reason for c in output.choices)))


def _prepend(earlier: dict[str, Any], answer: dict[str, Any]) -> None:
    before, choice = earlier["choices"][0], answer["choices"][0]
    for source, target in ((earlier, answer), (before, choice)):
        target.update({key: source[key] for key in ("id", "created", "prompt_token_ids") if key in source})
    for source, target in ((before, choice), (before.get("message") or {}, choice.get("message") or {})):
        for key in ("text", "content", "token_ids"):
            if source.get(key):
                target[key] = source[key] + target[key] if target.get(key) else source[key]
