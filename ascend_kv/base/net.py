"""Addresses: finding our own, resolving a peer's, and listening."""

import errno
import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from typing import NamedTuple

from ascend_kv.base.resources import capacity_errors
from ascend_kv.errors import ConfigError, PeerError

log = logging.getLogger(__name__)


class Address(NamedTuple):
    """A host, by name or number, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = str(text).strip().rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
            raise ConfigError(f"{text!r} is not an address of the form host:port")
        return cls(host.strip("[]"), int(port))

    def resolved(self) -> "Address":
        return Address(resolve(self.host), self.port)


def resolve(host: str) -> str:
    """A numeric address for `host`. Both ends prefer IPv4, so they agree on a name that has both."""
    if is_numeric(host):
        return host
    try:
        with capacity_errors():
            found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise PeerError(f"cannot resolve the host name {host!r}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def default_host() -> str:
    """The address to listen at: VLLM_HOST_IP, else the default route's address, else loopback."""
    if configured := os.environ.get("VLLM_HOST_IP", "").strip():
        return configured
    # Connecting a datagram socket only looks the route up; nothing is sent.
    for elsewhere in ("203.0.113.1", "2001:db8::1"):
        with suppress(OSError), socket.socket(family_of(elsewhere), socket.SOCK_DGRAM) as probe:
            probe.connect((elsewhere, 9))
            return str(probe.getsockname()[0])
    return "127.0.0.1"


def is_wildcard(host: str) -> bool:
    return is_numeric(host) and ipaddress.ip_address(host).is_unspecified


def is_ours(host: str) -> bool:
    """Whether this machine can listen at `host`."""
    try:
        ip = resolve(host)
        with capacity_errors(), socket.socket(family_of(ip)) as probe:
            probe.bind((ip, 0))
    except OSError:
        return False
    return True


@cache
def warn_if_exposed(ip: str) -> None:
    """Warns, once for each address, that a listener without a secret is not on loopback."""
    if not ipaddress.ip_address(ip).is_loopback:
        log.warning(
            "listening at %s without a secret, so that whoever reaches it is trusted; "
            "set ASCEND_KV_SECRET or ASCEND_KV_SECRET_FILE",
            ip,
        )


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def listen(ips: Sequence[str], ports: Sequence[int]) -> list[socket.socket]:
    """A listening socket on each of `ips`, all at the first of `ports` that is free. Port 0 is any port."""
    for port in ports:
        with ExitStack() as unless_all_succeed:
            listeners = []
            try:
                for ip in ips:
                    listener = _listen_at(ip, port)
                    listeners.append(unless_all_succeed.enter_context(listener))
                    listener.setblocking(False)
                    port = listener.getsockname()[1]
            except OSError as error:
                if error.errno == errno.EADDRINUSE and len(ports) > 1:
                    continue
                raise ConfigError(
                    f"cannot listen at {Address(ip, port)}: {os.strerror(error.errno or 0)}"
                ) from None
            unless_all_succeed.pop_all()
            return listeners
    raise ConfigError(f"every port from {min(ports)} to {max(ports)} is in use; widen port_range")


def free_port() -> int:
    """Finds a free loopback port, for a program that must be told one. Another may take it meanwhile."""
    with listen(["127.0.0.1"], [0])[0] as probe:
        return int(probe.getsockname()[1])


@capacity_errors()
def _listen_at(ip: str, port: int) -> socket.socket:
    return socket.create_server(
        (ip, port), family=family_of(ip), backlog=socket.SOMAXCONN, dualstack_ipv6=ip == "::"
    )


@lru_cache(maxsize=4096)
def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
