"""Times the direct route against the packed one, with the transfer benchmark."""

from dataclasses import replace
from typing import Any

from ascend_kv.tools.bench import launch, models, workloads
from ascend_kv.tools.bench.job import Job, TransportChoice
from ascend_kv.tools.bench.topology import Topology

WORKLOADS = "qwen3-235b", "deepseek-v3", "W2"  # from small blocks to large
_TOKENS = 2048
_PULLS = 8


def measure(
    devices: tuple[int, int], emulate: str | None, transport: str, name: str, mode: str | None, route: str
) -> dict[str, Any]:
    """Returns the benchmark's result for pulls between the two NPUs. It raises for a wrong byte."""
    workload = workloads.PATTERNS.get(name) or models.find(name, _TOKENS)
    if emulate:  # it shows no speed, so a little will do
        workload = replace(workload, block_bytes=workload.block_bytes[:4])
    settings = {"host": "127.0.0.1", "route": route, "datadist_mode": mode}
    choice = TransportChoice(transport, emulate=emulate, settings=settings, devices=devices, stages=True)
    pair = Topology(1, 1)
    waves = pair.waves(workload, [workload.pulled] * (1 if emulate else _PULLS), concurrency=1)
    return launch.run(Job(choice, pair, workload, waves))
