"""Plots a report's bandwidth: by segment size for one pair of ranks, and otherwise by topology."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ascend_kv.tools.bench import tables
from ascend_kv.tools.bench.workloads import KIB, MIB

Results = list[dict[str, Any]]


def draw(report: dict[str, Any], path: Path) -> None:
    results, machine = report["results"], report["machine"]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot()
    (_by_segment_size if all(map(tables.is_one_pair, results)) else _by_topology)(axes, results)
    host = f"{machine['cpu'] or machine['architecture']}, {machine['cores']} cores"
    axes.set_title("\n".join(tables.hardware(results)) or host, fontsize="medium")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text instead of glyph outlines keeps it small
        figure.savefig(path)


def _by_segment_size(axes: Axes, results: Results) -> None:
    lines = defaultdict(list)
    for result in results:
        label = result["transport"] + ", pipe" * (result["api"] == "pipe")
        lines[label].append((result["segment_bytes"], result["gb_per_s"]))
    for transport, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=transport)
    sizes = sorted({result["segment_bytes"] for result in results})
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [f"{size / MIB:g}M" if size >= MIB else f"{size / KIB:g}K" for size in sizes])
    axes.set(xlabel="bytes in a segment", ylabel="GB/s")


def _by_topology(axes: Axes, results: Results) -> None:
    varying = [key for key in ("workload", "api") if len({result[key] for result in results}) > 1]
    topologies = list(dict.fromkeys(result["topology"] for result in results))
    bars: dict[str, dict[int, float]] = defaultdict(dict)
    for result in results:
        label = ", ".join(result[key] for key in ("transport", *varying))
        bars[label][topologies.index(result["topology"])] = result["gb_per_s"]
    width = 0.8 / len(bars)
    for number, (label, heights) in enumerate(bars.items()):
        places = [at - 0.4 + (number + 0.5) * width for at in heights]
        axes.bar(places, list(heights.values()), width, label=label)
    axes.set_xticks(range(len(topologies)), [topology.upper() for topology in topologies])
    axes.set_ylabel("aggregate GB/s")
