"""Starts the proxy's parts, runs their periodic sweeps, and stops them on a signal."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import uvloop

from ascend_kv.base import net
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.discovery.registration import Role
from ascend_kv.errors import ConfigError, PeerError
from ascend_kv.proxy.completion import Services
from ascend_kv.proxy.dispatch import Dispatcher, SkipPrefill
from ascend_kv.proxy.heartbeats import HeartbeatServer
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.lease_admin import LeaseAdmin
from ascend_kv.proxy.registry import InstanceRegistry
from ascend_kv.proxy.routes import Routes

log = logging.getLogger(__name__)

_SWEEP_S = 0.2
_CONNECT_S = 3.0
_KEEP_ALIVE_S = 3.0  # vLLM closes an idle connection after 5


class Options(NamedTuple):
    """The settings of `ascend-kv proxy`."""

    host: str
    port: int
    register_port: int | None
    prefill_urls: Sequence[str]
    decode_urls: Sequence[str]
    timeout_s: float
    shutdown_timeout_s: float
    skip_prefill: SkipPrefill
    settings: Settings


def serve(options: Options) -> None:
    """Runs the proxy until SIGTERM or SIGINT."""
    try:
        ip = net.resolve(options.host.strip("[]"))
    except PeerError as error:
        raise ConfigError(str(error)) from None
    if not options.settings.secret:
        net.warn_if_exposed(ip)
    uvloop.run(_serve(options, ip))


async def _serve(options: Options, ip: str) -> None:
    loop, secret = asyncio.get_running_loop(), options.settings.secret_bytes
    signals = asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.release)
    async with AsyncExitStack() as stack:
        services = await _open_services(options, stack)
        routes = Routes(services, secret)
        stack.push_async_callback(routes.listener.shutdown, _SWEEP_S)
        sweeps = [services.registry.sweep, routes.listener.sweep]
        async with AsyncExitStack() as ports:  # closed first, so that a successor can start at once
            if options.register_port is not None:
                heartbeats = HeartbeatServer(
                    _listen(ip, options.register_port, "registrations"), services.registry, secret
                )
                ports.callback(heartbeats.close)
                sweeps.insert(0, heartbeats.sweep)
            listener = _listen(ip, options.port, "HTTP")
            ports.callback(
                (await loop.create_server(routes.listener, sock=listener, backlog=socket.SOMAXCONN)).close
            )
            gc.freeze()  # or each full collection would stall every stream to look at the imports
            while not await _is_signalled(signals):
                for sweep in sweeps:
                    sweep()
        log.info("stopping once %d requests have ended", routes.listener.busy)
        routes.listener.is_stopping = True
        deadline = time.monotonic() + options.shutdown_timeout_s
        while routes.listener.has_work and time.monotonic() < deadline and not await _is_signalled(signals):
            routes.listener.sweep()


async def _open_services(options: Options, stack: AsyncExitStack) -> Services:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),  # the registry watches for stalls
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
        read_bufsize=1 << 16,
    )
    await stack.enter_async_context(session)
    registry = InstanceRegistry(session, options.timeout_s, may_skip_prefill=options.skip_prefill != "never")
    lease_admin = LeaseAdmin(options.settings)
    stack.callback(registry.close)
    stack.push_async_callback(lease_admin.close)
    for url in options.prefill_urls:
        registry.add(_static_instance("P", url))
    for url in options.decode_urls:
        registry.add(_static_instance("D", url))
    return Services(session, registry, lease_admin, Dispatcher(registry, options.skip_prefill))


def _static_instance(role: Role, url: str) -> Instance:
    parsed = urlsplit(url)
    address = Address(parsed.hostname or "", parsed.port or (443 if parsed.scheme == "https" else 80))
    return Instance(role, str(address), url, is_static=True)


def _listen(ip: str, port: int, purpose: str) -> socket.socket:
    (listener,) = net.listen([ip], [port])
    log.info("listening for %s at %s", purpose, Address(*listener.getsockname()[:2]))
    return listener


async def _is_signalled(signals: asyncio.Semaphore) -> bool:
    with suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(signals.acquire(), _SWEEP_S)
    return False
