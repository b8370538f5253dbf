"""Asks lenders for the KV of a prompt's longest prefix, and claims it."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress
from typing import Any, NamedTuple

from ascend_kv.base.net import Address
from ascend_kv.connector.loans import Borrow, Loan
from ascend_kv.connector.prefixes import Prefixes
from ascend_kv.control.endpoint import Caller
from ascend_kv.errors import DeadlineError, TicketError
from ascend_kv.leases.client import ActiveClaim, LeaseClient
from ascend_kv.sharding.spec import EngineSpec, SharingRules

_PATIENCE_S = 2.0  # the prompt could be computed meanwhile
_PATIENCE_FOR_MORE_S = 0.1  # once a likelier lender has made a loan
_SILENT = f"the lender did not answer within {_PATIENCE_S:g} s"
_TRIES = 3


class NoMatchError(TicketError):
    """The lender has too little of the prompt."""


class Terms(NamedTuple):
    """Which loans an engine can use."""

    at_least: int  # tokens
    own: Address  # of its lender, which has nothing that it lacks
    engine: EngineSpec
    rules: SharingRules

    def allow(self, loan: Loan) -> bool:
        groups, cacheable = self.engine.groups, self.rules.cacheable_groups
        if loan.is_cacheable_only and not cacheable:
            return False
        # vLLM rebuilds a window that no cache keeps only from the end of a block.
        replays = loan.is_cacheable_only and any(
            group.kind == "window" and index not in cacheable for index, group in enumerate(groups)
        )
        block_size = math.lcm(*(group.block_size for group in groups if group.kind in ("all", "window")))
        return not (loan.tokens % block_size and (replays or self.rules.needs_whole_blocks))


def borrow(
    caller: Caller, lease_client: LeaseClient, lenders: Sequence[Address], prefixes: Prefixes, terms: Terms
) -> tuple[ActiveClaim, Loan]:
    """Returns a claim and its loan. It blocks, so call it off the scheduler's thread.

    The likeliest of the `lenders` comes first.
    """
    digests, at_most = b"".join(prefixes.chain), len(prefixes)
    for _ in range(_TRIES):
        request = Borrow(digests, terms.at_least, at_most)
        answers = [caller.call(lender, request, Loan | None) for lender in lenders]
        loan = _longest(answers, lease_client)
        if not loan or not 0 < loan.tokens <= loan.matched <= at_most:
            break
        if terms.allow(loan):
            with suppress(TicketError):  # its last few tokens differ
                return _claim(lease_client, loan, prefixes), loan
        lease_client.discard(loan.ticket)
        at_most = loan.matched - 1  # a shorter one may do
        lenders = [lender for lender, answer in zip(lenders, answers, strict=True) if answer.done()]
    raise NoMatchError("the lender has too little of the prompt")


def _claim(lease_client: LeaseClient, loan: Loan, prefixes: Prefixes) -> ActiveClaim:
    claim = lease_client.claim(loan.ticket, prefixes.digest(loan.matched))
    if _in_time([claim]):
        return claim.result()
    claim.add_done_callback(lambda late: late.exception() or lease_client.release(*late.result().hold))
    raise DeadlineError(_SILENT)


def _longest(answers: Sequence["Future[Loan | None]"], lease_client: LeaseClient) -> Loan | None:
    """The longest loan that comes in time. It discards the others, and raises if a failure left none."""

    def loan_in(answer: "Future[Loan | None]") -> Loan | None:
        return None if answer.exception() else answer.result()

    def discard(answer: "Future[Loan | None]") -> None:
        if (loan := loan_in(answer)) and loan is not longest:
            lease_client.discard(loan.ticket)

    done = _in_time(answers)
    longest = max(filter(None, map(loan_in, done)), key=lambda loan: loan.tokens, default=None)
    for answer in answers:
        answer.add_done_callback(discard)
    if not longest:
        if len(done) < len(answers):
            raise DeadlineError(_SILENT)
        for answer in done:
            answer.result()
    return longest


def _in_time(answers: Sequence["Future[Any]"]) -> list["Future[Any]"]:
    """Waits for the answers, and returns those that have come before our patience ended."""
    deadline = time.monotonic() + _PATIENCE_S
    for answer in answers:
        with suppress(FutureTimeoutError):
            if not answer.exception(max(deadline - time.monotonic(), 0)) and answer.result():
                deadline = min(deadline, time.monotonic() + _PATIENCE_FOR_MORE_S)
    return [answer for answer in answers if answer.done()]
