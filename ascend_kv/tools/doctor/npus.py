"""The checks of a host's NPUs, by what the driver's tools and hccn.conf say. They fill in each seat."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ascend_kv.errors import ConfigError
from ascend_kv.tools.doctor.duty import Duty, Seat
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning
from ascend_kv.transports.datadist import devices

_TOOL_S = 20
_TOOL_FOLDERS = "/usr/local/Ascend/driver/tools:/usr/local/bin:/usr/local/sbin"
_PROCESS_ROW = re.compile(r"^\|\s*(\d+)\s+(\d+)\s*\|\s*(\d+)\s*\|\s*([^|]*?)\s*\|", re.MULTILINE)
_QUESTIONS = {
    "-ip": r"ipaddr:\s*(\S+)",
    "-link": r"link status:\s*(\w+)",
    "-net_health": r"net health status:\s*(.*\S)",
    "-tls": r"tls switch\[([01])\]",
}


class Inventory(NamedTuple):
    size: int
    chip: str


class _Nic(NamedTuple):
    """hccn_tool's answers, each None if it gave none that we know."""

    ip: str | None = None
    link: str | None = None
    health: str | None = None
    tls: str | None = None


def check(duty: Duty, seats: list[Seat], inventory: Inventory) -> Iterator[Finding]:
    for seat in seats:
        if seat.index is not None and 0 <= seat.index < inventory.size:
            seat.physical = devices.physical_id(seat.index)
        else:
            seat.usable = False
            remedy = "pass the device into the container, or list this host's devices in the topology"
            yield fault("devices", f"device {seat.index} is wanted, but {inventory.size} are visible", remedy)
    if present := [seat for seat in seats if seat.usable]:
        yield ok("devices", f"{inventory.chip}: NPU {', '.join(str(seat.physical) for seat in present)}")
        yield from _check_users(present, is_a3="910B" not in inventory.chip)
        if duty.uses_device_network and (duty.options.hccn_conf or not duty.options.emulate):
            yield from _check_network(duty, present)


def _check_users(seats: list[Seat], *, is_a3: bool) -> Iterator[Finding]:
    users = {
        int(card) * (2 if is_a3 else 1) + int(chip): f"process {pid} ({name})"
        for card, chip, pid, name in _PROCESS_ROW.findall(_run(_find("npu-smi"), "info"))
    }
    for seat in seats:
        if seat.physical in users:
            seat.usable = False
            message = f"NPU {seat.physical} is in use by {users[seat.physical]}"
            yield fault("devices", message, "stop that process, or choose another device")


def _check_network(duty: Duty, seats: list[Seat]) -> Iterator[Finding]:
    conf, tool = duty.options.hccn_conf or devices.HCCN_CONF, _find("hccn_tool")
    mount = "in a container, mount the host's /etc/hccn.conf and /usr/local/Ascend/driver/tools/hccn_tool"
    if not tool:
        yield warning("hccn", "hccn_tool is missing, so links and TLS are unchecked", mount)
    with ThreadPoolExecutor(len(seats)) as threads:
        nics = list(threads.map(partial(_ask_nic, tool), seats))
    try:
        # Only without the file does LLMDataDist ask the tool.
        listed = devices.device_ips(conf) if conf.exists() or not tool else None
    except ConfigError as error:
        yield fault("hccn", str(error), "correct the file" if conf.exists() else mount)
        return
    problems: list[Finding] = []
    for seat, nic in zip(seats, nics, strict=True):
        ip = nic.ip if listed is None else listed.get(seat.physical or 0)
        problems += _check_address(seat, ip, nic, "hccn_tool" if listed is None else str(conf))
        problems += _check_link(seat, nic) if tool else ()
        seat.ip, seat.tls = seat.ip or ip, None if nic.tls is None else nic.tls == "1"
    yield from problems or [ok("hccn", ", ".join(f"NPU {seat.physical} is {seat.ip}" for seat in seats))]


def _check_address(seat: Seat, ip: str | None, nic: _Nic, origin: str) -> Iterator[Finding]:
    number = seat.physical
    assign = f"`hccn_tool -i {number} -ip -s address IP netmask MASK`"
    if not ip:
        remedy = f"assign one on the host with {assign}, which writes address_{number} to hccn.conf"
        yield fault("hccn", f"{origin} has no address for NPU {number}", remedy)
    elif seat.ip and seat.ip != ip:
        message = f"the topology gives NPU {number} the address {seat.ip}, but {origin} has {ip}"
        yield fault("hccn", message, "correct device_ips")
    elif nic.ip and nic.ip != ip and ":" not in ip:
        message = f"{origin} gives NPU {number} the address {ip}, but the device has {nic.ip}"
        yield fault("hccn", message, f"set it again with {assign}")


def _check_link(seat: Seat, nic: _Nic) -> Iterator[Finding]:
    """Only warnings: HCCS needs no NIC, and the matrix shows whether any pair does."""
    number = seat.physical
    if nic.link is None:
        remedy = f"see what `hccn_tool -i {number} -link -g` says; it may need root"
        yield warning("hccn", f"hccn_tool tells nothing about NPU {number}", remedy)
    elif nic.link.upper() != "UP":
        remedy = f"check its cable and switch port; `hccn_tool -i {number} -lldp -g` names the port"
        yield warning("hccn", f"the NIC of NPU {number} is {nic.link}, so it has no RoCE", remedy)
    elif nic.health not in (None, "Success"):
        remedy = f"check `hccn_tool -i {number} -gateway -g` and `-netdetect -g`"
        yield warning("hccn", f"the network health of NPU {number} is {nic.health}", remedy)


def _ask_nic(tool: str | None, seat: Seat) -> _Nic:
    answers = (
        re.search(pattern, _run(tool, "-i", str(seat.physical), question, "-g"))
        for question, pattern in _QUESTIONS.items()
    )
    return _Nic(*(answer[1] if answer else None for answer in answers))


def _find(tool: str) -> str | None:
    return shutil.which(tool) or shutil.which(tool, path=_TOOL_FOLDERS)


def _run(tool: str | None, *arguments: str) -> str:
    """What it prints, which is nothing if it is missing or hangs."""
    with suppress(OSError, subprocess.TimeoutExpired):
        if tool:
            command = [tool, *arguments]
            return subprocess.run(command, capture_output=True, errors="replace", timeout=_TOOL_S).stdout
    return ""
