"""ascend_kv's own backends for the harness. They time all of `Node.pull`, with its claim and release."""

from typing import Any

import torch

from ascend_kv.core.node import Node
from ascend_kv.memory.plan import Blocks
from ascend_kv.tools.bench import tensors
from ascend_kv.tools.bench.harness import Backend


class NodeBackend(Backend):
    """Pulls between two `Node`s. With `mapped`, the caches come from `empty()`."""

    def __init__(self, name: str, *, mapped: bool = False, **settings: Any) -> None:
        self.name = name
        self._mapped = mapped
        self._settings = {"host": "127.0.0.1", "lease_s": 600, **settings}
        self._node: Node

    def allocate(self, blocks: int, words: int) -> torch.Tensor:
        return tensors.allocate(None, self._mapped, blocks, words)

    def serve(self, caches: list[torch.Tensor]) -> None:
        self._node = Node(caches, **self._settings)

    def offer(self, blocks: Blocks) -> dict[str, Any]:
        return self._node.offer(blocks).ticket

    def connect(self, caches: list[torch.Tensor], connection_info: None) -> None:
        self.serve(caches)

    def pull(self, offered: dict[str, Any], blocks: Blocks) -> None:
        self._node.pull(offered, blocks).result()

    def close(self) -> None:
        if hasattr(self, "_node"):
            self._node.close()


def host_backends(transport: str, **settings: Any) -> list[Backend]:
    """Returns a host transport's backends. `local` has a second, for tensors from `empty()`."""
    backends: list[Backend] = [NodeBackend(transport, transport=transport, **settings)]
    if transport == "local":
        backends.append(NodeBackend("local, empty()", mapped=True, transport=transport, **settings))
    return backends
