"""Every decode seat pulls from every prefill seat, in rounds that all ranks go through together."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, NamedTuple

from msgspec import Struct

from ascend_kv.errors import DeadlineError
from ascend_kv.tools.child import Child
from ascend_kv.tools.deploy import engines
from ascend_kv.tools.doctor import probes
from ascend_kv.tools.doctor.duty import Duty, Seat

Exchange = Callable[[object, Any], list[Any]]
"""Gives every rank's value, as the named type."""


class Pair(Struct):
    """Seats go by their place in the launch's list."""

    prefill: int
    decode: int
    error: str | None = None
    first_ms: float | None = None  # with the making of the link
    gb_per_s: float | None = None


class Outcome(NamedTuple):
    pairs: list[Pair]  # those that were tried
    failed_starts: dict[int, str]


def wanted_pairs(seats: list[Seat]) -> list[tuple[int, int]]:
    return [
        (p, d)
        for d, reader in enumerate(seats)
        for p, owner in enumerate(seats)
        if p != d and owner.side != "decode" and reader.side != "prefill" and owner.lane == reader.lane
    ]


def patience_s(duty: Duty) -> float:
    """For one step of one probe: its start, or two pulls with all their attempts to link."""
    return 180 + 24 * duty.settings.timeout_s


class Matrix:
    def __init__(self, duty: Duty, seats: list[Seat], ours: Iterable[int], exchange: Exchange) -> None:
        self._duty = duty
        self._seats = seats
        self._ours = [number for number in ours if seats[number].usable]
        self._exchange = exchange
        self._probes: dict[int, Child] = {}

    def run(self) -> Outcome:
        with ExitStack() as children:
            self._probes = {number: children.enter_context(self._start(number)) for number in self._ours}
            _, failed = self._on_each(self._ours, lambda number: self._call(number, "finish"))
            failed = self._merged(failed, str)
            up = {number for number, seat in enumerate(self._seats) if seat.usable and number not in failed}
            pairs = [pair for pair in wanted_pairs(self._seats) if up.issuperset(pair)]
            return Outcome([result for owners in _rounds(pairs) for result in self._try(owners)], failed)

    def _start(self, number: int) -> Child:
        duty, seat = self._duty, self._seats[number]
        variables = {}
        if duty.topology:
            variables = engines.network_variables(duty.topology, duty.address, duty.interface or "")
            variables |= engines.variables(duty.topology, seat.side)
        kind = probes.PoolProbe if seat.pipe else probes.NodeProbe
        arguments = number, seat, duty.settings, duty.options.emulate
        return Child(kind, *arguments, env=os.environ | variables, timeout_s=patience_s(duty))

    def _try(self, owners: dict[int, int]) -> list[Pair]:
        """One round. `owners` has the seat that each reader pulls from."""

        def offer_all(owner: int) -> dict[int, list[Any]]:
            readers = [reader for reader in owners if owners[reader] == owner]
            return {reader: [self._call(owner, "offer") for _ in range(2)] for reader in readers}

        def pull_twice(reader: int) -> Pair:
            owner = owners[reader]
            first_s, second_s = (self._call(reader, "pull", each, owner) for each in offers[reader])
            speed = () if self._duty.options.emulate else (first_s * 1e3, probes.BYTES / second_s / 1e9)
            return Pair(owner, reader, None, *speed)

        made, refused = self._on_each(set(owners.values()), offer_all)
        offers = self._merged({reader: two for each in made.values() for reader, two in each.items()}, Any)
        pairs, errors = self._on_each(offers, pull_twice)
        errors |= {reader: refused[owner] for reader, owner in owners.items() if owner in refused}
        pairs |= {reader: Pair(owners[reader], reader, error) for reader, error in errors.items()}
        return list(self._merged(pairs, Pair).values())

    def _call(self, number: int, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._probes[number], method)(*arguments)
        except DeadlineError as error:
            if not error.__cause__:  # not the probe's own error: it hangs, and would in every round
                self._probes[number].kill()
            raise

    def _on_each(
        self, numbers: Iterable[int], work: Callable[[int], Any]
    ) -> tuple[dict[int, Any], dict[int, str]]:
        """On those of the seats that are ours, all at once. Gives the results, and the errors."""
        with ThreadPoolExecutor(len(self._probes) or 1) as threads:
            futures = {number: threads.submit(work, number) for number in numbers if number in self._probes}
        errors = {number: error for number, future in futures.items() if (error := future.exception())}
        results = {number: future.result() for number, future in futures.items() if number not in errors}
        return results, {number: str(error) or type(error).__name__ for number, error in errors.items()}

    def _merged(self, ours: dict[int, Any], kind: Any) -> dict[int, Any]:
        return {key: value for each in self._exchange(ours, dict[int, kind]) for key, value in each.items()}


def _rounds(pairs: list[tuple[int, int]]) -> list[dict[int, int]]:
    """Each reader starts at another owner, so that they do not all pull from one at once."""
    wanted: dict[int, list[tuple[int, int]]] = {}
    for owner, reader in pairs:
        wanted.setdefault(reader, []).append((reader, owner))
    turns = (each[at % len(each) :] + each[: at % len(each)] for at, each in enumerate(wanted.values()))
    return [dict(filter(None, one_round)) for one_round in zip_longest(*turns)]
