"""The routes that need the fleet's secret: `/status` and `/drain`."""

import asyncio
import logging
import time
from typing import Any

from aiohttp import web

from ascend_kv.discovery import access
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.lease_admin import LeaseAdmin
from ascend_kv.proxy.listener import Listener
from ascend_kv.proxy.registry import InstanceRegistry
from ascend_kv.proxy.replies import ReplyError, json_response

log = logging.getLogger(__name__)

STATUS_VERSION = 1
_DRAIN_POLL_S = 0.05


class AdminRoutes:
    """The handlers that show and change the fleet."""

    def __init__(
        self, registry: InstanceRegistry, lease_admin: LeaseAdmin, listener: Listener, secret: bytes
    ) -> None:
        self._registry = registry
        self._lease_admin = lease_admin
        self._listener = listener
        self._secret = secret

    async def status(self, request: web.BaseRequest) -> web.StreamResponse:
        self._require_secret(request)
        with self._listener.serving(request):
            instances = await asyncio.gather(*map(self._describe, self._registry))
        ready = not self._registry.missing_roles()
        return json_response({"format_version": STATUS_VERSION, "ready": ready, "instances": instances})

    async def drain(self, request: web.BaseRequest) -> web.StreamResponse:
        """POST stops all routing to an instance, and answers once it is idle. DELETE resumes it."""
        self._require_secret(request)
        address = request.query.get("instance", "").strip()
        if not (
            named := [instance for instance in self._registry if address in (instance.address, instance.url)]
        ):
            raise ReplyError.from_message(
                404, "?instance= must give the host:port of an instance that /status lists"
            )
        if request.method != "POST" and any(instance.drain.is_final for instance in named):
            raise ReplyError.from_message(409, f"{address} is stopping, which cannot be undone")
        with self._listener.serving(request):
            for instance in named:
                instance.drain.order(request.method == "POST")
                log.info("%s is %s", instance, instance.state)
            while any(map(_is_changing, named)):
                await asyncio.sleep(_DRAIN_POLL_S)
        return json_response({"address": named[0].address, "state": named[0].state})

    async def _describe(self, instance: Instance) -> dict[str, Any]:
        return {
            "role": instance.role,
            "address": instance.address,
            "state": instance.state,
            "requests": instance.requests,
            "prefills": instance.prefills,
            "lenders": len(instance.lenders),
            "models": sorted(instance.models),
            "heartbeat_age_s": time.monotonic() - instance.beat_at if instance.beat else None,
            "books": await asyncio.gather(*map(self._lease_admin.list_leases, instance.lease_servers)),
        }

    def _require_secret(self, request: web.BaseRequest) -> None:
        if not access.is_authorized(request.headers.get("Authorization", ""), self._secret):
            raise ReplyError.from_message(401, "this route needs the fleet's secret, as a bearer token")


def _is_changing(instance: Instance) -> bool:
    return instance.state == "draining" or (instance.drain.is_pending and instance.state != "gone")
