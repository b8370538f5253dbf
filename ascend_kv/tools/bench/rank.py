"""The process of one rank in a topology: it joins the other ranks, then runs and times each wave."""

import socket
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import torch

from ascend_kv.base import config, net, versions
from ascend_kv.base.settings import Settings
from ascend_kv.errors import ConfigError
from ascend_kv.memory import npu
from ascend_kv.tools.bench import machine, stats, tensors
from ascend_kv.tools.bench.drivers import HybridDriver, NodeDriver, PipeDriver, RankDriver
from ascend_kv.tools.bench.job import Job, RankInfo, TransportChoice, WaveTiming
from ascend_kv.tools.bench.topology import Wave
from ascend_kv.tools.ranks import Place, Ranks
from ascend_kv.transports.datadist import devices, modes

T = TypeVar("T")

_TIMEOUT_S = 300
_MAX_CONCURRENT_READS = 1024


class Rank:
    """One rank of a job. It runs in a `Child`, whose parent calls `step` until it gets a result."""

    def __init__(self, job: Job, place: Place, name: str) -> None:
        torch.set_num_threads(1)  # idle OpenMP threads spin, and would be timed with the next wave
        self._job = job
        self._steps = self._run(place, name)
        self.close = self._steps.close

    def step(self) -> dict[str, Any] | None:
        """Runs one wave and returns None. The call after the last wave returns the job's summary."""
        return next(self._steps)

    def _run(self, place: Place, name: str) -> Generator[dict[str, Any] | None, None, None]:
        job, choice, warm_up = self._job, self._job.choice, self._job.warm_up
        with Ranks(place, name, _TIMEOUT_S) as ranks:
            index = _local_entry(choice.devices, ranks, "--devices") if choice.devices else ranks.local_rank
            device = tensors.select_device(index, choice.emulate) if choice.on_npu else None
            by_node = HybridDriver if job.workload.bounded else NodeDriver
            driver = (PipeDriver if choice.api == "pipe" else by_node)(job, ranks.rank, device)
            infos = _exchange_infos(ranks, choice, device, driver.size)
            driver.open(infos)
            # The driver closes first, because that aborts the reads that the threads are waiting for.
            with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as threads, closing(driver):
                ranks.barrier()
                driver.connect(infos)
                timings = []
                for number, wave in enumerate([*warm_up, *job.waves]):
                    timings.append(_run_wave(ranks, driver, device, threads, number, wave))
                    yield None
                all_timings = ranks.exchange(timings[len(warm_up) :], list[WaveTiming])
        yield stats.summarize(job, infos, all_timings)


def _run_wave(
    ranks: Ranks, driver: RankDriver, device: npu.Device | None, threads: Executor, number: int, wave: Wave
) -> WaveTiming:
    own = driver.begin(number, wave)
    if device:
        device.fence()()
    offers = {index: offer for some in ranks.exchange(own, dict[int, Any]) for index, offer in some.items()}

    def receive(index: int) -> float:
        driver.receive(wave.flows[index], offers[index])
        return time.monotonic()

    began, cpu_s = time.monotonic(), -time.process_time()
    has_sent = driver.send()
    times = (threads.map if len(driver.incoming) > 1 else map)(receive, driver.incoming)
    arrivals = dict(zip(driver.incoming, times, strict=True))
    ranks.barrier()  # so that one rank's verification does not slow another's transfer
    cpu_s += time.process_time()
    driver.verify()
    return WaveTiming(began if has_sent or arrivals else None, arrivals, cpu_s)


def _exchange_infos(
    ranks: Ranks, choice: TransportChoice, device: npu.Device | None, size: int
) -> list[RankInfo]:
    """Returns every rank's `RankInfo`, after checking that this host and NPU have enough memory."""
    host = choice.settings.get("host") or net.default_host()
    clock = devices.machine()
    available = machine.available_bytes()
    if device and not choice.emulate:
        machine.require_memory(f"NPU {device.index} of {socket.gethostname()}", size, device.free_bytes())
    # Each rank holds its port until all have one, so that no two get the same.
    with net.listen([net.resolve(host)], [0])[0] as probe:
        own_info = RankInfo(
            socket.gethostname(),
            clock,
            f"npu:{devices.physical_id(device.index)}" if device else "cpu",
            net.Address(net.default_host() if net.is_wildcard(host) else host, probe.getsockname()[1]),
            _device_ip(choice, ranks, device) if device and choice.transport == "pool" else None,
            size * (2 if choice.emulate else 0 if device else 1),  # the emulator keeps a second copy
            device.name if device else None,
            choice.emulate or versions.installed().get("CANN"),
            _mode(choice, device) if device else None,
        )
        infos: list[RankInfo] = ranks.exchange(own_info, RankInfo)
    machine.require_memory(
        own_info.host, sum(info.host_bytes for info in infos if info.clock == clock), available
    )
    return infos


def _mode(choice: TransportChoice, device: npu.Device) -> str:
    if choice.transport != "datadist":
        return "pool" if choice.transport == "pool" else "staged"
    return modes.resolve(config.parse(Settings, choice.settings), device.name).name


def _device_ip(choice: TransportChoice, ranks: Ranks, device: npu.Device) -> str:
    if choice.device_ips:
        return _local_entry(choice.device_ips, ranks, "--device-ips")
    if choice.emulate:  # the emulator uses these only as socket names
        return f"198.18.{ranks.rank // 250}.{ranks.rank % 250 + 1}"
    if not (ip := devices.device_ip(devices.physical_id(device.index))):
        raise ConfigError(f"{devices.HCCN_CONF} has no address for NPU {device.index}; pass --device-ips")
    return ip


def _local_entry(by_local_rank: Sequence[T], ranks: Ranks, flag: str) -> T:
    if ranks.local_rank >= len(by_local_rank):
        raise ConfigError(
            f"{flag} has {len(by_local_rank)} entries, so none for local rank {ranks.local_rank}"
        )
    return by_local_rank[ranks.local_rank]
