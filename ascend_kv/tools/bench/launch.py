"""Runs a job in new processes: all of its ranks, or under torchrun only this process's rank."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

from ascend_kv.base import net
from ascend_kv.errors import ConfigError
from ascend_kv.tools import ranks
from ascend_kv.tools.bench.job import Job
from ascend_kv.tools.child import Child

_job_numbers = count()


def run(job: Job, on_progress: Callable[[float], None] = lambda _: None) -> dict[str, Any]:
    """Runs the job, and returns its entry in the report.

    `on_progress` gets the fraction of the job that finished since its last call.
    """
    name = f"bench {next(_job_numbers)}"
    steps = len(job.warm_up) + len(job.waves)
    with ExitStack() as stack:
        children = [stack.enter_context(Child(_rank, job, place, name)) for place in _places(job)]
        Child.finish_all(children)
        while True:
            for child in children:
                child.begin("step")
            summary: dict[str, Any] | None = Child.finish_all(children)[0]
            if summary:
                return summary
            on_progress(1 / steps)


def _places(job: Job) -> list[ranks.Place]:
    size = job.topology.size
    if place := ranks.place():
        if place.size != size:
            raise ConfigError(
                f"{job.topology} at these TP sizes has {size} ranks, but {place.size} were started"
            )
        return [place]
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": net.free_port()}
    return [ranks.Place.model_validate({**shared, "RANK": n, "LOCAL_RANK": n}) for n in range(size)]


def _rank(job: Job, place: ranks.Place, name: str) -> object:
    from ascend_kv.tools.bench.rank import Rank  # here, so that only the children import torch

    return Rank(job, place, name)
