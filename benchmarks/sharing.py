"""Measures how bandwidth changes with more instances, with unequal TP, and beside busy processes."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from ascend_kv.tools.bench import launch, workloads
from ascend_kv.tools.bench.job import Job, TransportChoice
from ascend_kv.tools.bench.topology import Topology
from benchmarks import goals

_CHOICES = {
    "local": TransportChoice("local"),
    "empty": TransportChoice("local", mapped=True),
    "tcp": TransportChoice("tcp"),
}
# W2's blocks, in half as many caches. That is still four times the last-level cache, and starts sooner.
_WORKLOAD = replace(
    workloads.PATTERNS["W2"], block_bytes=workloads.PATTERNS["W2"].block_bytes[:32], blocks=20
)
_WAVES = 6


class _Case(NamedTuple):
    """A topology to measure, optionally with a busy loop on every core."""

    topology: Topology
    busy: bool = False


_ONE, _EQUAL_TP = _Case(Topology(1, 1)), _Case(Topology(1, 1, 2, 2))
_TWO_TWO, _ONE_FOUR = _Case(Topology(2, 2)), _Case(Topology(1, 4))
_NARROWING, _WIDENING = _Case(Topology(1, 1, 2, 1)), _Case(Topology(1, 1, 1, 2))
_BUSY = _ONE._replace(busy=True)


@contextmanager
def _busy_cores() -> Iterator[None]:
    with ExitStack() as loops:
        for core in os.sched_getaffinity(0):
            loop = loops.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            loops.callback(loop.kill)
            os.sched_setaffinity(loop.pid, [core])
        yield


def _run(choice: TransportChoice, case: _Case) -> dict[str, Any]:
    waves = case.topology.waves(_WORKLOAD, [_WORKLOAD.pulled] * _WAVES * case.topology.decodes, concurrency=1)
    with _busy_cores() if case.busy else nullcontext():
        return launch.run(Job(choice, case.topology, _WORKLOAD, waves))


def _figures(choice: TransportChoice, rounds: int) -> Iterator[goals.Figure]:
    cases = _ONE, _TWO_TWO, _ONE_FOUR, _BUSY, _EQUAL_TP, _NARROWING, _WIDENING
    results = goals.interleaved({case: partial(_run, choice, case) for case in cases}, rounds)
    speed = {case: median(result["gb_per_s"] for result in results[case]) for case in cases}

    def over(name: str, case: _Case, base: _Case, goal: float) -> goals.Figure:
        return goals.ratio(f"{choice.name}: {name}", speed[case], speed[base], "GB/s", at_least=goal)

    for case in _TWO_TWO, _ONE_FOUR:
        name = str(case.topology).upper()
        yield over(f"{name} over 1P1D", case, _ONE, 0.8)
        fairness = median(result["fairness"] for result in results[case])
        yield goals.Figure(
            f"{choice.name}: {name}'s slowest reader over the mean", fairness, "x", at_least=0.5
        )
    yield over("with a busy loop on each core", _BUSY, _ONE, 1 / 3)
    faster_equal = max(_ONE, _EQUAL_TP, key=speed.__getitem__)
    yield over("TP 2 to 1 over equal TP", _NARROWING, faster_equal, 0.6)
    yield over("TP 1 to 2 over equal TP", _WIDENING, faster_equal, 0.6)


def main() -> None:
    parser = goals.parser(__doc__, rounds=3)
    parser.add_argument("--way", choices=_CHOICES, action="append", help="can be repeated (default: all)")
    args = parser.parse_args()
    goals.show(figure for name in args.way or _CHOICES for figure in _figures(_CHOICES[name], args.rounds))


if __name__ == "__main__":
    main()
