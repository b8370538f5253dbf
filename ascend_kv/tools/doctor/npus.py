"""Checks a host's NPUs with the driver's tools and hccn.conf, and fills in each worker's NPU details."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ascend_kv.errors import ConfigError
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning
from ascend_kv.tools.doctor.scope import CheckScope, Worker
from ascend_kv.transports.datadist import devices

_TOOL_S = 20
_TOOL_FOLDERS = "/usr/local/Ascend/driver/tools:/usr/local/bin:/usr/local/sbin"
_PROCESS_ROW = re.compile(r"^\|\s*(\d+)\s+(\d+)\s*\|\s*(\d+)\s*\|\s*([^|]*?)\s*\|", re.MULTILINE)
_OVER_PCIE = "PIX", "PXB", "PHB", "SYS"
_QUERIES = {
    "-ip": r"ipaddr:\s*(\S+)",
    "-link": r"link status:\s*(\w+)",
    "-net_health": r"net health status:\s*(.*\S)",
    "-tls": r"(?i)(tls switch\[[01]\]|no certificate found)",
}


class Inventory(NamedTuple):
    """The number of visible NPUs, their chip's name, and the mode that LLMDataDist would take."""

    size: int
    chip: str
    mode: str | None = None
    advice: str | None = None


class _Nic(NamedTuple):
    """What hccn_tool reports about one device's NIC. A field is None if its output was not recognised."""

    ip: str | None = None
    link: str | None = None
    health: str | None = None
    tls: str | None = None


def check(scope: CheckScope, workers: list[Worker], inventory: Inventory) -> Iterator[Finding]:
    for worker in workers:
        if worker.index is not None and 0 <= worker.index < inventory.size:
            worker.physical = devices.physical_id(worker.index)
        else:
            worker.usable = False
            remedy = "pass the device into the container, or list this host's devices in the topology"
            yield fault(
                "devices", f"device {worker.index} is wanted, but {inventory.size} are visible", remedy
            )
    if present := [worker for worker in workers if worker.usable]:
        yield ok("devices", f"{inventory.chip}: NPU {', '.join(str(worker.physical) for worker in present)}")
        yield from _check_users(present, is_a3=devices.generation(inventory.chip) == "a3")
        if inventory.advice:
            yield warning("mode", inventory.advice, "set datadist_mode to auto, on every peer")
        if scope.uses_device_network and (scope.options.hccn_conf or not scope.options.emulate):
            yield from _check_network(scope, present)
            _note_missing_hccs(present)


def _check_users(workers: list[Worker], *, is_a3: bool) -> Iterator[Finding]:
    users = {
        int(card) * (2 if is_a3 else 1) + int(chip): f"process {pid} ({name})"
        for card, chip, pid, name in _PROCESS_ROW.findall(_run(_find("npu-smi"), "info"))
    }
    for worker in workers:
        if worker.physical in users:
            worker.usable = False
            message = f"NPU {worker.physical} is in use by {users[worker.physical]}"
            yield fault("devices", message, "stop that process, or choose another device")


def _note_missing_hccs(workers: list[Worker]) -> None:
    """Reads npu-smi's matrix of links. Its first row names the columns, and each other row a device."""
    rows = re.findall(
        r"^\s*(?:NPU|Phy-ID)(\d+)\s+(.*)", _run(_find("npu-smi"), "info", "-t", "topo"), re.MULTILINE
    )
    links = {int(number): cells.split() for number, cells in rows[1:]}
    for worker in workers:
        cells = zip(links, links.get(worker.physical or 0, ()), strict=False)
        worker.without_hccs = [other for other, cell in cells if cell in _OVER_PCIE]


