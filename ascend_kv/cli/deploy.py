"""Write a fleet's start scripts, Kubernetes manifests and secret from one topology file."""

import argparse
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


def run(args: argparse.Namespace) -> dict[str, Any]:
    from ascend_kv.tools.deploy import output
    from ascend_kv.tools.deploy.placement import load

    placement = load(args.topology)
    topology = placement.topology
    folder = args.output or output.default_folder(args.topology)
    return {
        "format_version": FORMAT_VERSION,
        "ok": True,
        "folder": str(folder),
        "files": output.write(placement, folder),
        "url": f"http://{topology.proxy_host}:{topology.proxy.port}",
        "scripts": [
            {
                "script": "proxy.sh",
                "host": topology.proxy_host,
                "devices": [],
                "ports": [topology.proxy.port],
            },
            *(
                {
                    "script": f"{group.name}.sh",
                    "host": group.host.address,
                    "devices": list(group.devices),
                    "ports": list(group.ports.http),
                }
                for group in placement.groups
            ),
        ],
    }


def show(report: dict[str, Any], console: Console) -> None:
    rows = [
        [row["script"], row["host"], _spans(row["devices"]), _spans(row["ports"])]
        for row in report["scripts"]
    ]
    print_table(console, ["Script", "Run it on", "Devices", "HTTP ports"], rows)
    say = ["Wrote {folder}. Copy it to each host and start its scripts, in any order. Clients use {url}."]
    if "secret" in report["files"]:
        say.append("{folder}/secret admits its holder to the fleet: keep it private.")
    if "kubernetes.yaml" in report["files"]:
        say.append("On Kubernetes instead: kubectl apply -k {folder}")
    console.print("\n".join(say).format_map(report), soft_wrap=True)


def _spans(numbers: list[int]) -> str:
    is_run = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[-1] + 1))
    return f"{numbers[0]}-{numbers[-1]}" if is_run else ", ".join(map(str, numbers))
