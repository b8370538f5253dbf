"""Chooses the P and the D for a request. Sizes are bytes of JSON, which stand in for tokens."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from ascend_kv.proxy.body import Body

# The offsets at which a prompt is hashed. They are dense at first, so that short prompts can match too.
_PREFIX_ENDS = (*range(256, 4096, 256), *range(4096, 1 << 20, 2048), *range(1 << 20, 8 << 20, 16384))
_MAX_PREFIXES = 1 << 15  # for each P: about 16 million tokens, more than one holds
_CACHE_KEYS = "model", "cache_salt", "tools"

_UNCACHED_WEIGHT = 8  # a byte computed twice also evicts another, and delays all that queue behind it
_BORROW_WEIGHT = 0.25  # a byte borrowed takes little time, but evicts another as one computed does
_HISTORY_WEIGHT = 0.1
_HISTORY_REQUESTS = 64  # for each P
_MAX_OVER_MEAN = 1.1
_SLACK_REQUESTS = 3
_MAX_DECODER_OVER_MEAN = 1.25
_SLACK_STREAMS = 2
_STREAM_BYTES = 16 << 10  # one more stream loads D as much as this many bytes of context

_turns = count(1)


class Prompt(NamedTuple):
    """A prompt's size and prefix hashes, from which routing estimates cache hits."""

    size: int
    preamble: int  # the size of the tools and the system prompt, where those are fields of their own
    text: memoryview  # its JSON, without the closing character, so that a later turn's begins with it
    root: int  # a hash of the preamble, and of what keeps caches apart
    prefixes: list[int]  # a hash of all that comes before each of _PREFIX_ENDS

    @classmethod
    def of(cls, body: Body) -> "Prompt":
        *preamble, text = map(body.raw, body.api.prompt)
        digest = 0
        for part in (*map(body.raw, _CACHE_KEYS), *preamble):
            digest = xxh3_64_intdigest(part, digest)
        before = sum(map(len, (body.raw("tools"), *preamble)))
        prompt, start = cls(before + len(text), before, text[:-1][: _PREFIX_ENDS[-1]], digest, []), 0
        for end in _PREFIX_ENDS[: bisect_right(_PREFIX_ENDS, len(prompt.text))]:
            digest, start = xxh3_64_intdigest(text[start:end], digest), end
            prompt.prefixes.append(digest)
        return prompt

    def prefix(self, count: int) -> int:
        """The last of its first `count` prefixes."""
        return self.prefixes[count - 1] if count else self.root

    def digest(self, count: int, length: int) -> int:
        """Hashes its first `length` bytes, which reach just past `count` prefixes."""
        return xxh3_64_intdigest(
            self.text[_PREFIX_ENDS[count - 1] if count else 0 : length], self.prefix(count)
        )


@dataclass(eq=False, kw_only=True)
class Load:
    """One instance's queued work, recent load and probably cached prefixes."""

    queued: int = 0  # on P, still to be computed; on D, the context of its requests
    turn: int = 0  # when it was last chosen
    prefixes: OrderedDict[int, int] = field(
        default_factory=OrderedDict
    )  # each with its turn, the oldest first
    # A P's recent load, which decays with each request that the fleet takes:
    recent_requests: float = 0
    recent_computed: float = 0

    @property
    def shares_prefixes(self) -> bool:
        return False

    def uncached(self, prompt: Prompt) -> int:
        known = self._known(prompt)
        if not (known or prompt.root in self.prefixes):
            return prompt.size
        return prompt.size - prompt.preamble - (_PREFIX_ENDS[known - 1] if known else 0)

    def last_sent(self, prompt: Prompt) -> int:
        """The turn in which it was last sent its longest prefix of the prompt."""
        return self.prefixes.get(prompt.prefix(self._known(prompt)), 0)

    def remember(self, prompt: Prompt) -> None:
        turn = next(_turns)
        for prefix in (*reversed(prompt.prefixes), prompt.root):
            self.prefixes[prefix] = turn
            self.prefixes.move_to_end(prefix)
        while len(self.prefixes) > _MAX_PREFIXES:
            self.prefixes.popitem(last=False)

    def _known(self, prompt: Prompt) -> int:
        # A prefix is always more recent than its extensions, so those that are known come first.
        return bisect_left(prompt.prefixes, True, key=lambda prefix: prefix not in self.prefixes)


