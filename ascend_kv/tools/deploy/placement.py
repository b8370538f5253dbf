"""Assigns each engine its host, devices and ports.

An instance stays where the output folder's scripts have it. The others take the first free devices,
prefill before decode.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, takewhile
from pathlib import Path
from typing import NamedTuple

from ascend_kv.tools.deploy import doubts, limits, model_sizes, ports, rules, source, written
from ascend_kv.tools.deploy.source import FieldError
from ascend_kv.tools.deploy.topology import Host, Topology, parse
from ascend_kv.tools.deploy.written import Place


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

    @property
    def place(self) -> Place:
        return Place(self.host.address, self.devices, tuple(self.ports.http))


class Placement(NamedTuple):
    """A topology, and the engine groups into which its instances are divided."""

    topology: Topology
    groups: list[EngineGroup]

    def device_ips(self, group: EngineGroup) -> list[str]:
        known = dict(zip(self.topology.devices_of(group.host), group.host.device_ips, strict=True))
        return [known[device] for device in group.devices]


def load(path: Path, earlier: Mapping[str, Place] | None = None) -> Placement:
    """Reads a topology and places its instances. `earlier` defaults to the places in the folder beside it."""
    text = source.read(path)
    topology = parse(text)
    if errors := list(rules.check(topology)):
        raise text.explain(*errors)
    text.warn(*doubts.find(topology, text.values))
    models = model_sizes.read_configs(topology, text)
    if errors := [*model_sizes.check(topology, models), *limits.check(topology, models)]:
        raise text.explain(*errors)
    if earlier is None:
        earlier = written.places(written.default_folder(path))
    try:
        ports.require_no_clash(topology)
        return _place_all(topology, earlier)
    except FieldError as error:
        raise text.explain(_with_remedy(error, topology, earlier)) from None


def _with_remedy(error: FieldError, topology: Topology, earlier: Mapping[str, Place]) -> FieldError:
    """Names the scripts that would have to move, if the fleet would fit then."""
    with suppress(FieldError):
        groups = _place_all(topology, {}).groups
        if moved := [
            f"{each.name}.sh" for each in groups if earlier.get(each.name, each.place) != each.place
        ]:
            return FieldError(error.location, f"{error}, or use --repack, which moves {', '.join(moved)}")
    return error


def _place_all(topology: Topology, earlier: Mapping[str, Place]) -> Placement:
    placement, unplaced = Placement(topology, []), []
    for name, side in topology.sides.items():
        for instance in range(side.instances):
            kept = _keep(placement, name, instance, _places_of(f"{name}-{instance}", earlier))
            placement.groups.extend(kept)
            if not kept:
                unplaced.append((name, instance))
    for name, instance in unplaced:
        placement.groups.extend(list(_place(placement, name, instance)))
    placement.groups.sort(key=lambda group: (group.side == "decode", group.instance))
    return placement


def _places_of(instance: str, earlier: Mapping[str, Place]) -> list[Place]:
    names = takewhile(earlier.__contains__, (f"{instance}-{host_rank}" for host_rank in count()))
    return [earlier[instance]] if instance in earlier else [earlier[name] for name in names]


def _keep(placement: Placement, name: str, instance: int, places: list[Place]) -> list[EngineGroup]:
    """Returns an instance's groups at these places, or none if the topology no longer allows them."""
    topology, side = placement.topology, placement.topology.sides[name]
    allowed = {host.address: host for host in _hosts_of(topology, name)}
    if not places or any(place.host not in allowed for place in places):
        return []
    hosts, http = [allowed[place.host] for place in places], places[0].ports
    free = {tuple(each.http): each for each in _free_ports(placement, name, len(http), hosts)}
    if len(http) * len(places) != side.dp or http not in free:
        return []
    wanted = len(http) * side.workers if topology.on_npus else 0
    for host, place in zip(hosts, places, strict=True):
        if len(place.devices) != wanted or not set(place.devices) <= set(_free_devices(placement, host)):
            return []
    return [
        EngineGroup(name, instance, host_rank, len(hosts), host, hosts[0], place.devices, free[http])
        for host_rank, (host, place) in enumerate(zip(hosts, places, strict=True))
    ]


def _place(placement: Placement, name: str, instance: int) -> Iterator[EngineGroup]:
    topology, side = placement.topology, placement.topology.sides[name]
    hosts = _hosts_of(topology, name)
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
    if not (free := next(_free_ports(placement, name, engines, chosen), None)):
        raise FieldError((name,), f"it needs more than {ports.PER_SIDE} ports on one host; add hosts")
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


def _hosts_of(topology: Topology, name: str) -> list[Host]:
    own = topology.sides[name].hosts
    return [host for host in topology.hosts if not own or host.address in own]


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
    return max(each for each in range(1, room // side.workers + 1) if side.dp % each == 0)


def _free_ports(
    placement: Placement, name: str, engines: int, hosts: list[Host]
) -> Iterator[ports.GroupPorts]:
    # An instance has the same ports on all its hosts, as the pods of one Kubernetes replica must.
    taken = {port for group in placement.groups if group.host in hosts for port in chain(*group.ports)}
    return (
        each for each in ports.for_groups(placement.topology, name, engines) if taken.isdisjoint(chain(*each))
    )


def _free_devices(placement: Placement, host: Host) -> tuple[int, ...]:
    taken = {device for group in placement.groups if group.host is host for device in group.devices}
    return tuple(device for device in placement.topology.devices_of(host) if device not in taken)
