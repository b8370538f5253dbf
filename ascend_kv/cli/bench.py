"""Time verified KV transfers between a prefill and a decode process."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from ascend_kv.bench import workloads
from ascend_kv.bench.workloads import MIB, Workload
from ascend_kv.cli import options
from ascend_kv.errors import ConfigError

if TYPE_CHECKING:
    from ascend_kv.bench.harness import Contender, Samples

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"W1 to W5 (default: all five), {', '.join(workloads.MODELS)}, or a model's config.json",
    )
    parser.add_argument(
        "--transport",
        action="append",
        type=str.lower,
        choices=["local", "tcp", "datadist"],
        help="can be repeated (default: local and tcp)",
    )
    parser.add_argument(
        "--tokens", type=options.positive, default=2048, help="in a model's request (default: 2048)"
    )
    parser.add_argument("--tp", type=options.positive, help="a model's tensor-parallel size")
    parser.add_argument(
        "--pulls", type=options.positive, help="timed pulls (default: 8, or 1000 under 1 MiB)"
    )
    parser.add_argument("--threads", type=options.positive, help="for one pull (default: the cores, up to 4)")
    parser.add_argument("--route", choices=["auto", "direct", "packed"], default="auto")
    parser.add_argument("--host", default="127.0.0.1", help="an address of this machine (default: 127.0.0.1)")
    npus = options.add_npu_arguments(parser)
    npus.add_argument(
        "--write-profile", type=Path, metavar="FILE", help="measure a link profile, and save it"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    contenders = _contenders(args)
    if args.write_profile:
        chosen = _profile_workloads(args)
    else:
        chosen = [workloads.find(name, args.tokens, args.tp) for name in args.workloads or workloads.PATTERNS]
    results = _measure(contenders[:1] if args.write_profile else contenders, chosen, args)
    if args.write_profile:
        _save_profile(args.write_profile, results)
    return {
        "format_version": FORMAT_VERSION,
        "ok": True,
        "emulated": bool(args.emulate),
        "machine": {"architecture": platform.machine(), "cores": len(os.sched_getaffinity(0))},
        "versions": {name: version(name) for name in ("ascend-kv", "torch")},
        "results": results,
    }


def show(report: dict[str, Any], console: Console) -> None:
    figures = {"GB/s": "gb_per_s", "p50 ms": "p50_ms", "p99 ms": "p99_ms", "CPU s/GB": "cpu_s_per_gb"}
    table = Table("workload", "transport", box=box.SIMPLE_HEAD)
    for heading in ("MiB", *figures):
        table.add_column(heading, justify="right")
    for result in report["results"]:
        cells = ["-" if result[key] is None else f"{result[key]:.3g}" for key in figures.values()]
        table.add_row(result["workload"], result["transport"], f"{result['bytes'] / MIB:.4g}", *cells)
    console.print(table)
    console.print("Every byte of every pull was verified.")
    if report["emulated"]:
        console.print("This run was emulated. No NPU took part, so it shows no speed.")


def _contenders(args: argparse.Namespace) -> list["Contender"]:
    from ascend_kv.bench import ours  # torch takes seconds to import, which --help should not pay

    transports = list(dict.fromkeys(args.transport or (["datadist"] if args.emulate else ["local", "tcp"])))
    if args.emulate and transports != ["datadist"]:
        raise ConfigError("--emulate goes only with --transport datadist")
    settings = {
        "host": args.host,
        "threads": args.threads,
        "route": "direct" if args.write_profile else args.route,
    }
    on_npus = ours.DatadistContender(
        tuple(args.devices), args.emulate, datadist_mode=args.datadist_mode, **settings
    )
    return [
        c
        for name in transports
        for c in ([on_npus] if name == "datadist" else ours.on_host(name, **settings))
    ]


def _measure(
    contenders: list["Contender"], chosen: list[Workload], args: argparse.Namespace
) -> list[dict[str, Any]]:
    from ascend_kv.bench.harness import measure

    results = []
    console = Console(stderr=True)
    # A display that refreshed by itself would take a core from the pulls.
    with Progress(console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(chosen) * len(contenders))
        for workload in chosen:
            pulls = args.pulls or (1 if args.emulate else 8 if workload.size >= MIB else 1000)
            for contender in contenders:
                label = f"{workload.name} over {contender.name}"
                progress.update(task, description=escape(label), refresh=True)
                if not console.is_terminal:
                    console.print(label, markup=False)
                samples = measure(
                    contender,
                    workload,
                    pulls,
                    lambda share: progress.update(task, advance=share, refresh=True),
                )
                results.append(_result(contender, workload, samples, emulated=bool(args.emulate)))
    return results


def _result(
    contender: "Contender", workload: Workload, samples: "Samples", *, emulated: bool
) -> dict[str, Any]:
    figures = {
        "gb_per_s": samples.gb_per_s,
        "p50_ms": samples.percentile_s(50) * 1e3,
        "p99_ms": samples.percentile_s(99) * 1e3,
        "cpu_s_per_gb": samples.cpu_s_per_gb,
    }
    return {
        "workload": workload.name,
        "transport": contender.name,
        "bytes": workload.size,
        "pulls": len(samples.seconds),
        "verified": True,  # a wrong byte ends the run with an error
        **(dict.fromkeys(figures) if emulated else figures),
    }


def _profile_workloads(args: argparse.Namespace) -> list[Workload]:
    from ascend_kv.transports.datadist.profiles import SEGMENT_BYTES

    if args.emulate:
        raise ConfigError("--write-profile needs a real link; the emulator has no speed to measure")
    if args.workloads or len(args.transport or ()) != 1:
        raise ConfigError("--write-profile takes one --transport, and no workloads")
    if not os.access(args.write_profile.parent, os.W_OK) or args.write_profile.is_dir():
        raise ConfigError(f"cannot write the profile to {args.write_profile}")
    return [workloads.segments(size) for size in SEGMENT_BYTES]


def _save_profile(path: Path, results: list[dict[str, Any]]) -> None:
    from ascend_kv.transports.datadist import profiles

    source = f"measured by ascend-kv bench over {results[0]['transport']}"
    speeds = tuple(round(result["gb_per_s"], 3) for result in results)
    profiles.Profile(profiles.VERSION, source, profiles.SEGMENT_BYTES, speeds).save(path)
