"""Which engine runs on which host, devices and ports."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ascend_kv.tools.deploy import ports, source
from ascend_kv.tools.deploy.source import FieldError
from ascend_kv.tools.deploy.topology import Host, Topology, parse


class Share(NamedTuple):
    """The engines that one instance has on one host: a script, or a pod. An engine is one `vllm serve`."""

    side: str
    instance: int
    part: int
    parts: int  # the instance's hosts
    host: Host
    leader: Host  # of the instance's data parallel rank 0
    devices: tuple[int, ...]  # none on a CPU
    ports: ports.SharePorts

    @property
    def name(self) -> str:
        return f"{self.side}-{self.instance}" + (f"-{self.part}" if self.parts > 1 else "")

    @property
    def ranks(self) -> range:
        engines = len(self.ports.http)
        return range(self.part * engines, (self.part + 1) * engines)


class Fleet(NamedTuple):
    topology: Topology
    shares: list[Share]

    def device_ips(self, share: Share) -> list[str]:
        known = dict(zip(self.topology.devices_of(share.host), share.host.device_ips, strict=True))
        return [known[device] for device in share.devices]


def load(path: Path) -> Fleet:
    text = source.read(path)
    topology = parse(text)
    try:
        ports.require_no_clash(topology)
        fleet = Fleet(topology, [])
        for side in topology.sides:
            for instance in range(topology.sides[side].instances):
                fleet.shares.extend(list(_place(fleet, side, instance)))
    except FieldError as mistake:
        raise text.explain(mistake) from None
    return fleet


def _place(fleet: Fleet, name: str, instance: int) -> Iterator[Share]:
    topology, side = fleet.topology, fleet.topology.sides[name]
    hosts = [host for host in topology.hosts if not side.hosts or host.address in side.hosts]
    engines = _engines_per_host(topology, name, hosts)
    parts, wanted = side.dp // engines, engines * side.workers if topology.on_npus else 0
    if not topology.on_npus:  # nothing fills up, so spread them
        hosts.sort(key=lambda host: sum(share.host is host for share in fleet.shares))
    roomy = [host for host in hosts if len(_free_devices(fleet, host)) >= wanted]
    if len(roomy) < parts:
        raise FieldError(
            (name,),
            f"instance {instance} (dp {side.dp} x tp {side.tp} x pp {side.pp}) needs {parts} host(s) with "
            f"{wanted} free devices, and {len(roomy)} are left; add hosts or lower the sizes",
        )
    chosen = roomy[:parts]
    # An instance has the same ports on all its hosts, as the pods of a group must.
    used = {share.ports for share in fleet.shares if share.host in chosen}
    slots = (ports.of_share(topology, name, slot, engines) for slot in range(len(used) + 1))
    free = next(each for each in slots if each not in used)
    for part, host in enumerate(chosen):
        yield Share(name, instance, part, parts, host, chosen[0], _free_devices(fleet, host)[:wanted], free)


def _engines_per_host(topology: Topology, name: str, hosts: list[Host]) -> int:
    """As many as fit, such that all of an instance's hosts have the same number."""
    side = topology.sides[name]
    if not topology.on_npus:
        return side.dp
    room = max(len(topology.devices_of(host)) for host in hosts)
    if side.workers > room:
        raise FieldError(
            (name, "tp"),
            f"an engine of tp {side.tp} x pp {side.pp} must fit on one host, which has {room} devices",
        )
    return max(count for count in range(1, room // side.workers + 1) if side.dp % count == 0)


def _free_devices(fleet: Fleet, host: Host) -> tuple[int, ...]:
    taken = {device for share in fleet.shares if share.host is host for device in share.devices}
    return tuple(device for device in fleet.topology.devices_of(host) if device not in taken)
