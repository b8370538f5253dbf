"""Ties a store to a book in another process, as in vLLM's workers."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ascend_kv.base.net import Address
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.core.store import Store
from ascend_kv.errors import DeadlineError, PeerError
from ascend_kv.leases import messages
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Groups

_RETRY_S = 0.25


class Follower:
    """Only the book ends a lease. While it cannot be reached, the blocks stay held and we keep asking."""

    def __init__(self, endpoint: Endpoint, store: Store, rank: int) -> None:
        self._endpoint = endpoint
        self._store = store
        self._rank = rank

    def serve(self, ticket: Ticket, groups: Groups, on_end: Callable[[], object]) -> None:
        """Serves a lease's blocks until it ends, then calls `on_end` once, on the control thread."""
        self._store.require_own(groups)
        book = ticket.address.resolved()
        self._store.grant_access(ticket.id, groups, partial(self._report_ready, book, ticket))
        self._await_end(book, ticket, on_end)

    def _report_ready(self, book: Address, ticket: Ticket) -> None:
        def answered(answer: "Future[None]") -> None:
            if isinstance(answer.exception(), PeerError | DeadlineError):
                self._endpoint.loop.after(_RETRY_S, partial(self._report_ready, book, ticket))

        request = messages.Ready(ticket.boot, ticket.id, self._rank, self._store.metadata)
        self._endpoint.call(book, request).add_done_callback(answered)

    def _await_end(self, book: Address, ticket: Ticket, on_end: Callable[[], object]) -> None:
        def answered(answer: "Future[bool]") -> None:
            again = partial(self._await_end, book, ticket, on_end)
            if answer.exception():
                self._endpoint.loop.after(_RETRY_S, again)
            elif answer.result():
                self._store.revoke_access(ticket.id)
                on_end()
            else:
                again()

        request = messages.AwaitEnd(ticket.boot, ticket.id)
        self._endpoint.call(book, request, bool, self._endpoint.settings.timeout_s).add_done_callback(
            answered
        )
