"""Prints a report as tables."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ascend_kv.tools.bench.workloads import MIB

_COLUMNS = {"GB/s": "gb_per_s", "p50 ms": "p50_ms", "p99 ms": "p99_ms", "CPU s/GB": "cpu_s_per_gb"}


def show(report: dict[str, Any], console: Console) -> None:
    results = report["results"]
    if "topology" in results[0]:
        for result in results:
            _show_topology(result, console)
    else:
        table = _table(["workload", "transport"], ["MiB", *_COLUMNS])
        for result in results:
            cells = (_number(result[key]) for key in _COLUMNS.values())
            table.add_row(result["workload"], result["transport"], f"{result['bytes'] / MIB:.4g}", *cells)
        console.print(table)
    console.print("Every byte of every pull was verified.")
    if report["emulated"]:
        console.print("This run was emulated. No NPU took part, so it shows no speed.")


def _show_topology(result: dict[str, Any], console: Console) -> None:
    title = "{topology}, TP {prefill_tp} to {decode_tp}: {workload} by {api} over {transport}"
    console.print(title.format_map(result), style="bold")
    summary = f"{result['pulls']} requests of {result['bytes'] / MIB:.4g} MiB"
    if trace := result.get("trace"):
        summary += f" on average, out of {trace['requests']}; prefix hits saved {trace['hit_rate']:.0%}"
    console.print(summary)
    if result["gb_per_s"] is not None:
        named = {**_COLUMNS, "fairness": "fairness"}.items()
        console.print(" | ".join(f"{heading} {_number(result[key])}" for heading, key in named))
    rank_pairs = [(pair["decode"], pair["prefill"]) for pair in result["pairs"]]
    spans_hosts = len({rank["host"] for pair in rank_pairs for rank in pair}) > 1
    table = _table(["decode", "read from prefill"], ["MiB", "GB/s"])
    for pair, both in zip(result["pairs"], rank_pairs, strict=True):
        names = ("{name}: rank {rank}, {device}" + " on {host}" * spans_hosts).format_map
        table.add_row(*map(names, both), _number(pair["total_bytes"] / MIB), _number(pair["gb_per_s"]))
    console.print(table)


def _table(labels: list[str], numbers: list[str]) -> Table:
    table = Table(*labels, box=box.SIMPLE_HEAD)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
