"""Continues a request that D stopped early.

A D that is short of blocks ends a request with the stop reason "recomputed", as if it were finished. The
request is then served in several segments, each with a prefill of its own.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ascend_kv.proxy.apis import CHAT, COMPLETIONS
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.replies import BAD_JSON

RECOMPUTED = "recomputed"
CANNOT_CONTINUE = (
    "the decode engine ran out of KV blocks, and this answer cannot be taken up where it stopped"
)
_MAX_TEXT_BYTES = 8 << 20
_NULL = Raw(b"null")
# A continuation would restart the grammar of these, so a constrained choice cannot be continued.
_CONSTRAINTS = "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"


class Delta(Struct):
    """The `delta` or `message` of a chat choice."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Raw] | None = None


class Choice(Struct):
    """One entry of an engine's `choices`."""

    index: int = 0
    text: str | None = None
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = _NULL


class Usage(Struct):
    """An engine's token counts."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Output(Struct):
    """The fields that the proxy reads from an event, or from a response that is not streamed."""

    choices: list[Choice] = []
    usage: Usage | None = None
    prompt_token_ids: Raw = _NULL
    stop_sequence: str | None = None  # where /v1/messages has its stop reason
    error: Any = None


_OUTPUT = msgspec.json.Decoder(Output)


def read(data: bytes) -> Output | None:
    try:
        return _OUTPUT.decode(data)
    except BAD_JSON:
        return None


@dataclass(slots=True)
class _Progress:
    """What D has generated so far for one choice."""

    text: bytearray = field(default_factory=bytearray)
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    events: int = 0  # that carried something, so at least a token each
    has_reasoned: bool = False
    is_unresumable: bool = False  # it is inside a tool call, or too long to keep


class Segment:
    """One prefill and decode of a request, and the output that D has sent for it so far."""

    def __init__(self, body: Body, index: int | None = None) -> None:
        self.body = body
        self.index = index  # of the client's choice that this continues; None in a first segment
        self.usage = Usage()
        self.has_output = False
        self.recomputed_choices: list[int] = []
        self.required_prompt: list[int] | None = None
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)
        self._prompt = _NULL  # its token ids, once D has told them
        self._prefilled: int | None = None
        self._uncounted_after: int | None = None  # see `note_prefill`

    @property
    def can_be_continued(self) -> bool:
        """Whether we know how to add an answer to this API's prompt. Otherwise it can only start anew."""
        return self.body.api in (CHAT, COMPLETIONS)

    @cached_property
    def may_be_recomputed(self) -> bool:
        """False if the client stops at that very word, which vLLM then reports in the same way."""
        return not self.body.stops_at(RECOMPUTED)

    @property
    def events(self) -> int:
        return sum(progress.events for progress in self._progress.values())

    def has_written(self, index: int) -> bool:
        return bool(self._progress[index].events)

    def starts_as_required(self, output: Output) -> bool:
        """Whether D's prompt is the token ids that this continuation needs.

        Reasoning can be put in a prompt only as token ids, which an older vLLM ignores.
        """
        if not self.required_prompt or (self._prompt != _NULL and output.prompt_token_ids == _NULL):
            return True
        return bool(msgspec.json.decode(output.prompt_token_ids) == self.required_prompt)

    def note_prefill(self, prompt_tokens: object) -> None:
        """Records P's count of the prompt's tokens, and corrects the token limit with it.

        If D did not count the previous segment's tokens, each event was taken for one, but it may carry
        several.
        """
        if not isinstance(prompt_tokens, int):
            return
        self._prefilled = prompt_tokens
        if self._uncounted_after and prompt_tokens > self._uncounted_after:
            self.body = _reduce_limits(self.body, prompt_tokens - self._uncounted_after)
            self._uncounted_after = None

    def note(self, output: Output) -> None:
        self.usage = output.usage or self.usage
        if output.prompt_token_ids != _NULL:
            self._prompt = output.prompt_token_ids.copy()
        for choice in output.choices:
            if choice.prompt_token_ids != _NULL:
                self._prompt = choice.prompt_token_ids.copy()
            if _advance(self._progress[choice.index], choice) or choice.finish_reason:
                self.has_output = True
            if (
                choice.stop_reason == RECOMPUTED
                and self.may_be_recomputed
                and not self._is_at_limit(choice.index)
            ):
                self.recomputed_choices.append(choice.index)

    def continuation(self, index: int) -> "Segment | None":
        """Builds the segment that continues a choice. Returns None if no engine could resume it."""
        progress, target = self._progress[index], index if self.index is None else self.index
        if not self.can_be_continued:
            return None if progress.events or self.body.samples > 1 else Segment(self.body, target)
        prompt_ids: list[int] | None = msgspec.json.decode(self._prompt)
        ids = prompt_ids + progress.tokens.tolist() if prompt_ids and self._has_tokens(index) else None
        needs_ids = progress.has_reasoned or self.required_prompt is not None
        if (
            progress.is_unresumable
            or (needs_ids and not ids)
            or (progress.events and _is_constrained(self.body))
        ):
            return None
        extend = _extend_chat if self.body.is_chat else _extend_completion
        if not (body := extend(self.body, progress.text.decode(), ids)):
            return None
        continuation = Segment(_reduce_limits(body.edited("n", "best_of"), self._produced(index)), target)
        continuation.required_prompt = ids if needs_ids else None
        if not (ids or self.usage.completion_tokens) and self._prefilled:
            continuation._uncounted_after = self._prefilled + progress.events
        return continuation

    def _has_tokens(self, index: int) -> bool:
        return len(self._progress[index].tokens) >= self._progress[index].events

    def _produced(self, index: int) -> int:
        counted = self.usage.completion_tokens if self.body.samples == 1 else None
        return len(self._progress[index].tokens) or counted or self._progress[index].events

    def _is_at_limit(self, index: int) -> bool:
        limit = self.body.limit
        return limit is not None and self._produced(index) >= limit


