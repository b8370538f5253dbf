"""The JSON body of a request, which is kept once and never parsed further than needed."""

import re
from codecs import BOM_UTF8
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from ascend_kv.proxy import bounded_json
from ascend_kv.proxy.apis import CHAT, COMPLETIONS, Api
from ascend_kv.proxy.replies import BAD_JSON, ReplyError

T = TypeVar("T")

_MAX_KEYS = 1024
_MAX_DECODED_BYTES = 64 << 10  # of a setting, such as `stop`
_SEVERAL_PROMPTS = re.compile(rb'\[\s{0,4096}["\[]')
_NULL, _EMPTY_LIST = Raw(b"null"), Raw(b"[]")
_PROMPT_KEYS = "prompt_embeds", "prompt"
_MAX_PROMPTS = 1 << 16
_MAX_SAMPLING_BYTES = 4 << 20  # because they are copied
_PROMPT_SCORES = "prompt_logprobs", "prompt_logprob_token_ids"
_TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


class Body:
    """A request's JSON object. Its fields are views of the bytes that arrived."""

    def __init__(self, fields: dict[str, Raw], api: Api) -> None:
        self.fields = fields
        self.api = api

    @classmethod
    def parse(cls, data: bytes | bytearray, api: Api) -> "Body":
        try:
            body = cls(
                bounded_json.fields_of(
                    memoryview(data)[len(BOM_UTF8) * data.startswith(BOM_UTF8) :], _MAX_KEYS
                ),
                api,
            )
        except BAD_JSON as error:
            raise ReplyError.from_message(400, f"the body is not a JSON object: {error}") from None
        if api.sampling and len(body.raw(api.sampling)) > _MAX_SAMPLING_BYTES:
            raise ReplyError.from_message(
                413, f"{api.sampling} is over the limit of {_MAX_SAMPLING_BYTES} bytes"
            )
        body.fields.pop("kv_transfer_params", None)  # a client must not choose where D pulls from
        return body

    @property
    def is_chat(self) -> bool:
        return self.api is CHAT

    def raw(self, key: str) -> memoryview:
        return memoryview(self.fields.get(key, b""))

    def has(self, key: str) -> bool:
        return self.fields.get(key, _NULL) != _NULL

    def get(self, key: str, kind: type[T]) -> T | None:
        """Decodes a field. Returns None if it is missing or of another type, which the engine will report."""
        if key not in self.fields:
            return None
        try:
            return msgspec.json.decode(self.fields[key], type=kind, strict=False)
        except BAD_JSON:
            return None

    def edited(self, *without: str, **values: Any) -> "Body":
        kept = {key: value for key, value in self.fields.items() if key not in without}
        changed = {key: Raw(msgspec.json.encode(value)) for key, value in values.items()}
        return Body(kept | changed, self.api)

    @cached_property
    def model(self) -> str | None:
        return self._setting("model", str) or None

    @cached_property
    def sampling(self) -> "Body":
        """The object that has the sampling parameters. It is empty if the engine will reject it."""
        if not self.api.sampling:
            return Body(self.fields, self.api)  # not `self`, since a cycle would keep the bytes for longer
        try:
            return Body(bounded_json.fields_of(self.raw(self.api.sampling), _MAX_KEYS), self.api)
        except BAD_JSON:
            return Body({}, self.api)

    @cached_property
    def samples(self) -> int:
        """The number of choices for each prompt."""
        return max(self.sampling.get("n", int) or 1, 1)

    def stops_at(self, text: str) -> bool:
        stop = self.sampling._setting(self.api.stop, object)
        return text in stop if isinstance(stop, list) else text == stop

    @property
    def lists_prompts(self) -> bool:
        """Whether it is a completion of several prompts, or of a list of one."""
        given = [self.fields[key] for key in _PROMPT_KEYS if self.has(key)]
        return self.api is COMPLETIONS and (len(given) > 1 or any(map(_is_list, given)))

    def split(self) -> list[tuple[str, Raw]]:
        """Each prompt with its key, in the order in which vLLM numbers them."""
        refusal = f"a list holds 1 to {_MAX_PROMPTS} prompts, and no list of prompts"
        prompts: list[tuple[str, Raw]] = []
        for key in _PROMPT_KEYS:
            given = self.fields.get(key, _NULL)
            if not _is_list(given):
                prompts += [(key, given)] * (given not in (_NULL, _EMPTY_LIST))
            elif bounded_json.is_longer(given, _MAX_PROMPTS):
                raise ReplyError.from_message(400, refusal)
            else:
                prompts += [(key, prompt) for prompt in msgspec.json.decode(given, type=list[Raw])]
        if not 0 < len(prompts) <= _MAX_PROMPTS or any(_is_list(prompt) for _, prompt in prompts):
            raise ReplyError.from_message(400, refusal)
        return prompts

    @property
    def size_without_prompts(self) -> int:
        return sum(len(value) for key, value in self.fields.items() if key not in _PROMPT_KEYS)

    def with_only(self, prompt: tuple[str, Raw]) -> "Body":
        return Body(self.edited(*_PROMPT_KEYS).fields | dict([prompt]), self.api)

    @cached_property
    def needs_prefill(self) -> bool:
        """Whether D must compute the prompt itself: for its log-probabilities, or for beam search."""
        if self.get("use_beam_search", bool) or any(map(self.sampling.has, _PROMPT_SCORES)):
            return True
        # With `echo`, vLLM scores the prompt as it does the answer. In a chat it does so by default.
        scores = self.fields.get("top_logprobs") != _NULL if self.is_chat else self.has("logprobs")
        return bool(self.get("echo", bool)) and scores

    @property
    def limit(self) -> int | None:
        """The most tokens that each choice may have, or None if there is no limit."""
        given = (self.sampling.get(key, int) for key in self.api.limits)
        return next(filter(None, given), self.api.default_limit)

    def limited_to(self, tokens: int, at_least: int) -> "Body":
        *aliases, usual = self.api.limits
        limits = {key: tokens for key in aliases if key in self.fields} | {usual: tokens}
        if self.api.has_min_tokens:
            limits["min_tokens"] = at_least
        limited = self.sampling.edited(**limits)
        return self.edited(**{self.api.sampling: limited.fields}) if self.api.sampling else limited

    def for_prefill(self, request_id: str, params: dict[str, Any]) -> "Body":
        # Some connectors hand over only a request that ended at its limit, hence the minimum.
        switches = dict.fromkeys(("stream", *self.api.storing), False)
        short = self.limited_to(1, at_least=1).edited("stream_options", "return_token_ids", **switches)
        return short.for_engine(request_id, _TO_PREFILL | params)

    def for_engine(self, request_id: str, params: dict[str, Any]) -> "Body":
        params = params | (self.get("kv_transfer_params", dict) or {})  # the proxy's own, in a continuation
        # Even empty ones replace those that a client may have put among the sampling parameters.
        added: dict[str, Any] = {"kv_transfer_params": params} if params or self.api.sampling else {}
        if self.api.id_prefix:
            added["request_id"] = self.api.id_prefix + request_id
        return self.edited(**added)

    def _setting(self, key: str, kind: type[T]) -> T | None:
        return self.get(key, kind) if len(self.raw(key)) <= _MAX_DECODED_BYTES else None


def _is_list(prompt: Raw) -> bool:
    """Whether it is a list of prompts, and not one prompt's token ids."""
    return bool(_SEVERAL_PROMPTS.match(memoryview(prompt)))
