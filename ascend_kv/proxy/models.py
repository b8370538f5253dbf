"""Learns which models each instance serves, from its own `/v1/models`."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

import aiohttp
import msgspec

from ascend_kv.errors import KVError, PeerError
from ascend_kv.proxy import metrics, upstream
from ascend_kv.proxy.headers import Headers
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.replies import BAD_JSON, ReplyError

_RELIST_S = 30.0  # adapters come and go
_RETRY_S = 3.0
_DOUBT_S = 1.0
_TIMEOUT_S = 2.0


class _Model(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Model]


class ModelLister:
    """Lists instances' models. An engine with an API key tells only a client, so we ask with its key."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._doubted_at = 0.0
        self._tasks: dict[Instance, asyncio.Task[None]] = {}

    async def fetch(self, instance: Instance, headers: Headers) -> tuple[dict[str, Any], Headers]:
        """Gives an instance's answer and its headers, and notes its models. Raises a ReplyError."""
        try:
            return await asyncio.wait_for(self._fetch(instance, headers), _TIMEOUT_S)
        except (*upstream.CONNECTION_ERRORS, asyncio.TimeoutError, KVError, ValueError):
            raise ReplyError.from_message(502, "an instance did not list its models") from None

    def refresh(
        self, instances: Iterable[Instance], headers: Headers, *, is_doubted: bool = False
    ) -> "list[asyncio.Task[None]]":
        """Lists, in the background, those that are due. Returns the tasks that are under way for them.

        If the lists are doubted all are due, but at most once a second.
        """
        now, tasks = time.monotonic(), []
        if are_all_due := is_doubted and now > self._doubted_at + _DOUBT_S:
            self._doubted_at = now
        for instance in instances:
            if (are_all_due or now >= instance.list_models_at) and instance not in self._tasks:
                self._tasks[instance] = asyncio.create_task(self._refresh(instance, headers))
            if instance in self._tasks:
                tasks.append(self._tasks[instance])
        return tasks

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _refresh(self, instance: Instance, headers: Headers) -> None:
        try:
            await self.fetch(instance, headers)
        except ReplyError as error:
            instance.needs_key |= error.status in (401, 403)
            if headers or not instance.needs_key:  # otherwise it stays due, for the first client's key
                instance.list_models_at = time.monotonic() + _RETRY_S
        finally:
            del self._tasks[instance]

    async def _fetch(self, instance: Instance, headers: Headers) -> tuple[dict[str, Any], Headers]:
        url = f"{instance.url}/v1/models"
        async with upstream.send(self._session, set(), "GET", url, headers) as response:
            data = await response.read_all()
        try:
            names = [model.id for model in msgspec.json.decode(data, type=_Listing).data]
        except BAD_JSON:
            raise PeerError("its answer is not a list of models") from None
        instance.models, instance.list_models_at = frozenset(names), time.monotonic() + _RELIST_S
        if names and names[0] != instance.model:
            instance.model = names[0]
            metrics.add_model(instance.model)
        return msgspec.json.decode(data), response.headers
