"""Times one tensor from `put` in one process to `get` in another: our stage connector and vllm-omni's."""

import argparse
import random
import secrets
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from ascend_kv.tools.child import Child
from tests.omni import upstream

OURS, THEIRS = "AscendKVConnector", "SharedMemoryConnector"
SIZES = {"4 KiB": (4 << 10, 200), "1 MiB": (1 << 20, 100), "32 MiB": (32 << 20, 5)}  # and payloads a round
_WARM_UP = 3


class Stage:
    """One vllm-omni stage's connector, in its own process."""

    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)
        self._connector = upstream.create(name, {})
        self._words = torch.empty(0)
        self.close = self._connector.close

    def put(self, key: str, size: int, stamp: int) -> tuple[float, Any]:
        self._words = self._words if self._words.nbytes == size else torch.empty(size // 2, dtype=torch.int16)
        payload = {"hidden": self._words.fill_(stamp).view(torch.bfloat16)}
        began = time.perf_counter()
        _, _, metadata = self._connector.put("0", "1", key, payload)
        return time.perf_counter() - began, metadata

    def get(self, key: str, size: int, stamp: int, metadata: Any) -> float:
        began = time.perf_counter()
        payload, _ = self._connector.get("0", "1", key, metadata)
        seconds = time.perf_counter() - began
        words = payload["hidden"].view(torch.int16)
        if words.nbytes != size or words.min() != stamp or words.max() != stamp:
            raise SystemExit(f"the payload {key} arrived changed")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    cases = list(product(SIZES, ["key", "metadata"]))
    seconds: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        pairs = {name: [stack.enter_context(Child(Stage, name)) for _ in range(2)] for name in (OURS, THEIRS)}
        for _, (size, by) in product(range(rounds), cases):
            for name in random.sample(list(pairs), len(pairs)):
                seconds[name, size, by] += measure(pairs[name], *SIZES[size], by_key=by == "key")
    table = Table("tensor", "found by", f"{THEIRS}, ms", f"{OURS}, ms", "ratio", box=box.MARKDOWN)
    for case in cases:
        theirs, ours = (statistics.median(seconds[(name, *case)]) * 1e3 for name in (THEIRS, OURS))
        table.add_row(*case, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.1f}x")
    Console(width=120).print(table)


def measure(pair: list[Child], size: int, count: int, *, by_key: bool) -> list[float]:
    """Returns the seconds of each `put` plus its `get`. Every payload differs, and is checked untimed."""
    sender, receiver = pair
    seconds = []
    for stamp in range(_WARM_UP + count):
        key = secrets.token_hex(8)
        put_s, metadata = sender.put(key, size, stamp)
        seconds.append(put_s + receiver.get(key, size, stamp, None if by_key else metadata))
    return seconds[_WARM_UP:]


if __name__ == "__main__":
    main()
