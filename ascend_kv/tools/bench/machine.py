"""The hardware and software versions that a report records."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

_PACKAGES = "ascend-kv", "torch", "torch-npu", "numpy", "pyzmq"


def hardware() -> dict[str, Any]:
    return {
        "architecture": platform.machine(),
        "cpu": _find("/proc/cpuinfo", r"^(?:model name|CPU part)\s*: (.*)"),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": memory_bytes("MemTotal"),
        "huge_pages": _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "congestion_control": _find("/proc/sys/net/ipv4/tcp_congestion_control", r"(\w+)"),
    }


def versions() -> dict[str, str]:
    """Returns the version of each relevant component that is installed."""
    toolkit = os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest")
    found = {
        "linux": platform.release(),
        "python": platform.python_version(),
        "cann": _find(f"{toolkit}/opp/version.info", r"^Version=(\S+)"),
        "ascend-driver": _find("/usr/local/Ascend/driver/version.info", r"^Version=(\S+)"),
    }
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return {name: number for name, number in found.items() if number}


def memory_bytes(field: str) -> int:
    return int(_find("/proc/meminfo", rf"^{field}:\s*(\d+) kB") or 0) << 10


def _find(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return None
