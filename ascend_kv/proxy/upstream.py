"""One HTTP request to an instance."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from ascend_kv.errors import CapacityError, DeadlineError, PeerError
from ascend_kv.proxy.headers import Headers, end_to_end
from ascend_kv.proxy.replies import ReplyError

MAX_ANSWER_BYTES = 256 << 20  # of one event, or of an answer that is not streamed
CONNECTION_ERRORS = aiohttp.ClientError, aiohttp.http.HttpProcessingError
_WRITE_BYTES = 256 << 10


class UpstreamCall:
    """A context manager that lists a request among an instance's calls.

    It raises DeadlineError if the registry aborts the request as stalled.
    """

    def __init__(self, calls: "set[UpstreamCall]") -> None:
        self._calls = calls
        self._task: Any = asyncio.current_task()
        self._cause = ""
        self.progress_at = time.monotonic()

    def __enter__(self) -> "UpstreamCall":
        self._calls.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._calls.discard(self)
        if self._cause and kind is asyncio.CancelledError:
            if sys.version_info >= (3, 11) and self._task.uncancel():
                return  # the client has left as well
            raise DeadlineError(self._cause)

    def abort(self, cause: str) -> None:
        if not self._cause:
            self._cause = cause
            self._task.cancel()


class Upstream:
    """An engine's response, of which only the status and headers have been read."""

    def __init__(self, response: aiohttp.ClientResponse, call: UpstreamCall) -> None:
        self._content = response.content
        self._call = call
        self.status = response.status
        self.headers = end_to_end(response.headers)

    async def read_some(self) -> bytes:
        data = await self._content.readany()
        self._call.progress_at = time.monotonic()
        return data

    async def read_all(self) -> bytes:
        """Reads the whole body. Raises it as a ReplyError if the status is not 200."""
        data = bytearray()
        while more := await self.read_some():
            data += more
            require_bounded(data)
        if self.status != 200:
            raise ReplyError(self.status, bytes(data), self.headers)
        if not data:
            raise PeerError("its answer is empty")
        return bytes(data)


@asynccontextmanager
async def send(
    session: aiohttp.ClientSession,
    calls: set[UpstreamCall],
    method: str,
    url: str,
    headers: Headers,
    body: Sequence[bytes | memoryview] = (),
) -> AsyncIterator[Upstream]:
    """Sends a request. Leaving the block early closes the connection, which makes vLLM abort the request."""
    data: object = body[0] if body else None
    if len(body) > 1 or (body and len(body[0]) > _WRITE_BYTES):
        data, headers = _slices(body), [*headers, ("Content-Length", str(sum(map(len, body))))]
    with UpstreamCall(calls) as call:
        async with session.request(
            method, url, data=data, headers=headers, allow_redirects=False
        ) as response:
            yield Upstream(response, call)


def require_bounded(data: bytes | bytearray) -> None:
    if len(data) > MAX_ANSWER_BYTES:
        raise CapacityError(f"it sent more than {MAX_ANSWER_BYTES} bytes in one piece")


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


def describe(error: BaseException) -> str:
    """Describes a connection error. aiohttp's own message may quote what was sent or received."""
    if is_refusal(error):
        return "the connection was refused or is unreachable"
    return f"the connection broke ({type(error).__name__})"


async def _slices(pieces: Sequence[bytes | memoryview]) -> AsyncIterator[bytes]:
    """Yields a large body a little at a time, so that no write buffer holds a second copy."""
    for piece in pieces:
        for start in range(0, len(piece), _WRITE_BYTES):
            yield bytes(piece[start : start + _WRITE_BYTES])
            await asyncio.sleep(0)  # a quick reader would never make us wait
