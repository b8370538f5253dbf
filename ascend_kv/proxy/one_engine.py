"""Serves the routes that need no prefill, by passing each request to one engine."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from ascend_kv.errors import KVError
from ascend_kv.proxy import headers, upstream
from ascend_kv.proxy.completion import Services
from ascend_kv.proxy.headers import Headers
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.registry import unavailable
from ascend_kv.proxy.replies import ClientLeftError, ReplyError, json_response

_MAX_ATTEMPTS = 4
_WORTH_A_PEER = 401, 403, 404, 429  # besides 5xx


def any_engine(services: Services, model: str | None) -> list[Instance]:
    """The few engines to ask in turn: those with the model, the healthy and idle first."""
    live = [each for role in ("D", "P") for each in services.registry.live(role, model)]
    return sorted(live, key=lambda each: (each.rest.is_on, each.rest.unanswered, each.requests))[
        :_MAX_ATTEMPTS
    ]


async def forward(
    services: Services,
    request: web.BaseRequest,
    instances: Sequence[Instance],
    body: Sequence[bytes | memoryview],
    own_headers: Headers,
) -> web.StreamResponse:
    """Relays the answer of the first instance that has one, as it comes."""
    failure, response = unavailable("D"), web.StreamResponse()
    sent = (headers.of_json_request if body else headers.end_to_end)(request.headers)
    method = "GET" if request.method == "HEAD" else request.method
    for instance in instances:
        instance.requests += 1
        sent_at = time.monotonic()
        try:
            url = instance.url + request.raw_path
            async with upstream.send(services.session, instance.calls, method, url, sent, body) as answer:
                if answer.status >= 500 or answer.status in _WORTH_A_PEER:
                    await answer.read_all()
                response.set_status(answer.status)
                response.headers.extend([*answer.headers, *own_headers])
                await _copy(answer, request, response)
                return response
        except asyncio.CancelledError:
            if not response.prepared:
                instance.rest.note_unanswered(sent_at)
            raise
        except ReplyError as reply:
            failure = reply
        except (*upstream.CONNECTION_ERRORS, KVError):
            if response.prepared:
                if request.transport:
                    request.transport.abort()  # or the client would take the part for the whole
                raise ClientLeftError from None
            if failure.status == 503:
                failure = ReplyError.from_message(502, "no instance could be reached")
        finally:
            instance.requests -= 1
    raise failure


async def list_models(services: Services, request: web.BaseRequest) -> web.Response:
    """Joins the lists of one engine for each set of models."""
    groups: dict[object, list[Instance]] = {}
    for instance in services.registry.live("D") + services.registry.live("P"):
        groups.setdefault(instance.models or instance, []).append(instance)
    sent, failures = headers.end_to_end(request.headers), [unavailable("D")]

    async def ask(group: list[Instance]) -> tuple[dict[str, Any], Headers] | None:
        for instance in group[:_MAX_ATTEMPTS]:
            try:
                return await services.registry.models.fetch(instance, sent)
            except ReplyError as reply:
                failures.append(reply)
        return None

    if not (answers := [each for each in await asyncio.gather(*map(ask, groups.values())) if each]):
        raise failures[-1]
    models: dict[str, object] = {}
    for listing, _ in answers:
        for model in listing["data"]:
            models.setdefault(model["id"], model)
    first, relayed = answers[0]
    return json_response(first | {"data": list(models.values())}, relayed)


async def _copy(answer: upstream.Upstream, request: web.BaseRequest, response: web.StreamResponse) -> None:
    with suppress(ConnectionResetError):  # the client has left
        await response.prepare(request)
        while request.method != "HEAD" and (data := await answer.read_some()):
            await response.write(data)
