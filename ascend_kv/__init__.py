"""KV cache transfer for disaggregated vLLM, on Ascend NPUs and any Linux host.

The names below, `AscendKVConnector`, `ascend_kv.errors` and `ascend_kv.emulator` are public. Other modules
may change.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from ascend_kv import errors
from ascend_kv.errors import KVError

__version__ = "0.2.0"

# AscendKVConnector is left out, because it needs vLLM and `import *` must work without.
__all__ = [
    "AscendLookupBuffer",
    "AscendPipe",
    "KVError",
    "Lease",
    "Node",
    "SimplePipe",
    "WeightPublisher",
    "empty",
    "errors",
    "pull_weights",
    "release",
]

if TYPE_CHECKING:
    from ascend_kv.connector.connector import AscendKVConnector as AscendKVConnector
    from ascend_kv.core.node import Node
    from ascend_kv.leases.client import release
    from ascend_kv.leases.server import Lease
    from ascend_kv.memory.tensors import empty
    from ascend_kv.pipe.lookup import AscendLookupBuffer
    from ascend_kv.pipe.pipe import AscendPipe, SimplePipe
    from ascend_kv.weights.publisher import WeightPublisher
    from ascend_kv.weights.reader import pull_weights
else:
    # Loaded on first use: the pipe imports vLLM for its base class, and on an NPU host torch imports CANN.
    _MODULES = {
        "AscendKVConnector": "connector.connector",
        "AscendLookupBuffer": "pipe.lookup",
        "AscendPipe": "pipe.pipe",
        "Lease": "leases.server",
        "Node": "core.node",
        "SimplePipe": "pipe.pipe",
        "WeightPublisher": "weights.publisher",
        "empty": "memory.tensors",
        "pull_weights": "weights.reader",
        "release": "leases.client",
    }

    def __getattr__(name: str) -> object:
        if name == "emulator":
            return import_module(f"{__name__}.emulator")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        # help() fetches every name, and the connector cannot be loaded beside an old vLLM or none.
        is_loaded = f"{__name__}.{_MODULES['AscendKVConnector']}" in sys.modules
        return [*__all__, "__version__", "emulator", *(["AscendKVConnector"] if is_loaded else [])]
