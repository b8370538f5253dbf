"""Client connections, and the limits that keep idle or large requests from crowding out others."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple

from aiohttp import web

from ascend_kv.proxy import metrics
from ascend_kv.proxy.replies import ReplyError

MAX_BODY_BYTES = 128 << 20
_MAX_HELD_BYTES = 4 << 30  # of all bodies together
_SMALL_BYTES = 1 << 20
_KEPT_FOR_SMALL_BYTES = 512 << 20  # so that one client's large bodies cannot shut the others out
_MAX_CONNECTIONS = 1 << 15
_DESCRIPTORS_PER_CONNECTION = 4  # the client's, one to a P, one to a D, and one to spare
_IDLE_TIMEOUT_S = 75.0  # longer than a load balancer keeps an idle connection, so that it closes first
_LINGER_S = 1.0  # a client that has just had a response may be about to send its next request

_Connection = Any  # aiohttp's RequestHandler, which only its later versions make generic


class _Idle(NamedTuple):
    """When a connection last moved bytes, and how many it then had to send."""

    since: float
    unsent: int = 0


class Listener(web.Server):
    """The HTTP server, with limits on connections, requests and buffered bytes.

    A connection is idle while it moves no bytes and no request of it is being served. At the limit, the one
    idle for longest is dropped.
    """

    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        super().__init__(
            handler,
            request_factory=self._new_request,
            handler_cancellation=True,
            access_log=None,
            lingering_time=5,
        )
        self.max_connections = min(_MAX_CONNECTIONS, _raise_descriptor_limit() // _DESCRIPTORS_PER_CONNECTION)
        self.max_requests = self.max_connections * 3 // 4  # the other connections can still be told 503
        self.busy = 0
        self.held_bytes = 0
        self.is_stopping = False
        self._idle: dict[_Connection, _Idle] = {}  # the longest idle first
        self._uploads = 0

    def connection_made(self, handler: _Connection, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        while self._idle and self.busy + len(self._idle) >= self.max_connections:
            self._drop_longest_idle("crowded")
        self._idle[handler] = _Idle(time.monotonic())

    def connection_lost(self, handler: _Connection, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle.pop(handler, None)

    def sweep(self) -> None:
        oldest_allowed = time.monotonic() - _IDLE_TIMEOUT_S
        while self._idle and next(iter(self._idle.values())).since < oldest_allowed:
            self._drop_longest_idle("idle")

    @property
    def has_work(self) -> bool:
        """Whether a client would notice if the process ended now."""
        recent = time.monotonic() - _LINGER_S
        return bool(self.busy or self._uploads) or any(
            idle.since > recent or _unsent_bytes(connection) for connection, idle in self._idle.items()
        )

    def note_activity(self, request: web.BaseRequest) -> None:
        self._idle.pop(request.protocol, None)
        if request.transport:
            self._idle[request.protocol] = _Idle(time.monotonic())

    @asynccontextmanager
    async def receiving(self, request: web.BaseRequest) -> AsyncIterator[bytearray]:
        """Reads a request's body, and then counts both as in progress."""
        body = bytearray()  # which grows in place, where joining pieces would need twice the memory
        try:
            await self._read(request, body)
            with self.serving(request):
                yield body
        finally:
            self.held_bytes -= len(body)

    @contextmanager
    def serving(self, request: web.BaseRequest) -> Iterator[None]:
        """Counts a request as in progress. Raises a 503 at the limit."""
        if self.busy >= self.max_requests:
            raise ReplyError.from_message(503, f"{self.busy} requests are in progress, which is the limit")
        self._idle.pop(request.protocol, None)
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1
            self.note_activity(request)

    def _new_request(self, message: Any, *details: Any) -> web.BaseRequest:
        # Once stopping, each response says "Connection: close", which sends its client to another proxy.
        message = message._replace(should_close=True) if self.is_stopping else message
        return self._make_request(message, *details)

    async def _read(self, request: web.BaseRequest, body: bytearray) -> None:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # or curl would wait a second
        self._uploads += 1
        try:
            while (size := max(len(body), request.content_length or 0)) <= MAX_BODY_BYTES:
                if self.held_bytes > _MAX_HELD_BYTES - _KEPT_FOR_SMALL_BYTES * (size > _SMALL_BYTES):
                    raise ReplyError.from_message(503, "the proxy's memory for requests is full")
                if not (piece := await request.content.readany()):
                    return
                body += piece
                self.held_bytes += len(piece)
                self.note_activity(request)
            raise ReplyError.from_message(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
        except web.RequestPayloadError:
            raise ReplyError.from_message(400, "the body's encoding is broken") from None
        finally:
            self._uploads -= 1

    def _drop_longest_idle(self, cause: str) -> None:
        """Drops that connection, unless its client has read some of a response since the last look."""
        connection = next(iter(self._idle))
        before, unsent = self._idle.pop(connection).unsent, _unsent_bytes(connection)
        if unsent != before:
            self._idle[connection] = _Idle(time.monotonic(), unsent)
            return
        metrics.dropped_connections.labels(cause).inc()
        if connection.transport:
            connection.transport.abort()  # closing would wait for a client that does not read


def _unsent_bytes(connection: _Connection) -> int:
    return int(connection.transport.get_write_buffer_size()) if connection.transport else 0


def _raise_descriptor_limit() -> int:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
