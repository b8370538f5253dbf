"""Running out of descriptors, threads or memory is a CapacityError, which leaks nothing."""

import gc
import os
import resource
import weakref
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from ascend_kv import AscendPipe, Node, WeightPublisher, empty, release
from ascend_kv.errors import CapacityError
from tests.rigs import MIB
from tests.support import Hosted, eventually, free_port, resources


def _cache(value=0):
    return [torch.full((4, MIB), value, dtype=torch.int8)]


def _pipe(role="kv_producer", port=None, **extra):
    config = SimpleNamespace(kv_role=role, kv_port=port or free_port(), kv_connector_extra_config=extra)
    return AscendPipe(0, 0, config)


@contextmanager
def _limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextmanager
def _descriptors_left(count):
    with _limit(resource.RLIMIT_NOFILE, 256):
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.dup(2))
        for _ in range(count):
            os.close(taken.pop())
        try:
            yield
        finally:
            for descriptor in taken:
                os.close(descriptor)


def _memory_left(mib):
    return _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + mib * MIB)


def _outcomes(shortage, amounts, action):
    """Tries `action` with each amount left, and returns which attempts were refused."""
    refused = []
    for amount in amounts:
        try:
            with shortage(amount):
                action()
        except CapacityError:
            refused.append(amount)
    return refused


def _open_with_little_left(_, shortage, amounts):
    cache, port = _cache(), free_port()
    with Node() as owner:
        ticket = owner.offer([]).ticket
        for action in (
            lambda: Node(cache, staging_bytes=MIB).close(),
            lambda: _pipe(port=port, kv_buffer_size=MIB, staging_bytes=MIB).close(),
            lambda: WeightPublisher(bucket_bytes=MIB, staging_bytes=MIB).close(),
            lambda: release(ticket),
        ):
            before = resources(os.getpid())
            assert amounts[-1] not in _outcomes(shortage, amounts, action)
            assert eventually(lambda: resources(os.getpid()) == before)  # noqa: B023


def test_opening_with_few_descriptors(spawn):
    spawn(Hosted).run(_open_with_little_left, _descriptors_left, range(36))


def _open_with_few_threads(host):
    assert _outcomes(_memory_left, [4], Node) == [4]
    _open_with_little_left(host, _memory_left, [*range(2, 60, 4), 1024])


def test_opening_with_little_memory_for_threads(spawn):
    spawn(Hosted).run(_open_with_few_threads)


class _Peers(Hosted):
    """Nodes whose caches hold their own numbers, from 1."""

    def __init__(self, count, transport, descriptors=None):
        limit = descriptors or resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        self.caches = [_cache(1 + index) for index in range(count)]
        self.nodes = [Node(cache, transport=transport, timeout_s=30) for cache in self.caches]

    def offer(self, index):
        return self.nodes[index].offer([0]).ticket

    def pull(self, index, ticket):
        self.nodes[index].pull(ticket, [1]).result()
        return self.caches[index][0][1].unique().item()

    def is_refused(self, ticket, descriptors):
        return bool(_outcomes(_descriptors_left, [descriptors], lambda: self.pull(0, ticket)))


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_idle_peers_make_way_for_new_ones(spawn, transport):
    cramped, many = spawn(_Peers, 1, transport, descriptors=128), spawn(_Peers, 40, transport)
    for index in [*range(40), 0]:
        assert cramped.pull(0, many.offer(index)) == 1 + index
        assert many.pull(index, cramped.offer(0)) == 1


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_pull_with_few_descriptors_is_refused_and_keeps_its_ticket(spawn, transport):
    reader, owners = spawn(_Peers, 1, transport), spawn(_Peers, 10, transport)
    refused = [ticket for left in range(10) if reader.is_refused(ticket := owners.offer(left), left)]
    assert refused
    assert all(reader.pull(0, ticket) for ticket in refused)


def _move_tensors_with_little_memory(_):
    port, large = free_port(), torch.ones(8 << 10, 16 << 10, dtype=torch.int8)
    producer, consumer = _pipe("kv_producer", port), _pipe("kv_consumer", port)
    producer.send_tensor(large)
    for action in (consumer.recv_tensor, lambda: producer.send_tensor(large.t()), lambda: empty(1 << 30)):
        assert _outcomes(_memory_left, [32], action) == [32]
    assert torch.equal(consumer.recv_tensor(), large)


def test_a_tensor_that_memory_cannot_hold_is_refused_and_not_lost(spawn):
    spawn(Hosted).run(_move_tensors_with_little_memory)


@pytest.mark.parametrize("size", [1 << 62, 1 << 63, (1 << 64) - 1, 1 << 64, 10**30])
def test_an_absurd_size_is_a_capacity_error(size):
    for action in (
        lambda: empty(size, torch.int8),
        lambda: empty((0, 2 * size)),
        lambda: Node(staging_bytes=size),
        lambda: _pipe(kv_buffer_size=size),
        lambda: WeightPublisher(bucket_bytes=size),
    ):
        with pytest.raises(CapacityError):
            action()


def _drop_nodes(_):
    before, source, into = resources(os.getpid()), _cache(7), _cache()
    owner = Node(source, lease_s=600)
    ticket, dropped = owner.offer([0]).ticket, [weakref.ref(each) for each in (owner, *source)]
    del owner, source
    gc.collect()
    assert dropped[0]() is None
    assert not eventually(lambda: resources(os.getpid()) == before, 1.5), "its lease is still live"
    Node(into).pull(ticket, [1]).result()
    assert (into[0][1] == 7).all()
    assert eventually(lambda: resources(os.getpid()) == before)
    assert eventually(lambda: gc.collect() >= 0 and dropped[1]() is None)


def test_a_dropped_node_closes_once_its_leases_and_pulls_have_ended(spawn):
    spawn(Hosted).run(_drop_nodes)
