"""Processes in a vLLM environment, seen from pytest."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from tests.support import OWN_NETWORK, eventually

from .environments import CACHE, environment

ROOT = Path(__file__).parents[2]
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or every process would compile all of vLLM again
    "TORCHDYNAMO_DISABLE": "1",  # even an eager engine would compile parts of its sampler
}
_ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def variables_for(version: str, release: Path | None = None) -> dict[str, str]:
    """`release` is a folder with another ascend_kv than this checkout's."""
    # The editable install leaves its metadata in ROOT, so vLLM finds our entry point there too.
    folders = release, environment(version).overlay, ROOT
    path = os.pathsep.join(str(folder) for folder in folders if folder)
    return VARIABLES | _ON_CPU | {"PYTHONPATH": path, "VLLM_CACHE_ROOT": str(CACHE / f"scratch-{version}")}


class Program:
    """A command, with all its descendants."""

    def __init__(self, command: Sequence[str | Path], log: Path, **variables: str) -> None:
        self.log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                env=os.environ | variables,
                cwd=log.parent,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def await_ready(self, is_ready: Callable[[], object]) -> None:
        assert eventually(lambda: self._process.poll() is not None or is_ready(), timeout_s=400)
        assert self._process.poll() is None, self.log.read_text()[-8000:]

    def wait(self) -> int:
        return self._process.wait()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Process(Program):
    """`python -m ...` under one version of vLLM."""

    def __init__(self, version: str, arguments: Sequence[str], log: Path, **variables: str) -> None:
        # Before 0.32 vLLM listens on every address, whatever it is told.
        prefix = OWN_NETWORK if version < "0.32" else []
        command = [*prefix, environment(version).python, "-m", *arguments]
        super().__init__(command, log, **variables_for(version) | variables)


class RemoteError(Exception):
    """The message is the remote traceback."""


class Remote:
    """An object in a process of its own. Calling a method here calls it there."""

    def __init__(self, address: str) -> None:
        self._connection = Client(address)
        self._pid = self._connection.recv()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            self.begin(method, *args, **kwargs)
            return self.result()

        return call

    def begin(self, method: str, *args: object, **kwargs: object) -> None:
        self._connection.send((method, args, kwargs))

    def result(self) -> Any:
        succeeded, value = self._connection.recv()
        if not succeeded:
            raise RemoteError(value)
        return value

    def signal(self, number: int) -> None:
        os.killpg(self._pid, number)

    def kill(self) -> None:
        if not self._connection.closed:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            with suppress(EOFError, OSError):
                while True:
                    self._connection.recv()
            self._connection.close()


class Nursery:
    """Builds the objects of a package, in forks of one process that has done the imports."""

    package = f"{__package__}.inside"
    engine_module = "engine"

    def __init__(
        self, version: str, folder: Path, preloaded: Sequence[str] = (), release: Path | None = None
    ) -> None:
        self.version = version
        self._release = release
        self._folder = folder
        self._sockets = tempfile.TemporaryDirectory()  # pytest's paths can be too long for one
        self._address = f"{self._sockets.name}/nursery"
        self._children: list[Remote] = []
        modules = [f"{self.package}.{name}" for name in preloaded]
        self.log = folder / "log"
        self._process = self._start([f"{__package__}.inside.nursery", self._address, *modules])
        self._process.await_ready(Path(self._address).exists)

    def _start(self, arguments: Sequence[str]) -> Program:
        variables = variables_for(self.version, self._release) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        return Process(self.version, arguments, self.log, **variables)

    def build(self, factory: str, *calls: tuple[tuple[Any, ...], dict[str, Any]]) -> list[Remote]:
        """One object for each pair of arguments, all started at once."""
        children = [Remote(self._address) for _ in calls]
        self._children += children
        for child, (args, kwargs) in zip(children, calls, strict=True):
            child.begin(f"{self.package}.{factory}", *args, **kwargs)
        for child in children:
            child.result()
        return children

    def model(self, family: str) -> str:
        folder = self._folder / family
        if not folder.exists():
            self.build("models:Model", ((family, str(folder)), {}))[0].kill()
        return str(folder)

    def engines(self, family: str, *options: dict[str, Any]) -> list[Remote]:
        return self.build(
            f"{self.engine_module}:Engine", *(((self.model(family),), each) for each in options)
        )

    def kill_children(self) -> None:
        while self._children:
            self._children.pop().kill()

    def close(self) -> None:
        self.kill_children()
        self._process.kill()
        self._sockets.cleanup()
