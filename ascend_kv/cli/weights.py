"""Bring running vLLM engines to a new version of their weights."""

import argparse
import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console

from ascend_kv.base.net import Address
from ascend_kv.cli import options
from ascend_kv.errors import ConfigError
from ascend_kv.weights.update import PAUSE_MODES

FORMAT_VERSION = 1
_SETTINGS = {
    "transport": "how the weights move (default: auto)",
    "host": "this machine's address, as the engines reach it",
    "port_range": "where to find free ports, as FIRST-LAST",
    "secret_file": "the fleet's secret (default: ASCEND_KV_SECRET or ASCEND_KV_SECRET_FILE)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "Pause each engine, end its leases, load the weights, flush its caches and resume it."
    push = parser.add_subparsers(dest="action", required=True, help="what to do").add_parser(
        "push", help=about, description=about
    )
    push.add_argument("engines", nargs="+", metavar="URL", help="of a vLLM server")
    push.add_argument("--version", required=True, help="a name that only these weights have")
    source = push.add_mutually_exclusive_group(required=True)
    source.add_argument("--folder", type=Path, help="safetensors files, which this command serves")
    source.add_argument(
        "--shared-folder", type=Path, help="safetensors files, which each worker reads itself"
    )
    source.add_argument("--publisher", metavar="HOST:PORT", help="a trainer's WeightPublisher")
    push.add_argument(
        "--pause", choices=PAUSE_MODES, default="wait", help="what running requests do (default: wait)"
    )
    push.add_argument(
        "--timeout",
        type=options.positive,
        default=600,
        metavar="SECONDS",
        help="for each engine (default: 600)",
    )
    push.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document"
    )
    serving = push.add_argument_group("with --folder, as for a Node")
    for setting, meaning in _SETTINGS.items():
        serving.add_argument(f"--{setting.replace('_', '-')}", help=meaning)


def run(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_kv.weights.push import push

    if not (version := args.version.strip()):
        raise ConfigError("--version is blank")
    options.warn_unless(args.folder, "with --folder", args, *_SETTINGS)
    with ExitStack() as stack:
        source = {"version": version, **_source_location(args, version, stack)}
        outcomes = asyncio.run(push(args.engines, source, args.pause, args.timeout))
    return {
        "format_version": FORMAT_VERSION,
        "ok": not any(outcome.error for outcome in outcomes),
        "version": version,
        "engines": [outcome._asdict() for outcome in outcomes],
    }


def show(report: dict[str, Any], console: Console) -> None:
    for engine in report["engines"]:
        if engine["error"]:
            console.print(f"{engine['url']} FAILED: {engine['error']}", style="red", soft_wrap=True)
        else:
            console.print(f"{engine['url']} has version {report['version']}, after {engine['seconds']:.1f} s")


def _source_location(args: argparse.Namespace, version: str, stack: ExitStack) -> dict[str, str]:
    """Returns where the engines find the weights. For `--folder`, starts a publisher in this process."""
    if args.shared_folder:
        return {"folder": str(args.shared_folder.absolute())}
    if not args.folder:
        return {"publisher": str(Address.parse(args.publisher))}
    from ascend_kv.weights.publisher import WeightPublisher  # torch takes seconds to import

    publisher = stack.enter_context(WeightPublisher(**{name: getattr(args, name) for name in _SETTINGS}))
    publisher.publish(version, args.folder)
    return {"publisher": publisher.address}
