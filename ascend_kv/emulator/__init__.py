"""Strict stand-ins for `llm_datadist`, `torch_npu` and `torchair`, for machines without an NPU.

Importing this package changes nothing; `install()` does. The manual is docs/emulator.md.
"""

from .controls import Counters, configure, counters, delay, inject, reset
from .errors import NotEmulatedError, ViolationError
from .installer import install
from .shadow import remap_memory

__all__ = [
    "Counters",
    "NotEmulatedError",
    "ViolationError",
    "configure",
    "counters",
    "delay",
    "inject",
    "install",
    "remap_memory",
    "reset",
]
