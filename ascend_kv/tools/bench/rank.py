"""What each rank of a topology does, wave after wave."""

import socket
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import torch

from ascend_kv.base import net
from ascend_kv.errors import ConfigError
from ascend_kv.memory import npu
from ascend_kv.tools.bench import figures, machine, pools
from ascend_kv.tools.bench.ends import End, NodeEnd, PipeEnd
from ascend_kv.tools.bench.job import Job, Lap, Member, Way
from ascend_kv.tools.bench.topology import Wave
from ascend_kv.tools.ranks import Place, Ranks
from ascend_kv.transports.datadist import devices

T = TypeVar("T")

_TIMEOUT_S = 300
_MOST_READS_AT_ONCE = 1024


class Rank:
    def __init__(self, job: Job, place: Place, name: str) -> None:
        torch.set_num_threads(1)  # idle OpenMP threads spin, and would be timed with the next wave
        self._job = job
        self._steps = self._run(place, name)
        self.close = self._steps.close

    def step(self) -> dict[str, Any] | None:
        """Runs one wave. After the last, gives the figures of all ranks."""
        return next(self._steps)

    def _run(self, place: Place, name: str) -> Generator[dict[str, Any] | None, None, None]:
        job, way, warm_up = self._job, self._job.way, self._job.warm_up
        with Ranks(place, name, _TIMEOUT_S) as ranks:
            index = _ours(way.devices, ranks, "--devices") if way.devices else ranks.local_rank
            device = pools.take_device(index, way.emulate) if way.on_npu else None
            end = (PipeEnd if way.api == "pipe" else NodeEnd)(job, ranks.rank, device)
            members = _meet(ranks, way, device, end.size)
            end.open(members)
            # Closing the end comes first, because it ends the reads that the threads are waiting for.
            with ThreadPoolExecutor(_MOST_READS_AT_ONCE) as threads, closing(end):
                ranks.barrier()
                end.connect(members)
                laps = []
                for number, wave in enumerate([*warm_up, *job.waves]):
                    laps.append(_run_wave(ranks, end, device, threads, number, wave))
                    yield None
                everyones = ranks.exchange(laps[len(warm_up) :], list[Lap])
        yield figures.of_job(job, members, everyones)


def _run_wave(
    ranks: Ranks, end: End, device: npu.Device | None, threads: Executor, number: int, wave: Wave
) -> Lap:
    ours = end.begin(number, wave)
    if device:
        device.fence()()
    offers = {index: offer for some in ranks.exchange(ours, dict[int, Any]) for index, offer in some.items()}

    def receive(index: int) -> float:
        end.receive(wave.flows[index], offers[index])
        return time.monotonic()

    began, cpu_s = time.monotonic(), -time.process_time()
    has_sent = end.send()
    times = (threads.map if len(end.incoming) > 1 else map)(receive, end.incoming)
    arrivals = dict(zip(end.incoming, times, strict=True))
    ranks.barrier()  # or one rank's checking would slow another's transfer
    cpu_s += time.process_time()
    end.verify()
    return Lap(began if has_sent or arrivals else None, arrivals, cpu_s)


def _meet(ranks: Ranks, way: Way, device: npu.Device | None, size: int) -> list[Member]:
    host = way.settings.get("host") or net.default_host()
    clock = Path("/proc/sys/kernel/random/boot_id").read_text()
    available = machine.memory_bytes("MemAvailable")
    # The port stays taken until everyone has one, so that no two are the same.
    with net.listen([net.resolve(host)], [0])[0] as probe:
        ours = Member(
            socket.gethostname(),
            clock,
            f"npu:{devices.physical_id(device.index)}" if device else "cpu",
            net.Address(net.default_host() if net.is_wildcard(host) else host, probe.getsockname()[1]),
            _device_ip(way, ranks, device) if device and way.transport == "pool" else None,
            size * (2 if way.emulate else 0 if device else 1),  # the emulator keeps a shadow
        )
        members: list[Member] = ranks.exchange(ours, Member)
    if (needed := sum(member.host_bytes for member in members if member.clock == clock)) > available:
        raise ConfigError(
            f"the ranks on {ours.host} need {needed / 2**30:.1f} GiB of memory, and it has "
            f"{available / 2**30:.1f}; use a smaller workload or topology, or less concurrency"
        )
    return members


def _device_ip(way: Way, ranks: Ranks, device: npu.Device) -> str:
    if way.device_ips:
        return _ours(way.device_ips, ranks, "--device-ips")
    if way.emulate:  # to the emulator they are only names
        return f"198.18.{ranks.rank // 250}.{ranks.rank % 250 + 1}"
    if not (ip := devices.device_ip(devices.physical_id(device.index))):
        raise ConfigError(f"{devices.HCCN_CONF} has no address for NPU {device.index}; pass --device-ips")
    return ip


def _ours(by_local_rank: Sequence[T], ranks: Ranks, flag: str) -> T:
    if ranks.local_rank >= len(by_local_rank):
        raise ConfigError(
            f"{flag} has {len(by_local_rank)} entries, so none for local rank {ranks.local_rank}"
        )
    return by_local_rank[ranks.local_rank]
