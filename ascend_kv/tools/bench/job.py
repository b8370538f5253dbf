"""The description of a topology benchmark that every rank gets, and the data that ranks exchange."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from ascend_kv.base.net import Address
from ascend_kv.tools.bench.topology import Topology, Wave
from ascend_kv.tools.bench.workloads import Workload


@dataclass(frozen=True)
class TransportChoice:
    """The transport, API, settings and devices that a benchmark uses."""

    transport: str
    api: str = "node"  # or "pipe"
    mapped: bool = False  # whether the caches come from `empty()`
    emulate: str | None = None  # a CANN release
    settings: Mapping[str, Any] = field(default_factory=lambda: {"host": "127.0.0.1"})
    devices: Sequence[int] = ()  # by local rank
    device_ips: Sequence[str] = ()
    stages: bool = False  # whether a host transport, too, carries NPU tensors

    @property
    def name(self) -> str:
        return self.transport + ", empty()" * self.mapped + " (emulated)" * bool(self.emulate)

    @property
    def on_npu(self) -> bool:
        return self.stages or self.transport in ("datadist", "pool")


@dataclass(frozen=True)
class Job:
    """One benchmark of a topology: its transport, its ranks and the requests that they transfer."""

    choice: TransportChoice
    topology: Topology
    workload: Workload  # of a whole instance
    waves: Sequence[Wave]

    @property
    def warm_up(self) -> list[Wave]:
        """The untimed waves that run first. There are enough for each decode to link to each prefill."""
        count = 0 if self.choice.emulate else max(self.topology.prefills, 3)
        return [self.waves[number % len(self.waves)] for number in range(count)]


class RankInfo(Struct):
    """What a rank tells the other ranks about itself at start-up."""

    host: str
    clock: str  # the host's boot id; ranks with the same one share a monotonic clock
    device: str
    address: Address  # where its pipe listens
    device_ip: str | None  # for the pool transport
    host_bytes: int  # the host memory that it will allocate
    chip: str | None = None  # the NPU's name
    cann: str | None = None
    mode: str | None = None  # LLMDataDist's


class WaveTiming(NamedTuple):
    """One rank's timings of one wave, on its host's monotonic clock."""

    began: float | None  # None if the rank neither sent nor received
    arrivals: dict[int, float]  # by flow index
    cpu_s: float
