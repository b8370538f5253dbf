"""Time verified KV transfers between prefill and decode processes, on one host or under torchrun."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from ascend_kv.base.settings import TRANSPORTS
from ascend_kv.cli import options
from ascend_kv.errors import ConfigError
from ascend_kv.tools import ranks
from ascend_kv.tools.bench import machine, models, tables
from ascend_kv.tools.bench.workloads import PATTERNS

if TYPE_CHECKING:
    from ascend_kv.tools.bench.cases import Case

FORMAT_VERSION = 1
_PLOT_SUFFIXES = ".svg", ".png", ".pdf"

show = tables.show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"W1 to W5, segments, {', '.join(models.MODELS)}, or a model's config.json "
        "(default: W1 to W5, or W2 in a topology)",
    )
    parser.add_argument(
        "--transport",
        action="append",
        type=str.lower,
        choices=[*TRANSPORTS, "pool"],
        help="how bytes move; can be repeated (default: local and tcp, or tcp across hosts)",
    )
    parser.add_argument(
        "--api",
        action="append",
        type=str.lower,
        choices=["node", "pipe"],
        help="Node.pull or AscendPipe; can be repeated (default: node)",
    )
    parser.add_argument("--tokens", type=options.positive, help="in a model's request (default: 2048)")
    parser.add_argument(
        "--tp", type=options.positive, help="take one rank's share of a model of this TP size"
    )
    parser.add_argument(
        "--pulls",
        type=options.positive,
        help="timed requests for each decode instance, or from a trace in all",
    )
    parser.add_argument("--threads", type=options.positive, help="for one pull (default: the cores, up to 4)")
    parser.add_argument(
        "--route",
        choices=["auto", "direct", "packed"],
        help="read the caches directly, or through staging (default: auto)",
    )
    parser.add_argument(
        "--host", help="an address of this machine (default: 127.0.0.1, or a Node's default across hosts)"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results, as SVG, PNG or PDF")
    _add_topology_arguments(parser.add_argument_group("in a topology"))
    npus = options.add_npu_arguments(parser, by_rank=True)
    npus.add_argument(
        "--device-ips", nargs="+", metavar="IP", help="by rank, for the pool (default: from /etc/hccn.conf)"
    )
    npus.add_argument(
        "--write-profile", type=Path, metavar="FILE", help="measure a link profile, and save it"
    )


def _add_topology_arguments(group: "argparse._ArgumentGroup") -> None:
    group.add_argument(
        "--topology", action="append", metavar="xPyD", help="such as 2p4d; can be repeated (default: 1p1d)"
    )
    for flag, meaning in {
        "--prefill-tp": "ranks in each prefill instance",
        "--decode-tp": "ranks in each decode instance",
        "--concurrency": "requests in flight at each decode instance",
    }.items():
        group.add_argument(flag, type=options.positive, metavar="N", help=f"{meaning} (default: 1)")
    group.add_argument(
        "--trace", type=Path, metavar="FILE", help="replay the lengths and prefix hits of a Mooncake trace"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_kv.tools.bench import cases  # imported late, so that --help need not load numpy

    ranks.leave_stdout_to_rank_0()
    place = ranks.place()
    is_rank_0 = not (place and place.rank)
    if is_rank_0:
        _require_writable_outputs(args)
        _warn_of_unused_options(args)
    options.fill_in(args, {"tokens": 2048, "route": "auto", "datadist_mode": "listen"})
    report = {
        "format_version": FORMAT_VERSION,
        "ok": True,
        "emulated": bool(args.emulate),
        "machine": machine.hardware(),
        "versions": machine.software(),
        "settings": {
            name: str(value) if isinstance(value, Path) else value
            for name, value in vars(args).items()
            if name not in ("command", "json")
        },
        "results": (results := _measure(cases.plan(args), Console(stderr=True, quiet=not is_rank_0))),
    }
    if args.write_profile and is_rank_0:
        _save_profile(args.write_profile, results)
    if args.plot and is_rank_0:
        from ascend_kv.tools.bench import plots

        plots.draw(report, args.plot)
    return report


def _require_writable_outputs(args: argparse.Namespace) -> None:
    """Checks the output files before measuring, so that a bad path does not waste a run."""
    for flag, path in ("--write-profile", args.write_profile), ("--plot", args.plot):
        if path and args.emulate:
            raise ConfigError(f"{flag} needs a real link; the emulator has no speed to measure")
        if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
            raise ConfigError(f"{flag} cannot write to {path}")
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ConfigError(f"--plot takes a file that ends in one of {', '.join(_PLOT_SUFFIXES)}")
    if args.plot and not find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: install the extra `bench`, or matplotlib itself")


def _warn_of_unused_options(args: argparse.Namespace) -> None:
    transports = set(args.transport or (["datadist"] if args.emulate else ["tcp"]))
    has_model = any(name.upper() not in (*PATTERNS, "SEGMENTS") for name in args.workloads)
    warn = options.warn_unless
    warn(has_model or (args.trace and not args.workloads), "to a model", args, "tp")
    warn(has_model and not args.trace, "to a model, without --trace", args, "tokens")
    warn(transports & {"local", "tcp"}, "to local and tcp", args, "threads")
    warn(transports & {"datadist", "pool"}, "to datadist and pool", args, "devices")
    warn("datadist" in transports, "to datadist", args, "datadist_mode")
    warn("pool" in transports, "to pool", args, "device_ips")
    warn(
        transports != {"pool"} or "node" not in (args.api or ()),
        "beside the pool, which is a pipe",
        args,
        "api",
    )
    warn(
        transports != {"pool"} and not args.write_profile, "to a Node, without --write-profile", args, "route"
    )


def _measure(cases: list["Case"], console: Console) -> list[dict[str, Any]]:
    results = []
    # Automatic refreshes would take CPU time from the timed pulls.
    with Progress(console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for labels, measure in cases:
            label = "{workload} by {api} over {transport}".format_map(labels)
            label += f", {labels['topology']}" if "topology" in labels else ""
            progress.update(task, description=escape(label), refresh=True)
            if not console.is_terminal:
                console.print(label, markup=False)
            measured = measure(lambda share: progress.update(task, advance=share, refresh=True))
            results.append({**labels, "verified": True, **measured})  # a wrong byte would have raised
    return results


def _save_profile(path: Path, results: list[dict[str, Any]]) -> None:
    from ascend_kv.transports.datadist import profiles

    source = f"measured by ascend-kv bench over {results[0]['transport']}"
    source += "".join(f" on {name}" for name in tables.hardware(results))
    speeds = tuple(round(result["gb_per_s"], 3) for result in results)
    profiles.Profile(profiles.VERSION, source, profiles.SEGMENT_BYTES, speeds).save(path)
