"""One benchmark of a topology, as each of its ranks is told of it, and what each rank reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from ascend_kv.base.net import Address
from ascend_kv.tools.bench.topology import Topology, Wave
from ascend_kv.tools.bench.workloads import Workload


@dataclass(frozen=True)
class TransportChoice:
    """How the bytes travel."""

    transport: str
    api: str = "node"  # or "pipe"
    mapped: bool = False  # whether the caches come from `empty()`
    emulate: str | None = None  # a CANN release
    settings: Mapping[str, Any] = field(default_factory=lambda: {"host": "127.0.0.1"})
    devices: Sequence[int] = ()  # by local rank
    device_ips: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.transport + ", empty()" * self.mapped + " (emulated)" * bool(self.emulate)

    @property
    def on_npu(self) -> bool:
        return self.transport in ("datadist", "pool")


@dataclass(frozen=True)
class Job:
    choice: TransportChoice
    topology: Topology
    workload: Workload  # of a whole instance
    waves: Sequence[Wave]

    @property
    def warm_up(self) -> list[Wave]:
        """Untimed waves that come first: enough to make every link."""
        count = 0 if self.choice.emulate else max(self.topology.prefills, 3)
        return [self.waves[number % len(self.waves)] for number in range(count)]


class RankInfo(Struct):
    """A rank, as it introduces itself."""

    host: str
    clock: str  # equal where the monotonic clock is one
    device: str
    address: Address  # for a pipe
    device_ip: str | None  # for the pool
    host_bytes: int  # that it is about to allocate


class WaveTiming(NamedTuple):
    """One rank's times in one wave, on its host's monotonic clock."""

    began: float | None  # None if it only served
    arrivals: dict[int, float]  # by flow
    cpu_s: float
