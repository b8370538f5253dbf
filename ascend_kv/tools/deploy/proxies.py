"""The proxy's replicas: where each listens, and its command."""

from typing import NamedTuple

from ascend_kv.tools.deploy.topology import Topology


class Replica(NamedTuple):
    """One proxy process, named as its script is."""

    name: str
    host: str
    port: int
    register_port: int

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"


def replicas(topology: Topology) -> list[Replica]:
    """Lists the replicas. Each further one on a host takes ports that are higher by two."""
    hosts, proxy, found = topology.proxy_hosts, topology.proxy, []
    for index, host in enumerate(hosts):
        step = 2 * hosts[:index].count(host)
        name = f"proxy-{index}" if index else "proxy"
        found.append(Replica(name, host, proxy.port + step, proxy.register_port + step))
    return found


def proxy_ip(topology: Topology) -> str:
    """Returns the `proxy_ip` with which an engine on a host registers with every replica."""
    if len(topology.proxy_hosts) == 1:
        return topology.proxy_hosts[0]
    return ",".join(f"{replica.host}:{replica.register_port}" for replica in replicas(topology))


def command(topology: Topology, replica: Replica) -> list[str]:
    flags = {
        "--host": replica.host,
        "--port": replica.port,
        "--register-port": replica.register_port,
        "--skip-prefill": topology.proxy.skip_prefill,
        "--shutdown-timeout": topology.proxy.shutdown_timeout_s and f"{topology.proxy.shutdown_timeout_s:g}",
    }
    return [
        "ascend-kv",
        "proxy",
        *(word for flag, value in flags.items() if value for word in (flag, str(value))),
    ]
