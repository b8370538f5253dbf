"""The body of a completion request."""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from ascend_kv.proxy.replies import BAD_JSON, ReplyError

T = TypeVar("T")

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')
_ITEMS = msgspec.json.Decoder(list[Raw])
_NULL, _EMPTY_LIST = Raw(b"null"), Raw(b"[]")
_PROMPT_KEYS = "prompt_embeds", "prompt"
_MAX_PROMPTS = 1 << 16
_LIMITS = "max_completion_tokens", "max_tokens"
_PROMPT_SCORES = "prompt_logprobs", "prompt_logprob_token_ids"
_DEFAULT_COMPLETION_TOKENS = 16
_TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


class Body:
    """A request's JSON object. Its fields stay unparsed, so a long prompt is only ever copied."""

    def __init__(self, fields: dict[str, Raw], *, is_chat: bool) -> None:
        self._fields = fields
        self.is_chat = is_chat

    @classmethod
    def parse(cls, data: bytes, *, is_chat: bool) -> "Body":
        try:
            fields = _FIELDS.decode(data)
        except BAD_JSON as error:
            raise ReplyError.from_message(400, f"the body is not a JSON object: {error}") from None
        fields.pop("kv_transfer_params", None)  # a client must not choose where D pulls from
        return cls(fields, is_chat=is_chat)

    def raw(self, key: str) -> bytes:
        return bytes(self._fields.get(key, b""))

    def get(self, key: str, kind: type[T]) -> T | None:
        """Decodes a field. Returns None if it is missing or of another type, which the engine will report."""
        if key not in self._fields:
            return None
        try:
            return msgspec.json.decode(self._fields[key], type=kind, strict=False)
        except BAD_JSON:
            return None

    def edited(self, *without: str, **values: Any) -> "Body":
        kept = {key: value for key, value in self._fields.items() if key not in without}
        changed = {key: Raw(msgspec.json.encode(value)) for key, value in values.items()}
        return Body(kept | changed, is_chat=self.is_chat)

    @property
    def samples(self) -> int:
        """The number of choices for each prompt."""
        return max(self.get("n", int) or 1, 1)

    @property
    def lists_prompts(self) -> bool:
        """Whether it is a completion of several prompts, or of a list of one."""
        given = [self._fields[key] for key in _PROMPT_KEYS if self._fields.get(key, _NULL) != _NULL]
        return not self.is_chat and (len(given) > 1 or any(map(_is_list, given)))

    def split(self) -> list[tuple[str, Raw]]:
        """Each prompt with its key, in the order in which vLLM numbers them."""
        prompts = [
            (key, prompt)
            for key in _PROMPT_KEYS
            if (given := self._fields.get(key, _NULL)) not in (_NULL, _EMPTY_LIST)
            for prompt in (_ITEMS.decode(given) if _is_list(given) else [given])
        ]
        if not 0 < len(prompts) <= _MAX_PROMPTS or any(_is_list(prompt) for _, prompt in prompts):
            raise ReplyError.from_message(
                400, f"a list holds 1 to {_MAX_PROMPTS} prompts, and no list of prompts"
            )
        return prompts

    def with_only(self, prompt: tuple[str, Raw]) -> "Body":
        return Body(self.edited(*_PROMPT_KEYS)._fields | dict([prompt]), is_chat=False)

    @property
    def needs_prefill(self) -> bool:
        """Whether D must compute the prompt itself: for its log-probabilities, or for beam search."""
        if self.get("use_beam_search", bool):
            return True
        if any(self.raw(key) not in (b"", b"null") for key in _PROMPT_SCORES):
            return True
        # With `echo`, vLLM scores the prompt as it does the answer. In a chat it does so by default.
        scores = (self.raw("top_logprobs") or b"0") if self.is_chat else self.raw("logprobs")
        return bool(self.get("echo", bool)) and scores not in (b"", b"null")

    @property
    def limit(self) -> int | None:
        """The most tokens that each choice may have, or None if there is no limit."""
        if self.is_chat:
            return next(filter(None, (self.get(key, int) for key in _LIMITS)), None)
        return self.get("max_tokens", int) or _DEFAULT_COMPLETION_TOKENS

    def limited_to(self, tokens: int, at_least: int) -> "Body":
        limits = {key: tokens for key in _LIMITS if key == "max_tokens" or key in self._fields}
        return self.edited(**limits, min_tokens=at_least)

    def for_prefill(self) -> bytes:
        # Some connectors hand over only a request that ended at its limit, hence the minimum.
        short = self.limited_to(1, at_least=1).edited("stream_options", "return_token_ids", stream=False)
        return short._with_params(_TO_PREFILL)

    def for_decode(self, ticket: dict[str, Any]) -> bytes:
        return self._with_params(ticket)

    def _with_params(self, params: dict[str, Any]) -> bytes:
        params = params | (self.get("kv_transfer_params", dict) or {})  # the proxy's own, in a continuation
        return msgspec.json.encode(self._fields | {"kv_transfer_params": params} if params else self._fields)


def _is_list(prompt: Raw) -> bool:
    """Whether it is a list of prompts, and not one prompt's token ids."""
    return bool(_SEVERAL_PROMPTS.match(memoryview(prompt)))
