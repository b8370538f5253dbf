"""No tensor crashes the process or yields stale memory. Each case runs in a child, which a crash ends."""

import sys
import threading
import weakref
from traceback import extract_stack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_kv import AscendLookupBuffer, AscendPipe, Node, WeightPublisher, emulator
from ascend_kv.errors import LayoutError
from ascend_kv.omni import codec
from ascend_kv.transports.host.transport import HostLink
from tests.support import Hosted, eventually, free_port

_BLOCKS, _BLOCK_BYTES = 40 << 10, 1 << 10  # so large that freeing it unmaps it


def _with_storage_of(size, view=lambda tensor: tensor):
    tensor = view(torch.ones(64, 64, dtype=torch.int64))
    tensor.untyped_storage().resize_(size)
    return tensor


def _distributed():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    return distribute_tensor(torch.ones(64, 64), init_device_mesh("cpu", (2,)), [Shard(0)])


def _fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(64, 64)


_ABSENT = {
    "freed": lambda: _with_storage_of(0),
    "freed and transposed": lambda: _with_storage_of(0, torch.t),
    "a byte short": lambda: _with_storage_of(64 * 64 * 8 - 1),
    "short of its offset": lambda: _with_storage_of(32 * 64 * 8, lambda tensor: tensor[32:]),
    "meta": lambda: torch.ones(64, 64, device="meta"),
    "fake": _fake,
    "distributed": _distributed,
    "functional": lambda: torch._to_functional_tensor(torch.ones(64, 64)),
    "lazily zero": lambda: torch._efficientzerotensor((64, 64)),
    "uninitialised": torch.nn.UninitializedParameter,
}


def _pipe(role, port, **extra):
    return AscendPipe(0, 0, SimpleNamespace(kv_role=role, kv_port=port, kv_connector_extra_config=extra))


def _offer_absent_tensors(_, kinds):
    pipe = _pipe("kv_producer", free_port())
    with Node([torch.ones(4, 4)]) as node, WeightPublisher() as publisher:
        for tensor in (_ABSENT[kind]() for kind in kinds):
            for use in (
                lambda tensor: Node([tensor]),
                node.offer,
                pipe.send_tensor,
                lambda tensor: AscendLookupBuffer(pipe).drop_select(tensor, None),
                lambda tensor: codec.encode({"hidden": [tensor]}, bytes),
                lambda tensor: publisher.publish(1, {"weight": tensor}),
            ):
                with pytest.raises(LayoutError):
                    use(tensor)


def test_a_tensor_without_memory_is_refused_everywhere(spawn):
    spawn(Hosted).run(_offer_absent_tensors, list(_ABSENT))


def test_inference_tensors_are_carried_in_and_out_of_inference_mode():
    ordinary = torch.rand(4, 8)
    with torch.inference_mode():
        inferred = torch.zeros(4, 8)
        owner = Node([ordinary])
    with owner, Node([inferred]) as reader:
        reader.pull(owner.offer([3]).ticket, [0]).result()
    assert torch.equal(inferred[0], ordinary[3])


class _Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, lambda tensor: tensor.as_subclass(_Tagged)])
def test_a_subclass_with_memory_of_its_own_is_carried(wrap):
    source, into = torch.rand(4, 8), torch.zeros(4, 8)
    with Node([wrap(source)]) as owner, Node([wrap(into)]) as reader:
        reader.pull(owner.offer([3]).ticket, [0]).result()
    assert torch.equal(into[0], source[3])


def test_a_cache_whose_values_are_not_its_bytes_is_refused():
    with pytest.raises(LayoutError, match="conjugated"):
        Node([torch.ones(4, 8, dtype=torch.complex64).conj()])


_MOVES = {
    "share_memory_": torch.Tensor.share_memory_,
    "resize_": lambda cache: cache.resize_(_BLOCKS + 1, _BLOCK_BYTES),
    "set_": lambda cache: cache.set_(torch.empty_like(cache)),
    "data": lambda cache: setattr(cache, "data", torch.empty_like(cache)),
    "freed": lambda cache: cache.untyped_storage().resize_(0),
    "freed and allocated": lambda cache: cache.untyped_storage().resize_(0).resize_(cache.numel()),
}
_PATHS = {
    "tiny": ({}, 1),
    "local": ({"transport": "local"}, 64),
    "tcp": ({"transport": "tcp"}, 64),
    "packed": ({"route": "packed"}, 64),
    "datadist": ({"transport": "datadist", "staging_bytes": 1 << 20}, 64),
}


