"""Serves one completion request, from the choice of a P and a D to the last byte."""

import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Struct

from ascend_kv.discovery.registration import Role
from ascend_kv.errors import DeadlineError, KVError, PeerError
from ascend_kv.proxy import metrics, routing
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.lease_admin import LeaseAdmin
from ascend_kv.proxy.registry import Instance, InstanceRegistry, UpstreamCall, describe, is_refusal
from ascend_kv.proxy.relay import BufferedRelay, Relay, Upstream
from ascend_kv.proxy.replies import BAD_JSON, ReplyError
from ascend_kv.proxy.segments import Segment, Usage
from ascend_kv.proxy.streaming import ClientStream, StreamRelay

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 4
_MAX_REFUSALS = 64  # counted apart from attempts, because all the ranks of a data parallel group die together
_FORWARDED_HEADERS = "Authorization", "traceparent", "tracestate", "X-Session-Id"
_ROLE_NAMES = {"P": "prefill", "D": "decode"}
_NEEDS_PREFILL = (
    "prompt_logprobs, beam search, and echo in a chat or with logprobs make a decode instance compute the "
    "prompt, and {}. See the connector's setting on_miss"
)


class Services(NamedTuple):
    """The objects that all requests share."""

    session: aiohttp.ClientSession
    registry: InstanceRegistry
    lease_admin: LeaseAdmin


class _PrefillResponse(Struct):
    """The fields that the proxy reads from P's response."""

    kv_transfer_params: dict[str, Any] | None = None
    usage: Usage | None = None


class _AttemptError(Exception):
    """A failed attempt: the instance at fault, the cause, and the reply if there is no retry."""

    def __init__(self, instance: Instance, cause: str, reply: ReplyError) -> None:
        self.instance, self.cause, self.reply = instance, cause, reply

    @property
    def may_be_miss(self) -> bool:
        """Whether D may have failed for lack of the KV. vLLM answers that with a bare 500."""
        return self.instance.role == "D" and not self.instance.prefills and self.reply.code == 500


class _Pair:
    """The P and the D chosen for one attempt. It counts toward their load until it is closed."""

    def __init__(self, prompt: routing.Prompt, prefillers: list[Instance], decoders: list[Instance]) -> None:
        self.p, self._p_size = routing.choose_prefiller(prompt, prefillers)
        self.d, self._d_size = routing.choose_decoder(prompt, decoders)
        self.p.requests += 1
        self.d.requests += 1
        self._needs_p = True
        self.name = secrets.token_hex(16)

    @property
    def request_id(self) -> str:
        """The X-Request-Id for both engines. A V0 engine parses its peer's address from it."""
        return f"___prefill_addr_{self.p.kv_address}___decode_addr_{self.d.kv_address}_{self.name}"

    def note_prefilled(self) -> None:
        self.p.queued -= self._p_size
        self._p_size = 0

    def note_pulled(self) -> None:
        self.p.requests -= self._needs_p
        self._needs_p = False

    def close(self) -> None:
        self.note_prefilled()
        self.note_pulled()
        self.d.queued -= self._d_size
        self.d.requests -= 1


class SinglePromptHandler:
    """Answers a chat, or a completion of one prompt."""

    def __init__(self, services: Services, request: web.BaseRequest, body: Body) -> None:
        self._relay: Relay
        if body.get("stream", bool):
            stream = ClientStream(request)
            self._relay, self._end = StreamRelay(body, stream), stream.end
        else:
            self._relay = buffered = BufferedRelay(body)
            self._end = buffered.end
        self._completion = Completion(services, request, self._relay)
        self.status: int | None = None  # set when the response is complete; an error event's code counts

    async def run(self) -> web.StreamResponse:
        failure = None
        try:
            await self._completion.serve()
        except ReplyError as error:
            failure = error
        finally:
            # A client may hang up as soon as it has read the last event.
            if failure or (self._relay.is_segment_complete and not self._relay.segments):
                self.status = failure.code if failure else 200
        return await self._end(failure)


