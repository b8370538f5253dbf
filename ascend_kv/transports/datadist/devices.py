"""Which physical NPU a process's device index stands for, so that errors name the one to look at."""

import os
import re
from contextlib import suppress
from pathlib import Path

HCCN_CONF = Path("/etc/hccn.conf")


def physical_id(index: int) -> int:
    """A process picks among its container's devices, which are some of the machine's."""
    ours = _numbers(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    in_container = ours[index] if index < len(ours) else index
    mounted = sorted(_numbers(os.environ.get("ASCEND_VISIBLE_DEVICES", ""))) or sorted(
        int(path.name.removeprefix("davinci")) for path in Path("/dev").glob("davinci[0-9]*")
    )
    return mounted[in_container] if in_container < len(mounted) else in_container


def device_ip(physical: int, conf: Path = HCCN_CONF) -> str | None:
    with suppress(OSError):
        text = conf.read_text(encoding="utf-8-sig", errors="replace")
        for key in ("address", "IPv6address"):
            if found := re.search(rf"^\s*{key}_{physical}\s*=\s*\"?([0-9A-Fa-f.:]+)", text, re.MULTILINE):
                return found[1]
    return None


def describe(index: int, host: str) -> str:
    physical = physical_id(index)
    ip = device_ip(physical)
    return f"NPU {physical}{f' (device IP {ip})' if ip else ''} of {host}"


def _numbers(text: str) -> list[int]:
    """From `4,6`, `0-3` or `Ascend910-4,Ascend910-6`."""
    numbers: list[int] = []
    for item in text.replace(" ", "").split(","):
        if span := re.fullmatch(r"(\d+)-(\d+)", item):
            numbers += range(int(span[1]), int(span[2]) + 1)
        elif single := re.search(r"\d+$", item):
            numbers.append(int(single[0]))
    return numbers
