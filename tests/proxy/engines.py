"""Stand-ins for `vllm serve`: its wire format around a toy model, with real leases and heartbeats."""

import asyncio
import json
import threading
import zlib
from functools import cache

import numpy as np
from aiohttp import web

from ascend_kv.base import config
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.discovery.registration import Beat
from ascend_kv.leases.server import LeaseServer

DONE = b"data: [DONE]\n\n"
UNLIMITED = 40  # where the toy model stops by itself
MERGED = 1000  # tokens from here up read as two letters, which the tokenizer would give as two tokens


def tokens_of(body):
    if "messages" not in body:
        return [list(p.encode()) if isinstance(p, str) else p for p in prompts_of(body["prompt"])]
    text = "".join(f"<{message['role']}>{message['content']}</>" for message in body["messages"])
    return [list((text[:-3] if body.get("continue_final_message") else f"{text}<assistant>").encode())]


def prompts_of(prompt):
    return prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]


def generate(prompt, count, merges=False):
    """Generates tokens, each of which depends on every token before it."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(97 + zlib.crc32(repr(tokens).encode()) % 26 + MERGED * merges)
    return tokens[len(prompt) :]


def text_of(tokens):
    return "".join(chr(token % MERGED) * (1 + (token >= MERGED)) for token in tokens)


def event(document):
    return b"data: " + json.dumps(document, separators=(",", ":")).encode() + b"\n\n"


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _wait(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(30)


class Engine:
    """A fake P or D server.

    `script` holds async functions of (engine, request, body), each of which answers one request.
    """

    def __init__(self, role, port=0, secret=None, *, merges=False, takes_ids=True, model="toy", key=None):
        self.role, self.merges, self.takes_ids = role, merges, takes_ids
        self.script, self.seen, self.sent, self.leases = [], [], [], []
        self.model, self.adapters, self.key = model, [], key
        self.default = answer  # the step for each request beyond the script
        self.cancelled = 0
        self.gate = threading.Event()
        self.is_frozen = False
        self.heartbeat = self.endpoint = None
        self._settings = config.parse(Settings, {"secret": secret, "lease_s": 60})
        if role == "P":
            self.endpoint = Endpoint(self._settings)
            self.lease_server = LeaseServer(self.endpoint)
        self.port = port
        _wait(self._listen())
        self.address = f"127.0.0.1:{self.port}"
        self.kv_address = str(self.endpoint.address) if self.endpoint else self.address

    def join(self, register_port, **more):
        beat = Beat(self.role, self.address, self.kv_address, has_lease_server=self.role == "P", **more)
        self.heartbeat = Heartbeat(Address("127.0.0.1", register_port), [beat], self._settings.secret_bytes)
        return self

    def say_goodbye(self):
        if self.heartbeat:
            self.heartbeat.close()
            self.heartbeat = None

    def kill_http(self):
        _wait(self._cut())

    def close(self):
        self.say_goodbye()
        self.kill_http()
        if self.endpoint:
            self.endpoint.close()
            self.endpoint = None

    async def pass_gate(self):
        while not self.gate.is_set():
            await asyncio.sleep(0.01)

    async def _listen(self):
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._listener = await _loop().create_server(self._server, "127.0.0.1", self.port, backlog=1024)
        self.port = self._listener.sockets[0].getsockname()[1]

    async def _cut(self):
        self._listener.close()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, request):
        if self.is_frozen:
            await self.pass_gate()
        given_key = request.headers.get("Authorization")
        if self.key and request.path.startswith("/v1/") and given_key != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.method == "GET":
            return web.json_response(
                {"data": [{"id": name} for name in (self.model, *self.adapters)], "key": given_key}
            )
        body = json.loads(await request.content.read())
        if body.get("model", self.model) not in (self.model, *self.adapters):
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        self.seen.append((request.headers, body))
        try:
            return await (self.script.pop(0) if self.script else self.default)(self, request, body)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise


async def answer(engine, request, body, **how):
    if engine.role == "P":
        return _prefill(engine, body)
    if not body.get("stream"):
        engine.sent.append(json.dumps(_whole(engine, body, **how), separators=(",", ":")).encode())
        return web.Response(body=engine.sent[-1], content_type="application/json")
    response = await begin(request)
    engine.sent.append(b"".join(events := list(events_for(engine, body, **how))))
    for each in events:
        await response.write(each)
    return response


async def begin(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


def events_for(engine, body, stop_after=None, field="content"):
    """Yields a streamed response's events, with two tokens in each, as with a draft model."""
    head, choices = {"id": f"cmpl-{len(engine.seen)}"}, _choices(engine, body, stop_after)
    for index, (prompt, tokens, ending) in enumerate(choices):
        if "messages" in body:
            role = {"index": index, "delta": {"role": "assistant", "content": ""}}
            yield event(head | {"choices": [role], "prompt_token_ids": _ids(body, prompt)})
        for at in range(0, len(tokens), 2):
            text = text_of(tokens[at : at + 2])
            content = {"delta": {field: text}} if "messages" in body else {"text": text}
            if "prompt" in body:
                content["prompt_token_ids"] = None if at else _ids(body, prompt)
            yield event(
                head
                | {"choices": [{"index": index, **content, "token_ids": _ids(body, tokens[at : at + 2])}]}
            )
        yield event(head | {"choices": [{"index": index, **ending}]})
    if body.get("stream_options"):
        yield event(head | {"choices": [], "usage": _usage(choices)})
    yield DONE


