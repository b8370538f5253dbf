"""Serves one completion request, from the choice of a P and a D to the last byte."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Struct

from ascend_kv.errors import DeadlineError, KVError, PeerError
from ascend_kv.proxy import bounded_json, headers, metrics, upstream
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.dispatch import Assignment, Dispatch, Dispatcher
from ascend_kv.proxy.instance import ROLE_NAMES
from ascend_kv.proxy.lease_admin import LeaseAdmin
from ascend_kv.proxy.metrics import Cause
from ascend_kv.proxy.named_events import NamedEventRelay
from ascend_kv.proxy.registry import InstanceRegistry
from ascend_kv.proxy.relay import BufferedRelay, Relay
from ascend_kv.proxy.replies import BAD_JSON, ReplyError
from ascend_kv.proxy.request_log import RequestLog
from ascend_kv.proxy.retries import AttemptError, Retries
from ascend_kv.proxy.segments import Segment
from ascend_kv.proxy.streaming import ClientStream, StreamRelay
from ascend_kv.proxy.upstream import Upstream

SKIPPED_PREFILL = {"skip_prefill": True}
"""The `kv_transfer_params` of a request that goes straight to D, which then counts no miss."""

_IMPATIENT_S = 0.5  # a client that leaves sooner says nothing about its engine
_DECODERS_HEADER = "x-data-parallel-rank"  # P may have fewer ranks


class Services(NamedTuple):
    """The objects that all requests share."""

    session: aiohttp.ClientSession
    registry: InstanceRegistry
    lease_admin: LeaseAdmin
    dispatcher: Dispatcher


class _PrefillResponse(Struct):
    """The fields that the proxy reads from P's response."""

    kv_transfer_params: dict[str, Any] | None = None
    usage: dict[str, Any] | None = None


async def serve_prompt(
    services: Services, request: web.BaseRequest, body: Body, record: RequestLog
) -> web.StreamResponse:
    """Answers a request of one prompt."""
    relay: Relay
    if body.get("stream", bool):
        stream = ClientStream(request, body.api, record)
        relay = NamedEventRelay(body, stream) if body.api.events else StreamRelay(body, stream)
        end = stream.end
    else:
        relay = buffered = BufferedRelay(body)
        end = buffered.end
    failure = None
    try:
        await Completion(services, request, relay, record).serve()
    except ReplyError as error:
        failure = error
    finally:
        # A client may hang up as soon as it has read the last event.
        if failure or relay.is_complete:
            record.status = failure.code if failure else 200
    return await end(failure)


class Completion:
    """Runs one prompt: a prefill and a decode for each segment, retried on other instances on failure."""

    def __init__(
        self, services: Services, request: web.BaseRequest, relay: Relay, record: RequestLog
    ) -> None:
        self.services, self.relay, self.record = services, relay, record
        self.target = request.raw_path
        self.headers = headers.of_json_request(request.headers)
        self._session = request.headers.get("X-Session-Id", "")
        self._key = [each for each in self.headers if each[0].lower() == "authorization"]

    async def serve(self) -> None:
        """Passes the whole answer to the relay, or raises a ReplyError."""
        while self.relay.segments:
            await self._serve(self.relay.segments.pop(0))

    async def _serve(self, segment: Segment) -> None:
        registry = self.services.registry
        dispatch = Dispatch(self.services.dispatcher, segment.body, self._session)
        retries = Retries(registry, dispatch, segment.body)
        self.relay.can_retry, self.relay.is_segment_complete = True, False
        while True:
            attempt = _Attempt(self, segment, dispatch, retries)
            try:
                await attempt.run()
                if self._key:
                    registry.models.refresh(registry, self._key)
                return
            except AttemptError as failure:
                self.record.failures.append(f"{failure.instance}: {failure.problem}")
                if failure.reply.status == 404:
                    await self._learn_models()
                if not (retries.note_failure(failure, attempt.p) and self.relay.can_retry):
                    raise retries.give_up(failure) from None
                self.record.add_time("retries", time.monotonic() - attempt.began_at)

    async def _learn_models(self) -> None:
        registry = self.services.registry
        if tasks := registry.models.refresh(registry, self._key, is_doubted=True):
            await asyncio.wait(tasks)


