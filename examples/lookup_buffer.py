"""Serves requests with two prefill and two decode engines behind the proxy, through a lookup buffer.

The engines are toys, and share this process. Each registers with the proxy, which names a pair in each
request's id. From that id, `drop_select` knows which prefill engine holds the KV.
"""

import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch

from ascend_kv import AscendLookupBuffer, AscendPipe

PROXY_PORT, REGISTER_PORT = 18000, 18001
ENGINES = {"P0": 18100, "P1": 18110, "D0": 18200, "D1": 18210}


def answer(name: str, buffer: AscendLookupBuffer, prompt: str, request_id: str) -> str:
    tokens = torch.tensor(list(prompt.encode()))
    roi = torch.ones_like(tokens, dtype=torch.bool)
    if name.startswith("P"):
        hidden = torch.tensor(list(name.encode()))  # so that the decoder can tell who made it
        buffer.insert(tokens, roi, key=tokens * 2, value=tokens * 3, hidden=hidden, req_id=request_id)
        return ""
    key, _, made_by, _ = buffer.drop_select(tokens, roi, request_id)
    assert key is not None and made_by is not None and torch.equal(key, tokens * 2)
    return f"{name} got the KV of {prompt!r} from {bytes(made_by.tolist()).decode()}"


def start_engine(stack: ExitStack, name: str, port: int) -> None:
    config = {
        "kv_role": "kv_producer" if name.startswith("P") else "kv_consumer",
        "kv_port": port + 1,
        "http_port": port,
        "proxy_ip": "127.0.0.1",
        "proxy_port": REGISTER_PORT,
    }
    buffer = AscendLookupBuffer(stack.enter_context(AscendPipe(0, 0, config, hostname="127.0.0.1")))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:  # /health
            self.reply({})

        def do_POST(self) -> None:  # /v1/completions
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply(
                {"choices": [{"text": answer(name, buffer, body["prompt"], self.headers["X-Request-Id"])}]}
            )

        def reply(self, body: dict[str, Any]) -> None:
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n" + json.dumps(body).encode()
            )

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", port), Handler))
    threading.Thread(target=server.serve_forever).start()
    stack.callback(server.shutdown)


def ask_proxy(path: str, body: dict[str, Any] | None = None) -> Any:
    request = Request(f"http://127.0.0.1:{PROXY_PORT}{path}", json.dumps(body).encode() if body else None)
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


def await_engines() -> None:
    for _ in range(600):
        with suppress(OSError):
            if [each["state"] for each in ask_proxy("/status")["instances"]] == ["serving"] * len(ENGINES):
                return
        time.sleep(0.1)
    sys.exit("the engines did not register")


if __name__ == "__main__":
    with ExitStack() as stack:
        ports = f"--port={PROXY_PORT}", f"--register-port={REGISTER_PORT}"
        proxy = stack.enter_context(subprocess.Popen([sys.executable, "-m", "ascend_kv", "proxy", *ports]))
        stack.callback(proxy.terminate)
        for name, port in ENGINES.items():
            start_engine(stack, name, port)
        await_engines()
        for prompt in ("one", "two", "three", "four"):
            print(ask_proxy("/v1/completions", {"model": "toy", "prompt": prompt})["choices"][0]["text"])