def _cache():
    return torch.empty(_BLOCKS, _BLOCK_BYTES, dtype=torch.int8)


def _move_caches(_, path, side):
    settings, count = _PATHS[path]
    blocks = range(count)
    if path == "datadist":
        emulator.install()
    for move in _MOVES.values():
        caches = {"owner": _cache(), "reader": _cache()}
        with Node([caches["owner"]], **settings) as owner, Node([caches["reader"]], **settings) as reader:
            reader.pull(owner.offer(blocks).ticket, blocks).result()
            caches["owner"][:count] = 7
            ticket = owner.offer(blocks).ticket
            move(caches[side])
            error = reader.pull(ticket, blocks).exception()
            if side == "owner" and path in (
                "tiny",
                "local",
                "tcp",
            ):  # whose store still has the offered bytes
                assert not error
                assert (caches["reader"][:count] == 7).all()
            else:
                assert isinstance(error, LayoutError)
                assert "cache 0 has moved" in str(error)
            with pytest.raises(LayoutError, match="cache 0 has moved"):
                (owner if side == "owner" else reader).offer(blocks)


@pytest.mark.parametrize("side", ["owner", "reader"])
@pytest.mark.parametrize("path", _PATHS)
def test_a_cache_that_has_moved_gives_no_other_bytes_than_were_offered(spawn, path, side):
    spawn(Hosted).run(_move_caches, path, side)


def _move_caches_in_mid_read(_, path, side):
    read, order = HostLink.read, HostLink.order
    for move in _MOVES.values():
        caches = {"owner": _cache(), "reader": _cache()}
        HostLink.read = lambda *args: (move(caches[side]), read(*args))  # noqa: B023
        HostLink.order = lambda *args: (order(*args), move(caches[side]))[0]  # noqa: B023
        settings, count = _PATHS[path]
        with Node([caches["owner"]], **settings) as owner, Node([caches["reader"]], **settings) as reader:
            error = reader.pull(owner.offer(range(count)).ticket, range(count)).exception()
        assert isinstance(error, LayoutError)


@pytest.mark.parametrize("side", ["owner", "reader"])
@pytest.mark.parametrize("path", ["local", "tcp", "packed"])
def test_a_cache_that_moves_in_mid_read_fails_that_pull(spawn, path, side):
    spawn(Hosted).run(_move_caches_in_mid_read, path, side)


def _free_a_tensor_whose_send_waits(_):
    port, size = free_port(), _BLOCKS * _BLOCK_BYTES
    producer, consumer = _pipe("kv_producer", port, kv_buffer_size=size), _pipe("kv_consumer", port)
    producer.send_tensor(torch.ones(1))
    tensor = _cache().fill_(7)
    sending = threading.Thread(target=producer.send_tensor, args=(tensor,))
    sending.start()
    assert eventually(lambda: _is_in(sending, "reserve"))
    tensor.untyped_storage().resize_(0)
    consumer.recv_tensor()
    assert (consumer.recv_tensor() == 7).all()


def _is_in(thread, function):
    return any(frame.name == function for frame in extract_stack(sys._current_frames()[thread.ident]))


def test_a_tensor_that_is_freed_while_its_send_waits_arrives(spawn):
    spawn(Hosted).run(_free_a_tensor_whose_send_waits)


def test_closing_lets_go_of_the_caches():
    array, shared, plain = np.ones((4, 8)), torch.ones(4, 8).share_memory_(), torch.ones(4, 8)
    with Node([torch.from_numpy(array), shared, plain]) as node:
        array = weakref.ref(array)
        assert array() is not None
    assert array() is None, f"{node} is closed, but keeps memory"
    assert shared.is_shared()
    with pytest.raises(RuntimeError, match="not resizable"):
        shared.untyped_storage().resize_(0)
    assert (plain.resize_(400, 8)[:4] == 1).all()
