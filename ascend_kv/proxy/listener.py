"""Client connections, and the limits that keep idle or large requests from crowding out others."""

import asyncio
import resource
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiohttp import web

from ascend_kv.proxy import metrics
from ascend_kv.proxy.replies import ReplyError

MAX_BODY_BYTES = 128 << 20
_MAX_HELD_BYTES = 4 << 30  # of all bodies together
_MAX_CONNECTIONS = 1 << 15
_DESCRIPTORS_PER_CONNECTION = 4  # the client's, one to a P, one to a D, and one to spare
_IDLE_TIMEOUT_S = 75.0  # longer than a load balancer keeps an idle connection, so that it closes first

_Connection = Any  # aiohttp's RequestHandler, which only its later versions make generic


class Listener(web.Server):
    """The HTTP server, with limits on connections, requests and buffered bytes.

    A connection counts as idle until a whole request has arrived. At the limit, the one idle for longest is
    dropped.
    """

    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        super().__init__(handler, handler_cancellation=True, access_log=None, lingering_time=5)
        self.max_connections = min(_MAX_CONNECTIONS, _raise_descriptor_limit() // _DESCRIPTORS_PER_CONNECTION)
        self.max_requests = self.max_connections * 3 // 4  # the other connections can still be told 503
        self.busy = 0
        self._idle_since: dict[_Connection, float] = {}  # the longest idle first
        self._held_bytes = 0

    def connection_made(self, handler: _Connection, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if self._idle_since and self.busy + len(self._idle_since) >= self.max_connections:
            self._drop_longest_idle("crowded")
        self._idle_since[handler] = time.monotonic()

    def connection_lost(self, handler: _Connection, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle_since.pop(handler, None)

    def sweep(self) -> None:
        oldest_allowed = time.monotonic() - _IDLE_TIMEOUT_S
        while self._idle_since and next(iter(self._idle_since.values())) < oldest_allowed:
            self._drop_longest_idle("idle")

    def note_activity(self, request: web.BaseRequest) -> None:
        self._idle_since.pop(request.protocol, None)
        if request.transport:
            self._idle_since[request.protocol] = time.monotonic()

    async def read(self, request: web.BaseRequest) -> bytes:
        pieces: list[bytes] = []
        size = 0
        try:
            while max(size, request.content_length or 0) <= MAX_BODY_BYTES:
                if not (piece := await request.content.readany()):
                    return b"".join(pieces)
                pieces.append(piece)
                size += len(piece)
                self._held_bytes += len(piece)
                if self._held_bytes > _MAX_HELD_BYTES:
                    raise ReplyError.from_message(
                        503, f"the proxy holds {_MAX_HELD_BYTES} bytes of requests already"
                    )
            raise ReplyError.from_message(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
        except web.RequestPayloadError:
            raise ReplyError.from_message(400, "the body's encoding is broken") from None
        finally:
            self._held_bytes -= size

    @contextmanager
    def serving(self, request: web.BaseRequest, size: int = 0) -> Iterator[None]:
        """Counts a request, and its body of `size` bytes, as in progress. Raises a 503 at the limit."""
        if self.busy >= self.max_requests:
            raise ReplyError.from_message(503, f"{self.busy} requests are in progress, which is the limit")
        self._idle_since.pop(request.protocol, None)
        self.busy += 1
        self._held_bytes += size
        try:
            yield
        finally:
            self.busy -= 1
            self._held_bytes -= size
            self.note_activity(request)

    def _drop_longest_idle(self, cause: str) -> None:
        connection = next(iter(self._idle_since))
        del self._idle_since[connection]
        metrics.dropped_connections.labels(cause).inc()
        if connection.transport:
            connection.transport.abort()  # closing would wait for a client that does not read


def _raise_descriptor_limit() -> int:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
