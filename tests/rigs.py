"""Nodes in child processes, on each transport, and an oracle for what a pull must leave behind."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from ascend_kv import Node, empty
from ascend_kv.memory import npu
from tests.support import Hosted

MIB = 1 << 20


@dataclass(frozen=True)
class Rig:
    name: str
    settings: dict = field(default_factory=dict)
    memory: str = "ordinary"  # or "mapped", or "npu"
    cann: str | None = None  # the release to emulate

    def with_settings(self, **settings):
        return replace(self, settings=self.settings | settings)


def emulated(cann="9.1", mode="listen", **settings):
    name = "-".join(["datadist", cann, mode, *settings.values()])
    settings = {"transport": "datadist", "datadist_mode": mode, "staging_bytes": 4 * MIB, **settings}
    return Rig(name, settings, "npu", cann)


CANN_MODES = [("8.5", "listen"), ("9.0", "listen"), ("9.0", "hixl"), ("9.1", "listen"), ("9.1", "hixl")]
LOCAL = Rig("local", {"transport": "local"})
MAPPED = Rig("local-mapped", {"transport": "local"}, "mapped")
TCP = Rig("tcp", {"transport": "tcp"})
_PACKED = {"route": "packed", "staging_bytes": 4 * MIB}
_RIGS = [
    LOCAL,
    MAPPED,
    TCP,
    Rig("local-threads", {"transport": "local", "threads": 6}),
    Rig("tcp-threads", {"transport": "tcp", "threads": 6}),
    Rig("local-packed", {"transport": "local", **_PACKED}),
    Rig("tcp-packed", {"transport": "tcp", **_PACKED}),
    Rig("tcp-staged", {"transport": "tcp", "staging_bytes": 4 * MIB}, "npu", "9.1"),
    *(emulated(cann, mode) for cann, mode in CANN_MODES),
    emulated(route="packed"),
]
_ON_HARDWARE = [
    Rig("npu-listen", {"transport": "datadist"}, "npu"),
    Rig("npu-auto", {"transport": "datadist", "datadist_mode": "auto"}, "npu"),
    Rig("npu-packed", {"transport": "datadist", "route": "packed"}, "npu"),
    Rig("npu-tcp", {"transport": "tcp"}, "npu"),
]
EVERY_RIG = [
    *(pytest.param(r, id=r.name, marks=[] if r.cann in (None, "9.1") else pytest.mark.slow) for r in _RIGS),
    *(pytest.param(r, id=r.name, marks=pytest.mark.npu) for r in _ON_HARDWARE),
]


def _dense(allocate, blocks, shape, dtype):
    return allocate(blocks * math.prod(shape) * dtype.itemsize).view(dtype).view(blocks, *shape)


def _of_forms(*forms):
    return lambda allocate, blocks: [_dense(allocate, blocks, *form) for form in forms]


def _one_storage(allocate, blocks):
    return list(_dense(allocate, 6 * blocks, (3, 32, 16), torch.float32).view(6, blocks, 3, 32, 16))


def _interleaved(allocate, blocks):
    both = _dense(allocate, blocks, (2, 16, 4, 32), torch.float16)
    return [both[:, 0], both[:, 1]]


def _padded_pages(allocate, blocks):
    pages = _dense(allocate, blocks, (8192,), torch.int8)
    return [
        pages[:, :3072],
        pages[:, 2048:4096].view(torch.bfloat16),
        pages[:, 6144:6656].view(torch.float32),
    ]


def _hybrid(allocate, blocks):
    """Conv state, then K aliasing the SSM state, then V, in one allocation."""
    conv, key, value = allocate(blocks * (1536 + 2 * 8192)).split(
        [blocks * 1536, blocks * 8192, blocks * 8192]
    )
    state = key.view(torch.float32).view(blocks, 2048)
    return [state, *(part.view(torch.bfloat16).view(blocks, -1) for part in (conv, key, value))]


def _indexer(allocate, blocks):
    """A quantised key, and its scale at an unaligned address of the same allocation."""
    key, scale = allocate(blocks * (16384 + 256)).split([blocks * 16384, blocks * 256])
    return [key.view(blocks, 128, 1, 128), scale.view(torch.float16).view(blocks, 128, 1, 1)]


def _heads_first(allocate, blocks):
    return [_dense(allocate, blocks, (4, 16, 32), torch.bfloat16).transpose(1, 2)]


LAYOUTS = {
    "gqa": _of_forms(*[((16, 4, 64), torch.bfloat16)] * 4),
    "mla": _of_forms(*[((32, 1, 512), torch.int8), ((32, 1, 64), torch.bfloat16)] * 2),
    "odd": _of_forms(((5, 7), torch.float8_e4m3fn), ((), torch.int64), ((3, 1001), torch.float32)),
    "one-storage": _one_storage,
    "interleaved": _interleaved,
    "padded-pages": _padded_pages,
    "hybrid": _hybrid,
    "indexer": _indexer,
    "heads-first": _heads_first,
}
_SPECIAL_LAYOUTS = {
    "large": _of_forms(((3 * MIB + 4,), torch.int8), ((4096,), torch.int8)),
    "gqa-float16": _of_forms(*[((16, 4, 64), torch.float16)] * 4),
    "gqa-2-heads": _of_forms(*[((16, 2, 64), torch.bfloat16)] * 4),
    "300-caches": _of_forms(*[((512,), torch.int8)] * 300),
    "tiny-blocks": _of_forms(*[((256,), torch.int8)] * 2),
    "qwen2.5-7b": _of_forms(*[((128, 4, 128), torch.bfloat16)] * 56),
    "qwen3-235b": _of_forms(*[((128, 1, 128), torch.bfloat16)] * 188),
    "deepseek-v3": _of_forms(*[((128, 1, 512), torch.bfloat16), ((128, 1, 64), torch.bfloat16)] * 61),
}


def build(layout, allocate, blocks):
    return (LAYOUTS | _SPECIAL_LAYOUTS)[layout](allocate, blocks)


class NodeHost(Hosted):
    """A Node over random bytes. `device` matters only with NPU memory."""

    def __init__(self, rig, layout="gqa", blocks=32, device=0, **settings):
        torch.set_num_threads(1)
        if rig.cann:
            from ascend_kv import emulator

            emulator.install(rig.cann)
        self.rig, self.layout, self.blocks = rig, layout, blocks
        self.device = npu.Device(device) if rig.memory == "npu" else None
        self.buffers, self.leases, self.pulls = [], {}, []
        self.caches = build(layout, self._allocate, blocks)
        self.node = Node(self.caches, **rig.settings | settings)
        self.scribble()  # after registration, so that only a synchronisation lets peers see it

    def _allocate(self, size):
        if self.device:
            self.buffers.append(npu.aligned_empty(self.device, size))
        else:
            self.buffers.append(
                (empty if self.rig.memory == "mapped" else torch.empty)(size, dtype=torch.int8)
            )
        return self.buffers[-1]

    def scribble(self):
        for buffer in self.buffers:
            words = np.random.default_rng().bit_generator.random_raw(len(buffer) // 8 + 1)
            buffer.copy_(torch.from_numpy(words.view(np.int8)[: len(buffer)]))

    def snapshot(self):
        return Snapshot(self.layout, self.blocks, [buffer.cpu().numpy().copy() for buffer in self.buffers])

    def offer(self, blocks):
        lease = self.node.offer(blocks)
        self.leases[lease.ticket["id"]] = lease
        return lease.ticket

    def wait(self, ticket, timeout=10):
        return self.leases[ticket["id"]].wait(timeout)

    def revoke(self, ticket):
        self.leases[ticket["id"]].revoke()

    def pull(self, ticket, blocks):
        self.node.pull(ticket, blocks).result()

    def start_pulls(self, *pulls):
        self.pulls = [self.node.pull(ticket, blocks) for ticket, blocks in pulls]

    def finish_pulls(self):
        """Each pull's error, or None."""
        return [pull.exception() for pull in self.pulls]

    def close(self):
        self.node.close()


@dataclass
class Snapshot:
    """All of a host's memory, with the gaps between blocks."""

    layout: str
    blocks: int
    buffers: list

    def _caches_as_integers(self):
        buffers = iter(self.buffers)
        caches = build(self.layout, lambda _: torch.from_numpy(next(buffers)), self.blocks)
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return [cache.view(integers[cache.element_size()]) for cache in caches]

    def after_pulling(self, source, src, dst):
        result = replace(self, buffers=[buffer.copy() for buffer in self.buffers])
        for ours, theirs in zip(result._caches_as_integers(), source._caches_as_integers(), strict=True):
            ours[list(dst)] = theirs[list(src)]
        return result

    def __eq__(self, other):
        return all(map(np.array_equal, self.buffers, other.buffers))

    def __repr__(self):
        return f"<{self.layout} snapshot>"


def pulls_exactly(producer, consumer, src=(7, 2, 9), dst=(0, 5, 6)):
    """Whether a pull brings those blocks and touches no other byte."""
    expected = consumer.snapshot().after_pulling(producer.snapshot(), src, dst)
    consumer.pull(producer.offer(list(src)), list(dst))
    return consumer.snapshot() == expected
