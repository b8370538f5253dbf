"""A bad peer costs one failure at most, and delays nobody else.

Bad peers would hold what they have for ten minutes, so a pull that waited for them would time out.
"""

import ctypes
import os
import signal
import socket
import struct
from functools import partial
from itertools import count
from threading import Barrier
from types import SimpleNamespace

import psutil
import pytest

from ascend_kv.transports.datadist.transport import _RemoteLink
from ascend_kv.transports.host.transport import HostLink
from tests.rigs import MIB, TCP, NodeHost, emulated, pulls_exactly
from tests.support import eventually

_PATIENT = {"timeout_s": 600, "lease_s": 600}
_PACKED = TCP.with_settings(route="packed", staging_bytes=MIB)
_EMULATED = emulated(route="packed").with_settings(staging_bytes=MIB)
_NAMES = ["tcp", "datadist"]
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
    host.node._agent._peers.clear()  # so that the reads go through Python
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


def _freeze_in_mid_pull(_, pid):
    """Stops a process, perhaps this one, just before we read the second chunk of the next pull."""
    read, order, reads = _RemoteLink.read, HostLink.order, count(1)

    def freezing(take, *args):
        if next(reads) == 2:
            _RemoteLink.read, HostLink.order = read, order
            os.kill(pid, signal.SIGSTOP)
            assert eventually(lambda: pid == os.getpid() or _is_stopped(pid))
        take(*args)

    def order_and_freeze(*args):
        chunks = order(*args)
        return SimpleNamespace(receive=partial(freezing, chunks.receive), close=chunks.close)

    _RemoteLink.read, HostLink.order = (lambda *args: freezing(read, *args)), order_and_freeze


def _is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def _pull_and_freeze(owner, reader, victim, blocks):
    reader.run(_freeze_in_mid_pull, victim.pid)
    reader.begin("start_pulls", (owner.offer(blocks), blocks))
    assert eventually(lambda: _is_stopped(victim.pid), 30)


@pytest.mark.parametrize("rig", [_PACKED, _EMULATED], ids=_NAMES)
def test_frozen_readers_delay_nobody_and_finish_when_they_thaw(spawn, rig):
    owner, healthy = spawn(NodeHost, rig, **_PATIENT), spawn(NodeHost, rig, device=1, timeout_s=30)
    readers = [spawn(NodeHost, rig, device=device, **_PATIENT) for device in range(2, 8)]
    expected = [reader.snapshot().after_pulling(owner.snapshot(), _BLOCKS, _BLOCKS) for reader in readers]
    for reader in readers:
        _pull_and_freeze(owner, reader, reader, _BLOCKS)
    assert pulls_exactly(owner, healthy, _BLOCKS, _BLOCKS)
    for reader, whole in zip(readers, expected, strict=True):
        os.kill(reader.pid, signal.SIGCONT)
        assert reader.finish_pulls() == [None]
        assert reader.snapshot() == whole


def _pull_within(host, ticket, blocks, timeout_s):
    host.node.pull(ticket, blocks).result(timeout_s)


@pytest.mark.parametrize(("rig", "devices"), [(_PACKED, [0] * 9), (_EMULATED, range(2, 8))], ids=_NAMES)
def test_frozen_owners_delay_nobody(spawn, rig, devices):
    reader, healthy = spawn(NodeHost, rig, **_PATIENT), spawn(NodeHost, rig, device=1)
    for owner in [spawn(NodeHost, rig, device=device) for device in devices]:
        _pull_and_freeze(owner, reader, owner, list(range(20, 32)))
    reader.run(_pull_within, healthy.offer(_BLOCKS), _BLOCKS, 30)
    ours = reader.snapshot()
    assert ours == ours.after_pulling(healthy.snapshot(), _BLOCKS, _BLOCKS)
