"""Measures a Node's overhead: its memory beyond the caches while it transfers, and its CPU time when idle."""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ascend_kv import Node
from ascend_kv.memory.plan import Blocks
from ascend_kv.tools.bench import tensors, workloads
from ascend_kv.tools.bench.harness import cpu_time
from ascend_kv.tools.bench.workloads import MIB, Workload
from ascend_kv.tools.child import Child
from benchmarks import goals

_ARENA_MIB = 16
_IDLE_S = 5
_SMALL = replace(workloads.PATTERNS["W1"], blocks=12, pulled=12)
_LARGE = replace(_SMALL, blocks=120, pulled=120)
_ROUTES = {
    "local": {"transport": "local"},
    "tcp": {"transport": "tcp"},
    "tcp, packed": {"transport": "tcp", "route": "packed"},
}


class _Worker:
    """A producer or consumer process that reports its own peak memory."""

    def __init__(self, workload: Workload, settings: dict[str, Any], producing: bool) -> None:
        torch.set_num_threads(1)
        self._caches = tensors.StampedCaches(workload, partial(tensors.allocate, None, False))
        if producing:
            self._caches.stamp()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak, VmHWM
        self._before_mib = _status_mib("VmRSS") - _status_mib("RssFile")
        self._node = Node(self._caches.tensors, host="127.0.0.1", staging_bytes=_ARENA_MIB * MIB, **settings)
        self.close = self._node.close

    def offer(self, blocks: Blocks) -> dict[str, Any]:
        return self._node.offer(blocks).ticket

    def pull(self, ticket: dict[str, Any], blocks: Blocks) -> None:
        self._node.pull(ticket, blocks).result()

    def verify(self, blocks: Blocks) -> None:
        self._caches.verify_and_clear(blocks, blocks)

    def peak_mib(self) -> float:
        """Returns the peak growth of resident memory. Library code is excluded, because it is shared."""
        return _status_mib("VmHWM") - _status_mib("RssFile") - self._before_mib


def _status_mib(field: str) -> float:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) / 1024


def _warm_pair(stack: ExitStack, workload: Workload, settings: dict[str, Any], pulls: int) -> list[Child]:
    pair = [stack.enter_context(Child(_Worker, workload, settings, producing)) for producing in (True, False)]
    for _ in range(pulls):
        blocks = np.random.permutation(workload.blocks)
        pair[1].pull(pair[0].offer(blocks), blocks)
    return pair


def _peak_mib(workload: Workload, settings: dict[str, Any], pulls: int) -> float:
    with ExitStack() as stack:
        producer, consumer = _warm_pair(stack, workload, settings, pulls)
        peak: float = max(producer.peak_mib(), consumer.peak_mib())
        consumer.verify(np.arange(workload.blocks))
    return peak


def _memory() -> Iterator[goals.Figure]:
    for name, settings in _ROUTES.items():
        small, large = _peak_mib(_SMALL, settings, pulls=2), _peak_mib(_LARGE, settings, pulls=20)
        yield goals.Figure(
            f"{name}: peak beyond {_LARGE.size // MIB} MiB of caches",
            large,
            " MiB",
            f"{small:.1f} MiB with a tenth of the caches and pulls; the goal adds the arena",
            at_most=small + _ARENA_MIB,
        )


def _idle() -> Iterator[goals.Figure]:
    """Measures the CPU time of idle nodes, after one pull has created their links and threads."""
    with ExitStack() as stack:
        pairs = {name: _warm_pair(stack, _SMALL, _ROUTES[name], pulls=1) for name in ("local", "tcp")}
        before = {child.pid: cpu_time(child.pid) for pair in pairs.values() for child in pair}
        time.sleep(_IDLE_S)
        for name, pair in pairs.items():
            share = max(cpu_time(child.pid) - before[child.pid] for child in pair) / _IDLE_S
            yield goals.Figure(f"{name}: an idle node's share of a core", 100 * share, "%", at_most=1)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    goals.show([*_memory(), *_idle()])


if __name__ == "__main__":
    main()
