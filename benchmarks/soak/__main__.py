"""Runs xPyD and pipes while it kills, freezes and disconnects peers, and checks every byte."""

import argparse
import json
import math
import sys

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from benchmarks.soak.run import RIGS, Report, soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--rig", choices=RIGS, action="append", help="by default all, with equal shares")
    parser.add_argument("--transfers", type=int, default=100_000, help="that succeed and are verified")
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--prefills", type=int, default=2)
    parser.add_argument("--decodes", type=int, default=2)
    parser.add_argument(
        "--seed", type=int, default=0, help="fixes the faults and their order, not the timing"
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.prefills, args.decodes) < 2:
        parser.error("it takes two peers of each kind: one to kill, and one to watch for leaks")
    names = args.rig or list(RIGS)
    shares = [math.ceil(total / len(names)) for total in (args.transfers, args.faults)]
    reports = {
        name: soak(RIGS[name], shares[0], shares[1], args.seed, args.prefills, args.decodes)
        for name in track(names, "soaking", console=Console(stderr=True), auto_refresh=False)
    }
    if args.json:
        print(json.dumps({name: vars(report) for name, report in reports.items()}, indent=2))
    else:
        Console(width=120).print(tabulate(reports))
    return int(any(report.problems for report in reports.values()))


def tabulate(reports: dict[str, Report]) -> Table:
    table = Table("rig", "verified", "failed", "faults", "s", "growth", "problems", box=box.MARKDOWN)
    for name, report in reports.items():
        right = report.outcomes["right"]
        counts = right, report.outcomes.total() - right, report.faults.total(), report.seconds
        growth = ", ".join(f"{what} {amount:+}" for what, amount in report.growth.items() if amount)
        table.add_row(name, *map(str, counts), growth, "; ".join(report.problems) or "none")
    return table


if __name__ == "__main__":
    sys.exit(main())
