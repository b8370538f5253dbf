"""Assigns each engine its host, devices and ports."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ascend_kv.tools.deploy import doubts, limits, model_sizes, ports, source
from ascend_kv.tools.deploy.source import FieldError
from ascend_kv.tools.deploy.topology import Host, Topology, parse


class EngineGroup(NamedTuple):
    """The engines that one instance has on one host: a script, or a pod. An engine is one `vllm serve`."""

    side: str
    instance: int
    host_rank: int
    num_hosts: int  # that the instance spans
    host: Host
    leader: Host  # of the instance's data parallel rank 0
    devices: tuple[int, ...]  # none on a CPU
    ports: ports.GroupPorts

    @property
    def name(self) -> str:
        return f"{self.side}-{self.instance}" + (f"-{self.host_rank}" if self.num_hosts > 1 else "")

    @property
    def ranks(self) -> range:
        engines = len(self.ports.http)
        return range(self.host_rank * engines, (self.host_rank + 1) * engines)


class Placement(NamedTuple):
    """A topology, and the engine groups into which its instances are divided."""

    topology: Topology
    groups: list[EngineGroup]

    def device_ips(self, group: EngineGroup) -> list[str]:
        known = dict(zip(self.topology.devices_of(group.host), group.host.device_ips, strict=True))
        return [known[device] for device in group.devices]


def load(path: Path) -> Placement:
    text = source.read(path)
    topology = parse(text)
    text.warn(*doubts.find(topology, text.values))
    models = model_sizes.read_configs(topology, text)
    if errors := [*model_sizes.check(topology, models), *limits.check(topology, models)]:
        raise text.explain(*errors)
    try:
        ports.require_no_clash(topology)
        placement = Placement(topology, [])
        for side in topology.sides:
            for instance in range(topology.sides[side].instances):
                placement.groups.extend(list(_place(placement, side, instance)))
    except FieldError as error:
        raise text.explain(error) from None
    return placement


def _place(placement: Placement, name: str, instance: int) -> Iterator[EngineGroup]:
    topology, side = placement.topology, placement.topology.sides[name]
    hosts = [host for host in topology.hosts if not side.hosts or host.address in side.hosts]
    engines = _engines_per_host(topology, name, hosts)
    num_hosts, wanted = side.dp // engines, engines * side.workers if topology.on_npus else 0
    if not topology.on_npus:  # a CPU host never runs out of devices, so prefer the least used
        hosts.sort(key=lambda host: sum(group.host is host for group in placement.groups))
    candidates = [host for host in hosts if len(_free_devices(placement, host)) >= wanted]
    if len(candidates) < num_hosts:
        raise FieldError(
            (name,),
            f"instance {instance} (dp {side.dp} x {side.shape}) needs {num_hosts} host(s) "
            f"with {wanted} free devices, and {len(candidates)} are left; add hosts or lower the sizes",
        )
    chosen = candidates[:num_hosts]
    # An instance has the same ports on all its hosts, as the pods of one Kubernetes replica must.
    used = {group.ports for group in placement.groups if group.host in chosen}
    slots = (ports.for_group(topology, name, slot, engines) for slot in range(len(used) + 1))
    free = next(each for each in slots if each not in used)
    for host_rank, host in enumerate(chosen):
        yield EngineGroup(
            name,
            instance,
            host_rank,
            num_hosts,
            host,
            chosen[0],
            _free_devices(placement, host)[:wanted],
            free,
        )


def _engines_per_host(topology: Topology, name: str, hosts: list[Host]) -> int:
    """Returns the most engines that fit on a host while dividing an instance evenly over its hosts."""
    side = topology.sides[name]
    if not topology.on_npus:
        return side.dp
    room = max(len(topology.devices_of(host)) for host in hosts)
    if side.workers > room:
        raise FieldError(
            (name, "pcp" if side.pcp > 1 else "tp"),
            f"an engine of {side.shape} must fit on one host, which has {room} devices; "
            "start larger engines with scripts of your own",
        )
    return max(count for count in range(1, room // side.workers + 1) if side.dp % count == 0)


def _free_devices(placement: Placement, host: Host) -> tuple[int, ...]:
    taken = {device for group in placement.groups if group.host is host for device in group.devices}
    return tuple(device for device in placement.topology.devices_of(host) if device not in taken)
