"""Updates vLLM servers through their own routes, all at once."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from ascend_kv.errors import ConfigError, KVError, PeerError
from ascend_kv.weights import update
from ascend_kv.weights.update import WeightSource


class Outcome(NamedTuple):
    """The result of a push to one server."""

    url: str
    error: str | None
    paused: bool  # by this push, and left so
    seconds: float


class _RefusedError(KVError):
    """The server answered, with an error."""


async def push(urls: Sequence[str], source: WeightSource, pause_mode: str, timeout_s: float) -> list[Outcome]:
    """Updates the servers concurrently. One server's failure does not hold up the others."""
    if pause_mode not in update.PAUSE_MODES:
        raise ConfigError(f"bad value {pause_mode!r} for pause: expected {', '.join(update.PAUSE_MODES)}")
    distinct = dict.fromkeys(map(_normalised, urls))
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # a server may drop an idle connection
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        servers = [_Server(session, url) for url in distinct]
        return await asyncio.gather(*(server.push(source, pause_mode, timeout_s) for server in servers))


class _Server:
    """An EngineControl for one vLLM server, over its HTTP routes."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url
        self._paused = False

    async def push(self, source: WeightSource, pause_mode: str, timeout_s: float) -> Outcome:
        began, error = time.monotonic(), None
        try:
            await asyncio.wait_for(self._update_and_resume(source, pause_mode), timeout_s)
        except KVError as failure:
            error = str(failure)
        except asyncio.TimeoutError:
            error = f"timed out after {timeout_s:g} s"
        if error and self._paused:
            error += " (it stays paused until a push succeeds)"
        return Outcome(self._url, error, self._paused, time.monotonic() - began)

    async def check(self, source: WeightSource) -> None:
        await self._post("init_weight_transfer_engine", init_info=source)

    async def pause(self, mode: str) -> None:
        self._paused = True
        await self._post(f"pause?mode={mode}&clear_cache=false")

    async def end_leases(self) -> None:
        await self._post("reset_prefix_cache?reset_external=true")

    async def flush(self) -> bool:
        await self._post("reset_encoder_cache")
        try:
            # Only this form makes vLLM 0.23 report a failure.
            answer = await self._post("reset_prefix_cache?reset_external=true&reset_running_requests=true")
        except _RefusedError:
            return False
        return bool(answer.get("success", True))

    async def load(self, source: WeightSource) -> None:
        await self._post("start_weight_update")
        await self._post("update_weights", update_info=source)
        await self._post("finish_weight_update", weight_version=source["version"])

    async def _update_and_resume(self, source: WeightSource, pause_mode: str) -> None:
        await update.update(self, source, pause_mode)
        await self._post("resume")
        self._paused = False

    async def _post(self, route: str, **body: object) -> dict[str, Any]:
        name = route.partition("?")[0]
        try:
            async with self._session.post(f"{self._url}/{route}", json=body) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            raise PeerError(f"/{name} failed: {error}") from None
        answer = _as_object(text)
        if response.status == 404:
            raise _RefusedError(f"there is no /{name}; start vLLM with VLLM_SERVER_DEV_MODE=1")
        if not response.ok:
            cause = answer.get("error", text)
            cause = cause.get("message", text) if isinstance(cause, dict) else cause
            raise _RefusedError(f"/{name} gave {response.status}: {cause!s:.1000}")
        return answer


def _as_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _normalised(given: str) -> str:
    """Returns a server's root URL. It also accepts `host:port`, and the base URL of an OpenAI client."""
    url = given.strip().rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"{given!r} is not an engine's URL, such as http://127.0.0.1:8000")
    return url
