"""A fleet's ports. Every host has the same layout, so that one firewall rule serves them all."""

from typing import NamedTuple

from ascend_kv.tools.deploy.source import FieldError, Location
from ascend_kv.tools.deploy.topology import Topology

_PER_SIDE = 100
_FOR_KV = 200

RESERVED = {
    "vllm-ascend's LLMDataDist connector": range(5557, 5573),
    "vLLM's default kv_port": range(14579, 14580),
    "the device NICs' listener": range(16666, 16667),
    "Mooncake's Ascend transport, torchrun and vllm-router": range(20000, 36000),
    "Linux's outgoing connections and HCCL": range(32768, 61000),
}


class GroupPorts(NamedTuple):
    """The ports of one engine group."""

    http: range
    rpc: range  # one, for data parallel coordination, or none
    pipe: range  # one for each rank of a V0 engine, or none


def for_group(topology: Topology, side_name: str, slot: int, engines: int) -> GroupPorts:
    """Returns the ports of a side's `slot`-th instance on a host. A new instance moves no other's."""
    side = topology.sides[side_name]
    start = topology.first_port + (_PER_SIDE if side_name == "decode" else 0)
    sizes = engines, int(side.dp > 1), side.tp if topology.uses_pipe else 0
    if (slot + 1) * sum(sizes) > _PER_SIDE:
        raise FieldError((side_name,), f"it needs more than {_PER_SIDE} ports on one host; add hosts")
    http = _port_range(start + slot * sum(sizes), sizes[0])
    rpc = _port_range(http.stop, sizes[1])
    return GroupPorts(http, rpc, _port_range(rpc.stop, sizes[2]))


def for_kv(topology: Topology) -> range:
    """Returns the range in which all the connectors of a host find free ports."""
    return _port_range(topology.first_port + 2 * _PER_SIDE, _FOR_KV)


def require_no_clash(topology: Topology) -> None:
    wanted: dict[Location, tuple[str, range]] = {
        ("first_port",): ("the engines", range(topology.first_port, for_kv(topology).stop)),
        ("proxy", "port"): ("the proxy's HTTP", _port_range(topology.proxy.port, 1)),
        ("proxy", "register_port"): (
            "the proxy's registration",
            _port_range(topology.proxy.register_port, 1),
        ),
    }
    taken = dict(RESERVED)
    for location, (user, ports) in wanted.items():
        if ports.stop > 65536:
            raise FieldError(location, f"{user} would take {describe(ports)}, past the last port")
        for other, theirs in taken.items():
            if ports.start < theirs.stop and theirs.start < ports.stop:
                raise FieldError(
                    location, f"{describe(ports)}, for {user}, clashes with {describe(theirs)}, for {other}"
                )
        taken[user] = ports


def describe(numbers: range) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def _port_range(first: int, count: int) -> range:
    return range(first, first + count)
