"""Show a fleet's instances, its links, and who holds which leases for how long."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console

from ascend_kv.cli.proxy import add_secret_argument, http_url
from ascend_kv.tools import proxy_status
from ascend_kv.tools.printing import print_table

_SHOWN_LEASES = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        type=http_url,
        nargs="?",
        default="127.0.0.1:8000",
        help="the proxy's (default: 127.0.0.1:8000)",
    )
    add_secret_argument(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_kv.base import config
    from ascend_kv.base.settings import Settings

    status = proxy_status.fetch(
        args.url, config.parse(Settings, {"secret_file": args.secret_file}).secret_bytes
    )
    return {"ok": status["ready"], **status}


def show(report: dict[str, Any], console: Console) -> None:
    instances = report["instances"]
    servers = [(instance["address"], server) for instance in instances for server in instance["books"]]
    links = [(p, link) for p, server in servers for link in server["links"]]
    leases = sorted(
        ((p, lease) for p, server in servers for lease in server["leases"]), key=lambda row: -row[1]["age_s"]
    )
    _print_table(
        console, "instances", ("Role", "Address", "State", "Requests", "Heartbeat"), map(_instance, instances)
    )
    _print_table(
        console,
        "links",
        ("P", "Reader", "Claims", "Last"),
        ((p, link["name"], link["claims"], f"{link['idle_s']:.1f} s ago") for p, link in links),
    )
    columns = "P", "Lease", "Blocks", "Age", "Left", "Held by"
    _print_table(console, "leases", columns, (_lease(*row) for row in leases[:_SHOWN_LEASES]))
    if len(leases) > _SHOWN_LEASES:
        console.print(f"These are the oldest {_SHOWN_LEASES} of {len(leases)} leases; --json lists all.")
    for p, server in servers:
        if server["error"]:
            console.print(f"The leases of {p} are unknown: {_printable(server['error'])}")
    console.print("Ready." if report["ready"] else "NOT ready: it takes a serving P and a serving D.")


def _instance(instance: dict[str, Any]) -> Sequence[object]:
    age_s = instance["heartbeat_age_s"]
    heartbeat = "none" if age_s is None else f"{age_s:.1f} s ago"
    return instance["role"], instance["address"], instance["state"], instance["requests"], heartbeat


def _lease(p: str, lease: dict[str, Any]) -> Sequence[object]:
    holders = ", ".join(f"{holder['name']} for {holder['held_s']:.1f} s" for holder in lease["holders"])
    times = f"{lease['age_s']:.1f} s", f"{lease['left_s']:.1f} s"
    return p, lease["label"], lease["blocks"], *times, holders or f"nobody ({lease['state']})"


def _print_table(
    console: Console, name: str, columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    if cells := [[*map(_printable, row)] for row in rows]:
        console.print(name.capitalize(), style="italic")
        print_table(console, columns, cells)
    else:
        console.print(f"No {name}.\n")


def _printable(value: object) -> str:
    """Replaces control characters. Peers choose their own names, and a terminal obeys escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in str(value))
