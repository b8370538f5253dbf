"""Asks a lender for the KV of a prompt's longest prefix, and claims it."""

from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import TypeVar

from ascend_kv.base.net import Address
from ascend_kv.connector.loans import Borrow, Loan
from ascend_kv.connector.prefixes import Prefixes
from ascend_kv.control.endpoint import Caller
from ascend_kv.errors import DeadlineError, TicketError
from ascend_kv.leases.client import ActiveClaim, LeaseClient

T = TypeVar("T")

_PATIENCE_S = 2.0  # the prompt could be computed meanwhile
_TRIES = 2


class NoMatchError(TicketError):
    """The lender has too little of the prompt."""


def borrow(
    caller: Caller, lease_client: LeaseClient, lender: Address, prefixes: Prefixes, at_least: int
) -> tuple[ActiveClaim, int]:
    """Returns a claim and the tokens that it covers. It blocks, so call it off the scheduler's thread."""
    digests, at_most = b"".join(prefixes.chain), len(prefixes)
    for _ in range(_TRIES):
        loan: Loan | None = _await(caller.call(lender, Borrow(digests, at_least, at_most), Loan | None))
        if not loan or not 0 < loan.tokens <= loan.matched <= at_most:
            break
        claim = lease_client.claim(loan.ticket, prefixes.digest(loan.matched))
        try:
            return _await(claim), loan.tokens
        except TicketError:  # its last few tokens differ, but a shorter one may match
            lease_client.discard(loan.ticket)
            at_most = loan.matched - 1
        except DeadlineError:
            claim.add_done_callback(
                lambda late: late.exception() or lease_client.release(*late.result().hold)
            )
            raise
    raise NoMatchError("the lender has too little of the prompt")


def _await(answer: "Future[T]") -> T:
    try:
        return answer.result(_PATIENCE_S)
    except FutureTimeoutError:
        raise DeadlineError(f"the lender did not answer within {_PATIENCE_S:g} s") from None
