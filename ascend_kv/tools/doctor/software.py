"""Which versions are installed, and whether they go together."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ascend_kv.tools.deploy.topology import OLDEST_CONNECTOR_RELEASE, PIPE_RELEASE, series
from ascend_kv.tools.doctor.duty import Duty
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning

CHECK = "versions"

_ASCEND = Path("/usr/local/Ascend")
_OLDEST_CANN = {"listen": (8, 5), "hixl": (9, 0)}
_USE_THE_IMAGE = "use the image of deploy/Dockerfile, whose parts match"


def installed() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in ("ascend-kv", "torch", "torch-npu", "vllm", "vllm-ascend"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    toolkit = Path(os.environ.get("ASCEND_TOOLKIT_HOME") or _ASCEND / "ascend-toolkit/latest")
    records = {
        "CANN": toolkit / f"{platform.machine()}-linux/ascend_toolkit_install.info",
        "driver": _ASCEND / "driver/version.info",
    }
    for part, record in records.items():
        with suppress(OSError):
            if line := re.search(r"(?im)^version=(\S+)", record.read_text(errors="replace")):
                found[part] = line[1]
    return found


def check(duty: Duty, versions: dict[str, str]) -> Iterator[Finding]:
    yield ok(CHECK, ", ".join(f"{part} {version}" for part, version in versions.items()))
    yield from _check_vllm(duty, versions)
    if duty.on_npus and not duty.options.emulate:
        yield from _check_ascend(duty, versions)


def _check_vllm(duty: Duty, versions: dict[str, str]) -> Iterator[Finding]:
    """Without a topology, vLLM may not be wanted at all."""
    vllm = versions.get("vllm")
    problem = fault if duty.topology and not duty.options.emulate else warning
    if not vllm:
        if duty.topology:
            yield problem(CHECK, "vLLM is not installed", "run doctor where the engines will run")
    elif series(vllm) < OLDEST_CONNECTOR_RELEASE and not vllm.startswith(PIPE_RELEASE):
        yield problem(CHECK, f"no connector of ours works in vLLM {vllm}", "install vLLM 0.23 or later")
    elif duty.topology and duty.uses_pool != vllm.startswith(PIPE_RELEASE):
        yield problem(
            CHECK,
            f"the scripts are not written for vLLM {vllm}",
            "set vllm_ascend in the topology to the release that is installed, and run deploy again",
        )


def _check_ascend(duty: Duty, versions: dict[str, str]) -> Iterator[Finding]:
    for plugin, base in (("torch-npu", "torch"), ("vllm-ascend", "vllm")):
        if {plugin, base} <= versions.keys() and series(versions[plugin]) != series(versions[base]):
            message = f"{plugin} {versions[plugin]} is not made for {base} {versions[base]}"
            # vllm-ascend's main branch is numbered after its last release, not after its vLLM.
            yield (fault if base == "torch" else warning)(CHECK, message, _USE_THE_IMAGE)
    if duty.topology and "vllm-ascend" not in versions:
        yield fault(CHECK, "vllm-ascend is not installed", _USE_THE_IMAGE)
    mode, cann = duty.settings.datadist_mode, versions.get("CANN")
    if cann and duty.uses_device_network and series(cann) < _OLDEST_CANN[mode]:
        needed = "install CANN {}.{} or later".format(*_OLDEST_CANN[mode])
        if duty.uses_pool:
            yield warning(CHECK, f"the pool was not written for CANN {cann}", f"if a pair fails, {needed}")
        else:
            yield fault(CHECK, f"CANN {cann} has no {mode} mode", needed)
