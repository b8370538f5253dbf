"""The `ascend-kv` command.

Each subcommand is a module with `add_arguments`, `run`, which returns a report, and `show`, which prints it.
The module's docstring is the subcommand's help.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version

from rich.console import Console

from ascend_kv.cli import bench, demo, deploy, doctor, proxy, status, weights
from ascend_kv.errors import ConfigError, KVError

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (bench, demo, proxy, deploy, doctor, status, weights)
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and returns the exit status: 0 on success, 1 on a failure, and 2 on bad usage."""
    parser = argparse.ArgumentParser(
        prog="ascend-kv", description="KV cache transfer for disaggregated vLLM."
    )
    parser.add_argument("--version", action="version", version=version("ascend-kv"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print exactly one JSON document on stdout")
        module.add_arguments(command)
    args = parser.parse_args(arguments)
    module = _COMMANDS[args.command]
    try:
        report = module.run(args)
    except KVError as error:
        print(f"ascend-kv: {error}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        module.show(report, Console(markup=False, highlight=False))
    return 0 if report["ok"] else 1
