"""`LlmConfig`, which builds the options of `init`, and `LLMClusterInfo`, which names a peer."""

import socket
from typing import Any

from .. import cann
from ..errors import forbid, require
from . import checks
from .checks import ReadOnly
from .enums import LLMRole
from .status import reported

_ALWAYS_EMITTED = {"llm.MemoryUtilization": "0.95"}


class _Option:
    """A typed property of `LlmConfig` that becomes the option `key` once it is set."""

    def __init__(
        self, key: str, default: object, *kinds: type, bounds: tuple[int, int] | None = None
    ) -> None:
        self.key, self._default, self._kinds, self._bounds = key, default, kinds, bounds

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, config: "LlmConfig | None", owner: type | None = None) -> Any:
        return self if config is None else config._values.get(self.key, self._default)

    def __set__(self, config: "LlmConfig", value: Any) -> None:
        checks.typed(self._name, value, *self._kinds)
        if isinstance(value, list | tuple):
            checks.sequence(self._name, value, int)
        if self._bounds:
            low, high = self._bounds
            with reported(self._name):
                for item in value if isinstance(value, list | tuple) else [value]:
                    is_number = not isinstance(item, str) or item.isdecimal()
                    require(is_number and low <= float(item) <= high, f"{item!r} is not from {low} to {high}")
        config._values[self.key] = value


class LlmConfig:
    """Builds the options dict of `LLMDataDist.init` from typed properties."""

    device_id = _Option("ge.exec.deviceId", None, int, list, tuple, bounds=(0, 2**31 - 1))
    sync_kv_timeout = _Option("llm.SyncKvCacheWaitTime", None, int, str, bounds=(1, 2**31 - 1))
    listen_ip_info = _Option("llm.listenIpInfo", "", str)
    enable_cache_manager = _Option("llm.EnableCacheManager", False, bool)
    enable_remote_cache_accessible = _Option("llm.EnableRemoteCacheAccessible", False, bool)
    enable_switch_role = _Option("llm.EnableSwitchRole", False, bool)
    link_total_time = _Option("llm.LinkTotalTime", 0, int, bounds=(0, 2**32 - 1))
    link_retry_count = _Option("llm.LinkRetryCount", 1, int, bounds=(1, cann.release.max_link_retries))
    rdma_traffic_class = _Option("llm.RdmaTrafficClass", None, int, bounds=(0, 255))
    rdma_service_level = _Option("llm.RdmaServiceLevel", None, int, bounds=(0, 7))
    mem_pool_cfg = _Option("llm.MemPoolConfig", "", str)
    host_mem_pool_cfg = _Option("llm.HostMemPoolConfig", "", str)
    buf_pool_cfg = _Option("llm.BufPoolCfg", "", str)
    mem_utilization = _Option("llm.MemoryUtilization", 0.95, float, bounds=(0, 1))
    output_max_size = _Option("llm.OutputMaxSize", "", int)
    deploy_res_path = _Option("llm.deployResPath", "", str)
    cluster_info = _Option("llm.ClusterInfo", "", str)
    if cann.release.has_listen:
        local_comm_res = _Option("llm.LocalCommRes", "", str)
    if cann.release.has_hixl:
        transfer_backend = _Option("llm.TransferBackend", "", str)

    options = ReadOnly[dict[str, str]]()

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._ge_options: dict[str, str] = {}
        self._options: dict[str, str] = {}

    def __setattr__(self, name: str, value: object) -> None:
        forbid(
            not name.startswith("_") and not hasattr(type(self), name),
            f"LlmConfig has no {name} on CANN {cann.release.name}, and would drop it silently",
        )
        super().__setattr__(name, value)

    @property
    def ge_options(self) -> dict[str, str]:
        return self._ge_options

    @ge_options.setter
    def ge_options(self, ge_options: dict[str, str]) -> None:
        checks.string_dict("ge_options", ge_options)
        self._ge_options = ge_options

    def generate_options(self) -> dict[str, str]:
        self._options.update(self._ge_options | _ALWAYS_EMITTED)
        for key, value in self._values.items():
            if value != "" or key == "llm.LocalCommRes":  # the one option whose mere presence means something
                self._options[key] = _as_text(value)
        if self.device_id is not None:
            self._options["ge.session_device_id"] = _as_text(self.device_id).partition(";")[0]
        return self._options

    gen_options = generate_options


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ";".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)


class LLMClusterInfo:
    """A peer's cluster id and both ends' addresses, for `link_clusters` and `unlink_clusters`."""

    local_ip_info_list = ReadOnly[list[tuple[int, int]]]()
    remote_ip_info_list = ReadOnly[list[tuple[int, int]]]()

    def __init__(self) -> None:
        self._remote_cluster_id: int | None = None
        self._remote_role_type: LLMRole | int | None = None
        self._local_ip_info_list: list[tuple[int, int]] = []
        self._remote_ip_info_list: list[tuple[int, int]] = []

    @property
    def remote_cluster_id(self) -> int | None:
        return self._remote_cluster_id

    @remote_cluster_id.setter
    def remote_cluster_id(self, remote_cluster_id: int) -> None:
        self._remote_cluster_id = checks.integer("remote_cluster_id", remote_cluster_id, checks.UINT64)

    @property
    def remote_role_type(self) -> LLMRole | int | None:
        return self._remote_role_type

    @remote_role_type.setter
    def remote_role_type(self, remote_role_type: LLMRole | int) -> None:
        self._remote_role_type = checks.typed("remote_role_type", remote_role_type, LLMRole, int)

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        self._local_ip_info_list.append(_pack_address(ip, port))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        self._remote_ip_info_list.append(_pack_address(ip, port))


def _pack_address(ip: str | int, port: int) -> tuple[int, int]:
    checks.integer("port", port, checks.UINT16)
    if not isinstance(ip, str):
        return checks.integer("ip", ip, checks.UINT32), port
    try:
        return int.from_bytes(socket.inet_aton(ip), "little"), port
    except OSError:
        raise RuntimeError(f"{ip!r} is not an IPv4 address") from None


def unpack_addresses(packed: list[tuple[int, int]]) -> list[str]:
    return [f"{socket.inet_ntoa(ip.to_bytes(4, 'little'))}:{port}" for ip, port in packed]
