"""D's output on its way to the client, and the kind that comes in one piece."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from aiohttp import ClientResponse, web

from ascend_kv.errors import CapacityError, PeerError
from ascend_kv.proxy import legs, metrics
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.fleet import Call
from ascend_kv.proxy.legs import RECOMPUTED, Leg
from ascend_kv.proxy.replies import ReplyError

MAX_ANSWER_BYTES = 256 << 20  # of one event, or of an answer that is not streamed
_MAX_SETBACKS = 16
_RELAYED_HEADERS = "Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate", "X-Request-Id"
_TICKET_TOKEN = re.compile(r"[0-9a-f]{32}")
# Inside a JSON string the quotes would be escaped, so this finds only keys.
_TOKEN_IDS = re.compile(rb'(?<=[{,])(\s*"(?:prompt_)?token_ids":\s*)\[[\d,\s]*\]')


class Upstream(NamedTuple):
    """An engine's response, of which only the head has been read."""

    response: ClientResponse
    call: Call

    @property
    def headers(self) -> dict[str, str]:
        given = self.response.headers
        return {name: given[name] for name in _RELAYED_HEADERS if name in given}

    async def read_some(self) -> bytes:
        data = await self.response.content.readany()
        self.call.note_progress()
        return data

    async def read_all(self) -> bytes:
        """Raises the engine's own reply, unless its status is 200."""
        data = bytearray()
        while more := await self.read_some():
            data += more
            require_bounded(data)
        if self.response.status != 200:
            raise ReplyError(self.response.status, bytes(data), self.headers)
        if not data:
            raise PeerError("its answer is empty")
        return bytes(data)


class Answer(ABC):
    def __init__(self, body: Body) -> None:
        self.legs = [Leg(body)]  # still to be served
        self.can_retry = True
        self.is_leg_complete = False
        self._body = body
        self._hides_ids = False
        self._ticket_tokens: list[bytes] = []
        self._prompt_tokens: int | None = None
        self._earlier_tokens = 0
        self._setbacks = 0

    def begin(self, leg: Leg, ticket: Mapping[str, Any], *, may_be_handed_back: bool) -> Body:
        """What to ask of D. Only token ids let a later leg go on exactly, but they cost time."""
        self.is_leg_complete = False
        self._ticket_tokens = [
            v.encode() for v in ticket.values() if isinstance(v, str) and _TICKET_TOKEN.fullmatch(v)
        ]
        wants_ids = may_be_handed_back or leg.index is not None
        self._hides_ids = wants_ids and not any(
            self._body.get(key, bool) for key in ("return_token_ids", "echo")
        )
        return leg.body.edited(return_token_ids=True) if self._hides_ids else leg.body

    @abstractmethod
    async def relay(self, leg: Leg, upstream: Upstream, on_output: Callable[[], None]) -> None:
        """Adds to `legs` whatever D left unfinished."""

    @abstractmethod
    async def end(self, error: ReplyError | None) -> web.StreamResponse: ...

    def censored(self, data: bytes) -> bytes:
        """Without what we added to the request. vLLM quotes all of a request that it cannot read."""
        for token in self._ticket_tokens:
            data = data.replace(token, b"<hidden>")
        return _TOKEN_IDS.sub(rb"\1null", data) if self._hides_ids else data

    def _go_on(self, sequel: Leg, *, is_setback: bool) -> None:
        metrics.recomputed.inc()
        self._setbacks += is_setback
        if self._setbacks > _MAX_SETBACKS:
            self.can_retry = False
            raise ReplyError.saying(503, "the decode engines keep running out of KV blocks for this request")
        self.legs.append(sequel)

    def _count(self, leg: Leg) -> None:
        self._prompt_tokens = self._prompt_tokens or leg.usage.prompt_tokens
        self._earlier_tokens += leg.usage.completion_tokens or 0

    def _mend(self, leg: Leg, data: bytes) -> dict[str, Any]:
        """Takes the false end out of an event or an answer, and makes its usage the whole request's."""
        output: dict[str, Any] = msgspec.json.decode(self.censored(data))
        for choice in output.get("choices", ()):
            if choice.get("stop_reason") == RECOMPUTED:
                goes_on = choice.get("index", 0) in leg.handed_back
                choice.update(finish_reason=None if goes_on else "length", stop_reason=None)
        if usage := output.get("usage"):
            prompt = self._prompt_tokens or usage.get("prompt_tokens") or 0
            completion = self._earlier_tokens + (usage.get("completion_tokens") or 0)
            usage.update(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
            if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
                details["cached_tokens"] = min(details["cached_tokens"], prompt)
        return output


class Whole(Answer):
    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._data = b""
        self._headers: dict[str, str] = {}

    async def relay(self, leg: Leg, upstream: Upstream, on_output: Callable[[], None]) -> None:
        data = await upstream.read_all()
        self._headers = upstream.headers
        if leg.index is None and not _was_handed_back(data):
            self._data = self.censored(data)
        else:
            self._join(leg, data)
        self.is_leg_complete = True

    async def end(self, error: ReplyError | None) -> web.StreamResponse:
        return error.as_response() if error else web.Response(body=self._data, headers=self._headers)

    def _join(self, leg: Leg, data: bytes) -> None:
        if not ((output := legs.read(data)) and output.choices):
            raise PeerError("its answer has no choices")
        leg.note(output)
        answer = self._mend(leg, data)
        if leg.index is not None:
            _prepend(msgspec.json.decode(self._data), answer)
        self._data = msgspec.json.encode(answer)
        self._count(leg)
        if not leg.handed_back:
            return
        has_logprobs = self._body.raw("logprobs") not in (b"", b"null", b"false")
        sequel = leg.sequel(0) if self._body.has_one_choice and not has_logprobs else None
        if sequel and not sequel.required_prompt:
            self._go_on(sequel, is_setback=not leg.has_written(0))
        else:  # there is more to join than text, and the client has seen nothing yet: start anew
            self._prompt_tokens, self._earlier_tokens = None, 0
            self._go_on(Leg(self._body), is_setback=True)


def require_bounded(data: bytes | bytearray) -> None:
    if len(data) > MAX_ANSWER_BYTES:
        raise CapacityError(f"it sent more than {MAX_ANSWER_BYTES} bytes in one piece")


def _was_handed_back(data: bytes) -> bool:
    output = legs.read(data) if RECOMPUTED.encode() in data else None
    return bool(output and any(choice.stop_reason == RECOMPUTED for choice in output.choices))


def _prepend(earlier: dict[str, Any], answer: dict[str, Any]) -> None:
    before, choice = earlier["choices"][0], answer["choices"][0]
    for source, target in ((earlier, answer), (before, choice)):
        target.update({key: source[key] for key in ("id", "created", "prompt_token_ids") if key in source})
    for source, target in ((before, choice), (before.get("message") or {}, choice.get("message") or {})):
        for key in ("text", "content", "token_ids"):
            if source.get(key):
                target[key] = source[key] + target[key] if target.get(key) else source[key]
