"""Serves a list of prompts as a request for each, and joins the answers.

P answers for a list only once it has prefilled all of it, and holds every lease until then. So a list that
is larger than P's cache could not be handed over whole.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from ascend_kv.proxy.body import Body
from ascend_kv.proxy.completion import Completion, Services
from ascend_kv.proxy.events import payload_of
from ascend_kv.proxy.headers import Headers
from ascend_kv.proxy.relay import BufferedRelay
from ascend_kv.proxy.replies import BAD_JSON, ReplyError, event_of
from ascend_kv.proxy.request_log import RequestLog
from ascend_kv.proxy.streaming import DONE, ClientStream, StreamRelay
from ascend_kv.proxy.upstream import MAX_ANSWER_BYTES

_PROMPTS_AT_ONCE = 256
_SHARED_BYTES_AT_ONCE = 16 << 20  # the other fields are sent with each prompt


class PromptListHandler:
    """Runs a Completion for each prompt. The first failure ends them all, as in one engine."""

    def __init__(self, services: Services, request: web.BaseRequest, body: Body, record: RequestLog) -> None:
        self._services = services
        self._request = request
        self._body = body
        self._stream = ClientStream(request, body.api, record) if body.get("stream", bool) else None
        self._joined = _Joined(body.samples)
        self._record = record

    async def run(self) -> web.StreamResponse:
        prompts = self._body.split()
        queue = enumerate(map(self._body.with_only, prompts))
        at_once = min(_PROMPTS_AT_ONCE, 1 + _SHARED_BYTES_AT_ONCE // (1 + self._body.size_without_prompts))
        tasks = [asyncio.create_task(self._serve(queue)) for _ in prompts[:at_once]]
        try:
            await asyncio.gather(*tasks)
        except ReplyError as error:
            self._record.status = error.code
            await _cancel(tasks)
            return await self._stream.end(error) if self._stream else error.as_response()
        finally:
            await _cancel(tasks)
        self._record.status = 200
        if not self._stream:
            return web.Response(body=msgspec.json.encode(self._joined.answer()), headers=self._joined.headers)
        usage = event_of(self._joined.answer()) if self._joined.usage else b""
        await self._stream.send_events([usage, DONE], [])
        return await self._stream.end(None)

    async def _serve(self, queue: Iterator[tuple[int, Body]]) -> None:
        for number, body in queue:
            if self._stream:
                relay = StreamRelay(body, _PromptStream(self._stream, self._joined, number))
                await Completion(self._services, self._request, relay, self._record).serve()
            else:
                buffered = BufferedRelay(body)
                await Completion(self._services, self._request, buffered, self._record).serve()
                self._joined.add_answer(number, buffered.data, buffered.headers)


class _Joined:
    """The answers so far, numbered and counted as one engine would."""

    def __init__(self, samples: int) -> None:
        self.usage: dict[str, Any] = {}
        self.headers: Headers = []
        self._samples = samples
        self._first: dict[str, Any] = {}
        self._choices: list[dict[str, Any]] = []
        self._size = 0

    def add_answer(self, number: int, data: bytes, headers: Headers) -> None:
        self._size += len(data)
        if self._size > MAX_ANSWER_BYTES:
            raise ReplyError.from_message(502, f"the answers are over the limit of {MAX_ANSWER_BYTES} bytes")
        if (answer := self._renumbered(number, data)) is None:
            raise ReplyError.from_message(502, "a decode instance's answer is not a completion")
        self.headers = headers
        self._choices += answer["choices"]
        _add_counts(self.usage, answer.get("usage"))

    def edit_event(self, number: int, event: bytes) -> bytes:
        """Returns the event as the client should see it. The usage and the end come once, after all."""
        payload = payload_of(event)
        if (output := self._renumbered(number, payload)) is None:
            return b"" if payload.strip() == b"[DONE]" else event
        if output["choices"]:
            return event_of(output)
        _add_counts(self.usage, output.get("usage"))
        return b""

    def answer(self) -> dict[str, Any]:
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        return self._first | {"choices": choices, "usage": self.usage or None}

    def _renumbered(self, number: int, data: bytes) -> dict[str, Any] | None:
        try:
            output: dict[str, Any] = msgspec.json.decode(data, type=dict)
            for choice in output["choices"]:
                choice["index"] += number * self._samples
        except (*BAD_JSON, KeyError, TypeError):
            return None
        self._first = self._first or output
        return output | {key: self._first[key] for key in ("id", "created") if key in self._first}


class _PromptStream:
    """The EventStream of one prompt, which writes into the list's."""

    def __init__(self, stream: ClientStream, joined: _Joined, number: int) -> None:
        self._stream, self._joined, self._number = stream, joined, number
        self.has_begun = False

    async def send_events(self, events: list[bytes], headers: Headers) -> None:
        self.has_begun = True
        await self._stream.send_events([self._joined.edit_event(self._number, e) for e in events], headers)


def _add_counts(total: dict[str, Any], counts: object) -> None:
    for key, count in counts.items() if isinstance(counts, dict) else ():
        if isinstance(count, dict):
            total[key] = total.get(key) or {}
            _add_counts(total[key], count)
        elif isinstance(count, int):
            total[key] = (total.get(key) or 0) + count
        else:
            total.setdefault(key, count)


async def _cancel(tasks: "list[asyncio.Task[None]]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
