"""Chooses the instances for each attempt, and counts it toward their load."""

import time
from collections.abc import Sequence
from typing import Literal

from xxhash import xxh3_64_intdigest

from ascend_kv.proxy import metrics, routing
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.conversations import Conversations
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.likely_lenders import LikelyLenders
from ascend_kv.proxy.registry import InstanceRegistry, unavailable
from ascend_kv.proxy.replies import ReplyError
from ascend_kv.proxy.routing import Prompt

SkipPrefill = Literal["never", "fallback", "auto"]

NEEDS_PREFILL = (
    "prompt_logprobs, beam search, and echo in a chat or with logprobs make a decode instance compute the "
    "prompt, and {}. See the connector's setting on_miss"
)
_SHORT_PREFILL_BYTES = 1024  # about 256 tokens, which delay a D's other streams by little more than a step


def able_to_prefill(decoders: list[Instance], problem: str) -> list[Instance]:
    """The Ds that may compute a prompt. If there are Ds and none does, the client is told the `problem`."""
    if (able := [d for d in decoders if d.prefills is not False]) or not decoders:
        return able
    raise ReplyError.from_message(400, problem)


class Assignment:
    """An instance's part in one attempt. It counts toward the instance's load until it is closed."""

    def __init__(self, instance: Instance, size: int) -> None:
        self.instance = instance
        self.sent_at = time.monotonic()
        self.params: dict[str, object] = {}  # more `kv_transfer_params`
        self._size = size
        self._is_open = True
        self.is_probe = instance.rest.wants_probe
        instance.rest.is_probed |= self.is_probe
        instance.requests += 1

    def dequeue(self) -> None:
        self.instance.queued -= self._size
        self._size = 0

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.dequeue()
            self.instance.requests -= 1
            self.instance.rest.is_probed &= not self.is_probe


class Dispatcher:
    """What all requests' choices share."""

    def __init__(self, registry: InstanceRegistry, skip_prefill: SkipPrefill) -> None:
        self.registry = registry
        self.skip_prefill = skip_prefill
        self.conversations = Conversations()


class Dispatch:
    """The choices for one prompt, through all its attempts."""

    def __init__(self, dispatcher: Dispatcher, body: Body, session: str) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._body = body
        self._session = session
        self._prompt = Prompt.of(body)
        self._turn = dispatcher.conversations.last_turn(self._prompt)
        self.tried: set[Instance] = set()  # avoided while there are others
        self.same_decoder: Instance | None = None  # gets the next attempt all the same

    def assign(self) -> tuple[Assignment | None, Assignment]:
        """Chooses a P, unless the prefill is skipped, and a D. Raises a ReplyError if it cannot."""
        model, mode = self._body.model, self._dispatcher.skip_prefill
        prefillers, decoders = self._registry.live("P", model), self._decoders()
        paired = [d for d in decoders if any(map(d.shares_model_with, prefillers))]
        if prefillers and not model:  # P and D may know one model by different names
            paired = paired or decoders
        alone = [d for d in decoders if d.may_skip_prefill] if mode != "never" else []
        if not (paired or alone):
            raise unavailable("D" if prefillers and not decoders else "P", model)
        d = self._assign_decoder(paired or alone)
        is_cached = mode == "auto" and not self.tried and self._uncached(d.instance) <= _SHORT_PREFILL_BYTES
        if not paired or (is_cached and d.instance in alone):
            metrics.skipped_prefills.labels("cached" if paired else "no_prefiller").inc()
            if d.instance.shares_prefixes:
                d.params = self._likely_lenders(d.instance).params_for(d.instance, self._uncached(d.instance))
            return None, d
        peers = [p for p in prefillers if p.shares_model_with(d.instance)] or prefillers
        return self._assign_prefiller(peers, d.instance), d

    def reassign(self, d: Assignment, p: Instance) -> Assignment:
        """Replaces a D that has failed or left during the prefill, so that the prefill is not wasted."""
        chosen = d.instance
        is_fit = chosen.is_live and (d.is_probe or not (chosen.rest.is_on or chosen.rest.is_suspect))
        if (is_fit and chosen.shares_model_with(p)) or chosen is self.same_decoder:
            return d
        if not (others := [each for each in self._decoders() if each.shares_model_with(p)]):
            return d
        d.close()
        return self._assign_decoder(others)

    def has_untried(self, failed: Instance) -> bool:
        """Whether another instance of its role could take the request."""
        live = self._registry.live(failed.role, self._body.model)
        return any(each not in self.tried and not each.rest.is_on for each in live)

    def note_answered(self, d: Instance, answer_size: int) -> None:
        d.remember(self._prompt)
        self._dispatcher.conversations.add(self._prompt, d, answer_size)

    def _decoders(self) -> list[Instance]:
        live = self._registry.live("D", self._body.model)
        if not self._body.needs_prefill:
            return live
        return able_to_prefill(live, NEEDS_PREFILL.format("none in this fleet does that"))

    def _assign_prefiller(self, prefillers: list[Instance], d: Instance) -> Assignment:
        candidates = self._best(prefillers)
        likely = self._likely_lenders(d) if any(p.shares_prefixes for p in candidates) else None
        p, size, uncached = routing.choose_prefiller(
            self._prompt, candidates, likely.best if likely else None
        )
        assignment = Assignment(p, size)
        if likely:
            assignment.params = likely.params_for(p, uncached)
        return assignment

    def _likely_lenders(self, d: Instance) -> LikelyLenders:
        """One that drains still lends."""
        reachable = (
            each for each in self._registry if each.is_up and not each.is_gone and each not in self.tried
        )
        able = [each for each in reachable if each.shares_prefixes and each.shares_model_with(d)]
        return LikelyLenders(self._prompt, self._turn, able, d, has_session=bool(self._session))

    def _assign_decoder(self, decoders: list[Instance]) -> Assignment:
        candidates = [d for d in decoders if d is self.same_decoder] or self._best(decoders)
        return Assignment(*routing.choose_decoder(self._prompt, candidates, self._preferred(candidates)))

    def _preferred(self, decoders: Sequence[Instance]) -> list[Instance]:
        if self._session:  # rendezvous hashing, on which several proxies agree
            key = self._session.encode(errors="surrogateescape")
            return sorted(decoders, key=lambda d: xxh3_64_intdigest(key + d.address.encode()))
        return self._turn.decoders[:1] if self._turn else []

    def _best(self, instances: list[Instance]) -> list[Instance]:
        """Narrows the instances by each wish in turn, unless that would leave none."""
        best = [each for each in instances if not each.rest.is_on or each.rest.wants_probe] or instances
        if self.tried:
            best = [each for each in best if each not in self.tried] or best
            best = [each for each in best if each.rest.is_trusted] or best
        # If most are suspect the requests are bad, and the others could not bear the load.
        unsuspected = [each for each in best if not each.rest.is_suspect]
        return unsuspected if 2 * len(unsuspected) >= len(best) else best

    def _uncached(self, d: Instance) -> int:
        history = self._turn.size if self._turn and self._turn.decoders[0] is d else 0
        return min(d.uncached(self._prompt), self._prompt.size - history)
