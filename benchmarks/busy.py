"""Times 32 MiB pulls while a thread runs Python, as an engine's does, and what they cost that thread.

The same loop in a third process takes as much CPU, but no GIL that a transfer could want.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np

from ascend_kv.tools.bench.backends import NodeBackend
from ascend_kv.tools.bench.harness import Worker, random_blocks
from ascend_kv.tools.bench.workloads import KIB, Workload
from ascend_kv.tools.child import Child
from benchmarks import goals

_WORKLOAD = Workload("32 MiB", (32 * KIB,) * 64, blocks=256, pulled=16)
_PULLS = 8
_PAUSE_S = 0.02
_PLACES = "elsewhere", "owner", "reader"


class _Loop:
    """A thread that runs Python, and adds up the time in which it could not."""

    def start_loop(self) -> None:
        self._is_running, self._lost_s = True, 0.0
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def stop_loop(self) -> float:
        self._is_running = False
        self._thread.join()
        return self._lost_s

    def _run(self) -> None:
        last = time.perf_counter()
        while self._is_running:
            now = time.perf_counter()
            if now - last > 10e-6:
                self._lost_s += now - last
            last = now


class _Peer(Worker, _Loop):
    """The owner or the reader."""

    def stream(self, offers: list[object], targets: list[np.ndarray]) -> list[float]:
        """Returns each pull's time. The bytes are verified later, so that the loop does not pay for that."""
        seconds = []
        for offered, target in zip(offers, targets, strict=True):
            time.sleep(_PAUSE_S)
            began = time.perf_counter()
            self._backend.pull(offered, target)
            seconds.append(time.perf_counter() - began)
        return seconds

    def verify(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._caches.verify_and_clear(sources, targets)


class _Times(NamedTuple):
    """A pull's time, and the time that it took from the loop."""

    pull_ms: float
    lost_ms: float


def _stream(owner: Child, reader: Child, looping: Child) -> _Times:
    random = np.random.default_rng()
    sources = [random_blocks(_WORKLOAD, random) for _ in range(_PULLS)]
    targets = random.permutation(_WORKLOAD.blocks)[: _PULLS * _WORKLOAD.pulled]
    offers = owner.offer(sources)
    looping.start_loop()
    seconds = reader.stream(offers, np.split(targets, _PULLS))
    lost_s = looping.stop_loop()
    reader.verify(np.concatenate(sources), targets)
    return _Times(median(seconds) * 1e3, lost_s / _PULLS * 1e3)


def _figures(transport: str, route: str, rounds: int) -> Iterator[goals.Figure]:
    backend = NodeBackend(transport, transport=transport, route=route)
    with ExitStack() as stack:
        owner, reader = (
            stack.enter_context(Child(_Peer, backend, _WORKLOAD, owns)) for owns in (True, False)
        )
        places = dict(zip(_PLACES, (stack.enter_context(Child(_Loop)), owner, reader), strict=True))
        reader.connect(owner.serve())
        trials = {name: partial(_stream, owner, reader, looping) for name, looping in places.items()}
        results = goals.interleaved(trials, 1 + rounds)
    elsewhere, in_owner, in_reader = (
        _Times(*map(median, zip(*results[place][1:], strict=True))) for place in _PLACES
    )
    case, base_ms = f"{transport}, {route}", elsewhere.pull_ms
    most = 5 if route == "packed" else 1.5
    yield goals.ratio(f"{case}: the owner is busy", in_owner.pull_ms, base_ms, "ms", at_most=most)
    basis = f"{in_reader.pull_ms:.3g} less {base_ms:.3g} ms"
    yield goals.Figure(f"{case}: the reader is busy", in_reader.pull_ms - base_ms, " ms", basis, at_most=15)
    for place, times in zip(_PLACES, (elsewhere, in_owner, in_reader), strict=True):
        yield goals.Figure(f"{case}: a pull's cost to a loop, {place}", times.lost_ms, " ms")


def main() -> None:
    rounds = goals.parser(__doc__, rounds=7).parse_args().rounds
    cases = product(("local", "tcp"), ("direct", "packed"))
    goals.show([figure for case in cases for figure in _figures(*case, rounds)])


if __name__ == "__main__":
    main()