class _Attempt:
    """One prefill and one decode."""

    def __init__(
        self, completion: Completion, segment: Segment, dispatch: Dispatch, retries: Retries
    ) -> None:
        self._completion, self._segment, self._dispatch, self._retries = (
            completion,
            segment,
            dispatch,
            retries,
        )
        self._relay, self._record = completion.relay, completion.record
        self._lease_admin = completion.services.lease_admin
        self.began_at = time.monotonic()
        self._output_at: float | None = None
        self._id, self._unique = self._record.id.next_attempt()
        self.p, self._d = dispatch.assign()
        self._addresses = ""
        if self.p and (self.p.instance.may_be_v0 or self._d.instance.may_be_v0):
            p, d = self.p.instance.kv_address, self._d.instance.kv_address
            self._addresses = f"___prefill_addr_{p}___decode_addr_{d}_"  # how a V0 engine finds its peer
        self._relay.hide(self._addresses)

    async def run(self) -> None:
        ticket = None
        self._note_instances()
        try:
            params = await self._prefill(self.p) if self.p else SKIPPED_PREFILL | self._d.params
            if self.p and (ticket := self._lease_admin.parse_ticket(params)):
                self.p.instance.add_lease_server(ticket.address)
            await self._decode(params)
        finally:
            if self.p:
                self.p.close()
            self._d.close()
            if self.p and not self._relay.is_segment_complete:
                if ticket:
                    self._lease_admin.release(ticket)
                if not (ticket and self._segment.body.samples == 1):
                    self._lease_admin.withdraw(self.p.instance.lease_servers, self._unique)

    def _note_instances(self) -> None:
        record = self._record
        record.engine_id, record.model = self._id, self._d.instance.model
        record.p, record.d = self.p.instance.address if self.p else None, self._d.instance.address

    async def _prefill(self, p: Assignment) -> dict[str, Any]:
        async with self._post(p, self._segment.body.for_prefill(self._id, p.params)) as response:
            try:
                prefilled = msgspec.json.decode(await response.read_all(), type=_PrefillResponse)
            except BAD_JSON:
                raise PeerError("its answer is not a completion") from None
        p.dequeue()
        metrics.prefill_seconds.observe(time.monotonic() - p.sent_at)
        self._retries.note_served(p)
        params, usage = prefilled.kv_transfer_params or {}, prefilled.usage or {}
        self._segment.note_prefill(usage.get("prompt_tokens"))
        self._relay.usage.note_prefill(usage, params)
        if not self._addresses:
            self._d = self._dispatch.reassign(self._d, p.instance)
            self._note_instances()
        return params

    async def _decode(self, params: dict[str, Any]) -> None:
        segment, d = self._segment, self._d.instance
        body = self._relay.begin(segment, params, may_recompute=d.recomputes)
        has_failed = False
        try:
            async with self._post(self._d, body.for_engine(self._id, params)) as response:
                await self._relay.forward(segment, response, self._note_output)
        except AttemptError:
            has_failed = True
            if self._output_at and not segment.recomputed_choices:
                self._retries.note_unanswered(self._d)
            raise
        finally:
            if self._output_at and not has_failed:  # a client that stops an answer may still send it back
                self._dispatch.note_answered(d, self._relay.answer_size)
            d.recomputes |= bool(segment.recomputed_choices)
            if self._output_at:
                self._record.add_time("decode", time.monotonic() - self._output_at)

    def _note_output(self) -> None:
        if self._output_at:
            return
        self._output_at = time.monotonic()
        if self.p:
            self._record.add_time("prefill", self._d.sent_at - self.began_at)
            # The first output of several choices does not show that all have their KV.
            if self._segment.body.samples == 1:
                self.p.close()
        self._record.add_time("first_output", self._output_at - self._d.sent_at)
        self._retries.note_served(self._d)

    @asynccontextmanager
    async def _post(self, assignment: Assignment, body: Body) -> AsyncIterator[Upstream]:
        """Posts to an instance, and turns each kind of failure into an AttemptError."""
        completion, instance = self._completion, assignment.instance
        sent = [h for h in completion.headers if instance.role == "D" or h[0].lower() != _DECODERS_HEADER]
        sent.append((headers.REQUEST_ID, self._addresses + self._id))
        url, pieces = instance.url + completion.target, bounded_json.pieces_of(body.fields)
        assignment.sent_at = time.monotonic()
        try:
            async with upstream.send(
                completion.services.session, instance.calls, "POST", url, sent, pieces
            ) as response:
                yield response
            instance.rest.note_answered()
        except asyncio.CancelledError:
            if not self._output_at and time.monotonic() - assignment.sent_at > _IMPATIENT_S:
                self._retries.note_unanswered(assignment)
            raise
        except ReplyError as reply:
            reply.body = self._relay.redact(reply.body)
            raise AttemptError(assignment, "status", f"it answered {reply.code}", reply) from None
        except KVError as error:
            raise _failure(
                assignment, "stalled" if isinstance(error, DeadlineError) else "broken", str(error)
            ) from None
        except upstream.CONNECTION_ERRORS as error:
            cause: Cause = "refused" if upstream.is_refusal(error) else "broken"
            raise _failure(assignment, cause, upstream.describe(error)) from None


def _failure(assignment: Assignment, cause: Cause, problem: str) -> AttemptError:
    message = f"the {ROLE_NAMES[assignment.instance.role]} instance failed: {problem}"
    reply = ReplyError.from_message(504 if cause == "stalled" else 502, message)
    return AttemptError(assignment, cause, problem, reply)
