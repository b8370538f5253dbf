"""Drivers that perform one rank's transfers in a topology, through a `Node` or an `AscendPipe`."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_kv.core.node import Node
from ascend_kv.core.pull import Read
from ascend_kv.core.store import RemoteStore
from ascend_kv.errors import KVError
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory import npu
from ascend_kv.memory.plan import Blocks, Groups, Plan
from ascend_kv.pipe.pipe import AscendPipe
from ascend_kv.sharding.caches import describe
from ascend_kv.sharding.layout import WorkerLayout
from ascend_kv.sharding.planner import ReshardPlanner
from ascend_kv.sharding.spec import Attention, Coordinates, EngineSpec, Group, Identity
from ascend_kv.tools.bench import tensors
from ascend_kv.tools.bench.job import Job, RankInfo
from ascend_kv.tools.bench.topology import Flow, Wave
from ascend_kv.tools.bench.workloads import MIB, Workload

_LONG_TIMEOUTS = {"timeout_s": 120, "lease_s": 600}


class RankDriver(ABC):
    """Performs one rank's transfers through one API. Only `send` and `receive` are timed."""

    def __init__(self, job: Job, rank: int, device: npu.Device | None) -> None:
        self._job = job
        self._rank = rank
        self._device = device
        self._role = job.topology.role(rank)
        self._allocate = partial(tensors.allocate, device, job.choice.mapped)
        self.outgoing: dict[int, Flow] = {}  # by index in the current wave
        self.incoming: dict[int, Flow] = {}

    @property
    @abstractmethod
    def size(self) -> int:
        """The approximate number of bytes that `open` will allocate."""

    @abstractmethod
    def open(self, infos: list[RankInfo]) -> None: ...

    def connect(self, infos: list[RankInfo]) -> None:  # noqa: B027
        """Connects to the peers. It is called after every rank has called `open`."""

    def begin(self, number: int, wave: Wave) -> dict[int, Any]:
        """Prepares a wave, and returns what each outgoing flow's reader needs, by flow index.

        `number` is unique to the wave, and seeds the choice of blocks.
        """
        self.outgoing = {index: flow for index, flow in enumerate(wave.flows) if flow.src == self._rank}
        self.incoming = {index: flow for index, flow in enumerate(wave.flows) if flow.dst == self._rank}
        return self._prepare(number, wave)

    def send(self) -> bool:
        """Sends the outgoing flows, if the API has a send call. Returns whether it sent any."""
        return False

    @abstractmethod
    def receive(self, flow: Flow, offered: Any) -> None:
        """Receives one flow, and returns when its bytes have arrived. Several threads call it at once."""

    @abstractmethod
    def verify(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _prepare(self, number: int, wave: Wave) -> dict[int, Any]: ...


class _ReshardingNode(Node):
    """A Node that can also pull as the vLLM connector does under unequal TP."""

    def pull_share(self, ticket: Mapping[str, Any], make_plan: Callable[[Groups], Plan]) -> "Future[None]":
        return self._agent.pull(
            Ticket.parse(ticket, self._settings.secret_bytes),
            lambda leased: [Read(RemoteStore.of(leased), make_plan(leased.groups))],
        )


class NodeDriver(RankDriver):
    """Transfers each flow by offering and pulling blocks of a `Node`'s caches."""

    def __init__(self, job: Job, rank: int, device: npu.Device | None) -> None:
        super().__init__(job, rank, device)
        self._heads = job.workload.heads_of(self._role.tp_rank, self._role.tp)
        tps = job.topology.prefill_tp, job.topology.decode_tp
        self._takes_whole_blocks = len({len(job.workload.heads_of(0, tp)) for tp in tps}) == 1
        self._spacing = 2 if job.workload.strided else 1
        busiest = max(map(_most_blocks_for_one_decode, job.waves))
        self._blocks = 1 + max(job.workload.blocks, busiest * self._spacing)
        self._requests: dict[int, tuple[Blocks, Blocks, int]] = {}  # source, destination, prefill instance

    @property
    def size(self) -> int:
        return self._blocks * sum(self._job.workload.with_heads(len(self._heads)).block_bytes)

    def open(self, infos: list[RankInfo]) -> None:
        choice, workload = self._job.choice, replace(self._job.workload, blocks=self._blocks)
        self._caches = tensors.StampedCaches(workload, self._allocate, self._heads)
        if self._role.is_prefill:
            self._caches.stamp(self._role.instance)
        shape = self._blocks, workload.tokens_per_block, len(self._heads), -1
        caches = [tensor.view(shape) for tensor in self._caches.tensors]
        topology = self._job.topology
        theirs = [_layout_at(workload, rank, topology.prefill_tp) for rank in range(topology.prefill_tp)]
        self._planner = ReshardPlanner(theirs, _layout_at(workload, self._role.tp_rank, self._role.tp))
        self._node = _ReshardingNode(
            caches, transport=choice.transport, **{**_LONG_TIMEOUTS, **choice.settings}
        )

    def receive(self, flow: Flow, offered: dict[str, Any]) -> None:
        _, blocks, _ = self._requests[flow.request]
        store = self._job.topology.role(flow.src).tp_rank

        def make_plan(leased: Groups) -> Plan:
            return self._planner.plans(leased, [blocks], flow.request + self._role.tp_rank)[store]

        node = self._node
        (
            node.pull(offered, blocks) if self._takes_whole_blocks else node.pull_share(offered, make_plan)
        ).result()

    def verify(self) -> None:
        for request in {flow.request for flow in self.incoming.values()}:
            self._caches.verify_and_clear(*self._requests[request])

    def close(self) -> None:
        self._node.close()

    def _prepare(self, number: int, wave: Wave) -> dict[int, Any]:
        random = np.random.default_rng(number)  # so that every rank picks the same blocks
        ids = np.arange(1, self._blocks, self._spacing)  # the planner skips block 0, vLLM's null block
        free = [random.permutation(ids) for _ in range(self._job.topology.decodes)]
        for index, request in enumerate(wave.requests):
            destination, free[request.decode] = np.split(free[request.decode], [request.blocks])
            source = random.permutation(ids)[: request.blocks]
            self._requests[index] = source, destination, request.prefill
        return {
            index: self._node.offer(self._requests[flow.request][0]).ticket
            for index, flow in self.outgoing.items()
        }


class HybridDriver(RankDriver):
    """Transfers a workload with bounded cache groups, through a `NodeDriver` for each group in turn."""

    def __init__(self, job: Job, rank: int, device: npu.Device | None) -> None:
        super().__init__(job, rank, device)
        self._parts: list[tuple[NodeDriver, int]] = []  # each with the most blocks that a request pulls
        whole = [(replace(job.workload, bounded=()), sys.maxsize)] if job.workload.block_bytes else []
        for group, most in [*whole, *((group, group.pulled) for group in job.workload.bounded)]:
            waves = [_clipped(wave, most) for wave in job.waves]
            self._parts.append((NodeDriver(replace(job, workload=group, waves=waves), rank, device), most))

    @property
    def size(self) -> int:
        return sum(part.size for part, _ in self._parts)

    def open(self, infos: list[RankInfo]) -> None:
        for part, _ in self._parts:
            part.open(infos)

    def receive(self, flow: Flow, offered: list[dict[str, Any]]) -> None:
        for (part, _), ticket in zip(self._parts, offered, strict=True):
            part.receive(flow, ticket)

    def verify(self) -> None:
        for part, _ in self._parts:
            part.verify()

    def close(self) -> None:
        for part, _ in self._parts:
            part.close()

    def _prepare(self, number: int, wave: Wave) -> dict[int, Any]:
        tickets = [part.begin(number, _clipped(wave, most)) for part, most in self._parts]
        return {index: [each[index] for each in tickets] for index in self.outgoing}


class PipeDriver(RankDriver):
    """Transfers each flow as one keyed tensor through a pipe. The key's cluster id selects the producer."""

    def __init__(self, job: Job, rank: int, device: npu.Device | None) -> None:
        super().__init__(job, rank, device)
        by_wave = ([flow.size for flow in wave.flows if rank in (flow.src, flow.dst)] for wave in job.waves)
        # The arena rounds each tensor up to whole pages, and a page is under 1/4096 of the arena.
        self._buffer_bytes = 8 * MIB + max(sum(sizes) * (4096 + len(sizes)) // 4096 for sizes in by_wave)
        self._tensors: dict[Flow, torch.Tensor | None] = {}
        self._req_ids: dict[Flow, int] = {}
        self._next_req_id = 0

    @property
    def size(self) -> int:
        return 2 * self._buffer_bytes

    def open(self, infos: list[RankInfo]) -> None:
        choice, own_info = self._job.choice, infos[self._rank]
        producer = own_info if self._role.is_prefill else infos[0]
        extra = {**_LONG_TIMEOUTS, **choice.settings, "transport": choice.transport, "expiry_s": 600}
        extra.pop("route", None)
        if choice.transport == "pool":
            extra |= {
                "prefill_device_ips": [producer.device_ip],
                "decode_device_ips": [own_info.device_ip],
                "llmdatadist_comm_port": producer.address.port,
            }
        config = {
            "kv_role": "kv_producer" if self._role.is_prefill else "kv_consumer",
            "kv_ip": producer.address.host,
            "kv_port": producer.address.port,
            "kv_buffer_size": self._buffer_bytes,
            "kv_connector_extra_config": extra,
        }
        self._pipe = AscendPipe(0, self._device.index if self._device else 0, config)

    def connect(self, infos: list[RankInfo]) -> None:
        sources = {flow.src for wave in self._job.waves for flow in wave.flows if flow.dst == self._rank}
        self._cluster_ids = {rank: self._pipe.cluster_id_at(str(infos[rank].address)) for rank in sources}

    def send(self) -> bool:
        for flow in self.outgoing.values():
            self._pipe.send_tensor(self._tensors[flow], *self._desc_and_key(flow, self._pipe.cluster_id))
        return bool(self.outgoing)

    def receive(self, flow: Flow, offered: None) -> None:
        desc, key = self._desc_and_key(flow, self._cluster_ids[flow.src])
        _, self._tensors[flow] = self._pipe.recv_tensor(desc, key)

    def verify(self) -> None:
        for flow in self.incoming.values():
            tensor = self._tensors[flow]
            if tensor is None or tensor.sub_(self._stamped(flow)).count_nonzero():
                raise KVError(f"wrong bytes arrived from rank {flow.src}")
        self._tensors.clear()

    def close(self) -> None:
        self._pipe.close()

    def _prepare(self, number: int, wave: Wave) -> dict[int, Any]:
        self._req_ids = {flow: req_id for req_id, flow in enumerate(wave.flows, self._next_req_id)}
        self._next_req_id += len(wave.flows)
        self._tensors = {flow: self._stamped(flow) for flow in self.outgoing.values()}
        return dict.fromkeys(self.outgoing)

    def _stamped(self, flow: Flow) -> torch.Tensor:
        tensor = self._allocate(1, flow.size // 4)
        torch.arange(tensor.numel(), out=tensor[0])
        return tensor.add_(tensors.first_word(self._req_ids[flow]))

    def _desc_and_key(self, flow: Flow, cluster_id: int) -> tuple[SimpleNamespace, SimpleNamespace]:
        desc = SimpleNamespace(shape=(1, flow.size // 4), data_type=torch.int32)
        return desc, SimpleNamespace(cluster_id=cluster_id, req_id=self._req_ids[flow])


def _layout_at(workload: Workload, rank: int, tp: int) -> WorkerLayout:
    """One rank's layout, with a layer for each cache, and blocks of [token, head, channel]."""
    heads, tokens = len(workload.heads_of(0, tp)), workload.tokens_per_block
    caches = {
        str(index): torch.empty(1, size // 4, dtype=torch.int32).view(1, tokens, heads, -1)
        for index, size in enumerate(workload.with_heads(heads).block_bytes)
    }
    layers = dict.fromkeys(caches, Attention(0, heads, tokens))
    engine = EngineSpec(Identity(), (Group("all", tokens),), {**layers}, tp)
    return describe(engine, caches, Coordinates(tensor=rank))[0]


def _clipped(wave: Wave, most: int) -> Wave:
    return wave._replace(requests=[each._replace(blocks=min(each.blocks, most)) for each in wave.requests])


def _most_blocks_for_one_decode(wave: Wave) -> int:
    blocks: Counter[int] = Counter()
    for request in wave.requests:
        blocks[request.decode] += request.blocks
    return max(blocks.values())
