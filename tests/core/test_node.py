"""What does not depend on the transport, or belongs to local and tcp alone."""

import ctypes
import gc
import logging
import mmap
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import msgpack
import pytest
import torch
import zmq

from ascend_kv import Node, empty, release
from ascend_kv.control import wire
from ascend_kv.errors import BlockError, ClosedError, ConfigError, KVError, LeaseError, PeerError, TicketError
from ascend_kv.memory import _native
from ascend_kv.memory.plan import Copy, as_blocks
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.base import StoreMetadata
from tests.rigs import LOCAL, MAPPED, TCP, NodeHost, Rig, pulls_exactly
from tests.support import eventually, free_port, frozen, resources


@pytest.fixture
def caches():
    return [torch.arange(8 * 1024.0).view(8, 1024)]


def test_importing_loads_neither_torch_nor_vllm_nor_cann():
    code = "import sys, ascend_kv; print({'torch', 'vllm', 'torch_npu', 'llm_datadist'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_node_left_open_does_not_hold_up_the_exit():
    code = "import torch, ascend_kv; n = ascend_kv.Node([torch.ones(4, 9)]); n.pull(n.offer([0]).ticket, [1])"
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (finished.returncode, finished.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"transport": "rdma"}, "'rdma' for transport"),
        ({"lease_s": 0}, "0 for lease_s"),
        ({"lease_s": float("nan")}, "nan for lease_s"),
        ({"port": 70000}, "70000 for port"),
        ({"port_range": "9-3"}, "'9-3' for port_range"),
        ({"host": "a..b"}, "cannot resolve"),
        ({"transport": "datadist"}, "install the CANN toolkit"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_nothing(caches, setting, cause):
    threads = threading.active_count()
    with pytest.raises(ConfigError, match=cause):
        Node(caches, **setting)
    assert threading.active_count() <= threads
    assert "llm_datadist" not in sys.modules


def test_a_taken_port_is_named_or_skipped(caches):
    with Node(caches) as first:
        port = first.offer([0]).ticket["port"]
        with pytest.raises(ConfigError, match=f"127.0.0.1:{port}: Address already in use"):
            Node(caches, port=port)
        with Node(caches, port_range=(port, port + 50)) as second:
            assert port < second.offer([0]).ticket["port"] <= port + 50


@pytest.mark.parametrize("host", ["::1", "localhost", "127.0.0.2"])
def test_tcp_takes_ipv6_and_names(spawn, host):
    if host == "::1" and not Path("/proc/net/if_inet6").exists():
        pytest.skip("this machine has no IPv6")
    producer = spawn(NodeHost, TCP, host=host)
    assert producer.offer([0])["host"] == host
    assert pulls_exactly(producer, spawn(NodeHost, TCP))


@pytest.mark.parametrize(("served", "chosen"), [("auto", "local"), ("tcp", "tcp")])
def test_auto_logs_its_choice(caches, caplog, served, chosen):
    with caplog.at_level(logging.INFO), Node(caches, transport=served) as owner, Node(caches) as reader:
        reader.pull(owner.offer([0]).ticket, [1]).result()
    assert f"over {chosen}" in caplog.text


def test_a_named_transport_never_falls_back(caches):
    with Node(caches, transport="tcp") as owner, Node(caches, transport="local") as reader:
        error = reader.pull(owner.offer([0]).ticket, [1]).exception()
    assert "serves over tcp, but our transport is local" in str(error)


def test_caches_may_be_nested_as_vllm_gives_them():
    source, destination = torch.rand(2, 4, 8), torch.zeros(2, 4, 8)
    with Node({"layer": (source[0], source[1])}) as owner, Node(list(destination)) as reader:
        ticket = owner.offer(torch.tensor([3])).ticket
        gc.collect()  # dropping the lease object ends nothing
        reader.pull(ticket, range(1)).result()
    assert torch.equal(destination[:, 0], source[:, 3])


def test_queued_pulls_keep_their_leases_and_a_cancelled_one_keeps_its_ticket(caches):
    with Node(caches, lease_s=1) as owner, Node(caches) as reader:
        _, may_read = _hold_reads(reader)
        leases = [owner.offer([0]) for _ in range(7)]
        pulls = [reader.pull(lease.ticket, [1 + turn]) for turn, lease in enumerate(leases)]
        assert pulls[-1].cancel()
        assert not leases[-2].wait(3)
        assert leases[-1].wait(5)
        may_read.set()
        assert [pull.exception() for pull in pulls[:-1]] == [None] * 6
    assert not torch.equal(caches[0][7], caches[0][0])


def test_closing_fails_pulls_that_wait_for_a_frozen_peer(spawn, caches):
    owner = spawn(NodeHost, TCP)
    tickets = [owner.offer([0]) for _ in range(8)]
    with frozen(owner), Node(caches, timeout_s=600) as reader:
        pulls = [reader.pull(ticket, [1]) for ticket in tickets]
    assert all(isinstance(pull.exception(0), ClosedError) for pull in pulls)


def _hold_reads(node):
    """Returns two events: one is set when a read begins, and the other lets it go on."""
    store, began, may_read = node._agent.store, threading.Event(), threading.Event()
    read = store.read
    store.read = lambda *args: began.set() or (may_read.wait(30) and read(*args))
    return began, may_read


def test_every_close_waits_for_the_pulls_and_the_claims_are_given_up(caches):
    with Node(caches, lease_s=600) as owner, ThreadPoolExecutor(2) as closers:
        reader, lease = Node(caches), owner.offer([0])
        began, may_read = _hold_reads(reader)
        pull = reader.pull(lease.ticket, [1])
        pull.add_done_callback(lambda _: reader.close())
        assert began.wait(30)
        closes = [closers.submit(reader.close) for _ in range(2)]
        assert not wait(closes, 0.5).done
        may_read.set()
        assert not wait(closes, 30).not_done
        assert pull.exception(0)
        with Node(caches) as another:
            another.pull(lease.ticket, [1]).result()
        assert lease.wait(30)


def test_calls_that_race_with_close_fail_as_closed(caches):
    def offer_until_it_fails(node):
        while True:
            node.offer([0]).revoke()

    for _ in range(20):
        with ThreadPoolExecutor(3) as threads, Node(caches) as node:
            racers = [threads.submit(offer_until_it_fails, node) for _ in range(3)]
        assert {type(racer.exception()) for racer in racers} == {ClosedError}


def test_a_lease_ends_though_its_owners_callback_fails(caches, caplog):
    with Node(caches) as node:
        leases = [node._agent.offer([as_blocks([0])], on_end={}.pop) for _ in range(2)]
    assert all(lease.wait(0) for lease in leases)
    assert caplog.text.count("KeyError") == 2


def test_a_reader_lets_go_of_a_dead_peers_memory(spawn):
    producer, consumer = spawn(NodeHost, MAPPED), spawn(NodeHost, LOCAL)
    before = resources(consumer.pid)
    assert pulls_exactly(producer, consumer)
    assert resources(consumer.pid)[2] > before[2]
    producer.kill()
    assert eventually(lambda: resources(consumer.pid) == before)


def _cut_connections(host):
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError), socket.socket(fileno=os.dup(int(name))) as connection:
            if connection.family == socket.AF_INET and connection.getpeername():
                connection.shutdown(socket.SHUT_RDWR)


