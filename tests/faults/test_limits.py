"""The limits of docs/operations.md leave room for the largest jobs, and refuse what is past them."""

import resource
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch
import zmq

from ascend_kv import Node
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Caller
from ascend_kv.errors import CapacityError
from ascend_kv.leases import messages, table
from tests.faults import raw
from tests.rigs import LOCAL, TCP, NodeHost, pulls_exactly
from tests.support import eventually, resources

_DESCRIPTORS = 512


@pytest.fixture(autouse=True)
def _many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_million_tokens_go_in_one_pull(transport):
    """In blocks of 16 tokens, over the 188 caches of Qwen3-235B."""
    blocks = np.random.default_rng(0).permutation(1 << 16)
    source = torch.arange(188 << 16, dtype=torch.int32).view(188, -1, 1)
    into = torch.zeros_like(source)
    with Node(list(source), transport=transport) as owner, Node(list(into), transport=transport) as reader:
        reader.pull(owner.offer(blocks).ticket, blocks).result()
    assert torch.equal(into, source)


def test_512_peers_can_hold_one_lease():
    with Node([torch.zeros(1, 1)], lease_s=60) as owner, ExitStack() as peers:
        lease = owner.offer([0])
        named = {key: lease.ticket[key] for key in ("boot", "id")}
        context = peers.enter_context(zmq.Context())
        readers = [peers.enter_context(raw.dealer(lease.ticket["port"], context)) for _ in range(512)]
        for kind in ("Claim", "Release"):
            assert not lease.wait(0)
            for number, reader in enumerate(readers):
                assert raw.ask(reader, raw.request(kind, holder=f"{number:032x}", **named))["error"] is None
        assert lease.wait(5)


def test_a_message_past_the_limit_is_refused_by_its_sender():
    with Node() as node, closing(Caller(Settings())) as caller:
        ticket = node.offer([]).ticket
        address, lease = Address(ticket["host"], ticket["port"]), (ticket["boot"], ticket["id"])
        with pytest.raises(CapacityError, match=f"over the limit of {wire.MAX_MESSAGE_BYTES}"):
            caller.call(address, messages.Ready(*lease, 0, bytes(wire.MAX_MESSAGE_BYTES))).result()
        assert caller.call(address, messages.Confirm(*lease)).result() is None


def test_a_full_book_refuses_offers_until_a_lease_ends(monkeypatch):
    monkeypatch.setattr(table, "MAX_LEASES", 3)
    with Node([torch.zeros(1, 1)]) as node:
        live = [node.offer([0]) for _ in range(3)]
        with pytest.raises(CapacityError, match="3 leases are live"):
            node.offer([0])
        live[0].revoke()
        assert not node.offer([0]).wait(0)


class _CrampedHost(NodeHost):
    def __init__(self, *args, **settings):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
        super().__init__(*args, **settings)

    def listeners(self):
        return {"control": self.offer([]), **raw.connection_info(self.node)}


@pytest.mark.parametrize(("rig", "listener"), [(TCP, "control"), (TCP, "tcp"), (LOCAL, "local")])
def test_silent_connections_cannot_use_up_a_listener(spawn, rig, listener):
    producer, consumer = spawn(_CrampedHost, rig, timeout_s=60), spawn(NodeHost, rig)
    contact = producer.listeners()[listener]
    with ExitStack() as silent:
        for _ in range(2 * _DESCRIPTORS):
            silent.enter_context(raw.connect(contact))
        assert pulls_exactly(producer, consumer)
        assert eventually(lambda: resources(producer.pid)[1] < _DESCRIPTORS * 3 // 4)
