"""The HTTP routes."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import get_args

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ascend_kv.discovery.registration import Role
from ascend_kv.proxy import apis, bounded_json, metrics, one_engine
from ascend_kv.proxy.admin import AdminRoutes
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.completion import SKIPPED_PREFILL, Services, serve_prompt
from ascend_kv.proxy.dispatch import able_to_prefill
from ascend_kv.proxy.headers import REQUEST_ID, RequestId
from ascend_kv.proxy.listener import Listener
from ascend_kv.proxy.metrics import State
from ascend_kv.proxy.prompt_list import PromptListHandler
from ascend_kv.proxy.registry import unavailable
from ascend_kv.proxy.replies import ClientLeftError, ReplyError, json_response
from ascend_kv.proxy.request_log import CLIENT_LEFT, RequestLog

_Route = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Routes:
    """The handlers of all routes, and the listener that dispatches to them."""

    def __init__(self, services: Services, secret: bytes) -> None:
        self._services = services
        self._registry = services.registry
        self.listener = Listener(self._handle)
        admin = AdminRoutes(services.registry, services.lease_admin, self.listener, secret)
        preflight = {"OPTIONS": self._ask_any_engine}
        self._routes: dict[str, Mapping[str, _Route]] = {
            **{path: {"POST": self._complete, **preflight} for path in apis.DISAGGREGATED},
            **{path: {method: self._ask_any_engine, **preflight} for path, method in apis.ANY_ENGINE.items()},
            "/v1/models": {"GET": self._models, **preflight},
            "/health": {"GET": self._health},
            "/ping": {"GET": self._readiness, "POST": self._readiness},
            "/readiness": {"GET": self._readiness},
            "/metrics": {"GET": self._metrics},
            "/status": {"GET": admin.status},
            "/drain": {"POST": admin.drain, "DELETE": admin.drain},
        }

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.listener.note_activity(request)
        try:
            response = await self._route_of(request)(request)
        except ReplyError as error:
            response = error.as_response()
        except ClientLeftError:
            response = web.Response(status=CLIENT_LEFT)
        if not (response.prepared or REQUEST_ID in response.headers):
            response.headers[REQUEST_ID] = _id_of(request)
        return response

    def _route_of(self, request: web.BaseRequest) -> _Route:
        methods = self._routes.get(request.path)
        if not methods and (stored := apis.STORED_RESPONSE.fullmatch(request.path)):
            methods = {"POST" if stored["cancels"] else "GET": self._ask_each_decoder}
            methods["OPTIONS"] = self._ask_any_engine
        if not methods or not request.raw_path.startswith("/"):
            raise ReplyError.from_message(404, f"the routes are {', '.join(self._routes)}")
        if not (route := methods.get("GET" if request.method == "HEAD" else request.method)):
            raise ReplyError.from_message(405, f"{request.path} takes {' or '.join(methods)}")
        return route

    async def _complete(self, request: web.BaseRequest) -> web.StreamResponse:
        record = RequestLog(request)
        try:
            async with self.listener.receiving(request) as data:
                body = Body.parse(data, apis.DISAGGREGATED[request.path])
                record.add_time("receive", time.monotonic() - record.began_at)
                if body.api.stored_prompt and body.has(body.api.stored_prompt):
                    response = await self._continue_stored(request, body, record)
                elif body.lists_prompts:
                    response = await PromptListHandler(self._services, request, body, record).run()
                else:
                    response = await serve_prompt(self._services, request, body, record)
        except ReplyError as error:
            record.status, response = error.status, error.as_response()
        finally:
            record.write()
        if not response.prepared:
            response.headers.extend(record.headers)
        return response

    async def _continue_stored(
        self, request: web.BaseRequest, body: Body, record: RequestLog
    ) -> web.StreamResponse:
        """Only the D that stored the earlier response has the prompt, so it must prefill too."""
        problem = f"{body.api.stored_prompt} needs a decode instance that prefills (see on_miss)"
        able = able_to_prefill(
            self._registry.live("D", body.model), f"{problem}; send the whole conversation instead"
        )
        record.engine_id, _ = record.id.next_attempt()
        pieces = bounded_json.pieces_of(body.for_engine(record.engine_id, SKIPPED_PREFILL).fields)
        response = await one_engine.forward(self._services, request, able, pieces, record.headers)
        record.status = response.status
        return response

    async def _ask_any_engine(self, request: web.BaseRequest) -> web.StreamResponse:
        async with self.listener.receiving(request) as data:
            model = None
            with suppress(ReplyError):  # the engine says what is wrong with it
                model = Body.parse(data, apis.COMPLETIONS).model
            instances = one_engine.any_engine(self._services, model)
            body, own = [memoryview(data)] * bool(data), [(REQUEST_ID, _id_of(request))]
            return await one_engine.forward(self._services, request, instances, body, own)

    async def _ask_each_decoder(self, request: web.BaseRequest) -> web.StreamResponse:
        with self.listener.serving(request):
            decoders = [each for each in self._registry if each.role == "D" and each.is_up]
            own = [(REQUEST_ID, _id_of(request))]
            return await one_engine.forward(self._services, request, decoders, (), own)

    async def _models(self, request: web.BaseRequest) -> web.StreamResponse:
        with self.listener.serving(request):
            return await one_engine.list_models(self._services, request)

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
        metrics.instance_state.clear()
        metrics.instance_requests.clear()
        for each in self._registry:
            metrics.instance_requests.labels(each.role, each.address, each.model).set(each.requests)
            for state in get_args(State):
                metrics.instance_state.labels(each.role, each.address, each.model, state).set(
                    each.state == state
                )
        metrics.active.set(self.listener.busy)
        metrics.held_bytes.set(self.listener.held_bytes)
        return web.Response(
            body=generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )


def _id_of(request: web.BaseRequest) -> str:
    return RequestId(request.headers.get(REQUEST_ID, "")).text
