"""Shared helpers of the benchmarks: interleaved rounds, and a table that compares results with goals."""

import argparse
import random
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from ascend_kv.cli.options import positive

KeyT = TypeVar("KeyT")
T = TypeVar("T")


class Figure(NamedTuple):
    """One measured value and its optional goal: a row of the printed table."""

    name: str
    value: float
    unit: str
    basis: str = ""  # the measurements behind it
    at_least: float | None = None
    at_most: float | None = None


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
    return arguments


def interleaved(trials: Mapping[KeyT, Callable[[], T]], rounds: int) -> dict[KeyT, list[T]]:
    """Runs each trial once a round, in random order so that drift in the machine's speed favours none."""
    results: dict[KeyT, list[T]] = {key: [] for key in trials}
    for _ in range(rounds):
        for key in random.sample(list(trials), len(trials)):
            results[key].append(trials[key]())
    return results


def ratio(
    name: str,
    ours: float,
    base: float,
    unit: str,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Figure:
    return Figure(name, ours / base, "x", f"{ours:.3g} over {base:.3g} {unit}", at_least, at_most)


def show(figures: Iterable[Figure]) -> None:
    table = Table("what", "measured", "goal", "", "from", box=box.MARKDOWN)
    for name, value, unit, basis, at_least, at_most in figures:
        goal = verdict = ""
        if at_least is not None:
            goal, verdict = f">= {at_least:.3g}{unit}", "holds" if value >= at_least else "MISSED"
        elif at_most is not None:
            goal, verdict = f"<= {at_most:.3g}{unit}", "holds" if value <= at_most else "MISSED"
        table.add_row(name, f"{value:.3g}{unit}", goal, verdict, basis)
    Console(width=160, markup=False).print(table)
