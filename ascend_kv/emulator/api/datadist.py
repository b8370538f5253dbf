"""`LLMDataDist`, which starts and stops a process's one engine, and makes its links."""

import threading
from collections.abc import Sequence
from enum import Enum
from typing import ClassVar, NamedTuple, NoReturn

from .. import controls, npu, shadow
from ..engine import hardware
from ..engine.links import Cluster, Outcome
from ..engine.options import parse
from ..engine.pool import PoolEngine
from ..engine.registry import RegistryEngine
from ..errors import NotEmulatedError, StatusError, require
from . import checks
from .checks import ReadOnly
from .config import LLMClusterInfo, unpack_addresses
from .enums import LLMRole
from .managers import CacheManager, KvCacheManager
from .status import Gate, code, reported

Codes = tuple[Enum, list[Enum]]

_lifecycle = threading.Lock()


class _Session(NamedTuple):
    """The objects that exist from `init` to `finalize`."""

    engine: PoolEngine | RegistryEngine
    manager: KvCacheManager | CacheManager
    gate: Gate


class LLMDataDist:
    """The library's entry point. A process can have one initialised instance at a time."""

    llm_engine_instance: ClassVar["LLMDataDist | None"] = None
    cluster_id = ReadOnly[int]()

    def __init__(self, role: LLMRole, cluster_id: int) -> None:
        self._role = checks.typed("role", role, LLMRole)
        self._cluster_id = checks.integer("cluster_id", cluster_id, checks.UINT64)
        self._session: _Session | None = None

    def init(self, options: dict[str, str]) -> None:
        with _lifecycle, reported("init"):
            if self._session is not None:
                return
            require(LLMDataDist.llm_engine_instance is None, "a process has one instance at a time", "FAILED")
            checks.string_dict("options", options)
            self._session = self._start(options)
            controls.read_gauges = self._session.engine.gauges
            LLMDataDist.llm_engine_instance = self

    def finalize(self) -> None:
        with _lifecycle:
            if self._session is None:
                return
            self._session.gate.close()
            controls.read_gauges = dict
            self._session.engine.close()
            self._session = LLMDataDist.llm_engine_instance = None

    @property
    def kv_cache_manager(self) -> KvCacheManager:
        with reported("kv_cache_manager"):
            if isinstance(manager := self._running().manager, KvCacheManager):
                return manager
            raise StatusError("PARAM_INVALID", "this instance has a cache_manager instead")

    @property
    def cache_manager(self) -> CacheManager:
        with reported("cache_manager"):
            if isinstance(manager := self._running().manager, CacheManager):
                return manager
            raise StatusError("PARAM_INVALID", "set llm.LocalCommRes or llm.EnableCacheManager")

    def link_clusters(self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000) -> Codes:
        engine, _, gate = self._running()
        with gate.call("link_clusters"):
            peers, timeout_s = _peers(clusters), _seconds(timeout)
            if isinstance(engine, RegistryEngine) and engine.options.resource_version is None:
                require(all(peer.local_addresses for peer in peers), "discovery needs append_local_ip_info")
            return _codes(engine.links.link(peers, timeout_s))

    def unlink_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000, force: bool = False
    ) -> Codes:
        engine, _, gate = self._running()
        with gate.call("unlink_clusters"):
            checks.typed("force", force, bool)
            return _codes(engine.links.unlink(_peers(clusters), _seconds(timeout), force))

    def check_link_status(self, remote_cluster_id: int) -> None:
        engine, _, gate = self._running()
        with gate.call("check_link_status"):
            require(isinstance(engine, PoolEngine), "only the pool mode has a health check")
            require(self._role == LLMRole.DECODER, "only a DECODER checks links")
            engine.links.check(checks.integer("remote_cluster_id", remote_cluster_id, checks.UINT64))

    def link(self, comm_name: str, cluster_rank_info: dict[int, int], rank_table: str) -> NoReturn:
        raise NotEmulatedError("linking by rank table")

    def unlink(self, comm_id: int) -> NoReturn:
        raise NotEmulatedError("linking by rank table")

    def query_register_mem_status(self, comm_id: int) -> NoReturn:
        raise NotEmulatedError("linking by rank table")

    def switch_role(self, role: LLMRole, switch_options: dict[str, str] | None = None) -> NoReturn:
        raise NotEmulatedError("switch_role")

    def _start(self, options: dict[str, str]) -> _Session:
        parsed, gate = parse(options, self._role.name, self._cluster_id), Gate()
        if shadow.sees_synchronisations:  # torch_npu is emulated too, so its device count applies
            require(parsed.device < npu.device_count(), f"device {parsed.device} is not visible", "FAILED")
        hardware.check_start(parsed)
        controls.apply_faults("init")
        controls.count(starts=1)
        if parsed.mode == "pool":
            pool = PoolEngine(parsed)
            return _Session(pool, KvCacheManager((pool, gate), self._role), gate)
        registry = RegistryEngine(parsed)
        return _Session(registry, CacheManager((registry, gate), options), gate)

    def _running(self) -> _Session:
        if self._session is None:
            raise RuntimeError("this LLMDataDist is not initialised; call init first")
        return self._session


def _peers(clusters: Sequence[LLMClusterInfo]) -> list[Cluster]:
    checks.sequence("clusters", clusters, LLMClusterInfo)
    peers = []
    for cluster in clusters:
        if cluster.remote_cluster_id is None:
            raise TypeError("remote_cluster_id is not set")
        local, remote = map(unpack_addresses, (cluster.local_ip_info_list, cluster.remote_ip_info_list))
        peers.append(Cluster(cluster.remote_cluster_id, local, remote))
    return peers


def _seconds(milliseconds: int) -> float:
    require(checks.integer("timeout", milliseconds, checks.INT32) > 0, "timeout must be positive")
    return milliseconds / 1000


def _codes(outcome: Outcome) -> Codes:
    overall, each = outcome
    return code(overall), [code(status) for status in each]