def _prefill(engine, body):
    engine.leases.append(lease := engine.lease_server.offer([np.arange(3)]))
    engine.lease_server.ready(lease.ticket["id"], 0, b"metadata")
    params = lease.ticket | {"do_remote_prefill": True, "of_another_connector": [1 << 70, None]}
    length = sum(map(len, tokens_of(body))) if {"prompt", "messages"} & body.keys() else 0
    return web.json_response({"kv_transfer_params": params, "usage": {"prompt_tokens": length}})


def _whole(engine, body, stop_after=None, field="content"):
    choices, shown = _choices(engine, body, stop_after), []
    for index, (_, tokens, ending) in enumerate(choices):
        content = {"message": {field: text_of(tokens)}} if "messages" in body else {"text": text_of(tokens)}
        shown.append({"index": index, **content, **ending, "token_ids": _ids(body, tokens)})
    ids = _ids(body, choices[0][0])
    return {
        "id": f"cmpl-{len(engine.seen)}",
        "choices": shown,
        "usage": _usage(choices),
        "prompt_token_ids": ids,
    }


def _choices(engine, body, stop_after):
    forwarded = engine.takes_ids and body.get("kv_transfer_params", {}).get("prompt_token_ids")
    limit = (
        body.get("max_completion_tokens") or body.get("max_tokens") or (None if "messages" in body else 16)
    )
    choices = []
    for prompt in [forwarded] if forwarded else tokens_of(body):
        written = (
            len(prompt) - 1 - max((at for at, token in enumerate(prompt) if token == ord(">")), default=0)
        )
        tokens = generate(prompt, limit or UNLIMITED - written, engine.merges)
        ending = {"finish_reason": "length" if limit else "stop", "stop_reason": None}
        if stop_after is not None:
            tokens, ending = tokens[:stop_after], {"finish_reason": "stop", "stop_reason": "recomputed"}
        choices += [(prompt, tokens, ending)] * body.get("n", 1)
    return choices


def _ids(body, tokens):
    return tokens if body.get("return_token_ids") else None


def _usage(choices):
    prompt, completion = (sum(len(choice[part]) for choice in choices) for part in (0, 1))
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


# Steps for a script


def replying(status, text, content_type="application/json"):
    async def step(engine, request, body):
        return web.Response(status=status, text=text, content_type=content_type)

    return step


def recomputed(after, **how):
    async def step(engine, request, body):
        return await answer(engine, request, body, stop_after=after, **how)

    return step


def pausing(after_events, then=None):
    """Makes a step that sends some events, waits for the gate, and sends the rest or else `then`."""

    async def step(engine, request, body):
        response, events = await begin(request), list(events_for(engine, body))
        for each in events[:after_events]:
            await response.write(each)
        await engine.pass_gate()
        await response.write(b"".join(events[after_events:]) if then is None else then)
        return response

    return step


async def waiting(engine, request, body):
    await engine.pass_gate()
    return await answer(engine, request, body)
