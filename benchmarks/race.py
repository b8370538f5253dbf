"""Runs ascend_kv and other libraries on the same workloads, in interleaved rounds, and prints the ratios."""

import argparse
import random
import re
import statistics
from collections import defaultdict
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from ascend_kv.tools.bench import workloads
from ascend_kv.tools.bench.backends import host_backends
from ascend_kv.tools.bench.harness import Backend, Samples, measure
from ascend_kv.tools.bench.workloads import MIB, Workload
from benchmarks import bare, messaging, torch_rpc, transfer_engines


class Group(NamedTuple):
    """The backends that race each other."""

    ours: list[Backend]
    limits: list[Backend]  # one for each of ours
    peers: list[Backend]


GROUPS = {
    "host": Group(
        host_backends("local"),
        [bare.Ring(), bare.Copy()],
        transfer_engines.ON_ONE_HOST + torch_rpc.ON_ONE_HOST,
    ),
    "tcp": Group(
        host_backends("tcp"),
        [bare.Splice()],
        transfer_engines.OVER_TCP + messaging.OVER_TCP + torch_rpc.OVER_TCP,
    ),
}

Results = dict[tuple[str, str], list[Samples]]  # one Samples for each round, by backend and workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.PATTERNS))
    parser.add_argument("--arena", choices=GROUPS, action="append")
    parser.add_argument("--peers", default="", metavar="REGEX", help="race only those whose names match")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pulls", type=int, default=5, help="a round; small workloads get 100 times as many")
    args = parser.parse_args()
    chosen = [workloads.PATTERNS[name.upper()] for name in args.workloads]
    for name in args.arena or GROUPS:
        ours, limits, peers = GROUPS[name]
        group = Group(ours, limits, [peer for peer in peers if re.search(args.peers, peer.name)])
        results = race(ours + limits + group.peers, chosen, args.rounds, args.pulls)
        Console(width=130).print(tabulate(name, group, chosen, results))


def race(backends: list[Backend], chosen: list[Workload], rounds: int, pulls: int) -> Results:
    """Measures each backend once a round, in random order so that the machine's drift favours none."""
    runs = [
        (backend, workload)
        for _, workload in product(range(rounds), chosen)
        for backend in random.sample(backends, len(backends))
    ]
    results: Results = defaultdict(list)
    for backend, workload in track(runs, "racing", console=Console(stderr=True), auto_refresh=False):
        count = pulls * 100 if workload.size < MIB else pulls
        results[backend.name, workload.name].append(measure(backend, workload, count))
    return results


def tabulate(name: str, group: Group, chosen: list[Workload], results: Results) -> Table:
    def speed(backend: Backend, workload: Workload) -> float:
        return statistics.median(samples.gb_per_s for samples in results[backend.name, workload.name])

    def pooled(backend: Backend, workload: Workload) -> Samples:
        return reduce(add, results[backend.name, workload.name])

    def cell(backend: Backend, workload: Workload) -> str:
        if workload.size >= MIB:
            return f"{speed(backend, workload):.2f}"
        return " / ".join(f"{pooled(backend, workload).percentile_s(p) * 1e6:.0f}" for p in (50, 99))

    columns = [f"{w.name} {'GB/s' if w.size >= MIB else 'p50 / p99 us'}" for w in chosen]
    table = Table(name, *columns, f"CPU s/GB on {chosen[0].name}", box=box.MARKDOWN)
    for backend in group.ours + group.limits + group.peers:
        cpu = pooled(backend, chosen[0]).cpu_s_per_gb
        table.add_row(backend.name, *(cell(backend, workload) for workload in chosen), f"{cpu:.2f}")
    for backend, limit in zip(group.ours, group.limits, strict=True):
        for label, others in {"the best peer": group.peers, f"the {limit.name}": [limit]}.items():
            if others:
                ratios = [speed(backend, w) / max(speed(other, w) for other in others) for w in chosen]
                mean = f"geometric mean {statistics.geometric_mean(ratios):.2f}x"
                table.add_row(f"{backend.name} over {label}", *(f"{ratio:.2f}x" for ratio in ratios), mean)
    return table


if __name__ == "__main__":
    main()