def _advance(progress: _Progress, choice: Choice) -> bool:
    """Adds a choice's output to its progress. Returns whether there was any."""
    text, reasoning, calls = choice.text, None, None
    if delta := choice.delta or choice.message:
        text, reasoning, calls = delta.content, delta.reasoning or delta.reasoning_content, delta.tool_calls
    if not (text or reasoning or calls or choice.token_ids):
        return False
    progress.events += 1
    if reasoning:
        progress.has_reasoned = True
    if calls or len(progress.text) + len(progress.tokens) > _MAX_TEXT_BYTES:
        progress.is_unresumable = True
        return True
    if text:
        progress.text += text.encode()
    if choice.token_ids:
        progress.tokens.extend(choice.token_ids)
    return True


def _is_constrained(body: Body) -> bool:
    return (
        any(map(body.has, _CONSTRAINTS))
        or (body.get("response_format", dict) or {}).get("type", "text") != "text"
        or bytes(body.raw("tool_choice")) not in (b"", b"null", b'"none"', b'"auto"')
        or body.get("include_reasoning", bool) is False  # so we have not seen all that it wrote
        or bool(body.get("echo", bool))
    )


def _extend_completion(body: Body, text: str, ids: list[int] | None) -> Body | None:
    if ids:
        return body.edited("truncate_prompt_tokens", prompt=ids)
    prompt = body.get("prompt", object)
    if isinstance(prompt, str):
        return body.edited(prompt=prompt + text)
    return body.edited(prompt=prompt) if prompt and not text else None


def _extend_chat(body: Body, text: str, ids: list[int] | None) -> Body | None:
    """Appends the output so far to a chat request, as token ids and as an open assistant message.

    An engine that accepts the ids ignores the messages, and any other uses the text.
    """
    body = body.edited("kv_transfer_params")
    if ids:
        body = body.edited("truncate_prompt_tokens", kv_transfer_params={"prompt_token_ids": ids})
    if not text:
        return body
    if not (messages := body.get("messages", list[dict[str, Any]])):
        return None
    if not body.get("continue_final_message", bool):
        messages.append({"role": "assistant", "content": ""})
    content = messages[-1].get("content") or ""
    part = {"type": "text", "text": text}
    messages[-1]["content"] = [*content, part] if isinstance(content, list) else f"{content}{text}"
    return body.edited(messages=messages, continue_final_message=True, add_generation_prompt=False)


def _reduce_limits(body: Body, tokens: int) -> Body:
    at_least = max((body.get("min_tokens", int) or 0) - tokens, 0)
    if (limit := body.limit) is None:
        return body.edited(min_tokens=at_least)
    return body.limited_to(max(limit - tokens, 1), at_least)