def _check_network(scope: CheckScope, workers: list[Worker]) -> Iterator[Finding]:
    conf, tool = scope.options.hccn_conf or devices.HCCN_CONF, _find("hccn_tool")
    mount = "in a container, mount the host's /etc/hccn.conf and /usr/local/Ascend/driver/tools/hccn_tool"
    if not tool:
        yield warning("hccn", "hccn_tool is missing, so links and TLS are unchecked", mount)
    with ThreadPoolExecutor(len(workers)) as threads:
        nics = list(threads.map(partial(_query_nic, tool), workers))
    try:
        # Only without the file does LLMDataDist ask the tool.
        listed = devices.device_ips(conf) if conf.exists() or not tool else None
    except ConfigError as error:
        yield fault("hccn", str(error), "correct the file" if conf.exists() else mount)
        return
    problems: list[Finding] = []
    for worker, nic in zip(workers, nics, strict=True):
        ip = nic.ip if listed is None else listed.get(worker.physical or 0)
        problems += _check_address(worker, ip, nic, "hccn_tool" if listed is None else str(conf))
        if (
            ip
            and not scope.uses_pool
            and (cause := devices.why_library_cannot_read(conf, worker.physical or 0))
        ):
            remedy = f"write the line as address_{worker.physical}=IP, with nothing else, and Unix line ends"
            problems.append(fault("hccn", f"LLMDataDist cannot start, because {cause}", remedy))
        problems += _check_link(worker, nic) if tool else ()
        worker.ip, worker.tls = worker.ip or ip, None if nic.tls is None else nic.tls.endswith("[1]")
        if tool and nic.link:  # else a warning has said that the tool tells nothing
            yield from _check_certificate(worker, nic)
    yield from problems or [
        ok("hccn", ", ".join(f"NPU {worker.physical} is {worker.ip}" for worker in workers))
    ]


def _check_address(worker: Worker, ip: str | None, nic: _Nic, origin: str) -> Iterator[Finding]:
    number = worker.physical
    assign = f"`hccn_tool -i {number} -ip -s address IP netmask MASK`"
    if not ip:
        remedy = f"assign one on the host with {assign}, which writes address_{number} to hccn.conf"
        yield fault("hccn", f"{origin} has no address for NPU {number}", remedy)
    elif worker.ip and worker.ip != ip:
        message = f"the topology gives NPU {number} the address {worker.ip}, but {origin} has {ip}"
        yield fault("hccn", message, "correct device_ips")
    elif nic.ip and nic.ip != ip and ":" not in ip:
        message = f"{origin} gives NPU {number} the address {ip}, but the device has {nic.ip}"
        yield fault("hccn", message, f"set it again with {assign}")


def _check_link(worker: Worker, nic: _Nic) -> Iterator[Finding]:
    """Checks a NIC's link and health.

    It only warns: HCCS needs no NIC, and the matrix shows whether a pair needs one.
    """
    number = worker.physical
    if nic.link is None:
        remedy = f"see what `hccn_tool -i {number} -link -g` says; it may need root"
        yield warning("hccn", f"hccn_tool tells nothing about NPU {number}", remedy)
    elif nic.link.upper() != "UP":
        remedy = f"check its cable and switch port; `hccn_tool -i {number} -lldp -g` names the port"
        yield warning("hccn", f"the NIC of NPU {number} is {nic.link}, so it has no RoCE", remedy)
    elif nic.health not in (None, "Success"):
        remedy = f"check `hccn_tool -i {number} -gateway -g` and `-netdetect -g`"
        yield warning("hccn", f"the network health of NPU {number} is {nic.health}", remedy)


def _check_certificate(worker: Worker, nic: _Nic) -> Iterator[Finding]:
    number = worker.physical
    if nic.tls is None:
        remedy = f"see what `hccn_tool -i {number} -tls -g` says; its certificate may have expired"
        yield warning("tls", f"hccn_tool does not tell whether TLS is on for NPU {number}", remedy)
    elif "certificate" in nic.tls.lower():
        remedy = "keep TLS off on every other device too, or give this one a certificate"
        yield warning("tls", f"NPU {number} has no TLS certificate, so it counts as off", remedy)


def _query_nic(tool: str | None, worker: Worker) -> _Nic:
    answers = (
        re.search(pattern, _run(tool, "-i", str(worker.physical), query, "-g"))
        for query, pattern in _QUERIES.items()
    )
    return _Nic(*(answer[1] if answer else None for answer in answers))


def _find(tool: str) -> str | None:
    return shutil.which(tool) or shutil.which(tool, path=_TOOL_FOLDERS)


def _run(tool: str | None, *arguments: str) -> str:
    """Runs a tool and returns its output, which is empty if the tool is missing or hangs."""
    with suppress(OSError, subprocess.TimeoutExpired):
        if tool:
            command = [tool, *arguments]
            return subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", timeout=_TOOL_S
            ).stdout
    return ""
