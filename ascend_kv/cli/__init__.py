"""The `ascend-kv` command.

Each subcommand is a module with `add_arguments`, `run`, which returns a report, and `show`, which prints it.
The module's docstring is the subcommand's help. A report's `exit_status`, if it has one, is the command's.
"""

import argparse
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from itertools import takewhile

from rich.console import Console

from ascend_kv import __version__
from ascend_kv.cli import accept, bench, demo, deploy, doctor, options, proxy, status, supervise, weights
from ascend_kv.errors import ConfigError, KVError

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (bench, demo, proxy, supervise, deploy, doctor, accept, status, weights)
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and returns the exit status: 0 on success, 1 on a failure, and 2 on bad usage."""
    sys.stdout = sys.stdout or io.StringIO()  # it is None if the shell has closed it
    try:
        try:
            return _run(sys.argv[1:] if arguments is None else arguments)
        finally:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail to flush again as it exits
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        print(f"ascend-kv: cannot print the report: {error.strerror}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-kv", description="KV cache transfer for disaggregated vLLM."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, help="each takes --help")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print exactly one JSON document on stdout")
        module.add_arguments(command)
    return parser


def _run(arguments: Sequence[str]) -> int:
    ours = list(takewhile("--".__ne__, arguments))  # the rest may be another program's
    args = make_parser().parse_args([*options.with_emulated_release(ours), *arguments[len(ours) :]])
    module = _COMMANDS[args.command]
    logging.basicConfig(format="ascend-kv: warning: %(message)s")
    try:
        report = module.run(args)
    except (KVError, OSError) as error:
        print(f"ascend-kv: {error}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, ConfigError) else 1
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        with console.capture() as printed:  # rich has its own ways with a closed pipe, by version
            module.show(report, console)
        sys.stdout.write(printed.get())
    return int(report.get("exit_status", not report["ok"]))
