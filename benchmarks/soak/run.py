"""One rig's soak, and its verdict."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from ascend_kv import KVError
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.peers import PATIENCE_S, Rig
from benchmarks.soak.pipes import PipePair

RIGS = {
    "local": Rig("ordinary", "local"),
    "local-mapped": Rig("mapped", "local"),
    "tcp": Rig("ordinary", "tcp"),
    "tcp-packed": Rig("ordinary", "tcp", "packed"),
    "datadist-emulated": Rig("emulated", "datadist"),
    "split-mapped": Rig("mapped", "local", is_split=True),
    "split-datadist-emulated": Rig("emulated", "datadist", is_split=True),
    "pipe-local": Rig("mapped", "local", is_pipe=True),
    "pipe-tcp": Rig("mapped", "tcp", is_pipe=True),
    "pipe-datadist-emulated": Rig("emulated", "datadist", is_pipe=True),
    "pipe-pool-emulated": Rig("emulated", "pool", is_pipe=True),
}

# What a fault may do to a pull.
_FAIR = {"right", "cancelled", "LeaseError", "GapError", "PeerError", "DeadlineError", "DeviceError"}
# Each of two peers pools up to four connections, each with a thread, a pipe or a ring.
# The heap settles slowly.
_SLACK = {"KiB": 12 << 10, "descriptors": 24, "threads": 8, "mappings": 8}
_WARM_UP = 4000  # transfers; a shorter run says nothing about growth
_REST_S = 2.5  # until idle worker threads have ended
_ROUNDS_WITHOUT_A_TRANSFER = 200


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    growth: dict[str, int] = field(default_factory=dict)  # from the end of the warm-up to the end
    problems: list[str] = field(default_factory=list)
    seconds: float = 0


def soak(rig: Rig, transfers: int, faults: int, seed: int, prefills: int = 2, decodes: int = 2) -> Report:
    """Goes on until that many transfers have been verified and faults injected, or until a problem."""
    report, began = Report(), time.monotonic()
    fleet = PipePair(rig, seed) if rig.is_pipe else Fleet(rig, prefills, decodes, seed)
    with closing(fleet):
        try:
            schedule = _in_turns(list(fleet.faults), seed)
            if isinstance(fleet, PipePair):
                _run_until(fleet, report, schedule, transfers, faults)
                _enter(report, fleet.drain(), "the end")
            else:
                _exercise(fleet, report, schedule, transfers, faults)
        except _ProblemError as problem:
            report.problems += problem.args
        except KVError as error:
            report.problems.append(f"a peer crashed, hung or refused a call: {error}")
    report.seconds = round(time.monotonic() - began, 1)
    return report


class _ProblemError(Exception):
    """Its arguments say what went wrong."""


def _exercise(fleet: Fleet, report: Report, schedule: Iterator[str], transfers: int, faults: int) -> None:
    _run_until(fleet, report, schedule, min(transfers, _WARM_UP), 0 if transfers > _WARM_UP else faults)
    _require_recovery(fleet)
    if transfers > _WARM_UP:
        _rest(fleet)
        before = fleet.usage()
        _run_until(fleet, report, schedule, transfers, faults)
        _require_recovery(fleet)
        _rest(fleet)
        _require_no_growth(fleet, report, before)


def _require_no_growth(fleet: Fleet, report: Report, before: dict[str, int]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        report.growth = {name: amount - before[name] for name, amount in fleet.usage().items()}
        leaks = [f"{name} grew by {n}" for name, n in report.growth.items() if n > _SLACK[name.split()[1]]]
        if not leaks:
            return
        if time.monotonic() > deadline:
            raise _ProblemError(*leaks)
        time.sleep(0.5)


def _run_until(
    fleet: Fleet | PipePair, report: Report, schedule: Iterator[str], transfers: int, faults: int
) -> None:
    fruitless = 0
    while report.outcomes["right"] < transfers or report.faults.total() < faults:
        fault = next(schedule)
        outcomes = fleet.round(fault)
        report.faults[fault] += 1
        _enter(report, outcomes, fault)
        fruitless = 0 if outcomes["right"] else fruitless + 1
        if fruitless == _ROUNDS_WITHOUT_A_TRANSFER:
            raise _ProblemError(f"the fleet has stalled: no transfer in {fruitless} rounds")


def _enter(report: Report, outcomes: Counter[str], moment: str) -> None:
    report.outcomes += outcomes
    if unfair := outcomes.keys() - _FAIR:
        raise _ProblemError(*(f"{name}, {outcomes[name]} times, at '{moment}'" for name in unfair))


def _require_recovery(fleet: Fleet) -> None:
    if stranded := fleet.stranded_blocks():
        raise _ProblemError(f"{stranded} blocks are stranded")
    if broken := fleet.broken_pairs():
        raise _ProblemError(f"{broken} pairs did not recover")


def _rest(fleet: Fleet) -> None:
    fleet.shrink()
    time.sleep(_REST_S)


def _in_turns(faults: list[str], seed: int) -> Iterator[str]:
    """Each comes once, in a random order, before any comes again."""
    order = random.Random(seed)
    while True:
        yield from order.sample(faults, len(faults))
