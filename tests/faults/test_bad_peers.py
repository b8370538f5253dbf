"""A bad peer costs one failure at most, and delays nobody else.

Bad peers would hold what they have for ten minutes, so a pull that waited for them would time out.
"""

import ctypes
import os
import socket
import struct
from threading import Barrier

import psutil

from ascend_kv.transports.host.transport import HostLink
from tests.rigs import MIB, TCP, NodeHost, pulls_exactly
from tests.support import eventually

_PATIENT = {"timeout_s": 600, "lease_s": 600}
_PACKED = TCP.with_settings(route="packed", staging_bytes=MIB)
_BLOCKS = list(range(12))  # which take several chunks
_SO_ATTACH_FILTER, _BPF_RETURN = 26, 6


def _drop_all_flows(_):
    """Has the kernel drop each packet of this process's open connections, as a firewall would."""
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            with socket.socket(fileno=os.dup(connection.fd)) as flow:
                flow.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _fill_the_pool(host, tickets):
    """Starts reads together until the link has pooled several connections."""
    together, read = Barrier(len(tickets)), HostLink.read
    HostLink.read = lambda *args: (together.wait(60), read(*args))
    host.start_pulls(*((ticket, [block]) for block, ticket in enumerate(tickets)))
    assert not any(host.finish_pulls())
    HostLink.read = read
    return len([each for each in psutil.Process().net_connections("tcp") if each.raddr])


def test_pulls_go_on_when_a_firewall_drops_the_old_flows(spawn):
    owner, reader = (spawn(NodeHost, TCP, "large", 4, timeout_s=5, lease_s=60) for _ in range(2))
    assert eventually(lambda: reader.run(_fill_the_pool, [owner.offer([0]) for _ in range(4)]) > 2, 60)
    owner.run(_drop_all_flows)
    for _ in range(4):
        assert pulls_exactly(owner, reader, [1], [2])
