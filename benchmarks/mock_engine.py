"""A mock engine that replies at once, for `benchmarks.proxy`: `python -m benchmarks.mock_engine PORT`."""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

_CHOICE = {"index": 0, "text": " token", "logprobs": None, "finish_reason": None, "stop_reason": None}
_HEAD = {"id": "cmpl-0", "object": "text_completion", "created": 0, "model": "mock"}
EVENT = b"data: " + json.dumps(_HEAD | {"choices": [_CHOICE]}).encode() + b"\n\n"
DONE = b"data: [DONE]\n\n"
HOLD = "hold"
"""A prompt that keeps its stream open."""


async def _answer(request: web.BaseRequest) -> web.StreamResponse:
    body = json.loads(await request.read() or "{}")
    if not body.get("stream"):
        return web.json_response(_HEAD | {"choices": [_CHOICE], "kv_transfer_params": {"remote_port": 1}})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(body["max_tokens"]):
        await response.write(EVENT)
        await asyncio.sleep(3600 if body["prompt"] == HOLD else 0)  # streams take turns, as in a batch
    await response.write(DONE)
    return response


async def _serve(port: int) -> None:
    server = web.Server(_answer, handler_cancellation=True, access_log=None)
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, backlog=4096)
    await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
