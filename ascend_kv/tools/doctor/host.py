"""The checks that any host needs: its address, ports, shared memory and secret."""

import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from ascend_kv.base import net
from ascend_kv.errors import ConfigError, KVError
from ascend_kv.memory import _native
from ascend_kv.tools.doctor.findings import Finding, fault, ok, warning
from ascend_kv.tools.doctor.scope import CheckScope

_SHM_BYTES = 1 << 30
_PORTS_PER_WORKER = 4  # two for the worker, and at most two for its scheduler


def check(scope: CheckScope) -> Iterator[Finding]:
    yield from _check_address(scope)
    if net.is_ours(scope.address):
        yield from _check_ports(scope)
    yield from _check_shared_memory()
    yield from _check_secret(scope)


def _check_address(scope: CheckScope) -> Iterator[Finding]:
    interfaces = [name for _, name in socket.if_nameindex()]
    if not net.is_ours(scope.address):
        remedy = "give the host's own address, not a device's, and in a container use host networking"
        yield fault("address", f"this host cannot listen at {scope.address}", remedy)
    elif scope.interface and scope.interface not in interfaces:
        remedy = f"set interface in the topology to the one with {scope.address}: {', '.join(interfaces)}"
        yield fault("address", f"there is no network interface {scope.interface}", remedy)
    else:
        yield ok("address", f"{socket.gethostname()} can listen at {scope.address}")


def _check_ports(scope: CheckScope) -> Iterator[Finding]:
    taken = [port for port in scope.ports if not _is_free(scope.address, port)]
    for port in taken:
        remedy = f"stop what `ss -ltnp 'sport = :{port}'` shows, or choose other ports"
        yield fault("ports", f"port {port}, for {scope.ports[port]}, cannot be bound", remedy)
    if scope.ports and not taken:
        yield ok("ports", f"all {len(scope.ports)} fixed ports are free")
    if ends := scope.settings.port_range:
        free = sum(_is_free(scope.address, port) for port in scope.settings.free_ports)
        if free < (needed := _PORTS_PER_WORKER * len(scope.workers)):
            message = f"the connectors may need {needed} ports of {ends[0]}-{ends[1]}, and {free} are free"
            yield fault("ports", message, "move first_port, or put fewer workers on this host")
    if exposed := [port for port in scope.ports if port in _outgoing_ports()]:
        remedy = "choose ports outside net.ipv4.ip_local_port_range"
        yield warning("ports", f"an outgoing connection may take port {exposed[0]} at any time", remedy)


def _is_free(address: str, port: int) -> bool:
    with suppress(ConfigError), net.listen([address], [port])[0]:
        return True
    return False


def _outgoing_ports() -> range:
    with suppress(OSError):
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        return range(first, last + 1)
    return range(0)


def _check_shared_memory() -> Iterator[Finding]:
    try:
        _native.SharedMemory(1)  # conda-forge's Pythons have no os.memfd_create
        free = shutil.disk_usage("/dev/shm").free
    except (OSError, KVError) as error:
        yield fault("memory", f"there is no shared memory: {error}", "allow memfd_create, and mount /dev/shm")
        return
    message = f"/dev/shm has {free >> 20:,} MiB free"
    if free < _SHM_BYTES * 0.9:
        remedy = "vLLM's workers need about 1 GiB: use docker's --shm-size=1g, or an emptyDir in memory"
        yield warning("memory", message, remedy)
    else:
        yield ok("memory", message)


def _check_secret(scope: CheckScope) -> Iterator[Finding]:
    if scope.settings.secret:
        yield ok("secret", "a secret is set")
    elif scope.topology and scope.topology.secret:
        remedy = "copy the folder that deploy wrote beside the topology, or set ASCEND_KV_SECRET_FILE"
        yield fault("secret", "the scripts need a secret, and there is none", remedy)
    elif not ip_address(scope.address).is_loopback:
        remedy = "set ASCEND_KV_SECRET_FILE to a copy of one random file on every host"
        yield warning("secret", "there is no secret, so strangers on this network are not kept out", remedy)