LoadT = TypeVar("LoadT", bound=Load)


@dataclass
class Lender(Generic[LoadT]):
    """The instance that has most of a prompt, and how much it lacks."""

    instance: LoadT
    uncached: int


def choose_lender(prompt: Prompt, candidates: Sequence[LoadT]) -> Lender[LoadT] | None:
    """Among equals it takes the one that was last sent the prefix, which is likeliest to have it still."""
    found = [Lender(each, each.uncached(prompt)) for each in candidates if each.shares_prefixes]
    return min(found, key=lambda each: (each.uncached, -each.instance.last_sent(prompt)), default=None)


def choose_prefiller(
    prompt: Prompt, candidates: Sequence[LoadT], lender: Lender[LoadT] | None = None
) -> tuple[LoadT, int, int]:
    """Chooses a P by what it must compute or borrow, and by load.

    Also returns the size added to its `queued`, which the caller subtracts later, and the size that it lacks.
    """
    _seed_new_instances(candidates)
    most = _MAX_OVER_MEAN * sum(p.recent_requests for p in candidates) / len(candidates) + _SLACK_REQUESTS
    uncached = {p: p.uncached(prompt) for p in candidates if p.recent_requests <= most}
    work = {p: _work(p, size, lender) for p, size in uncached.items()}

    def cost(p: LoadT) -> tuple[float, int]:
        return _UNCACHED_WEIGHT * work[p] + p.queued + _HISTORY_WEIGHT * p.recent_computed, p.turn

    chosen = min(work, key=cost)
    kept = 1 - 1 / (_HISTORY_REQUESTS * len(candidates))
    for p in candidates:
        p.recent_requests *= kept
        p.recent_computed *= kept
    chosen.recent_requests += 1
    chosen.recent_computed += work[chosen]
    chosen.remember(prompt)
    return (*_assign(chosen, work[chosen]), uncached[chosen])


def choose_decoder(
    prompt: Prompt, candidates: Sequence[LoadT], preferred: Sequence[LoadT] = ()
) -> tuple[LoadT, int]:
    """Chooses the first `preferred` D that is not overloaded, or else one by cached prefix and load."""
    size = _STREAM_BYTES + prompt.size
    most = (
        _MAX_DECODER_OVER_MEAN * sum(d.queued for d in candidates) / len(candidates) + _SLACK_STREAMS * size
    )
    allowed = [d for d in candidates if d.queued <= most]
    chosen = next((d for d in preferred if d in allowed), None) or min(
        allowed, key=lambda d: (d.queued + d.uncached(prompt), d.turn)
    )
    return _assign(chosen, size)


def _work(p: LoadT, uncached: int, lender: Lender[LoadT] | None) -> int:
    if lender and p.shares_prefixes and lender.uncached < uncached:
        return lender.uncached + int(_BORROW_WEIGHT * (uncached - lender.uncached))
    return uncached


def _assign(chosen: LoadT, size: int) -> tuple[LoadT, int]:
    chosen.queued += size
    chosen.turn = next(_turns)
    return chosen, size


def _seed_new_instances(candidates: Sequence[Load]) -> None:
    """Gives each new P the lowest recent load of the others.

    With none, it would get every new prompt until it had caught up.
    """
    established = [p for p in candidates if p.recent_requests]
    if established and len(established) < len(candidates):
        requests = min(p.recent_requests for p in established)
        computed = min(p.recent_computed for p in established)
        for p in candidates:
            if not p.recent_requests:
                p.recent_requests, p.recent_computed = requests, computed
