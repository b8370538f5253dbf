"""KV cache transfer for disaggregated vLLM, on Ascend NPUs and any Linux host.

The names below and the classes in `ascend_kv.errors` are public. Other modules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ascend_kv.errors import KVError

if TYPE_CHECKING:
    from ascend_kv.connector.connector import AscendKVConnector as AscendKVConnector
    from ascend_kv.core.node import Node
    from ascend_kv.leases.client import release
    from ascend_kv.memory.tensors import empty
    from ascend_kv.pipe.lookup import AscendLookupBuffer
    from ascend_kv.pipe.pipe import AscendPipe, SimplePipe
    from ascend_kv.weights.publisher import WeightPublisher

# AscendKVConnector is left out, because it needs vLLM and `import *` must work without.
__all__ = [
    "AscendLookupBuffer",
    "AscendPipe",
    "KVError",
    "Node",
    "SimplePipe",
    "WeightPublisher",
    "empty",
    "release",
]

# Loaded on first use: the pipe imports vLLM for its base class, and on an NPU host torch imports CANN.
_HOMES = {
    "AscendKVConnector": "connector.connector",
    "AscendLookupBuffer": "pipe.lookup",
    "AscendPipe": "pipe.pipe",
    "Node": "core.node",
    "SimplePipe": "pipe.pipe",
    "WeightPublisher": "weights.publisher",
    "empty": "memory.tensors",
    "release": "leases.client",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
