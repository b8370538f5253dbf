"""The proxy's calls to the lease servers of prefill engines."""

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
_MAX_TASKS = 1 << 16


class LeaseAdmin:
    """A client that releases leases which no D will pull, and lists leases for `/status`."""

    def __init__(self, settings: Settings) -> None:
        self._secret = settings.secret_bytes
        self._caller = Caller(settings.model_copy(update={"timeout_s": _TIMEOUT_S}))
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_warned = False

    def parse_ticket(self, params: dict[str, Any]) -> Ticket | None:
        """Parses P's `kv_transfer_params`. Returns None for another connector's, or an invalid ticket."""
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
        """Releases a ticket's lease in the background, unless a D has claimed it."""
        self._run(self._release(ticket))

    def withdraw(self, servers: Iterable[Address], request: str) -> None:
        """Releases a request's leases in the background, by its name. For when the tickets are unknown."""
        for server in servers:
            self._run(self._withdraw(server, request))

    async def list_leases(self, server: Address) -> dict[str, Any]:
        try:
            leases = await self._call(server, messages.ListLeases(), list[messages.LeaseState])
            readers = await self._call(server, messages.ListReaders(), list[messages.Reader])
        except KVError as error:
            return {"address": str(server), "error": str(error), "leases": [], "links": []}
        found: dict[str, Any] = msgspec.to_builtins({"leases": leases, "links": readers})
        return {"address": str(server), "error": None, **found}

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        self._caller.close()

    def _run(self, coroutine: Coroutine[None, None, None]) -> None:
        if len(self._tasks) >= _MAX_TASKS:
            coroutine.close()  # the lease still expires
            return
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _release(self, ticket: Ticket) -> None:
        try:
            await self._call(ticket.address, messages.Discard(ticket.boot, ticket.id))
        except KVError:
            metrics.releases.labels("failed").inc()
        else:
            metrics.releases.labels("done").inc()

    async def _withdraw(self, server: Address, request: str) -> None:
        await asyncio.sleep(_SETTLE_S)
        with suppress(KVError):  # only the vLLM connector's lease servers handle Withdraw
            await self._call(server, Withdraw(request))

    async def _call(self, server: Address, request: Message, expected: Any = None) -> Any:
        return await asyncio.wrap_future(self._caller.call(server, request, expected))
