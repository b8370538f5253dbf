"""Guesses which engines have a prompt's KV, from what the proxy has routed."""

import re
from collections.abc import Sequence
from itertools import chain

from ascend_kv.discovery import lenders
from ascend_kv.proxy import routing
from ascend_kv.proxy.conversations import Turn
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.routing import Lender, Prompt

_MIN_BORROW_BYTES = 64  # only an estimate is known here; the engine has the real threshold
_ANSWER = re.compile(b'"assistant"')


class LikelyLenders:
    """The last turn's Ds, which alone have its answer, and the best of the others.

    The latter serves where D has nothing, as when a hybrid's history has lost its reasoning.
    """

    def __init__(
        self,
        prompt: Prompt,
        turn: Turn | None,
        able: Sequence[Instance],
        chosen: Instance,
        *,
        has_session: bool,
    ) -> None:
        """`able` may lend, and `chosen` is the D that this request goes to."""
        self._prompt = prompt
        last = [d for d in turn.decoders if d in able] if turn else []
        uncached = max(prompt.size - turn.size, 0) if turn else 0
        self._known = [Lender(d, min(uncached, d.uncached(prompt))) for d in last]
        if other := routing.choose_lender(prompt, [each for each in able if each not in last]):
            self._known.append(other)
        # A client may write its history in another way each time, or have sent it to another proxy.
        is_likely = chosen in able and chosen not in last and (has_session or not last)
        self._guessed = [Lender(chosen, 0)] if is_likely and _ANSWER.search(prompt.text) else []

    @property
    def best(self) -> Lender[Instance] | None:
        return min(self._known, key=lambda lender: lender.uncached, default=None)

    def params_for(self, borrower: Instance, uncached: int) -> dict[str, object]:
        """The `kv_transfer_params` that name those with enough of what the borrower lacks."""
        if borrower.other_lenders:  # the rank that gets the request may have none of it
            uncached = self._prompt.size
        useful = [
            each.instance.lenders
            for each in self._guessed + self._known
            if uncached - each.uncached >= _MIN_BORROW_BYTES
        ]
        names = list(dict.fromkeys(chain(*useful)))[: lenders.MAX_NAMED]
        if not (names and borrower.shares_prefixes) or names == borrower.lenders[:1]:
            return {}
        return {lenders.KEY: names if names[1:] else names[0]}
