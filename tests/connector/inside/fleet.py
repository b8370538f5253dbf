"""Runs the scripts that `ascend-kv deploy` wrote, and asks their proxy. It is in the engines' network."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil


class Fleet:
    vllm_module = "vllm.entrypoints.cli.main"

    def __init__(self, folder: Path, commands: Path, port: int, flags: list[str]) -> None:
        """`commands` is the folder that has `ascend-kv`. Every engine also gets `flags`."""
        self._port = port
        self._unanswered: list[HTTPConnection] = []
        vllm = folder / "vllm"
        vllm.write_text(f'#!/bin/sh\nexec {sys.executable} -m {self.vllm_module} "$@"\n')
        vllm.chmod(0o755)
        env = os.environ | {"PATH": os.pathsep.join([str(folder), str(commands), os.environ["PATH"]])}
        del env["VLLM_ENABLE_V1_MULTIPROCESSING"]
        self._env, self._scripts = env, {}
        for script in folder.glob("*.sh"):
            with script.with_suffix(".log").open("w") as log:
                command = [script] if script.stem == "proxy" else [script, *flags]
                self._scripts[script.stem] = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def ended(self) -> list[str]:
        return [name for name, script in self._scripts.items() if script.poll() is not None]

    def kill_script(self, script: str) -> None:
        first = psutil.Process(self._scripts[script].pid)
        for process in first, *first.children(recursive=True):
            process.kill()

    def command(self, arguments: list[str], secret: str) -> tuple[int, str]:
        """Runs `ascend-kv`, and gives its status and output."""
        env = self._env | {"ASCEND_KV_SECRET": secret}
        done = subprocess.run(["ascend-kv", *arguments], env=env, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr

    def ask(self, path: str, body: Any = None, port: int = 0, token: str = "") -> tuple[int, str] | None:
        """Of the proxy, unless `port` is an engine's. None if nobody answers."""
        with suppress(ConnectionError):
            self.send(path, body, port, token)
            return self.finish()
        return None

    def send(self, path: str, body: Any = None, port: int = 0, token: str = "") -> None:
        connection = HTTPConnection("127.0.0.1", port or self._port, timeout=300)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        self._unanswered.append(connection)

    def finish(self) -> tuple[int, str]:
        """The answer to the last request that was sent."""
        response = self._unanswered.pop().getresponse()
        return response.status, response.read().decode()