def test_dropped_connections_are_remade(spawn):
    producer, consumer = spawn(NodeHost, TCP), spawn(NodeHost, TCP)
    for _ in range(3):
        assert pulls_exactly(producer, consumer)
        producer.run(_cut_connections)


def test_a_secret_keeps_out_those_who_lack_it(caches):
    with Node(caches, secret="s3cret") as owner, Node(caches, secret="s3cret") as friend:
        lease = owner.offer([0])
        unsigned = {key: value for key, value in lease.ticket.items() if key != "signature"}
        with Node(caches, secret="other") as impostor, pytest.raises(TicketError, match="another secret"):
            impostor.pull(lease.ticket, [1])
        with pytest.raises(TicketError, match="forged"):
            friend.pull(lease.ticket | {"port": free_port()}, [1])
        with pytest.raises(PeerError, match="secret differs"):
            release(unsigned)
        with pytest.raises(LeaseError):
            _read_raw(owner, bytes.fromhex(lease.ticket["id"]), [0])
        friend.pull(lease.ticket, [1]).result()
    assert torch.equal(caches[0][1], caches[0][0])


def _read_raw(node, key, blocks, transport="tcp"):
    """Reads as a reader would that skipped its own checks."""
    card = wire.decode(node._agent.store.metadata, StoreMetadata)
    contact = msgpack.unpackb(card.connection_info[transport])
    into = Memory([torch.zeros(len(blocks), 1024)], None)
    remote = _native.Regions([(0, 10**6, 4096, 4096), (0, 1, 1, 1)])
    link = _native.Link(contact["socket_name"] or "127.0.0.1", contact["port"], remote, 1, 5, True)
    link.read(key, [Copy(0, 0, as_blocks(blocks), as_blocks(range(len(blocks))), 4096)], into.regions)
    return into.tensors[0]


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_store_serves_only_what_a_live_lease_names(caches, transport):
    with Node(caches) as node:
        lease = node.offer([2, 5])
        key = bytes.fromhex(lease.ticket["id"])
        assert torch.equal(_read_raw(node, key, [5, 2] * 20, transport), caches[0][[5, 2] * 20])
        with pytest.raises(BlockError, match="block 3 of cache 0 is not in the lease"):
            _read_raw(node, key, [2, 3], transport)
        with pytest.raises(BlockError, match="out of range"):
            _read_raw(node, key, [8], transport)
        lease.revoke()
        with pytest.raises(LeaseError):
            _read_raw(node, key, [2], transport)


