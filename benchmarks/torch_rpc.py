"""Backends for torch RPC over TensorPipe: the owner gathers blocks, and the reader scatters them."""

import threading
import warnings
from collections import deque
from typing import Any, ClassVar

import torch
from torch.distributed import rpc

from ascend_kv.base import net
from ascend_kv.memory.plan import Blocks
from ascend_kv.tools.bench.harness import Backend

_CALLS_IN_FLIGHT = 4


class TorchRpc(Backend):
    """Makes a call for each cache, several at once. A single block travels without a gather."""

    env = {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "TORCH_CPP_LOG_LEVEL": "ERROR"}  # noqa: RUF012
    _served: ClassVar[list[tuple[torch.Tensor, torch.Tensor]]] = []  # each cache, and a buffer to gather into

    def __init__(self, transport: str, channel: str) -> None:
        self.name = f"torch rpc, {transport}, {channel}"
        self._choice = {"_transports": [transport], "_channels": [channel]}

    def serve(self, caches: list[torch.Tensor]) -> int:
        self._served.extend((cache, torch.empty_like(cache)) for cache in caches)
        port = net.free_port()
        threading.Thread(target=self._join, args=("producer", 0, port), daemon=True).start()
        return port

    def connect(self, caches: list[torch.Tensor], connection_info: int) -> None:
        self._caches = [cache.numpy() for cache in caches]
        self._join("consumer", 1, connection_info)

    def pull(self, offered: Blocks, blocks: Blocks) -> None:
        calls: deque[Any] = deque()
        for index in range(len(self._caches) + _CALLS_IN_FLIGHT):
            if index >= _CALLS_IN_FLIGHT:
                self._caches[index - _CALLS_IN_FLIGHT][blocks] = calls.popleft().wait().numpy()
            if index < len(self._caches):
                calls.append(rpc.rpc_async("producer", self._gather, (index, offered)))

    def close(self) -> None:
        rpc.shutdown(graceful=False)

    @classmethod
    def _gather(cls, index: int, blocks: Blocks) -> torch.Tensor:
        cache, buffer = (each.numpy() for each in cls._served[index])
        # TensorPipe sends a tensor's whole storage, and from_numpy makes one of just these bytes.
        if len(blocks) == 1:
            return torch.from_numpy(cache[blocks[0], None])
        return torch.from_numpy(cache.take(blocks, 0, out=buffer[: len(blocks)], mode="clip"))

    def _join(self, name: str, rank: int, port: int) -> None:
        warnings.simplefilter("ignore")  # of its own use of a process group
        choice: dict[str, Any] = {"init_method": f"tcp://127.0.0.1:{port}", **self._choice}
        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2, **choice)
        rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)  # type: ignore[no-untyped-call]


ON_ONE_HOST: list[Backend] = [TorchRpc("shm", "cma"), TorchRpc("shm", "basic")]
OVER_TCP: list[Backend] = [TorchRpc("uv", "basic"), TorchRpc("uv", "mpt_uv")]