class Completion:
    """Runs one prompt: a prefill and a decode for each segment, retried on other instances on failure."""

    def __init__(self, services: Services, request: web.BaseRequest, relay: Relay) -> None:
        self._session, self._registry, self._lease_admin = services
        self._path = request.path
        self._headers = {"Content-Type": "application/json", **forwarded_headers(request)}
        self._relay = relay

    async def serve(self) -> None:
        """Passes the whole answer to the relay, or raises a ReplyError."""
        while self._relay.segments:
            await self._serve(self._relay.segments.pop(0))

    async def _serve(self, segment: Segment) -> None:
        prompt = routing.Prompt.of(segment.body)
        tried: set[Instance] = set()
        attempts = refusals = 0
        self._relay.can_retry, self._relay.is_segment_complete = True, False
        while True:
            pair = _Pair(prompt, *(self._candidates(role, segment.body, tried) for role in ("P", "D")))
            try:
                return await self._attempt(segment, pair)
            except _AttemptError as failure:
                # D's error may be about its link to this P.
                suspects = {failure.instance, pair.p} if failure.cause == "status" else {failure.instance}
                tried |= suspects
                refusals += failure.cause == "refused"
                attempts += failure.cause != "refused"
                # After a KV miss, the same pair can succeed with a new prefill.
                is_first_miss = failure.may_be_miss and attempts == 1 and not segment.body.needs_prefill
                may_retry = is_first_miss or self._may_try_another(failure, suspects, tried)
                if (
                    attempts == _MAX_ATTEMPTS
                    or refusals == _MAX_REFUSALS
                    or not (self._relay.can_retry and may_retry)
                ):
                    raise _error_for_client(failure, segment.body) from None
            finally:
                pair.close()

    def _candidates(self, role: Role, body: Body, tried: set[Instance]) -> list[Instance]:
        if not (live := self._registry.live(role)):
            raise unavailable(role)
        if role == "D" and body.needs_prefill:
            live = [instance for instance in live if instance.prefills is not False]
        if not live:
            raise ReplyError.from_message(400, _NEEDS_PREFILL.format("none in this fleet does that"))
        return [instance for instance in live if instance not in tried] or live

    def _may_try_another(self, failure: _AttemptError, suspects: set[Instance], tried: set[Instance]) -> bool:
        if failure.cause in ("refused", "broken"):  # perhaps only an idle connection had been closed
            return True
        return any(set(self._registry.live(suspect.role)) - tried for suspect in suspects)

    async def _attempt(self, segment: Segment, pair: _Pair) -> None:
        ticket, is_consumed = None, False
        try:
            params = await self._prefill(segment, pair)
            if ticket := self._lease_admin.parse_ticket(params):
                pair.p.add_lease_server(ticket.address)
            body = self._relay.begin(segment, params, may_recompute=pair.d.recomputes)
            try:
                async with self._post(pair.d, pair, body.for_decode(params)) as upstream:
                    # The first output of several choices does not show that all have their KV.
                    await self._relay.forward(
                        segment, upstream, pair.note_pulled if body.samples == 1 else _do_nothing
                    )
            finally:
                is_consumed = self._relay.is_segment_complete
                pair.d.recomputes |= bool(segment.recomputed_choices)
        finally:
            if ticket and not is_consumed:
                self._lease_admin.release(ticket)
            if not is_consumed and not (ticket and segment.body.samples == 1):
                self._lease_admin.withdraw(pair.p.lease_servers, pair.name)

    async def _prefill(self, segment: Segment, pair: _Pair) -> dict[str, Any]:
        started = time.monotonic()
        async with self._post(pair.p, pair, segment.body.for_prefill()) as upstream:
            try:
                prefilled = msgspec.json.decode(await upstream.read_all(), type=_PrefillResponse)
            except BAD_JSON:
                raise PeerError("its answer is not a completion") from None
        metrics.prefill_seconds.observe(time.monotonic() - started)
        pair.note_prefilled()
        segment.note_prefill(prefilled.usage.prompt_tokens if prefilled.usage else None)
        return prefilled.kv_transfer_params or {}

    @asynccontextmanager
    async def _post(self, instance: Instance, pair: _Pair, data: bytes) -> AsyncIterator[Upstream]:
        """Posts to an instance, and turns a failure that can be retried into an _AttemptError.

        Leaving the block early closes the connection, which makes vLLM abort the request.
        """
        headers = self._headers | {"X-Request-Id": pair.request_id}
        try:
            with UpstreamCall(instance) as call:
                url = instance.url + self._path
                async with self._session.post(
                    url, data=data, headers=headers, allow_redirects=False
                ) as response:
                    yield Upstream(response, call)
        except ReplyError as reply:
            reply.body = self._relay.redact(reply.body)
            if reply.code < 500 and reply.code != 429:
                raise
            raise _record_failure(instance, pair, "status", f"it answered {reply.code}", reply) from None
        except DeadlineError as error:
            raise _record_failure(instance, pair, "stalled", str(error)) from None
        except KVError as error:
            raise _record_failure(instance, pair, "broken", str(error)) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise _record_failure(
                instance, pair, "refused" if is_refusal(error) else "broken", describe(error)
            ) from None


def forwarded_headers(request: web.BaseRequest) -> dict[str, str]:
    """Picks the client's headers that engines get.

    Its request id is left out, because that could name any peer to a V0 engine.
    """
    given = ((name, request.headers.get(name)) for name in _FORWARDED_HEADERS)
    return {name: value for name, value in given if value and value.isascii() and value.isprintable()}


def unavailable(role: Role) -> ReplyError:
    return ReplyError.from_message(503, f"no {_ROLE_NAMES[role]} instance is serving")


def _error_for_client(failure: _AttemptError, body: Body) -> ReplyError:
    if failure.may_be_miss and body.needs_prefill:
        problem = f"the one at {failure.instance.address} answered 500, as it does if it must not"
        return ReplyError.from_message(400, _NEEDS_PREFILL.format(problem))
    return failure.reply


def _record_failure(
    instance: Instance, pair: _Pair, cause: str, problem: str, reply: ReplyError | None = None
) -> _AttemptError:
    metrics.failures.labels(instance.role, cause).inc()
    if cause == "refused":
        instance.note_health(problem)
    else:
        instance.probe_at = 0
        log.warning("%s failed request %s: %s", instance, pair.name, problem)
    message = f"the {_ROLE_NAMES[instance.role]} instance at {instance.address} failed: {problem}"
    return _AttemptError(
        instance, cause, reply or ReplyError.from_message(504 if cause == "stalled" else 502, message)
    )


def _do_nothing() -> None:
    pass
