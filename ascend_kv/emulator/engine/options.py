"""Turns the options of `init` into a mode and its settings."""

import ipaddress
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .. import cann
from ..errors import NotEmulatedError, StatusError, forbid, require

Mode = Literal["pool", "listen", "hixl"]

_KNOWN_KEYS = frozenset(
    f"llm.{name}"
    for names in (
        "Role listenIpInfo ListenIp ListenPort SyncKvCacheWaitTime EnableSwitchRole",
        "EnableCacheManager EnableRemoteCacheAccessible LocalCommRes TransferBackend",
        "LinkTotalTime LinkRetryCount RdmaTrafficClass RdmaServiceLevel",
        "MemoryUtilization BufPoolCfg OutputMaxSize deployResPath",
    )
    for name in names.split()
)
_NOT_EMULATED_KEYS = ("llm.MemPoolConfig", "llm.HostMemPoolConfig", "llm.ClusterInfo")


@dataclass(frozen=True)
class Options:
    """The parsed options of `init`."""

    mode: Mode
    role: str
    cluster_id: int
    device: int
    listen_address: str | None
    timeout_s: float
    pool_bytes: int
    resource_version: str | None  # None when the library is to discover its resources

    @property
    def is_unlimited(self) -> bool:
        """Whether this is hixl with a 1.3 resource, which has no link limit and allows more regions."""
        return self.mode == "hixl" and self.resource_version == "1.3"


def parse(options: Mapping[str, str], role: str, cluster_id: int) -> Options:
    _check_keys(options)
    mode = _mode(options)
    if mode == "pool" and ";" in options["ge.exec.deviceId"]:
        raise NotEmulatedError("one instance on several devices")
    listens = mode != "pool" or role == "PROMPT"
    address = options.get("llm.listenIpInfo") if listens else None
    require(address or mode == "listen" or not listens, f"a {role} in {mode} mode needs llm.listenIpInfo")
    return Options(
        mode=mode,
        role=role,
        cluster_id=cluster_id,
        device=_number(options, "ge.exec.deviceId", 0, range(2**31)),
        listen_address=None if address is None else _address(address),
        timeout_s=_number(options, "llm.SyncKvCacheWaitTime", 1000, range(1, 2**31)) / 1000,
        pool_bytes=_number(options, "ge.flowGraphMemMaxSize", 10 << 30, range(1, (256 << 30) + 1)),
        resource_version=_resource_version(options.get("llm.LocalCommRes", ""), mode),
    )


def _check_keys(options: Mapping[str, str]) -> None:
    newer = {"llm.LocalCommRes": cann.release.has_listen, "llm.TransferBackend": cann.release.has_hixl}
    known = {key for key in _KNOWN_KEYS if newer.get(key, True)}
    for key in options:
        if key in _NOT_EMULATED_KEYS:
            raise NotEmulatedError(f"the option {key}")
        forbid(
            key not in known and not key.startswith("ge."),
            f"CANN {cann.release.name} has no option {key}, and would ignore it",
        )


def _mode(options: Mapping[str, str]) -> Mode:
    has_resource, backend = "llm.LocalCommRes" in options, options.get("llm.TransferBackend")
    if not _number(options, "llm.EnableCacheManager", has_resource, range(2)):
        require(
            not has_resource and backend is None, "LocalCommRes and TransferBackend need the cache manager"
        )
        return "pool"
    direct = _number(
        options, "llm.EnableRemoteCacheAccessible", has_resource or backend is not None, range(2)
    )
    if backend is not None:
        require(backend == "hixl", f"the only TransferBackend is hixl, not {backend!r}")
        require(direct, "hixl needs EnableRemoteCacheAccessible")
        return "hixl"
    if not direct:
        raise NotEmulatedError("request mode (EnableRemoteCacheAccessible=0)")
    return "listen"


def _number(options: Mapping[str, str], key: str, default: int, allowed: range) -> int:
    text = options.get(key, f"{default:d}")
    require(
        text.isdecimal() and int(text) in allowed,
        f"{key} must be a number from {allowed[0]} to {allowed[-1]}, not {text!r}",
    )
    return int(text)


def _address(text: str) -> str:
    host, _, port = text.partition(":")
    try:
        ip = ipaddress.IPv4Address(host)
    except ValueError:
        raise StatusError("PARAM_INVALID", f"llm.listenIpInfo must be IPv4 ip:port, not {text!r}") from None
    require(port.isdecimal() and int(port) < 2**16, f"llm.listenIpInfo has a bad port: {text!r}")
    forbid(int(port) == 0, "nothing reports which port 0 became, so no peer could link to it")
    return f"{ip}:{int(port)}"


def _resource_version(resource: str, mode: Mode) -> str | None:
    if not resource:
        return None
    try:
        version = str(json.loads(resource)["version"])
    except (ValueError, KeyError, TypeError):
        raise StatusError("PARAM_INVALID", "llm.LocalCommRes must be empty, or JSON with a version") from None
    forbid(
        mode == "hixl" and version == "1.3" and not cann.release.has_resource_1_3,
        f"a version 1.3 resource is not supported on CANN {cann.release.name}",
    )
    return version
