"""Tests a pull from every prefill worker by every decode worker."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, NamedTuple

from msgspec import Struct

from ascend_kv.errors import DeadlineError
from ascend_kv.tools.child import Child
from ascend_kv.tools.deploy import engines
from ascend_kv.tools.doctor import probes
from ascend_kv.tools.doctor.scope import CheckScope, Worker

Exchange = Callable[[object, Any], list[Any]]
"""An all-gather: takes this rank's value and its type, and returns the values of all ranks."""


class Pair(Struct):
    """The result of one pair's pulls. `prefill` and `decode` index the list of all workers."""

    prefill: int
    decode: int
    error: str | None = None
    first_ms: float | None = None  # includes setting up the link
    gb_per_s: float | None = None


class Outcome(NamedTuple):
    """The results of all pairs, and the errors of the workers whose probes did not start."""

    pairs: list[Pair]  # those that were tried
    failed_starts: dict[int, str]
    failed_links: dict[int, dict[str, str]]  # by worker: the running stores that it cannot link to, and why


def wanted_pairs(workers: list[Worker]) -> list[tuple[int, int]]:
    return [
        (p, d)
        for d, reader in enumerate(workers)
        for p, owner in enumerate(workers)
        if p != d and owner.side != "decode" and reader.side != "prefill" and owner.tp_rank == reader.tp_rank
    ]


def step_timeout_s(scope: CheckScope) -> float:
    """Returns the timeout of a probe's step: its start, or two pulls with all their attempts to link."""
    return 180 + 24 * scope.settings.timeout_s


class Matrix:
    """Starts a probe for each of this rank's workers, and tests the pairs in rounds with the other ranks."""

    def __init__(
        self, scope: CheckScope, workers: list[Worker], ours: Iterable[int], exchange: Exchange
    ) -> None:
        self._scope = scope
        self._workers = workers
        self._ours = [number for number in ours if workers[number].usable]
        self._exchange = exchange
        self._probes: dict[int, Child] = {}

    def run(self, running: Mapping[str, bytes]) -> Outcome:
        """Also links each worker to these stores of a running fleet."""
        with ExitStack() as children:
            self._probes = {number: children.enter_context(self._start(number)) for number in self._ours}
            _, failed = self._on_each(self._ours, lambda number: self._call(number, "finish"))
            failed = self._merged(failed, str)
            up = {
                number
                for number, worker in enumerate(self._workers)
                if worker.usable and number not in failed
            }
            pairs = [pair for pair in wanted_pairs(self._workers) if up.issuperset(pair)]
            results = [result for owners in _rounds(pairs) for result in self._run_round(owners)]
            unlinked, _ = self._on_each(up, lambda number: self._link_to_all(number, running))
            return Outcome(results, failed, self._merged(unlinked, dict[str, str]))

    def _link_to_all(self, number: int, stores: Mapping[str, bytes]) -> dict[str, str]:
        errors = {}
        for name, store in stores.items():
            try:
                self._call(number, "link", store)
            except Exception as error:  # noqa: BLE001 (whatever it is, it is this link's finding)
                errors[name] = str(error)
        return errors

    def _start(self, number: int) -> Child:
        scope, worker = self._scope, self._workers[number]
        variables = {}
        if scope.topology:
            variables = engines.network_variables(scope.topology, scope.address, scope.interface or "")
            variables |= engines.variables(scope.topology, worker.side)
        kind = probes.PoolProbe if worker.pipe else probes.NodeProbe
        arguments = number, worker, scope.settings, scope.options.emulate
        return Child(kind, *arguments, env=os.environ | variables, timeout_s=step_timeout_s(scope))

    def _run_round(self, owners: dict[int, int]) -> list[Pair]:
        """Runs one round of pulls. `owners` maps each reader to the worker that it pulls from."""

        def offer_all(owner: int) -> dict[int, list[Any]]:
            readers = [reader for reader in owners if owners[reader] == owner]
            return {reader: [self._call(owner, "offer") for _ in range(2)] for reader in readers}

        def pull_twice(reader: int) -> Pair:
            owner = owners[reader]
            first_s, second_s = (self._call(reader, "pull", each, owner) for each in offers[reader])
            speed = () if self._scope.options.emulate else (first_s * 1e3, probes.BYTES / second_s / 1e9)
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
            if not error.__cause__:  # the probe itself hangs, and would delay every later round
                self._probes[number].kill()
            raise

    def _on_each(
        self, numbers: Iterable[int], work: Callable[[int], Any]
    ) -> tuple[dict[int, Any], dict[int, str]]:
        """Runs `work` in parallel for those of the workers that this rank has. Returns results and errors."""
        with ThreadPoolExecutor(len(self._probes) or 1) as threads:
            futures = {number: threads.submit(work, number) for number in numbers if number in self._probes}
        errors = {number: error for number, future in futures.items() if (error := future.exception())}
        results = {number: future.result() for number, future in futures.items() if number not in errors}
        return results, {number: str(error) or type(error).__name__ for number, error in errors.items()}

    def _merged(self, ours: dict[int, Any], kind: Any) -> dict[int, Any]:
        return {key: value for each in self._exchange(ours, dict[int, kind]) for key, value in each.items()}


def _rounds(pairs: list[tuple[int, int]]) -> list[dict[int, int]]:
    """Splits the pairs into rounds.

    Readers start at different owners, so that no owner serves them all at once.
    """
    wanted: dict[int, list[tuple[int, int]]] = {}
    for owner, reader in pairs:
        wanted.setdefault(reader, []).append((reader, owner))
    rotated = (each[at % len(each) :] + each[: at % len(each)] for at, each in enumerate(wanted.values()))
    return [dict(filter(None, one_round)) for one_round in zip_longest(*rotated)]
