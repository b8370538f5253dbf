"""Check this host before any weights load. Under torchrun, also move bytes over every pair of devices."""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ascend_kv.base.settings import TRANSPORTS
from ascend_kv.cli import options
from ascend_kv.cli.proxy import port_number

FORMAT_VERSION = 1
_MAX_SHOWN_PER_CHECK = 8
_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "topology", nargs="?", type=Path, help="check for this fleet: its devices, ports and settings"
    )
    parser.add_argument("--host", help="this host's address (default: as a worker would find it)")
    parser.add_argument(
        "--instance",
        action="append",
        metavar="SCRIPT",
        help="check only this new instance, such as decode-1, beside the running fleet; can be repeated",
    )
    port = partial(port_number, lowest=1)
    parser.add_argument("--ports", type=port, nargs="+", default=[], metavar="N", help="that must be free")
    parser.add_argument(
        "--transport",
        type=str.lower,
        choices=["auto", *TRANSPORTS],
        help="to test the links with (default: the topology's, or auto)",
    )
    npus = options.add_npu_arguments(parser, by_rank=True, default_mode="the topology's, or listen")
    npus.add_argument(
        "--hccn-conf", type=Path, metavar="FILE", help="the device IPs (default: /etc/hccn.conf)"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_kv.tools import ranks
    from ascend_kv.tools.doctor import scope

    ranks.leave_stdout_to_rank_0()
    place = ranks.place()
    ours = scope.find(scope.Options(*(getattr(args, name) for name in scope.Options._fields)))
    if not (place and place.rank):
        options.warn_unless(ours.on_npus, "on NPUs", args, "devices")
        options.warn_unless(ours.uses_device_network, "to datadist and pool", args, "hccn_conf")
        options.warn_unless(
            ours.uses_device_network and not ours.uses_pool, "to datadist", args, "datadist_mode"
        )

    from ascend_kv.tools.doctor.runner import run_checks  # torch takes seconds to import

    findings, workers, pairs = run_checks(ours, place)
    is_healthy = all(finding.level != "fault" for finding in findings)
    return {
        "format_version": FORMAT_VERSION,
        # torchrun ends all of a host's ranks when one fails, so only one on each host may.
        "ok": is_healthy or bool(place and place.local_rank),
        "emulated": bool(args.emulate),
        "transport": "pool" if ours.uses_pool else ours.settings.transport,
        "findings": msgspec.to_builtins(findings),
        "workers": [
            {
                "name": str(worker),
                "side": worker.side,
                "host": worker.host,
                "npu": worker.physical,
                "ip": worker.ip,
            }
            for worker in workers
        ],
        "pairs": msgspec.to_builtins(pairs),
    }


def show(report: dict[str, Any], console: Console) -> None:
    _show_findings(report["findings"], console)
    if report["pairs"]:
        _show_matrix(report, console)
    levels = Counter(finding["level"] for finding in report["findings"])
    label = " The NPUs were EMULATED: this says nothing about hardware." if report["emulated"] else ""
    console.print(f"\nFaults: {levels['fault']}. Warnings: {levels['warning']}.{label}", soft_wrap=True)


def _show_findings(findings: list[dict[str, Any]], console: Console) -> None:
    for host in sorted(dict.fromkeys(finding["host"] for finding in findings), key=lambda host: not host):
        console.print(host or "Together", style="bold")
        table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        for _ in range(3):
            table.add_column(overflow="fold")
        seen: Counter[tuple[str, str]] = Counter()
        for finding in (each for each in findings if each["host"] == host):
            level, check, remedy = finding["level"], finding["check"], finding["remedy"]
            seen[level, check] += 1
            if seen[level, check] <= _MAX_SHOWN_PER_CHECK:
                text = finding["message"] + (f"\nRemedy: {remedy}" if remedy else "")
                table.add_row(Text(level, _STYLES[level]), check, text)
        for (level, check), count in seen.items():
            if count > _MAX_SHOWN_PER_CHECK:
                table.add_row(
                    Text(level, _STYLES[level]), check, f"{count - _MAX_SHOWN_PER_CHECK} more; see --json"
                )
        console.print(table)


def _show_matrix(report: dict[str, Any], console: Console) -> None:
    """Prints the pairs' results as plain lines, because a table would drop columns to fit the terminal."""
    workers = dict(enumerate(report["workers"]))
    owners = [number for number, worker in workers.items() if worker["side"] != "decode"]
    cells = {(pair["prefill"], pair["decode"]): _cell(pair) for pair in report["pairs"]}
    unit = "emulated, so untimed" if report["emulated"] else "GB/s of one small pull"
    console.print(f"\nRows pull from columns, over {report['transport']} ({unit}):", soft_wrap=True)
    console.print(" " * 4 + "".join(f"{number:>5}" for number in owners), style="bold", soft_wrap=True)
    for number, worker in workers.items():
        row = [cells.get((owner, number), Text("    -")) for owner in owners]
        if worker["side"] == "prefill":
            row = [Text(" " * 5 * len(owners))]
        console.print(Text.assemble((f"{number:>4}", "bold"), *row, f"  {worker['name']}"), soft_wrap=True)


def _cell(pair: dict[str, Any]) -> Text:
    if pair["error"]:
        return Text(" FAIL", _STYLES["fault"])
    speed = pair["gb_per_s"]
    return Text("   ok" if speed is None else f"{speed:5.{1 if speed < 99 else 0}f}", _STYLES["ok"])