def test_shared_caches_are_sealed_against_their_readers():
    tensor = empty(4096, torch.int8)
    links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
    (fd,) = (
        int(link.name)
        for link in links
        if "memfd:ascend_kv" in str(link.readlink()) and link.stat().st_size == 4096
    )
    with pytest.raises(PermissionError):
        os.ftruncate(fd, 0)
    with pytest.raises(PermissionError):
        mmap.mmap(fd, 4096)
    tensor[0] = 7
    assert mmap.mmap(fd, 4096, prot=mmap.PROT_READ)[0] == 7


def test_junk_and_other_versions_are_refused_and_the_node_goes_on(caches):
    with Node(caches) as node, zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        ticket = node.offer([0]).ticket
        dealer.rcvtimeo = 10_000
        dealer.connect(f"tcp://127.0.0.1:{ticket['port']}")
        dealer.send(b"\xc1 not msgpack")
        for request, cause in [
            ({"version": 99, "call": 1}, "version 99, the other 1"),
            ({"version": 1, "call": 2, "kind": "Dance", "a_later_field": 1}, "does not take 'Dance'"),
            ({"version": 1, "call": 3, "kind": "Claim", "body": {"id": 1}}, "malformed"),
        ]:
            dealer.send(msgpack.packb(request))
            assert cause in msgpack.unpackb(dealer.recv())["error"][1]
        assert node.pull(ticket, [1]).exception() is None


class _Isolated(NodeHost):
    """Starts in a network namespace of its own, and opens its Node once it has been wired up."""

    def __init__(self):
        self.is_isolated = ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET

    def isolated(self):
        return self.is_isolated

    def open(self, end, ip, transport):
        for command in (f"addr add {ip}/24 dev {end}", f"link set dev {end} up", "link set lo up"):
            subprocess.run(["ip", *command.split()], check=True)
        super().__init__(Rig("isolated", {"transport": transport}), "large", blocks=3, host=ip)


@pytest.mark.parametrize("transport", ["tcp", "auto", "local"])
def test_between_network_namespaces(spawn, transport):
    producer, consumer = spawn(_Isolated), spawn(_Isolated)
    wiring = f"ip link add name p netns {producer.pid} type veth peer name d netns {consumer.pid}"
    if not producer.isolated() or subprocess.run(wiring, shell=True).returncode:
        pytest.skip("this machine does not let us make network namespaces")
    producer.open("p", "10.77.0.1", transport)
    consumer.open("d", "10.77.0.2", transport)
    if transport == "local":
        with pytest.raises(KVError, match="cannot be reached over local"):
            consumer.pull(producer.offer([0]), [0])
    else:
        assert pulls_exactly(producer, consumer, [2, 0], [0, 1])
