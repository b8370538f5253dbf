"""Works out what to check on this host, from a topology or else from what is installed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ascend_kv.base import config, net
from ascend_kv.base.settings import Settings
from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import engines, output, ports, proxies, written
from ascend_kv.tools.deploy.placement import EngineGroup, Placement, load
from ascend_kv.tools.deploy.topology import Host, Topology
from ascend_kv.transports.datadist import devices


class Options(NamedTuple):
    """The command's flags."""

    topology: Path | None = None
    host: str | None = None
    transport: str | None = None
    datadist_mode: str | None = None
    emulate: str | None = None
    hccn_conf: Path | None = None
    ports: Sequence[int] = ()
    devices: Sequence[int] | None = None
    instance: Sequence[str] | None = None


class Worker(msgspec.Struct):
    """One worker that the fleet will run: its side, its host and its NPU, if it has one."""

    side: str  # prefill, decode or both
    host: str
    name: str  # shown when it has no NPU
    index: int | None = None  # of its NPU, as this process numbers them
    physical: int | None = None
    ip: str | None = None
    tls: bool | None = None
    tp_rank: int = msgspec.field(default=0, name="lane")  # set for the V0 pipe, which pairs equal ranks
    pipe: dict[str, Any] | None = None  # the V0 pipe's KVTransferConfig
    usable: bool = True
    without_hccs: list[int] = msgspec.field(
        default_factory=list
    )  # NPUs of its machine that only PCIe reaches

    def __str__(self) -> str:
        if self.physical is None:
            return f"{self.name} on {self.host}"
        return devices.name(self.physical, self.ip, self.host)


@dataclass
class CheckScope:
    """What doctor checks on this host: its address, ports, settings and workers."""

    options: Options
    settings: Settings
    address: str
    on_npus: bool
    ports: dict[int, str]  # what each is for
    topology: Topology | None = None
    interface: str | None = None
    workers: list[Worker] = field(default_factory=list)  # empty without a topology

    @property
    def uses_pool(self) -> bool:
        return bool(self.topology and self.topology.uses_pipe)

    @property
    def forces_roce(self) -> bool:
        variables = engines.variables(self.topology, "decode") if self.topology else {}
        return {**os.environ, **variables}.get("HCCL_INTRA_ROCE_ENABLE") == "1"

    @property
    def uses_device_network(self) -> bool:
        return self.on_npus and self.settings.transport in ("auto", "datadist")


def find(options: Options) -> CheckScope:
    flags = {"transport": options.transport, "datadist_mode": options.datadist_mode}
    given = {name: value for name, value in flags.items() if value}
    wanted = dict.fromkeys(options.ports, "--ports")
    if options.topology:
        return _by_topology(options, options.topology, given, wanted)
    if options.instance:
        raise ConfigError("--instance needs the fleet's topology")
    address = net.resolve(options.host or net.default_host())
    has_npus = Path("/dev/davinci_manager").exists() or find_spec("torch_npu")
    on_npus = bool(has_npus or options.emulate or options.transport == "datadist")
    return CheckScope(options, config.parse(Settings, given | {"host": address}), address, on_npus, wanted)


def _by_topology(options: Options, path: Path, given: dict[str, Any], wanted: dict[int, str]) -> CheckScope:
    placement = load(path)
    topology = placement.topology
    if not topology.on_npus and (options.emulate or options.transport == "datadist"):
        raise ConfigError(f"--emulate and --transport datadist are for NPUs, but {path} is for CPUs")
    if options.devices:
        raise ConfigError(f"--devices goes only without a topology: {path} lists each host's")
    host = _our_host(topology, options.host)
    groups = [group for group in placement.groups if group.host is host]
    if options.instance:
        groups = _new_groups(groups, options.instance, topology)
    os.environ.pop("ASCEND_RT_VISIBLE_DEVICES", None)  # as the scripts override it

    given = topology.connector | given | {"host": host.address}
    given["port_range"] = ports.describe(ports.for_kv(topology))
    secret = written.default_folder(path) / output.SECRET
    has_own = os.environ.get("ASCEND_KV_SECRET") or os.environ.get("ASCEND_KV_SECRET_FILE")
    if topology.secret and not has_own and secret.exists():
        given["secret_file"] = secret
    return CheckScope(
        options,
        config.parse(Settings, given),
        host.address,
        topology.on_npus,
        wanted | _ports(topology, host, groups, has_proxy=not options.instance),
        topology,
        topology.interface_of(host),
        [
            _worker(placement, group, rank)
            for group in groups
            for rank in range(_count_workers(topology, group))
        ],
    )


def _our_host(topology: Topology, named: str | None) -> Host:
    hosts = {host.address: host for host in topology.hosts}
    if not named and (configured := os.environ.get("VLLM_HOST_IP")) in hosts:
        named = configured
    ours = [named] if named else [address for address in hosts if net.is_ours(address)]
    if len(ours) != 1 or ours[0] not in hosts:
        raise ConfigError(
            f"cannot tell which of the topology's hosts this is ({', '.join(hosts)}); run doctor on one of "
            "them, with host networking, or name it with --host"
        )
    return hosts[ours[0]]


def _new_groups(groups: list[EngineGroup], scripts: Sequence[str], topology: Topology) -> list[EngineGroup]:
    if topology.uses_pipe:
        raise ConfigError("--instance needs the connector; the V0 pipe's engines do not list their workers")
    by_name = {group.name: group for group in groups}
    names = dict.fromkeys(Path(script).name.removesuffix(".sh") for script in scripts)
    if unknown := [name for name in names if name not in by_name]:
        raise ConfigError(f"--instance {unknown[0]} is not one of this host's: {', '.join(by_name)}")
    return [by_name[name] for name in names]


def _ports(topology: Topology, host: Host, groups: list[EngineGroup], *, has_proxy: bool) -> dict[int, str]:
    wanted: dict[int, str] = {}
    for replica in proxies.replicas(topology):
        if has_proxy and replica.host == host.address:
            wanted |= dict.fromkeys((replica.port, replica.register_port), f"{replica.name}.sh")
    for group in groups:
        coordination = group.ports.rpc if group.host_rank == 0 else ()
        wanted |= dict.fromkeys((*group.ports.http, *coordination, *group.ports.pipe), f"{group.name}.sh")
    return wanted


def _count_workers(topology: Topology, group: EngineGroup) -> int:
    return len(group.ranks) * topology.sides[group.side].workers


def _worker(placement: Placement, group: EngineGroup, rank: int) -> Worker:
    index = group.devices[rank] if group.devices else None
    worker = Worker(group.side, group.host.address, f"worker {rank} of {group.name}", index)
    if placement.topology.uses_pipe:
        worker.tp_rank, worker.ip = rank, placement.device_ips(group)[rank]
        worker.pipe = engines.transfer_config(placement, group, proxy="", port=group.ports.http.start)
    return worker
