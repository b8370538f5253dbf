"""Times one backend on one workload, between a new producer process and a new consumer process."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ascend_kv.memory.plan import Blocks
from ascend_kv.tools.bench.tensors import StampedCaches
from ascend_kv.tools.bench.workloads import MIB, Workload
from ascend_kv.tools.child import Child

_WARM_UP_PULLS = 3


class Backend(ABC):
    """A transfer library under test. The producer and the consumer each get a pickled copy."""

    name: str
    env: Mapping[str, str] = {}

    def prepare(self, *, producing: bool) -> None:  # noqa: B027
        """Sets up the process, before the caches are allocated."""

    def allocate(self, blocks: int, words: int) -> torch.Tensor:
        return torch.empty(blocks, words, dtype=torch.int32)

    @abstractmethod
    def serve(self, caches: list[torch.Tensor]) -> Any:
        """Makes the producer's caches readable, and returns the `connection_info` for `connect`."""

    def offer(self, blocks: Blocks) -> Any:
        """Returns what the consumer needs to pull these blocks. It runs in the producer, untimed."""
        return blocks

    @abstractmethod
    def connect(self, caches: list[torch.Tensor], connection_info: Any) -> None: ...

    @abstractmethod
    def pull(self, offered: Any, blocks: Blocks) -> None:
        """Pulls the offered blocks into `blocks`, and returns when they have arrived. This is timed."""

    def close(self) -> None:  # noqa: B027
        """Frees the backend's resources, before the process exits."""


@dataclass
class Samples:
    """The timings of repeated pulls of one size."""

    size: int  # of one pull
    seconds: list[float]
    cpu_s: float  # of both processes, during the pulls

    @property
    def gb_per_s(self) -> float:
        return self.size / self.percentile_s(50) / 1e9

    @property
    def cpu_s_per_gb(self) -> float:
        return self.cpu_s / (self.size * len(self.seconds) / 1e9)

    def percentile_s(self, percent: float) -> float:
        return float(np.percentile(self.seconds, percent))

    def __add__(self, other: "Samples") -> "Samples":
        return Samples(self.size, self.seconds + other.seconds, self.cpu_s + other.cpu_s)


def measure(
    backend: Backend,
    workload: Workload,
    pulls: int,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Samples:
    """Times `pulls` pulls of random blocks, and verifies every byte of each after its timer stops.

    `on_progress` gets the fraction of the pulls that finished since its last call.
    """
    random = np.random.default_rng()
    samples = Samples(workload.size, [], 0)
    with (
        Child(Worker, backend, workload, True, env=backend.env) as producer,
        Child(Worker, backend, workload, False, env=backend.env) as consumer,
    ):
        consumer.connect(producer.serve())

        def run(count: int) -> Samples:
            sources, targets = ([random_blocks(workload, random) for _ in range(count)] for _ in range(2))
            offers = producer.offer(sources)
            return Samples(workload.size, *consumer.pull(offers, sources, targets, producer.pid))

        run(_WARM_UP_PULLS)
        while left := pulls - len(samples.seconds):
            # Small pulls go in batches, so that the harness's messages do not come between them.
            batch = run(min(left, max(MIB // workload.size, 1)))
            samples += batch
            on_progress(len(batch.seconds) / pulls)
    return samples


def cpu_time(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid(3) returns on Linux


def random_blocks(workload: Workload, random: np.random.Generator) -> Blocks:
    spacing = 2 if workload.strided else 1
    return random.permutation(workload.blocks // spacing)[: workload.pulled] * spacing


class Worker:
    """The producer or the consumer of a measurement. It runs in a `Child`."""

    def __init__(self, backend: Backend, workload: Workload, producing: bool) -> None:
        torch.set_num_threads(1)  # idle OpenMP threads spin, and would be timed with the next pull
        backend.prepare(producing=producing)
        self._backend = backend
        self._caches = StampedCaches(workload, backend.allocate)
        self.close = backend.close

    def serve(self) -> Any:
        self._caches.stamp()
        return self._backend.serve(self._caches.tensors)

    def offer(self, sources: Sequence[Blocks]) -> list[Any]:
        return [self._backend.offer(blocks) for blocks in sources]

    def connect(self, connection_info: Any) -> None:
        self._backend.connect(self._caches.tensors, connection_info)

    def pull(
        self, offers: Sequence[Any], sources: Sequence[Blocks], targets: Sequence[Blocks], producer_pid: int
    ) -> tuple[list[float], float]:
        """Returns the seconds of each pull, and the CPU seconds that both processes spent on all."""
        seconds, cpu_s = [], 0.0
        for offered, source, target in zip(offers, sources, targets, strict=True):
            cpu_s -= time.process_time() + cpu_time(producer_pid)
            began = time.perf_counter()
            self._backend.pull(offered, target)
            seconds.append(time.perf_counter() - began)
            cpu_s += time.process_time() + cpu_time(producer_pid)
            self._caches.verify_and_clear(source, target)
        return seconds, cpu_s
