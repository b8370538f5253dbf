"""Compares `ascend-kv proxy` with vllm-router, in front of the same mock engines."""

import asyncio
import resource
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import uvloop

from ascend_kv import KVError
from ascend_kv.base import net
from benchmarks import goals
from benchmarks.mock_engine import DONE, EVENT, HOLD

_PROMPT = "word " * 1000
_REQUESTS = 100
_STREAMS, _CHUNKS = 64, 500
_OPEN_STREAMS = 1000
_START_S = 60


class _Client:
    """A streaming client of a router's URL, or of P's and then D's URL as the baseline with no router."""

    def __init__(self, *urls: str) -> None:
        *self._prefills, self._url = urls

    async def first_token_ms(self, session: aiohttp.ClientSession) -> float:
        times = []
        for _ in range(_REQUESTS):
            began = time.perf_counter()
            async with await self._open(session, _PROMPT, 1) as response:
                first = await response.content.readany()
                times.append(time.perf_counter() - began)
                _require(first + await response.read(), 1)
        return median(times) * 1e3

    async def chunks_per_ms(self, session: aiohttp.ClientSession) -> float:
        async def stream() -> None:
            async with await self._open(session, _PROMPT, _CHUNKS) as response:
                _require(await response.read(), _CHUNKS)

        began = time.perf_counter()
        await asyncio.gather(*(stream() for _ in range(_STREAMS)))
        return _STREAMS * _CHUNKS / (time.perf_counter() - began) / 1e3

    async def resident_mib(self, pid: int, session: aiohttp.ClientSession) -> float:
        responses: list[aiohttp.ClientResponse] = []
        while len(responses) < _OPEN_STREAMS:
            responses += await asyncio.gather(*(self._open(session, HOLD, 1) for _ in range(250)))
        for response in responses:
            _require(await response.content.readexactly(len(EVENT)) + DONE, 1)
        return psutil.Process(pid).memory_info().rss / 2**20

    async def await_ready(self, session: aiohttp.ClientSession) -> float:
        deadline = time.monotonic() + _START_S
        while time.monotonic() < deadline:
            with suppress(aiohttp.ClientError):
                return await self.first_token_ms(session)
            await asyncio.sleep(0.2)
        raise KVError(f"{self._url} did not start")

    async def _open(self, session: aiohttp.ClientSession, prompt: str, chunks: int) -> aiohttp.ClientResponse:
        body = {"model": "mock", "prompt": prompt, "max_tokens": chunks}
        for url in self._prefills:
            await (await session.post(f"{url}/v1/completions", json=body)).read()
        return await session.post(f"{self._url}/v1/completions", json=body | {"stream": True})


def _require(data: bytes, chunks: int) -> None:
    if data != EVENT * chunks + DONE:
        raise KVError(f"another stream arrived than was sent: {data!r:.200}")


def _run(trial: Callable[[aiohttp.ClientSession], Awaitable[float]]) -> float:
    async def in_a_session() -> float:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            return await trial(session)

    return uvloop.run(in_a_session())


def _start(stack: ExitStack, command: str) -> int:
    process = stack.enter_context(
        subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    )
    stack.callback(process.kill)
    return process.pid


def _figures(stack: ExitStack, router: Path, rounds: int) -> Iterator[goals.Figure]:
    ports = [net.free_port() for _ in range(5)]
    p, d, our_url, their_url, _ = (f"http://127.0.0.1:{port}" for port in ports)
    for port in ports[:2]:
        _start(stack, f"{sys.executable} -m benchmarks.mock_engine {port}")
    _run((direct := _Client(p, d)).await_ready)
    engines = f"--host 127.0.0.1 --prefill {p} --decode {d}"
    quiet = f"--log-level error --prometheus-host 127.0.0.1 --prometheus-port {ports[4]}"
    pids = [
        _start(stack, f"{sys.executable} -m ascend_kv proxy --port {ports[2]} {engines}"),
        _start(stack, f"{router} --vllm-pd-disaggregation --port {ports[3]} {engines} {quiet}"),
    ]
    routers = _Client(our_url), _Client(their_url)
    for client in routers:
        _run(client.await_ready)

    def medians(figure: str) -> list[float]:
        trials = {client: partial(_run, getattr(client, figure)) for client in (*routers, direct)}
        return [median(values) for values in goals.interleaved(trials, rounds).values()]

    ours, theirs, no_router = medians("first_token_ms")
    basis = f"vllm-router adds {theirs - no_router:.3g} ms to {no_router:.3g} ms"
    yield goals.Figure("added time to first token, p50", ours - no_router, " ms", basis, at_most=1)
    ours, theirs, no_router = medians("chunks_per_ms")
    yield goals.ratio(
        "streamed chunks, over vllm-router", ours, theirs, f"thousand a second (direct: {no_router:.3g})"
    )
    ours, theirs = (_run(partial(each.resident_mib, pid)) for each, pid in zip(routers, pids, strict=True))
    yield goals.ratio(f"memory at {_OPEN_STREAMS} open streams, over vllm-router", ours, theirs, "MiB")


def main() -> None:
    parser = goals.parser(__doc__, rounds=9)
    parser.add_argument("router", type=Path, help="the vllm-router command")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        goals.show(_figures(stack, args.router, args.rounds))


if __name__ == "__main__":
    main()
