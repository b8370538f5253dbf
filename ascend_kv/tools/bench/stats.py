"""Computes a job's bandwidth, latency, CPU time and fairness from each rank's timings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ascend_kv.tools.bench.job import Job, RankInfo, WaveTiming
from ascend_kv.tools.bench.topology import Flow, Wave

KeyT = TypeVar("KeyT", bound=Hashable)


class _Arrival(NamedTuple):
    """The time at which one flow's bytes had all arrived."""

    wave: int
    flow: Flow
    seconds: float  # since the wave began


class _Total(NamedTuple):
    """The bytes of a group of flows, and the time that they took."""

    size: int
    seconds: float

    @property
    def gb_per_s(self) -> float:
        return self.size / self.seconds / 1e9


def summarize(job: Job, infos: list[RankInfo], timings: Sequence[Sequence[WaveTiming]]) -> dict[str, Any]:
    """Returns the job's entry in the report. `timings` is indexed by rank and then by wave.

    Fairness is the slowest decode rank's bandwidth divided by the mean of all decode ranks.
    """
    arrivals = [
        arrival
        for number, wave in enumerate(job.waves)
        for arrival in _arrivals(number, wave, infos, [of_rank[number] for of_rank in timings])
    ]
    whole = _totals(arrivals, lambda _: None)[None]
    readers = [total.gb_per_s for total in _totals(arrivals, lambda a: a.flow.dst).values()]
    requests = [total.seconds for total in _totals(arrivals, lambda a: (a.wave, a.flow.request)).values()]
    pairs = _totals(arrivals, lambda a: (a.flow.dst, a.flow.src))
    speeds = {
        "gb_per_s": whole.gb_per_s,
        "p50_ms": float(np.percentile(requests, 50)) * 1e3,
        "p99_ms": float(np.percentile(requests, 99)) * 1e3,
        "cpu_s_per_gb": sum(timing.cpu_s for of_rank in timings for timing in of_rank) / (whole.size / 1e9),
        "fairness": min(readers) / fmean(readers),
    }

    def describe(rank: int) -> dict[str, Any]:
        name, info = str(job.topology.role(rank)), infos[rank]
        return {"name": name, "rank": rank, "host": info.host, "device": info.device}

    on_npus = {
        "npu": " and ".join(dict.fromkeys(str(info.chip) for info in infos)),
        "cann": " and ".join(dict.fromkeys(info.cann or "unknown" for info in infos)),
        "mode": infos[0].mode,
    }
    return {
        **(on_npus if job.choice.on_npu else {}),
        "bytes": whole.size // len(requests),
        "pulls": len(requests),
        **(dict.fromkeys(speeds) if job.choice.emulate else speeds),
        "pairs": [
            {
                "decode": describe(dst),
                "prefill": describe(src),
                "total_bytes": total.size,
                "gb_per_s": None if job.choice.emulate else total.gb_per_s,
            }
            for (dst, src), total in sorted(pairs.items())
        ],
    }


def _arrivals(number: int, wave: Wave, infos: list[RankInfo], timings: list[WaveTiming]) -> list[_Arrival]:
    """Times each flow from the earliest start of any rank on the same host.

    So the time that a rank waits for a core counts, and the clocks of two hosts are never compared.
    """
    starts = defaultdict(list)
    for info, timing in zip(infos, timings, strict=True):
        if timing.began is not None:
            starts[info.clock].append(timing.began)
    return [
        _Arrival(number, wave.flows[index], arrived - min(starts[info.clock]))
        for info, timing in zip(infos, timings, strict=True)
        for index, arrived in timing.arrivals.items()
    ]


def _totals(arrivals: Sequence[_Arrival], key_of: Callable[[_Arrival], KeyT]) -> dict[KeyT, _Total]:
    """Groups arrivals by key, and sums each group's bytes and its time to the last arrival of each wave."""
    sizes: Counter[KeyT] = Counter()
    last_arrivals: dict[KeyT, dict[int, float]] = defaultdict(dict)
    for arrival in arrivals:
        key = key_of(arrival)
        sizes[key] += arrival.flow.size
        last_arrivals[key][arrival.wave] = max(arrival.seconds, last_arrivals[key].get(arrival.wave, 0))
    return {key: _Total(size, sum(last_arrivals[key].values())) for key, size in sizes.items()}
