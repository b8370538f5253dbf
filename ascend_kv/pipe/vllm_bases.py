"""vLLM's V0 base classes where it has them (up to 0.12), and `object` where not."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING


def _base(package: str, name: str) -> type:
    # Importing vLLM takes many seconds, so look first whether this version has the package at all.
    if "vllm" not in sys.modules:
        spec = importlib.util.find_spec("vllm")
        roots = spec.submodule_search_locations or [] if spec else []
        if not any(Path(root, "distributed", "kv_transfer", package).is_dir() for root in roots):
            return object
    try:
        base: type = getattr(importlib.import_module(f"vllm.distributed.kv_transfer.{package}.base"), name)
    except ImportError:
        return object
    return base


if TYPE_CHECKING:
    KVPipeBase = object
    KVLookupBufferBase = object
else:
    KVPipeBase = _base("kv_pipe", "KVPipeBase")
    KVLookupBufferBase = _base("kv_lookup_buffer", "KVLookupBufferBase")
