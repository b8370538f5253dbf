"""From each rank's times to a job's figures. docs/benchmarks.md defines them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ascend_kv.tools.bench.job import Job, Lap, Member
from ascend_kv.tools.bench.topology import Flow, Wave

KeyT = TypeVar("KeyT", bound=Hashable)


class _Arrival(NamedTuple):
    wave: int
    flow: Flow
    seconds: float  # since the wave began


class _Total(NamedTuple):
    size: int
    seconds: float

    @property
    def gb_per_s(self) -> float:
        return self.size / self.seconds / 1e9


def of_job(job: Job, members: Sequence[Member], laps: Sequence[Sequence[Lap]]) -> dict[str, Any]:
    """`laps` are by rank and then by wave."""
    arrivals = [
        arrival
        for number, wave in enumerate(job.waves)
        for arrival in _arrivals(number, wave, members, [ranks_laps[number] for ranks_laps in laps])
    ]
    whole = _totals(arrivals, lambda _: None)[None]
    readers = [total.gb_per_s for total in _totals(arrivals, lambda a: a.flow.dst).values()]
    requests = [total.seconds for total in _totals(arrivals, lambda a: (a.wave, a.flow.request)).values()]
    pairs = _totals(arrivals, lambda a: (a.flow.dst, a.flow.src))
    speeds = {
        "gb_per_s": whole.gb_per_s,
        "p50_ms": float(np.percentile(requests, 50)) * 1e3,
        "p99_ms": float(np.percentile(requests, 99)) * 1e3,
        "cpu_s_per_gb": sum(lap.cpu_s for ranks_laps in laps for lap in ranks_laps) / (whole.size / 1e9),
        "fairness": min(readers) / fmean(readers),
    }

    def described(rank: int) -> dict[str, Any]:
        name, member = str(job.topology.seat(rank)), members[rank]
        return {"name": name, "rank": rank, "host": member.host, "device": member.device}

    return {
        "bytes": whole.size // len(requests),
        "pulls": len(requests),
        **(dict.fromkeys(speeds) if job.way.emulate else speeds),
        "pairs": [
            {
                "decode": described(dst),
                "prefill": described(src),
                "total_bytes": total.size,
                "gb_per_s": None if job.way.emulate else total.gb_per_s,
            }
            for (dst, src), total in sorted(pairs.items())
        ],
    }


def _arrivals(number: int, wave: Wave, members: Sequence[Member], laps: Sequence[Lap]) -> list[_Arrival]:
    """A wave begins with a host's earliest rank. One that had to wait for a core is charged for that."""
    beginnings = defaultdict(list)
    for member, lap in zip(members, laps, strict=True):
        if lap.began is not None:
            beginnings[member.clock].append(lap.began)
    return [
        _Arrival(number, wave.flows[index], arrived - min(beginnings[member.clock]))
        for member, lap in zip(members, laps, strict=True)
        for index, arrived in lap.arrivals.items()
    ]


def _totals(arrivals: Sequence[_Arrival], key_of: Callable[[_Arrival], KeyT]) -> dict[KeyT, _Total]:
    """For each key: its bytes, and its time until its last arrival, added up over the waves."""
    sizes: Counter[KeyT] = Counter()
    lasts: dict[KeyT, dict[int, float]] = defaultdict(dict)
    for arrival in arrivals:
        key = key_of(arrival)
        sizes[key] += arrival.flow.size
        lasts[key][arrival.wave] = max(arrival.seconds, lasts[key].get(arrival.wave, 0))
    return {key: _Total(size, sum(lasts[key].values())) for key, size in sizes.items()}
