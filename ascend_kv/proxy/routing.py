"""Which P and which D take a request. Sizes are bytes of JSON, which stand in for tokens."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeVar

from ascend_kv.proxy.body import Body

# Pieces are small at first, so that short prompts can match too.
_ENDS = (*range(256, 4096, 256), *range(4096, 1 << 20, 2048), *range(1 << 20, 8 << 20, 16384))
_REMEMBERED_PIECES = 1 << 15  # for each P: about 16 million tokens, more than one holds
_CACHE_KEYS = "model", "cache_salt", "tools"

_REUSE_WORTH = 8  # a byte computed twice also evicts another, and delays all that queue behind it
_HISTORY_WORTH = 0.1
_HISTORY_REQUESTS = 64  # for each P
_MOST_OVER_MEAN = 1.1
_SLACK_REQUESTS = 3
_STREAM_BYTES = 16 << 10  # to D, one more stream is like this much more context

_turns = count(1)


class Prompt(NamedTuple):
    size: int
    prefixes: list[int]  # a hash of all that comes before each of _ENDS

    @classmethod
    def of(cls, body: Body) -> "Prompt":
        text = body.raw("messages" if body.is_chat else "prompt")
        digest = hash(tuple(map(body.raw, _CACHE_KEYS)))
        prefixes, start = [], 0
        for end in _ENDS[: bisect_left(_ENDS, len(text))]:
            digest, start = hash((digest, text[start:end])), end
            prefixes.append(digest)
        return cls(len(text), prefixes)


@dataclass(eq=False, kw_only=True)
class Load:
    """What routing knows of one instance."""

    queued: int = 0  # on P, still to be computed; on D, the context of its requests
    turn: int = 0  # when it was last chosen
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the least recently used first
    # P's recent past, which fades as the fleet takes requests:
    recent_requests: float = 0
    recent_computed: float = 0

    def uncached(self, prompt: Prompt) -> int:
        # A prefix is always more recent than its extensions, so those that are known come first.
        known = bisect_left(prompt.prefixes, True, key=lambda prefix: prefix not in self.prefixes)
        return prompt.size - (_ENDS[known - 1] if known else 0)

    def remember(self, prompt: Prompt) -> None:
        for prefix in reversed(prompt.prefixes):
            self.prefixes[prefix] = None
            self.prefixes.move_to_end(prefix)
        while len(self.prefixes) > _REMEMBERED_PIECES:
            self.prefixes.popitem(last=False)


LoadT = TypeVar("LoadT", bound=Load)


def choose_prefiller(prompt: Prompt, candidates: Sequence[LoadT]) -> tuple[LoadT, int]:
    """Also gives what it added to `queued`, which the caller takes off again."""
    _start_newcomers_level(candidates)
    most = _MOST_OVER_MEAN * sum(p.recent_requests for p in candidates) / len(candidates) + _SLACK_REQUESTS
    uncached = {p: p.uncached(prompt) for p in candidates if p.recent_requests <= most}

    def cost(p: LoadT) -> tuple[float, int]:
        return _REUSE_WORTH * uncached[p] + p.queued + _HISTORY_WORTH * p.recent_computed, p.turn

    chosen = min(uncached, key=cost)
    kept = 1 - 1 / (_HISTORY_REQUESTS * len(candidates))
    for p in candidates:
        p.recent_requests *= kept
        p.recent_computed *= kept
    chosen.recent_requests += 1
    chosen.recent_computed += uncached[chosen]
    chosen.remember(prompt)
    return _book(chosen, uncached[chosen])


def choose_decoder(prompt: Prompt, candidates: Sequence[LoadT]) -> tuple[LoadT, int]:
    return _book(min(candidates, key=lambda d: (d.queued, d.turn)), _STREAM_BYTES + prompt.size)


def _book(chosen: LoadT, size: int) -> tuple[LoadT, int]:
    chosen.queued += size
    chosen.turn = next(_turns)
    return chosen, size


def _start_newcomers_level(candidates: Sequence[Load]) -> None:
    """A P with no past would get every new prompt until it had caught up."""
    veterans = [p for p in candidates if p.recent_requests]
    if veterans and len(veterans) < len(candidates):
        requests = min(p.recent_requests for p in veterans)
        computed = min(p.recent_computed for p in veterans)
        for p in candidates:
            if not p.recent_requests:
                p.recent_requests, p.recent_computed = requests, computed
