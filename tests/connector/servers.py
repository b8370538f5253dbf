"""`vllm serve`, with its scheduler and its worker in separate processes."""

import json
import re
from collections import Counter
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from tests.support import free_port

from .environments import CURRENT, environment
from .processes import Process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FLAGS = (
    "--host 127.0.0.1 --dtype float32 --enforce-eager --block-size 32 --max-model-len 2048 --max-num-seqs 4 "
    "--kv-cache-memory-bytes 268435456 --generation-config vllm"
)
_SAMPLE = re.compile(r"^vllm:(\w+?)(?:_total)?\{(.*)\} (\S+)$", re.MULTILINE)


class Server:
    def __init__(
        self,
        transfer: dict[str, Any],
        log: Path,
        *more_flags: str,
        model: str = MODEL,
        version: str = CURRENT,
        port: int = 0,
        supervised: bool = False,
        **variables: str,
    ) -> None:
        self.headers = {"Content-Type": "application/json"}
        self._port = port or free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        flags = [*_FLAGS.split(), "--port", str(self._port), "--kv-transfer-config", json.dumps(transfer)]
        arguments = ["vllm.entrypoints.cli.main", "serve", model, *flags, *more_flags]
        if supervised:
            python = str(environment(version).python)
            arguments = ["ascend_kv", "supervise", "--timeout", "300", "--", python, "-m", *arguments]
        self.process = Process(version, arguments, log, VLLM_LOG_STATS_INTERVAL="1", **variables)

    def is_up(self) -> bool:
        with suppress(OSError):
            return self.send("/health").getresponse().status == 200
        return False

    def send(self, path: str, body: dict[str, Any] | None = None) -> HTTPConnection:
        """Closing the connection is a client that leaves."""
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        data = body and json.dumps({"temperature": 0, **body})
        connection.request("POST" if body else "GET", path, data, self.headers)
        return connection

    def post(self, path: str, body: dict[str, Any], status: int = 200) -> dict[str, Any]:
        response = self.send(path, body).getresponse()
        answer = json.load(response)
        assert response.status == status, answer
        return answer

    def metrics(self) -> Counter[str]:
        return metrics_in(self.send("/metrics").getresponse().read().decode())


def metrics_in(page: str) -> Counter[str]:
    """Named as `Engine.metrics` names them."""
    found: Counter[str] = Counter()
    for name, labels, value in _SAMPLE.findall(page):
        found[":".join([name, *re.findall(r'(?:source|cause|stage)="(\w+)"', labels)])] += float(value)
    return found
