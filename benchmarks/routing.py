"""Simulates the proxy's choice of P, on a request trace and four engines with bounded prefix caches.

The proxy's routing code sees only request bodies. The trace's hash ids generate those bodies, and are the
keys of the engines' caches.
"""

import argparse
import heapq
import json
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from ascend_kv.proxy import apis, routing
from ascend_kv.proxy.body import Body
from ascend_kv.tools.bench import trace
from ascend_kv.tools.bench.trace import TOKENS_PER_HASH, Prompt
from benchmarks import goals

ENGINES = 4
_BYTES_PER_TOKEN = 4
_HOT_BLOCKS = 32


class Cache:
    """A simulated LRU prefix cache."""

    def __init__(self, tokens: int) -> None:
        self._capacity = tokens // TOKENS_PER_HASH
        self._blocks: OrderedDict[int | str, None] = OrderedDict()

    def hit(self, request: Prompt) -> int:
        return len(list(takewhile(self._blocks.__contains__, request.hash_ids)))

    def prefill(self, request: Prompt, lender: "Cache | None" = None) -> int:
        """Caches a prompt, and returns its uncached tokens. As in vLLM, last blocks are evicted first."""
        hit = max(self.hit(request), lender.hit(request) if lender else 0)
        for block in reversed(request.hash_ids):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return max(request.input_length - hit * TOKENS_PER_HASH, 1)


@dataclass(eq=False)
class Engine(routing.Load):
    """A simulated prefill engine."""

    cache: Cache
    is_sharing: bool = False
    busy_until_s: float = 0
    computed: list[int] = field(default_factory=list)  # by request, since the last engine joined

    @property
    def shares_prefixes(self) -> bool:
        return self.is_sharing


Chooser = Callable[[routing.Prompt, Sequence[Engine], routing.Lender[Engine] | None], tuple[Engine, int, int]]


class Outcome(NamedTuple):
    """The cache efficiency and load balance of one simulation. The ideal for each field is 1."""

    recomputed: float  # over what one shared cache of the same total size would compute
    most_tokens: float  # the busiest engine's, over the mean
    most_requests: float


def simulate(
    requests: Sequence[Prompt],
    choose: Chooser,
    cache_tokens: int,
    joins_at: int = 0,
    *,
    is_sharing: bool = False,
) -> Outcome:
    """Replays the requests through `choose`, on engines that are just fast enough for the trace.

    The last engine joins before request number `joins_at`.
    """
    engines = [Engine(Cache(cache_tokens), is_sharing) for _ in range(ENGINES)]
    seconds = (requests[-1].timestamp - requests[0].timestamp) / 1e3
    tokens_per_s = sum(request.input_length for request in requests) / seconds / ENGINES
    shared, ideal, computed = Cache(ENGINES * cache_tokens), 0, 0
    running: list[tuple[float, int, Engine, int]] = []
    for number, request in enumerate(requests):
        now_s = request.timestamp / 1e3
        while running and running[0][0] <= now_s:
            *_, engine, queued_cost = heapq.heappop(running)
            engine.queued -= queued_cost
        prompt, live = _proxy_prompt(request), engines[: None if number >= joins_at else -1]
        lender = routing.choose_lender(prompt, live)
        engine, queued_cost, _ = choose(prompt, live, lender)
        lent = next((each.cache for each in live if lender and each is lender.instance), None)
        tokens = engine.cache.prefill(request, lent)
        engine.busy_until_s = max(engine.busy_until_s, now_s) + tokens / tokens_per_s
        heapq.heappush(running, (engine.busy_until_s, number, engine, queued_cost))
        if number >= joins_at:
            engine.computed.append(tokens)
        computed, ideal = computed + tokens, ideal + shared.prefill(request)
    loads = [sum(engine.computed) for engine in engines], [len(engine.computed) for engine in engines]
    return Outcome(computed / ideal, *(max(load) / fmean(load) for load in loads))


def round_robin() -> Chooser:
    turns = count()
    return lambda _, engines, __: (engines[next(turns) % len(engines)], 0, 0)


def with_a_hot_prefix(requests: Sequence[Prompt]) -> list[Prompt]:
    """Prepends the same 16,384 tokens to half of the conversations, in all of their requests."""

    def lengthened(request: Prompt) -> Prompt:
        blocks = *(f"hot {n}" for n in range(_HOT_BLOCKS)), *(f"after {block}" for block in request.hash_ids)
        return replace(
            request, hash_ids=blocks, input_length=request.input_length + _HOT_BLOCKS * TOKENS_PER_HASH
        )

    return [lengthened(r) if random.Random(str(r.hash_ids[:2])).random() < 0.5 else r for r in requests]


@cache
def _text_of(block: int | str) -> str:
    return random.Random(block).randbytes(TOKENS_PER_HASH * _BYTES_PER_TOKEN // 2).hex()


def _proxy_prompt(request: Prompt) -> routing.Prompt:
    text = "".join(map(_text_of, request.hash_ids))[: request.input_length * _BYTES_PER_TOKEN]
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]})
    return routing.Prompt.of(Body.parse(body.encode(), apis.CHAT))


def _figures(requests: Sequence[Prompt], cache_tokens: int) -> Iterator[goals.Figure]:
    cases = {
        "as traced": (requests, 0),
        "a hot prefix": (with_a_hot_prefix(requests), 0),
        "a P joins midway": (requests, len(requests) // 2),
    }
    for name, (replayed, joins_at) in cases.items():
        ours, baseline = (
            simulate(replayed, choose, cache_tokens, joins_at)
            for choose in (routing.choose_prefiller, round_robin())
        )
        limits = 1.05 if name == "as traced" else None, 1.25, 1.25
        for figure, value, base, limit in zip(Outcome._fields, ours, baseline, limits, strict=True):
            what = f"caches of {cache_tokens:,} tokens, {name}: {figure.replace('_', ' ')}"
            yield goals.Figure(what, value, "x", f"round robin: {base:.3g}x", at_most=limit)
    sharing = simulate(requests, routing.choose_prefiller, cache_tokens, is_sharing=True)
    for figure, value, limit in zip(Outcome._fields, sharing, (1.01, 1.1, None), strict=True):
        what = f"caches of {cache_tokens:,} tokens, share_prefixes: {figure.replace('_', ' ')}"
        yield goals.Figure(what, value, "x", "borrows take no time", at_most=limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format, with timestamps")
    parser.add_argument("--cache-tokens", type=int, nargs="+", default=[250_000, 1_000_000, 4_000_000])
    args = parser.parse_args()
    requests = trace.read(args.trace)
    if requests[-1].timestamp <= requests[0].timestamp:
        parser.error("the trace needs rising timestamps")
    goals.show(figure for tokens in args.cache_tokens for figure in _figures(requests, tokens))


if __name__ == "__main__":
    main()
