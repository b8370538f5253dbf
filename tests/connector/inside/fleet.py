"""Runs the scripts that `ascend-kv deploy` wrote, and asks their proxy. It is in the engines' network."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any


class Fleet:
    def __init__(self, folder: Path, commands: Path, port: int, flags: list[str]) -> None:
        """`commands` is the folder that has `ascend-kv`. Every engine also gets `flags`."""
        self._port = port
        vllm = folder / "vllm"
        vllm.write_text(f'#!/bin/sh\nexec {sys.executable} -m {__package__}.vllm_command "$@"\n')
        vllm.chmod(0o755)
        env = os.environ | {"PATH": os.pathsep.join([str(folder), str(commands), os.environ["PATH"]])}
        del env["VLLM_ENABLE_V1_MULTIPROCESSING"]
        self._scripts = {}
        for script in folder.glob("*.sh"):
            with script.with_suffix(".log").open("w") as log:
                command = [script] if script.stem == "proxy" else [script, *flags]
                self._scripts[script.stem] = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def ended(self) -> list[str]:
        return [name for name, script in self._scripts.items() if script.poll() is not None]

    def ask(self, path: str, body: Any = None, port: int = 0, token: str = "") -> tuple[int, str] | None:
        """Of the proxy, unless `port` is an engine's. None if nobody answers."""
        connection = HTTPConnection("127.0.0.1", port or self._port, timeout=300)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        with suppress(ConnectionError):
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        return None
