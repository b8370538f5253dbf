"""The hardware and software versions that a report records, and the memory that a run may use."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ascend_kv.base import versions
from ascend_kv.errors import ConfigError

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def hardware() -> dict[str, Any]:
    return {
        "architecture": platform.machine(),
        "cpu": _find("/proc/cpuinfo", r"^(?:model name|CPU part)\s*: (.*)"),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": memory_bytes("MemTotal"),
        "huge_pages": _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "congestion_control": _find("/proc/sys/net/ipv4/tcp_congestion_control", r"(\w+)"),
    }


def software() -> dict[str, str]:
    """Returns the version of each relevant component that is installed."""
    found = versions.installed("numpy", "pyzmq").items()
    renamed = {"ascend-driver" if name == "driver" else name.lower(): number for name, number in found}
    return {"linux": platform.release(), **renamed}


def available_bytes() -> int:
    """Returns the host memory that can still be allocated, within this container's limit."""
    limits = (_find(path, r"^(\d+)") for path in _CONTAINER_LIMITS)
    return min([memory_bytes("MemAvailable"), *(int(limit) for limit in limits if limit)])


def require_memory(where: str, needed: int, available: int) -> None:
    if needed > available:
        raise ConfigError(
            f"this needs {needed / 2**30:.1f} GiB of memory on {where}, which has {available / 2**30:.1f}; "
            "use a smaller workload or topology, or less concurrency"
        )


def memory_bytes(field: str) -> int:
    return int(_find("/proc/meminfo", rf"^{field}:\s*(\d+) kB") or 0) << 10


def _find(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return None
