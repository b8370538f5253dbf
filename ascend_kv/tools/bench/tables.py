"""Prints a report as tables."""

from typing import Any

from rich.console import Console

from ascend_kv.tools.bench.workloads import KIB, MIB, PATTERNS
from ascend_kv.tools.printing import print_table

_COLUMNS = {"GB/s": "gb_per_s", "p50 ms": "p50_ms", "p99 ms": "p99_ms", "CPU s/GB": "cpu_s_per_gb"}
_TRANSPORTS = {
    "local": "shared memory on one host",
    "local, empty()": "the same, with caches from ascend_kv.empty(), which the reader maps",
    "tcp": "TCP sockets",
    "datadist": "LLMDataDist, between the NPUs' own memory",
    "pool": "LLMDataDist's memory pool",
}

Result = dict[str, Any]


def show(report: dict[str, Any], console: Console) -> None:
    results = report["results"]
    if all(map(is_one_pair, results)):
        _show_pairs(results, console)
    else:
        for result in results:
            _show_topology(result, console)
    for line in _legend(report):
        console.print(line)


def is_one_pair(result: Result) -> bool:
    """Whether one rank pulled equal requests from one other, one at a time."""
    return len(result.get("pairs", ())) < 2 and result.get("concurrency", 1) == 1 and "trace" not in result


def hardware(results: list[Result]) -> list[str]:
    """Names each NPU, CANN release and mode that took part."""
    names = ("{npu}, CANN {cann}, {mode} mode".format_map(each) for each in results if "npu" in each)
    return list(dict.fromkeys(names))


def _show_pairs(results: list[Result], console: Console) -> None:
    labels = ["workload", "transport", *["api"] * any(result["api"] != "node" for result in results)]
    rows = [
        [
            *(result[label] for label in labels),
            _bytes(result["segment_bytes"]),
            _bytes(result["bytes"]),
            *(_number(result[key]) for key in _COLUMNS.values()),
        ]
        for result in results
    ]
    print_table(console, [*labels, "block", "pull", *_COLUMNS], rows, numbers=2 + len(_COLUMNS))
    for line in dict.fromkeys(
        " read from ".join(_ends(*each["pairs"])) for each in results if "pairs" in each
    ):
        console.print(f"{line}.")


def _show_topology(result: Result, console: Console) -> None:
    title = "{topology}, TP {prefill_tp} to {decode_tp}: {workload} by {api} over {transport}"
    console.print(title.format_map(result), style="bold")
    summary = f"{result['pulls']} requests of {_bytes(result['bytes'])}"
    if trace := result.get("trace"):
        summary += f" on average, out of {trace['requests']}; prefix hits saved {trace['hit_rate']:.0%}"
    console.print(summary)
    if result["gb_per_s"] is not None:
        named = {**_COLUMNS, "fairness": "fairness"}.items()
        console.print(" | ".join(f"{heading} {_number(result[key])}" for heading, key in named))
    rows = [
        [*_ends(pair), _bytes(pair["total_bytes"]), _number(pair["gb_per_s"])] for pair in result["pairs"]
    ]
    print_table(console, ["decode", "read from prefill", "in all", "GB/s"], rows, numbers=2)


def _ends(pair: dict[str, Any]) -> list[str]:
    ends = pair["decode"], pair["prefill"]
    name = "{name}: rank {rank}, {device}" + " on {host}" * (ends[0]["host"] != ends[1]["host"])
    return [name.format_map(end) for end in ends]


def _legend(report: dict[str, Any]) -> list[str]:
    results = report["results"]
    lines = [
        f"{name}: {pattern.pulled} of {pattern.blocks} blocks, in {len(pattern.block_bytes)} cache tensors."
        if pattern.blocks > 1
        else f"{name}: one contiguous tensor."
        for name, pattern in PATTERNS.items()
        if any(result["workload"] == name for result in results)
    ]
    lines += dict.fromkeys("{workload}: {cache}.".format_map(each) for each in results if "cache" in each)
    used = {result["transport"].removesuffix(" (emulated)") for result in results}
    lines += [f"{name}: {meaning}." for name, meaning in _TRANSPORTS.items() if name in used]
    lines += [f"NPU: {name}." for name in hardware(results)]
    if report["emulated"]:
        lines.append("This run was emulated. No NPU took part, so it shows no speed.")
    else:
        lines.append(
            "block: their mean size. p50, p99: the time of one pull. CPU s/GB: processor time on both sides."
        )
        if not all(map(is_one_pair, results)):
            lines.append("fairness: the slowest decode rank's speed, over the mean.")
    return [*lines, "Every byte of every pull was verified."]


def _bytes(size: int) -> str:
    return f"{_number(size / MIB)}MiB" if size >= MIB else f"{_number(size / KIB)}KiB"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
