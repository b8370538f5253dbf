"""Runs every check and timing, and writes the results as Markdown."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any

from ascend_kv.errors import ConfigError
from ascend_kv.tools.accept import checks, routes
from ascend_kv.tools.accept.checks import Check, Outcome, Trial
from ascend_kv.tools.accept.subjects import OneDevice
from ascend_kv.tools.bench import machine
from ascend_kv.tools.child import Child

EMULATED = "This run was EMULATED. No NPU took part, so it says nothing about hardware."


def run(
    devices: tuple[int, int], emulate: str | None, only_mode: str | None, say: Callable[[str], None]
) -> dict[str, Any]:
    with Child(OneDevice, devices[0], emulate) as first, Child(OneDevice, devices[1], emulate) as second:
        hardware = first.describe(), second.describe()
    modes = {name: text for name, text in hardware[0].modes.items() if only_mode in (None, name)}
    if only_mode and not modes:
        raise ConfigError(f"this host has no {only_mode} mode")

    def check(function: Check, mode: str) -> dict[str, str]:
        say(f"{function.__name__} {mode}")
        with ExitStack() as children:
            try:
                outcome = function(Trial(devices, hardware, emulate, mode, children))
            except Exception as error:  # noqa: BLE001 (the vendor's code may raise anything, and the rest must go on)
                outcome = Outcome("fails", f"{type(error).__name__}: {error}")
        return {
            "check": function.__name__,
            "mode": mode,
            "assumption": function.__doc__ or "",
            **outcome._asdict(),
        }

    def time_route(mode: str, workload: str, route: str) -> dict[str, Any]:
        say(f"{workload} {mode} {route}")
        labels = {"mode": mode, "workload": workload, "route": route}
        try:
            result = routes.measure(devices, emulate, "datadist", workload, mode, route)
        except Exception as error:  # noqa: BLE001
            return {**labels, "gb_per_s": None, "error": f"{type(error).__name__}: {error}"}
        return {**labels, "gb_per_s": result["gb_per_s"], "error": None}

    found = [check(function, "") for function in checks.ONCE]
    found += [check(function, mode) for mode, function in product(modes, checks.IN_EACH_MODE)]
    timed = [time_route(*case) for case in product(modes, routes.WORKLOADS, ("direct", "packed"))]
    return {
        "ok": not any(each["verdict"] == "fails" for each in found)
        and not any(each["error"] for each in timed),
        "emulated": bool(emulate),
        "npu": hardware[0].chip,
        "devices": list(devices),
        "modes": list(modes.values()),
        "machine": machine.hardware(),
        "versions": machine.software() | ({"cann": f"{emulate} (emulated)"} if emulate else {}),
        "checks": found,
        "routes": timed,
    }


def speed_rows(report: dict[str, Any]) -> list[list[str]]:
    """Returns the mode, the workload, and the direct and the packed speed of each pair of timings."""

    def cell(timing: dict[str, Any]) -> str:
        return timing["error"] or ("verified" if timing["gb_per_s"] is None else f"{timing['gb_per_s']:.1f}")

    pairs = zip(report["routes"][::2], report["routes"][1::2], strict=True)
    return [[direct["mode"], direct["workload"], cell(direct), cell(packed)] for direct, packed in pairs]


def as_markdown(report: dict[str, Any]) -> str:
    facts = {"NPU": report["npu"], "modes": ", ".join(report["modes"]), **report["versions"]}
    facts["CPU"] = report["machine"]["cpu"] or report["machine"]["architecture"]
    columns = "check", "mode", "verdict", "detail", "assumption"
    parts = [
        f"# ascend-kv accept: {'passed' if report['ok'] else 'FAILED'}",
        *([f"**{EMULATED}**"] if report["emulated"] else []),
        _table(["part", "version"], list(facts.items())),
        _table(columns, [[each[column] for column in columns] for each in report["checks"]]),
        _table(["mode", "workload", "direct, GB/s", "packed, GB/s"], speed_rows(report)),
    ]
    return "\n\n".join(parts) + "\n"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |"
        for line in lines
    )
