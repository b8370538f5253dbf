"""Processes in a vllm-ascend environment, seen from pytest."""

import os
from collections.abc import Sequence
from pathlib import Path

from tests.connector import processes
from tests.connector.environments import CACHE
from tests.support import OWN_NETWORK

from . import releases


class Nursery(processes.Nursery):
    """Its forks share a network of their own, because vLLM and gloo may listen at every address."""

    package = f"{__package__}.inside"

    def __init__(self, line: str, folder: Path) -> None:
        is_v0 = line == releases.PIPE_LINE
        self.release = releases.PIPE_RELEASE if is_v0 else releases.RELEASES[line]
        self.engine_module = "v0_engine" if is_v0 else "engine"
        super().__init__(line, folder, preloaded=["preload", "models", self.engine_module])

    def _start(self, arguments: Sequence[str]) -> processes.Program:
        variables = processes.VARIABLES | {
            "PYTHONPATH": os.pathsep.join(map(str, [*releases.python_path(self.release), processes.ROOT])),
            "VLLM_CACHE_ROOT": str(CACHE / f"scratch-ascend-{self.version}"),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # a new interpreter would have no NPU
            "TRITON_INTERPRET": "1",
            "HF_HUB_OFFLINE": "1",
            "HOME": str(self.log.parent),  # vllm-ascend writes logs and settings there
        }
        command = [*OWN_NETWORK, releases.python(), "-m", *arguments]
        return processes.Program(command, self.log, **variables)
