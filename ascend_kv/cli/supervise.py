"""Run `vllm serve`, and on SIGTERM let it finish its requests and leases before it stops."""

import argparse
import logging
import sys
from typing import Any

from rich.console import Console

from ascend_kv.cli import options

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=options.positive,
        default=120,
        metavar="SECONDS",
        help="how long the engine's work may take after SIGTERM (default: 120)",
    )
    parser.add_argument("words", nargs="+", metavar="COMMAND", help="the command and its arguments, after --")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_kv.tools.supervisor import supervise

    logging.basicConfig(level=logging.INFO, format="ascend-kv supervise: %(message)s", force=True)
    status = supervise(args.words, args.timeout, stdout=sys.stderr.fileno() if args.json else None)
    return {"format_version": FORMAT_VERSION, "ok": not status, "exit_status": status}


def show(report: dict[str, Any], console: Console) -> None:
    """Prints nothing, because the output is the command's."""
