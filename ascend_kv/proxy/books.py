"""Calls to the books of prefill engines: to free what no D will pull, and to see what they hold."""

import asyncio
import logging
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.control.wire import Message
from ascend_kv.discovery.registration import Withdraw
from ascend_kv.errors import KVError
from ascend_kv.leases import messages
from ascend_kv.leases.ticket import Ticket
from ascend_kv.proxy import metrics

log = logging.getLogger(__name__)

_TIMEOUT_S = 3.0
_SETTLE_S = 0.5  # for P to hear that a prefill was cancelled, or else to finish it
_MAX_ERRANDS = 1 << 16


class Books:
    def __init__(self, settings: Settings) -> None:
        self._secret = settings.secret_bytes
        self._caller = Caller(settings.model_copy(update={"timeout_s": _TIMEOUT_S}))
        self._errands: set[asyncio.Task[None]] = set()
        self._has_warned = False

    def read(self, params: dict[str, Any]) -> Ticket | None:
        """None for another connector's ticket, which we can only pass on."""
        if "boot" not in params:
            return None
        try:
            return Ticket.parse(params, self._secret)
        except KVError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("a P's leases cannot be released from here: %s", error)
            return None

    def release(self, ticket: Ticket) -> None:
        """In the background. A lease that a D holds is that D's to end."""
        self._run(self._release(ticket))

    def withdraw(self, books: Iterable[Address], request: str) -> None:
        """In the background, for leases whose tickets we lack."""
        for book in books:
            self._run(self._withdraw(book, request))

    async def survey(self, book: Address) -> dict[str, Any]:
        try:
            leases = await self._call(book, messages.ListLeases(), list[messages.LeaseState])
            readers = await self._call(book, messages.ListReaders(), list[messages.Reader])
        except KVError as error:
            return {"address": str(book), "error": str(error), "leases": [], "links": []}
        found: dict[str, Any] = msgspec.to_builtins({"leases": leases, "links": readers})
        return {"address": str(book), "error": None, **found}

    async def close(self) -> None:
        await asyncio.gather(*self._errands)
        self._caller.close()

    def _run(self, errand: Coroutine[None, None, None]) -> None:
        if len(self._errands) >= _MAX_ERRANDS:
            errand.close()  # the lease still expires
            return
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def _release(self, ticket: Ticket) -> None:
        try:
            await self._call(ticket.address, messages.Discard(ticket.boot, ticket.id))
        except KVError:
            metrics.releases.labels("failed").inc()
        else:
            metrics.releases.labels("done").inc()

    async def _withdraw(self, book: Address, request: str) -> None:
        await asyncio.sleep(_SETTLE_S)
        with suppress(KVError):  # only the vLLM connector's books take it
            await self._call(book, Withdraw(request))

    async def _call(self, book: Address, request: Message, expected: Any = None) -> Any:
        # Even starting a call may wait for a name server.
        return await asyncio.wrap_future(await asyncio.to_thread(self._caller.call, book, request, expected))
