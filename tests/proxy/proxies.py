"""`ascend-kv proxy` in a process of its own, seen as a client sees it."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually, free_port

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


class RouterClient:
    """An HTTP client for a proxy, router or engine on a local port."""

    def __init__(self, port, secret=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.admin = {"Authorization": f"Bearer {secret}"} if secret else {}

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection. Close that to act as a client that leaves."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, *args, **kwargs):
        return finish(self.send(*args, **kwargs))

    def answers(self, path):
        with suppress(OSError):
            return self.fetch(path)[0] == 200
        return False

    def instances(self):
        listed = json.loads(self.fetch("/status", headers=self.admin)[1])["instances"]
        return {instance["address"]: instance for instance in listed}

    def states(self):
        return {address: instance["state"] for address, instance in self.instances().items()}

    def drain(self, address, method="POST"):
        return self.send(f"/drain?instance={address}", headers=self.admin, method=method)

    def metrics(self):
        found = Counter()
        for family in text_string_to_metric_families(self.fetch("/metrics")[1].decode()):
            for sample in family.samples:
                name = sample.name.removeprefix("ascend_kv_proxy_").removesuffix("_total")
                found[":".join([name, *(value for _, value in sorted(sample.labels.items()))])] = sample.value
        return found


class Proxy(RouterClient):
    """A running `ascend-kv proxy` process, and a client for it."""

    def __init__(self, log, *flags, secret=None, prefix=()):
        super().__init__(free_port(), secret)
        self.log, self.secret, self.register_port = log, secret, free_port()
        ports = "--port", str(self.port), "--register-port", str(self.register_port)
        self._command = [*prefix, sys.executable, "-m", "ascend_kv", "proxy", *ports, *flags]
        self.start()

    def start(self):
        with self.log.open("a") as log:
            env = os.environ | {"ASCEND_KV_SECRET": self.secret or ""}
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=env)
        assert eventually(lambda: self.process.poll() is not None or self.answers("/health"), timeout_s=60)
        assert self.process.poll() is None, self.log.read_text()

    def request_lines(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith("{")]

    def kill(self):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


def finish(connection):
    response = connection.getresponse()
    try:
        return response.status, response.read()
    finally:
        connection.close()


def events_in(data):
    return [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]


def text_in(data, index=0, field="content"):
    """Returns one choice's text from a response, streamed or not."""
    choices = [c for output in events_in(data) or [json.loads(data)] for c in output.get("choices", ())]
    content = [c.get("delta") or c.get("message") or c for c in choices if c["index"] == index]
    return "".join(each.get(field) or each.get("text") or "" for each in content)
