"""Measures planning time, and how transfer time grows with ten times the blocks, peers or live leases."""

import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from ascend_kv import KVError, Node
from ascend_kv.memory import _native
from ascend_kv.memory.plan import Blocks, require_leased
from ascend_kv.memory.tensors import Memory
from ascend_kv.sharding import tables
from ascend_kv.sharding.caches import describe
from ascend_kv.sharding.layout import WorkerLayout
from ascend_kv.sharding.planner import ReshardPlanner
from ascend_kv.sharding.spec import Attention, Coordinates, EngineSpec, Group, Identity, State
from ascend_kv.tools.child import Child
from benchmarks import goals

_BLOCKS = 160_000
_BLOCKS_IN_A_LEASE = 80
_LAYERS, _PAGE = 61, 128
_Ticket = dict[str, Any]


def _deepseek_rank(blocks: int, rank: int, ranks: int) -> tuple[WorkerLayout, Memory]:
    """One of `ranks` that divide DeepSeek-V3's tokens. Its pages are never touched."""
    attention = Attention(0, 1, _PAGE, latent=True, tokens_divided_by="decode_context" if ranks > 1 else None)
    layers: dict[str, Attention | State] = {f"layer {n}": attention for n in range(_LAYERS)}
    groups = (Group("all", _PAGE * ranks),)
    engine = EngineSpec(Identity(), groups, layers, ranks, decode_context_parallel=ranks, interleave=_PAGE)
    caches = {
        name: [torch.empty(blocks + 1, _PAGE, 1, n, dtype=torch.bfloat16) for n in (512, 64)]
        for name in layers
    }
    layout, tensors = describe(engine, caches, Coordinates(tensor=rank, decode_context=rank))
    return layout, Memory.of_caches(tensors)


def _planning_ms(tokens: int, their_ranks: int, our_ranks: int) -> float:
    """Times all that one of D's workers does for a request before it reads, checks included."""
    counts = [tokens // _PAGE // ranks for ranks in (their_ranks, our_ranks)]
    layouts = [_deepseek_rank(counts[0], rank, their_ranks)[0] for rank in range(their_ranks)]
    source, (layout, memory) = (
        _deepseek_rank(counts[0], 0, their_ranks)[1],
        _deepseek_rank(counts[1], 0, our_ranks),
    )
    planner = ReshardPlanner(layouts, layout)
    theirs, ours = (np.random.permutation(count) + tables.NULL_BLOCK + 1 for count in counts)

    def plan() -> None:
        size = 0
        for copies in planner.plans([theirs], [ours]).values():
            size += _native.measure(copies, source.regions, memory.regions)
            require_leased(copies, source.layout, [theirs])
        if size != tokens // our_ranks * _LAYERS * 576 * 2:
            raise KVError("the plan does not cover the request")

    return median(timeit.repeat(plan, number=1, repeat=200)) * 1e3


def _planning() -> Iterator[goals.Figure]:
    yield goals.Figure("planning 128k tokens of DeepSeek-V3", _planning_ms(1 << 17, 1, 1), " ms", at_most=1)
    for sizes in (1, 8), (8, 8), (8, 1):
        name = "planning 1M tokens, decode context parallel {} to {}".format(*sizes)
        yield goals.Figure(name, _planning_ms(1 << 20, *sizes), " ms", at_most=10)


class _Nodes:
    """A process's `Node`s. Their blocks are 256 bytes, so that the copy does not hide the bookkeeping."""

    def __init__(self, count: int) -> None:
        torch.set_num_threads(1)
        self._stamped = torch.arange(_BLOCKS * 64, dtype=torch.int32).view(_BLOCKS, 64)
        self._cache = self._stamped.clone()
        self._nodes = [Node([self._cache], host="127.0.0.1", lease_s=600) for _ in range(count)]

    def offer(self, lists: list[Blocks], peers: int) -> tuple[list[_Ticket], float]:
        began = time.perf_counter()
        tickets = [self._nodes[n % peers].offer(blocks).ticket for n, blocks in enumerate(lists)]
        return tickets, time.perf_counter() - began

    def pull(self, tickets: list[_Ticket], lists: list[Blocks]) -> float:
        self._cache.zero_()
        began = time.perf_counter()
        for pull in [self._nodes[0].pull(*each) for each in zip(tickets, lists, strict=True)]:
            pull.result()
        seconds = time.perf_counter() - began
        pulled = np.concatenate(lists)
        if not torch.equal(self._cache[pulled], self._stamped[pulled]):
            raise KVError("wrong bytes arrived")
        return seconds

    def close(self) -> None:
        for node in self._nodes:
            node.close()


def _cycle_ms(producer: Child, consumer: Child, leases: int, blocks: int, peers: int) -> float:
    """Offers all the leases, so that they are live at once, and then pulls them all."""
    lists = list(np.random.permutation(_BLOCKS)[: leases * blocks].reshape(leases, blocks))
    tickets, offering_s = producer.offer(lists, peers)
    return float(offering_s + consumer.pull(tickets, lists)) * 1e3


def _growth(rounds: int) -> Iterator[goals.Figure]:
    shapes: dict[tuple[str, int], Callable[[int], tuple[int, int, int]]] = {  # leases, blocks and peers
        ("blocks in a pull", 16_000): lambda n: (1, n, 1),
        ("peers, with 4 pulls each", 10): lambda n: (4 * n, _BLOCKS_IN_A_LEASE, n),
        ("live leases", 200): lambda n: (n, _BLOCKS_IN_A_LEASE, 1),
    }
    for (name, few), shape in shapes.items():
        with ExitStack() as stack:
            # Each size has its own processes, or the small one would pay for the large one's idle peers.
            trials = {}
            for count in few, 10 * few:
                producer, consumer = (stack.enter_context(Child(_Nodes, n)) for n in (shape(count)[2], 1))
                trials[count] = partial(_cycle_ms, producer, consumer, *shape(count))
            small, large = (median(times[1:]) for times in goals.interleaved(trials, 1 + rounds).values())
        yield goals.ratio(f"{10 * few:,} over {few:,} {name}", large, small, "ms", at_most=11)


def main() -> None:
    rounds = goals.parser(__doc__, rounds=5).parse_args().rounds
    goals.show([*_planning(), *_growth(rounds)])


if __name__ == "__main__":
    main()
