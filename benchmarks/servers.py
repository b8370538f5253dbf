"""Runs `vllm serve` on the CPU, with a connector, for `benchmarks.engines` and `benchmarks.prefixes`."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from ascend_kv import KVError
from ascend_kv.base import net

T = TypeVar("T")

_FLAGS = (
    "--host 127.0.0.1 --dtype float32 --enforce-eager --block-size 32 --max-num-seqs 4 --skip-tokenizer-init "
    "--kv-cache-memory-bytes 134217728 --generation-config vllm --disable-uvicorn-access-log"
)
_ENV = (
    "VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind "
    "VLLM_ENABLE_V1_MULTIPROCESSING=0 OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 GLOO_SOCKET_IFNAME=lo "
    "PYTHONDONTWRITEBYTECODE= UCX_TLS=tcp,sm,self UCX_NET_DEVICES=lo VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1"
)
_LENDING = r"lending prefixes at (\S+)"
_TIMEOUT_S = 400


def link_nixl(folder: Path) -> None:
    """Symlinks this environment's NIXL into `folder`, so that vLLM's environment need not have it."""
    packages = Path(sysconfig.get_path("platlib"))
    if not (packages / "nixl").exists():
        raise SystemExit("NIXL is missing: pip install --no-deps -r benchmarks/requirements.txt")
    for entry in packages.glob("*nixl*"):
        (folder / entry.name).symlink_to(entry)


def save_model(folder: Path, sizes: dict[str, Any]) -> None:
    """Saves a Llama with random weights, which are the same in every run."""
    import torch
    import transformers

    torch.manual_seed(0)
    models: Any = transformers.AutoModelForCausalLM
    models.from_config(transformers.AutoConfig.for_model("llama", **sizes)).save_pretrained(folder / "model")


class Server:
    """A `vllm serve` process, and an HTTP client for it."""

    def __init__(
        self, python: Path, folder: Path, transfer: dict[str, Any], times_hooks: bool = True
    ) -> None:
        """Starts the server. `folder` holds the model, and the links that `link_nixl` made."""
        self._port, side_port = net.free_port(), net.free_port()
        self._log, timings = folder / f"{self._port}.log", folder / f"{self._port}.timings"
        timings.touch()
        self._timings = timings.open()
        variables = dict(pair.split("=") for pair in _ENV.split()) | {
            "PYTHONPATH": f"{Path(__file__).parents[1]}{os.pathsep}{folder}",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port),
            "HOOK_TIMER_CONNECTOR": transfer["kv_connector"],
            "HOOK_TIMER_FILE": str(timings),
        }
        flags = [*_FLAGS.split(), "--port", str(self._port), "--kv-transfer-config", json.dumps(transfer)]
        if times_hooks:
            flags += ["--worker-extension-cls", "benchmarks.hook_timer.Extension"]
        command = [str(python), "-m", "vllm.entrypoints.cli.main", "serve", str(folder / "model"), *flags]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )

    def await_ready(self) -> None:
        def answers() -> bool:
            with suppress(OSError):
                return self._request("/health") is not None
            return False

        self._await(answers, pause_s=0.25)

    def complete(self, prompt: list[int], max_tokens: int, params: object = None) -> dict[str, Any]:
        sampling = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
        body = json.dumps({"prompt": prompt, "kv_transfer_params": params, **sampling})
        return dict(json.loads(self._request("/v1/completions", body)))

    @contextmanager
    def decoding(self, prompt: list[int]) -> Iterator[None]:
        """Keeps a request decoding, from its first token until the context is left."""
        body = json.dumps({"prompt": prompt, "max_tokens": 1000, "ignore_eos": True, "stream": True})
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if not response.readline().startswith(b"data"):
                    raise self._failure("did not stream")
                yield

    def await_idle(self) -> None:
        self._await(
            lambda: re.search(r"num_requests_running\{.*\} 0", self._request("/metrics")), pause_s=0.02
        )

    def next_timing(self) -> dict[str, Any]:
        return dict(json.loads(self._await(self._timings.readline, pause_s=0.005)))

    def loaded_tokens(self) -> float:
        return self.metric("prompt_tokens_by_source_total", "external_kv_transfer")

    def computed_tokens(self) -> float:
        return self.metric("prompt_tokens_by_source_total", "local_compute")

    def held_blocks(self) -> int:
        (blocks,) = re.findall(r'\bnum_gpu_blocks="(\d+)"', self._request("/metrics"))
        return round(self.metric("kv_cache_usage_perc") * (int(blocks) - 1))  # one is vLLM's null block

    def metric(self, name: str, label: str = "") -> float:
        return sum(map(float, re.findall(rf"vllm:{name}\{{.*{label}.*\}} (\S+)", self._request("/metrics"))))

    def lender(self) -> str:
        return str(self._await(lambda: re.findall(_LENDING, self._log.read_text()), pause_s=0.25)[0])

    def pin(self, cores: Collection[int]) -> None:
        """Pins every thread to `cores`, because NixlConnector moves its own threads to the last core."""
        leader = psutil.Process(self._process.pid)
        for process in [leader, *leader.children(recursive=True)]:
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)

    def signal(self, number: int) -> None:
        os.killpg(self._process.pid, number)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self._process.wait()
        self._timings.close()

    def _request(self, path: str, body: str | None = None) -> str:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise self._failure(f"answered {response.read()!r}")
            return response.read().decode()

    def _await(self, attempt: Callable[[], T], pause_s: float) -> T:
        deadline = time.monotonic() + _TIMEOUT_S
        while not (result := attempt()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("ended or fell silent")
            time.sleep(pause_s)
        return result

    def _failure(self, what: str) -> KVError:
        return KVError(f"vLLM {what}. Its log ends:\n{self._log.read_text()[-6000:]}")


def prepare_folder(stack: ExitStack, sizes: dict[str, Any]) -> Path:
    """Makes a folder with a model and NIXL for the servers, and has SIGTERM close the stack."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers end too
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    link_nixl(folder)
    save_model(folder, sizes)
    return folder
