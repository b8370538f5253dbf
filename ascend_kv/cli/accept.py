"""Try on two free NPUs what the library assumes of them, time both routes, and write a report."""

import argparse
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from ascend_kv.cli import options
from ascend_kv.errors import ConfigError
from ascend_kv.tools.printing import print_table

FORMAT_VERSION = 1
_HEADING = "# ascend-kv accept"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("accept.md"),
        metavar="FILE",
        help="the report (default: accept.md)",
    )
    options.add_npu_arguments(parser, default_mode="each that this host has", modes=("listen", "hixl"))


def run(args: argparse.Namespace) -> dict[str, Any]:
    prefill, decode = args.devices or (0, 1)
    if prefill == decode:
        raise ConfigError("--devices takes two different NPUs")
    if args.output.is_dir() or not os.access(args.output.parent, os.W_OK):
        raise ConfigError(f"--output cannot write to {args.output}")
    if args.output.is_file() and not args.output.read_bytes().startswith(_HEADING.encode()):
        raise ConfigError(f"{args.output} is not an earlier report; move it, or choose another --output")
    from ascend_kv.tools.accept import report  # torch takes seconds to import

    found = report.run((prefill, decode), args.emulate, args.datadist_mode, partial(print, file=sys.stderr))
    args.output.write_text(report.as_markdown(found), encoding="utf-8")
    return {"format_version": FORMAT_VERSION, **found, "output": str(args.output)}


def show(found: dict[str, Any], console: Console) -> None:
    from ascend_kv.tools.accept import report

    columns = "check", "mode", "verdict", "detail"
    print_table(console, columns, [[each[column] for column in columns] for each in found["checks"]])
    print_table(
        console, ["mode", "workload", "direct GB/s", "packed GB/s"], report.speed_rows(found), numbers=2
    )
    verdicts = Counter(each["verdict"] for each in found["checks"])
    console.print("; ".join(f"{verdict}: {count}" for verdict, count in verdicts.items()).capitalize() + ".")
    console.print(
        report.EMULATED if found["emulated"] else "Please attach the report to an issue, whatever it says."
    )
    console.print(f"Wrote {found['output']}.", soft_wrap=True)
