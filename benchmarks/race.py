"""Runs ascend_kv and its peers on the same work, in interleaved rounds, and prints our ratios."""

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

from ascend_kv.tools.bench import ours, workloads
from ascend_kv.tools.bench.harness import Contender, Samples, measure
from ascend_kv.tools.bench.workloads import MIB, Workload
from benchmarks import messengers, peers

ARENAS = {
    "host": (ours.on_host("local"), peers.ON_ONE_HOST),
    "tcp": (ours.on_host("tcp"), peers.OVER_TCP + messengers.OVER_TCP),
}

Results = dict[tuple[str, str], list[Samples]]  # a Samples a round, by contender and workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.PATTERNS))
    parser.add_argument("--arena", choices=ARENAS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pulls", type=int, default=5, help="a round; small workloads get 100 times as many")
    args = parser.parse_args()
    chosen = [workloads.find(name, tokens=2048) for name in args.workloads]
    for arena in args.arena or ARENAS:
        us, them = ARENAS[arena]
        results = race(us + them, chosen, args.rounds, args.pulls)
        Console(width=120).print(tabulate(arena, us, them, chosen, results))


def race(contenders: list[Contender], chosen: list[Workload], rounds: int, pulls: int) -> Results:
    """The order within a round is random, so that drift in the machine's speed favours nobody."""
    heats = [
        (contender, workload)
        for _, workload in product(range(rounds), chosen)
        for contender in random.sample(contenders, len(contenders))
    ]
    results: Results = defaultdict(list)
    for contender, workload in track(heats, "racing", console=Console(stderr=True), auto_refresh=False):
        count = pulls * 100 if workload.size < MIB else pulls
        results[contender.name, workload.name].append(measure(contender, workload, count))
    return results


def tabulate(
    arena: str, us: list[Contender], them: list[Contender], chosen: list[Workload], results: Results
) -> Table:
    def speed(contender: Contender, workload: Workload) -> float:
        return statistics.median(samples.gb_per_s for samples in results[contender.name, workload.name])

    def pooled(contender: Contender, workload: Workload) -> Samples:
        return reduce(add, results[contender.name, workload.name])

    def cell(contender: Contender, workload: Workload) -> str:
        if workload.size >= MIB:
            return f"{speed(contender, workload):.2f}"
        return " / ".join(f"{pooled(contender, workload).percentile_s(p) * 1e6:.0f}" for p in (50, 99))

    columns = [f"{w.name} {'GB/s' if w.size >= MIB else 'p50 / p99 us'}" for w in chosen]
    table = Table(arena, *columns, f"CPU s/GB on {chosen[0].name}", box=box.MARKDOWN)
    for contender in us + them:
        cpu = pooled(contender, chosen[0]).cpu_s_per_gb
        table.add_row(contender.name, *(cell(contender, workload) for workload in chosen), f"{cpu:.2f}")
    for contender in us:
        ratios = (speed(contender, w) / max(speed(peer, w) for peer in them) for w in chosen)
        table.add_row(f"{contender.name} over the best peer", *(f"{ratio:.2f}x" for ratio in ratios))
    return table


if __name__ == "__main__":
    main()
