"""vLLM's HTTP API, as far as the proxy serves it. Its administrative routes are left out on purpose."""

import re
from typing import NamedTuple


class NamedEvents(NamedTuple):
    """The events of a stream in which each has a name, and none says `[DONE]`."""

    opening: tuple[bytes, ...]  # sent before the engine has produced anything
    closing: tuple[bytes, ...]


class Api(NamedTuple):
    """Where a generation route keeps the fields that the proxy reads or changes."""

    prompt: tuple[str, ...]  # in the order in which they are rendered
    limits: tuple[str, ...] = ("max_tokens",)  # the first that is given counts
    default_limit: int | None = None
    has_min_tokens: bool = True
    stop: str = "stop"
    sampling: str | None = None  # the object that has the limits and `stop`, if they are not at the top
    cache_usage: tuple[str, ...] = ("prompt_tokens_details",)  # the keys of `usage` that only P knows
    id_prefix: str | None = None  # if the engine takes its id from the body, and not from X-Request-Id
    storing: tuple[str, ...] = ()  # switches that make the engine keep its answer
    stored_prompt: str | None = None  # names a kept answer, which the prompt goes on from
    events: NamedEvents | None = None


COMPLETIONS = Api(("prompt",), default_limit=16)
CHAT = Api(("messages",), limits=("max_completion_tokens", "max_tokens"))

DISAGGREGATED = {
    "/v1/completions": COMPLETIONS,
    "/v1/chat/completions": CHAT,
    "/inference/v1/generate": Api(("token_ids",), sampling="sampling_params"),
    "/v1/messages": Api(
        ("system", "messages"),
        has_min_tokens=False,
        stop="stop_sequences",
        cache_usage=("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
        events=NamedEvents((b"message_start",), (b"message_stop",)),
    ),
    "/v1/responses": Api(
        ("instructions", "input"),
        limits=("max_output_tokens",),
        has_min_tokens=False,
        cache_usage=("input_tokens_details",),
        id_prefix="resp_",
        storing=("store", "background"),
        stored_prompt="previous_response_id",
        events=NamedEvents(
            (b"response.created", b"response.in_progress"),
            (b"response.completed", b"response.incomplete", b"response.failed"),
        ),
    ),
}

ANY_ENGINE = {
    "/version": "GET",
    "/tokenizer_info": "GET",
    "/tokenize": "POST",
    "/detokenize": "POST",
    "/v1/messages/count_tokens": "POST",
    **{f"/v1/{api}/render": "POST" for api in ("completions", "chat/completions", "messages", "responses")},
    **{f"/v1/{api}/derender": "POST" for api in ("completions", "chat/completions")},
}
"""The routes that need no prefill, each with its method."""

STORED_RESPONSE = re.compile(r"/v1/responses/[\w-]+(?P<cancels>/cancel)?", re.ASCII)
"""The routes that only the D which made a response can answer."""
