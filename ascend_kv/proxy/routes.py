"""The HTTP routes."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from typing import get_args

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ascend_kv.discovery.registration import Role
from ascend_kv.errors import KVError
from ascend_kv.proxy import metrics
from ascend_kv.proxy.admin import AdminRoutes
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.completion import Services, SinglePromptHandler, forwarded_headers, unavailable
from ascend_kv.proxy.listener import Listener
from ascend_kv.proxy.prompt_list import PromptListHandler
from ascend_kv.proxy.registry import Instance, State, UpstreamCall
from ascend_kv.proxy.relay import Upstream
from ascend_kv.proxy.replies import ClientLeftError, ReplyError, json_response

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499
_MODELS_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MODELS_ATTEMPTS = 4


class Routes:
    """The handlers of all routes, and the listener that dispatches to them."""

    def __init__(self, services: Services, secret: bytes) -> None:
        self._services = services
        self._registry = services.registry
        self.listener = Listener(self._handle)
        admin = AdminRoutes(services.registry, services.lease_admin, self.listener, secret)
        self._routes = {
            "/v1/completions": {"POST": self._complete},
            "/v1/chat/completions": {"POST": self._complete},
            "/v1/models": {"GET": self._models},
            "/health": {"GET": self._health},
            "/readiness": {"GET": self._readiness},
            "/metrics": {"GET": self._metrics},
            "/status": {"GET": admin.status},
            "/drain": {"POST": admin.drain, "DELETE": admin.drain},
        }

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.listener.note_activity(request)
        try:
            if not (methods := self._routes.get(request.path)):
                raise ReplyError.from_message(404, f"the routes are {', '.join(self._routes)}")
            if not (route := methods.get("GET" if request.method == "HEAD" else request.method)):
                raise ReplyError.from_message(405, f"{request.path} takes {' or '.join(methods)}")
            return await route(request)
        except ReplyError as error:
            return error.as_response()
        except ClientLeftError:
            return web.Response(status=_CLIENT_LEFT)

    async def _complete(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # or curl would wait a second
        handler, status = None, _CLIENT_LEFT
        try:
            data = await self.listener.read(request)
            with self.listener.serving(request, len(data)):
                body = Body.parse(data, is_chat="/chat/" in request.path)
                kind = PromptListHandler if body.lists_prompts else SinglePromptHandler
                handler = kind(self._services, request, body)
                return await handler.run()
        except ReplyError as error:
            status = error.status
            raise
        finally:
            metrics.requests.labels((handler and handler.status) or status).inc()

    async def _models(self, request: web.BaseRequest) -> web.StreamResponse:
        failure = unavailable("D")
        with self.listener.serving(request):
            for instance in (self._registry.live("D") + self._registry.live("P"))[:_MODELS_ATTEMPTS]:
                try:
                    with suppress(aiohttp.ClientError, asyncio.TimeoutError, KVError):
                        return await self._fetch_models(instance, request)
                except ReplyError as reply:
                    failure = reply
        raise failure

    async def _fetch_models(self, instance: Instance, request: web.BaseRequest) -> web.Response:
        url, headers = f"{instance.url}/v1/models", forwarded_headers(request)
        with UpstreamCall(instance) as call:
            async with self._services.session.get(
                url, headers=headers, timeout=_MODELS_TIMEOUT, allow_redirects=False
            ) as response:
                upstream = Upstream(response, call)
                return web.Response(body=await upstream.read_all(), headers=upstream.headers)

    async def _health(self, request: web.BaseRequest) -> web.StreamResponse:
        return json_response({"status": "ok"})

    async def _readiness(self, request: web.BaseRequest) -> web.StreamResponse:
        if missing := self._registry.missing_roles():
            raise unavailable(missing[0])
        return json_response({"status": "ready"})

    async def _metrics(self, request: web.BaseRequest) -> web.StreamResponse:
        counts = Counter((instance.role, instance.state) for instance in self._registry)
        for role in get_args(Role):
            for state in get_args(State):
                metrics.instances.labels(role, state).set(counts[role, state])
        metrics.active.set(self.listener.busy)
        return web.Response(
            body=generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )
