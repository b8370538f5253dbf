"""Runs ascend_kv and other libraries on the same workloads, in interleaved rounds, and prints the ratios."""

import argparse
import random
import statistics
from collections import defaultdict
from functools import reduce
from itertools import product
from operator import add

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from ascend_kv.tools.bench import workloads
from ascend_kv.tools.bench.backends import host_backends
from ascend_kv.tools.bench.harness import Backend, Samples, measure
from ascend_kv.tools.bench.workloads import MIB, Workload
from benchmarks import messaging, transfer_engines

GROUPS = {
    "host": (host_backends("local"), transfer_engines.ON_ONE_HOST),
    "tcp": (host_backends("tcp"), transfer_engines.OVER_TCP + messaging.OVER_TCP),
}

Results = dict[tuple[str, str], list[Samples]]  # one Samples for each round, by backend and workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.PATTERNS))
    parser.add_argument("--arena", choices=GROUPS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pulls", type=int, default=5, help="a round; small workloads get 100 times as many")
    args = parser.parse_args()
    chosen = [workloads.PATTERNS[name.upper()] for name in args.workloads]
    for group in args.arena or GROUPS:
        ours, peers = GROUPS[group]
        results = race(ours + peers, chosen, args.rounds, args.pulls)
        Console(width=120).print(tabulate(group, ours, peers, chosen, results))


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


def tabulate(
    group: str, ours: list[Backend], peers: list[Backend], chosen: list[Workload], results: Results
) -> Table:
    def speed(backend: Backend, workload: Workload) -> float:
        return statistics.median(samples.gb_per_s for samples in results[backend.name, workload.name])

    def pooled(backend: Backend, workload: Workload) -> Samples:
        return reduce(add, results[backend.name, workload.name])

    def cell(backend: Backend, workload: Workload) -> str:
        if workload.size >= MIB:
            return f"{speed(backend, workload):.2f}"
        return " / ".join(f"{pooled(backend, workload).percentile_s(p) * 1e6:.0f}" for p in (50, 99))

    columns = [f"{w.name} {'GB/s' if w.size >= MIB else 'p50 / p99 us'}" for w in chosen]
    table = Table(group, *columns, f"CPU s/GB on {chosen[0].name}", box=box.MARKDOWN)
    for backend in ours + peers:
        cpu = pooled(backend, chosen[0]).cpu_s_per_gb
        table.add_row(backend.name, *(cell(backend, workload) for workload in chosen), f"{cpu:.2f}")
    for backend in ours:
        ratios = (speed(backend, w) / max(speed(peer, w) for peer in peers) for w in chosen)
        table.add_row(f"{backend.name} over the best peer", *(f"{ratio:.2f}x" for ratio in ratios))
    return table


if __name__ == "__main__":
    main()
