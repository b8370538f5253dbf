"""Maps a process's device index to the physical NPU and its IP, so that errors can name the device."""

import os
import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from ascend_kv.errors import ConfigError

HCCN_CONF = Path("/etc/hccn.conf")


def generation(chip: str) -> str:
    """Returns a2, a3 or a5 for a device's name."""
    return "a5" if "Ascend950" in chip else "a2" if "910B" in chip else "a3"


def machine() -> str:
    """Returns an id that is the same in all the containers of one machine."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def physical_id(index: int) -> int:
    """Returns the physical id for a device index.

    A process sees some of its container's devices, and the container sees some of the machine's.
    """
    ours = _numbers(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    in_container = ours[index] if index < len(ours) else index
    mounted = sorted(_numbers(os.environ.get("ASCEND_VISIBLE_DEVICES", ""))) or sorted(
        int(path.name.removeprefix("davinci")) for path in Path("/dev").glob("davinci[0-9]*")
    )
    return mounted[in_container] if in_container < len(mounted) else in_container


def device_ips(conf: Path) -> dict[int, str]:
    """Reads each physical device's IP from hccn.conf. IPv4 is preferred to IPv6, as in LLMDataDist."""
    try:
        lines = conf.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise ConfigError(f"cannot read {conf}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{conf} is not UTF-8 text") from None
    found: dict[tuple[bool, int], tuple[str, int]] = {}
    for number, line in enumerate(lines, 1):
        key, _, value = (part.strip().strip("\"'") for part in re.split("[#;]", line)[0].partition("="))
        if not (named := re.match(r"(IPv6)?address_([0-9]+)", key)) or (key == named[0] and not value):
            continue
        try:
            ip = str(ip_address(value))
        except ValueError:
            raise ConfigError(f"{conf}:{number}: expected {named[0]}=<an IP address>") from None
        earlier, at = found.setdefault((not named[1], int(named[2])), (ip, number))
        if earlier != ip:
            raise ConfigError(f"{conf}:{number}: {key} is {ip} here, but {earlier} on line {at}")
    return {device: ip for (_, device), (ip, _) in sorted(found.items())}


def device_ip(physical: int, conf: Path | None = None) -> str | None:
    with suppress(ConfigError):
        return device_ips(conf or HCCN_CONF).get(physical)
    return None


def why_library_cannot_read(conf: Path, physical: int) -> str | None:
    """Says what keeps LLMDataDist from finding a device in hccn.conf, which it reads byte for byte."""
    key = f"address_{physical}="
    try:
        lines = conf.read_bytes().decode(errors="replace").split("\n")
    except OSError:
        return None  # it then asks hccn_tool
    number, line = next(((n, line) for n, line in enumerate(lines, 1) if line.startswith(key)), (0, ""))
    with suppress(ValueError):
        ip_address(line.removeprefix(key))
        return None
    if not number:
        return f"{conf} has no line that starts with exactly {key} (no space, IPv6 or byte-order mark)"
    extra = "a carriage return (CRLF)" if line.endswith("\r") else "more than an IP address"
    return f"{conf}:{number} has {extra} after {key}"


def describe(index: int, host: str) -> str:
    physical = physical_id(index)
    return name(physical, device_ip(physical), host)


def name(physical: int, ip: str | None, host: str) -> str:
    return f"NPU {physical}{f' (device IP {ip})' if ip else ''} of {host}"


def _numbers(text: str) -> list[int]:
    """Parses a device list such as `4,6`, `0-3` or `Ascend910-4,Ascend910-6`."""
    numbers: list[int] = []
    for item in text.replace(" ", "").split(","):
        if span := re.fullmatch(r"(\d+)-(\d+)", item):
            numbers += range(int(span[1]), int(span[2]) + 1)
        elif single := re.search(r"\d+$", item):
            numbers.append(int(single[0]))
    return numbers
