"""The installed versions of Python, CANN, the NPU driver and the packages that we work with."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_ASCEND = Path("/usr/local/Ascend")
DRIVER_RECORD = _ASCEND / "driver/version.info"
_PACKAGES = "ascend-kv", "torch", "torch-npu", "vllm", "vllm-ascend"


def series(version: str) -> tuple[int, ...]:
    """Returns a version's major and minor numbers."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def installed(*more_packages: str) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in (*_PACKAGES, *more_packages):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    home = os.environ.get("ASCEND_TOOLKIT_HOME") or os.environ.get("ASCEND_HOME_PATH")
    toolkit = Path(home or _ASCEND / "ascend-toolkit/latest")
    records = [
        ("CANN", toolkit / f"{platform.machine()}-linux/ascend_toolkit_install.info"),
        ("CANN", toolkit / "opp/version.info"),
        ("driver", DRIVER_RECORD),
    ]
    for part, record in records:
        with suppress(OSError):
            if line := re.search(r"(?im)^version=(\S+)", record.read_text(errors="replace")):
                found.setdefault(part, line[1])
    return found
