"""Write a fleet's start scripts, Kubernetes manifests and secret from one topology file."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from ascend_kv.tools.printing import print_table

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topology", type=Path, help="a YAML file; docs/deployment.md has its fields")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where to write (default: the topology's path without its suffix)",
    )
    parser.add_argument(
        "--repack",
        action="store_true",
        help="place every instance anew (default: each stays where the folder's scripts have it)",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_kv.tools.deploy import output, proxies, written
    from ascend_kv.tools.deploy.placement import load

    folder = args.output or written.default_folder(args.topology)
    earlier = written.places(folder)
    placement = load(args.topology, {} if args.repack else earlier)
    statuses = output.write(placement, folder)
    replicas = proxies.replicas(placement.topology)
    places = {each.name: written.Place(each.host, (), (each.port,)) for each in replicas}
    places |= {group.name: group.place for group in placement.groups}
    return {
        "format_version": FORMAT_VERSION,
        "ok": True,
        "folder": str(folder),
        "files": [name for name, status in statuses.items() if status != "removed"],
        "removed": [name for name, status in statuses.items() if status == "removed"],
        "url": replicas[0].url,
        "urls": [each.url for each in replicas],
        "scripts": [
            {
                "script": f"{name}.sh",
                **place._asdict(),
                "status": statuses[f"{name}.sh"],
                "moved_from": None if earlier.get(name, place) == place else earlier[name]._asdict(),
            }
            for name, place in places.items()
        ],
    }


def show(report: dict[str, Any], console: Console) -> None:
    rows = [
        [row["script"], row["host"], _spans(row["devices"]), _spans(row["ports"]), row["status"]]
        for row in report["scripts"]
    ]
    rows += [[name, "", "", "", "removed"] for name in report["removed"] if name.endswith(".sh")]
    print_table(console, ["Script", "Run it on", "Devices", "HTTP ports", "Status"], rows)
    folder, urls = report["folder"], " or ".join(report["urls"])
    say = [f"Wrote {folder}. Copy it to each host and start its scripts, in any order. Clients use {urls}."]
    say += _advice_on_changes(report)
    if "secret" in report["files"]:
        say.append(f"{folder}/secret admits its holder to the fleet: keep it private.")
    if "kubernetes.yaml" in report["files"]:
        say.append(f"On Kubernetes instead: kubectl apply -k {folder}")
    console.print("\n".join(say), soft_wrap=True)


def _advice_on_changes(report: dict[str, Any]) -> Iterator[str]:
    for row in report["scripts"]:
        if old := row["moved_from"]:
            devices = f"devices {_spans(old['devices'])}, " if old["devices"] else ""
            was = f"{old['host']} ({devices}HTTP {_spans(old['ports'])})"
            yield f"{row['script']} has moved from {was}. Stop it there before you start any script."
    if any(name.endswith(".sh") for name in report["removed"]):
        yield "Stop the removed scripts first: others may have their devices and ports now."
    if any(row["status"] == "changed" and not row["moved_from"] for row in report["scripts"]):
        yield "Restart the changed scripts with SIGTERM, one instance at a time."


def _spans(numbers: Sequence[int]) -> str:
    is_run = len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[-1] + 1))
    return f"{numbers[0]}-{numbers[-1]}" if is_run else ", ".join(map(str, numbers))
