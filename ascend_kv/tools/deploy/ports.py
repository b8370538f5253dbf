"""A fleet's ports. Every host has the same layout, so that one firewall rule serves them all."""

from collections.abc import Iterator
from typing import NamedTuple

from ascend_kv.tools.deploy import proxies
from ascend_kv.tools.deploy.source import FieldError, Location
from ascend_kv.tools.deploy.topology import Topology

PER_SIDE = 100
_FOR_KV = 200

_Use = tuple[Location, str, range]  # the field that sets some ports, who uses them, and the ports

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


def for_groups(topology: Topology, side_name: str, engines: int) -> Iterator[GroupPorts]:
    """Yields the ports that a side's first group on a host would have, then its second's, and so on."""
    side = topology.sides[side_name]
    first = topology.first_port + (PER_SIDE if side_name == "decode" else 0)
    sizes = engines, int(side.dp > 1), side.tp if topology.uses_pipe else 0
    for slot in range(PER_SIDE // sum(sizes)):
        http = _port_range(first + slot * sum(sizes), sizes[0])
        rpc = _port_range(http.stop, sizes[1])
        yield GroupPorts(http, rpc, _port_range(rpc.stop, sizes[2]))


def for_kv(topology: Topology) -> range:
    """Returns the range in which all the connectors of a host find free ports."""
    return _port_range(topology.first_port + 2 * PER_SIDE, _FOR_KV)


def require_no_clash(topology: Topology) -> None:
    engines: _Use = ("first_port",), "the engines", range(topology.first_port, for_kv(topology).stop)
    for host in dict.fromkeys(topology.proxy_hosts):
        _require_apart([engines, *_used_by_proxies(topology, host)])


def _used_by_proxies(topology: Topology, host: str) -> Iterator[_Use]:
    for replica in proxies.replicas(topology):
        if replica.host == host:
            whose = "the proxy's" if replica.name == "proxy" else f"{replica.name}'s"
            yield ("proxy", "port"), f"{whose} HTTP", _port_range(replica.port, 1)
            yield ("proxy", "register_port"), f"{whose} registration", _port_range(replica.register_port, 1)


def _require_apart(uses: list[_Use]) -> None:
    taken = dict(RESERVED)
    for location, user, ports in uses:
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
