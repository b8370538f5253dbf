"""One completion request, from the choice of a pair to the last byte."""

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
from ascend_kv.proxy.answers import Answer, Upstream, Whole
from ascend_kv.proxy.body import Body
from ascend_kv.proxy.books import Books
from ascend_kv.proxy.fleet import Call, Fleet, Instance, describe, is_refusal
from ascend_kv.proxy.legs import Leg, Usage
from ascend_kv.proxy.replies import BAD_JSON, ReplyError
from ascend_kv.proxy.streams import Stream

log = logging.getLogger(__name__)

_ATTEMPTS = 4
_REFUSALS = 64  # are counted apart: all the ranks of a data parallel group die together
_FORWARDED_HEADERS = "Authorization", "traceparent", "tracestate", "X-Session-Id"
_ROLE_NAMES = {"P": "prefill", "D": "decode"}
_CANNOT_SCORE = (
    "prompt_logprobs, and echo in a chat or with logprobs, make a decode instance compute the prompt, "
    "and {}. See the connector's setting on_miss"
)


class Services(NamedTuple):
    session: aiohttp.ClientSession
    fleet: Fleet
    books: Books


class _Prefilled(Struct):
    kv_transfer_params: dict[str, Any] | None = None
    usage: Usage | None = None


class _AttemptError(Exception):
    def __init__(self, instance: Instance, cause: str, reply: ReplyError) -> None:
        self.instance, self.cause, self.reply = instance, cause, reply

    @property
    def may_be_miss(self) -> bool:
        """vLLM answers a bare 500 for a request that a connector has failed."""
        return self.instance.role == "D" and not self.instance.prefills and self.reply.code == 500


class _Pair:
    """A P and a D, booked for one attempt."""

    def __init__(self, prompt: routing.Prompt, prefillers: list[Instance], decoders: list[Instance]) -> None:
        self.p, self._p_size = routing.choose_prefiller(prompt, prefillers)
        self.d, self._d_size = routing.choose_decoder(prompt, decoders)
        self.p.requests += 1
        self.d.requests += 1
        self._needs_p = True
        self.name = secrets.token_hex(16)

    @property
    def request_id(self) -> str:
        """A V0 engine finds its peer in this."""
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


class Exchange:
    def __init__(self, services: Services, request: web.BaseRequest, body: Body) -> None:
        self._session, self._fleet, self._books = services
        self._path = request.path
        self._headers = {"Content-Type": "application/json", **forwarded_headers(request)}
        self._answer: Answer = Stream(body, request) if body.get("stream", bool) else Whole(body)
        self.status: int | None = None  # once the whole answer is on its way; an error event has its own

    async def run(self) -> web.StreamResponse:
        failure = None
        try:
            while self._answer.legs:
                await self._serve(self._answer.legs.pop(0))
        except ReplyError as error:
            failure = error
        finally:
            # A client may hang up as soon as it has read the last event.
            if failure or (self._answer.is_leg_complete and not self._answer.legs):
                self.status = failure.code if failure else 200
        return await self._answer.end(failure)

    async def _serve(self, leg: Leg) -> None:
        prompt = routing.Prompt.of(leg.body)
        tried: set[Instance] = set()
        attempts = refusals = 0
        self._answer.can_retry, self._answer.is_leg_complete = True, False
        while True:
            pair = _Pair(prompt, *(self._candidates(role, leg.body, tried) for role in ("P", "D")))
            try:
                return await self._attempt(leg, pair)
            except _AttemptError as failure:
                # D's error may be about its link to this P.
                suspects = {failure.instance, pair.p} if failure.cause == "status" else {failure.instance}
                tried |= suspects
                refusals += failure.cause == "refused"
                attempts += failure.cause != "refused"
                # After a miss the same pair will do, with a new prefill.
                is_first_miss = failure.may_be_miss and attempts == 1 and not leg.body.scores_prompt
                may_retry = is_first_miss or self._may_try_another(failure, suspects, tried)
                if (
                    attempts == _ATTEMPTS
                    or refusals == _REFUSALS
                    or not (self._answer.can_retry and may_retry)
                ):
                    raise _explain(failure, leg.body) from None
            finally:
                pair.close()

    def _candidates(self, role: Role, body: Body, tried: set[Instance]) -> list[Instance]:
        if not (live := self._fleet.live(role)):
            raise unavailable(role)
        if role == "D" and body.scores_prompt:
            live = [instance for instance in live if instance.prefills is not False]
        if not live:
            raise ReplyError.saying(400, _CANNOT_SCORE.format("none in this fleet does that"))
        return [instance for instance in live if instance not in tried] or live

    def _may_try_another(self, failure: _AttemptError, suspects: set[Instance], tried: set[Instance]) -> bool:
        if failure.cause in ("refused", "broken"):  # perhaps only an idle connection had been closed
            return True
        return any(set(self._fleet.live(suspect.role)) - tried for suspect in suspects)

    async def _attempt(self, leg: Leg, pair: _Pair) -> None:
        ticket, is_spent = None, False
        try:
            params = await self._prefill(leg, pair)
            if ticket := self._books.read(params):
                pair.p.note_book(ticket.address)
            body = self._answer.begin(leg, params, may_be_handed_back=pair.d.recomputes)
            try:
                async with self._ask(pair.d, pair, body.for_decode(params)) as upstream:
                    # The first output of several choices does not show that all have their KV.
                    await self._answer.relay(
                        leg, upstream, pair.note_pulled if body.has_one_choice else _wait
                    )
            finally:
                is_spent = self._answer.is_leg_complete
                pair.d.recomputes |= bool(leg.handed_back)
        finally:
            if ticket and not is_spent:
                self._books.release(ticket)
            if not is_spent and not (ticket and leg.body.has_one_choice):
                self._books.withdraw(pair.p.books, pair.name)

    async def _prefill(self, leg: Leg, pair: _Pair) -> dict[str, Any]:
        started = time.monotonic()
        async with self._ask(pair.p, pair, leg.body.for_prefill()) as upstream:
            try:
                prefilled = msgspec.json.decode(await upstream.read_all(), type=_Prefilled)
            except BAD_JSON:
                raise PeerError("its answer is not a completion") from None
        metrics.prefill_seconds.observe(time.monotonic() - started)
        pair.note_prefilled()
        leg.note_prefill(prefilled.usage.prompt_tokens if prefilled.usage else None)
        return prefilled.kv_transfer_params or {}

    @asynccontextmanager
    async def _ask(self, instance: Instance, pair: _Pair, data: bytes) -> AsyncIterator[Upstream]:
        """Leaving early closes the connection, which makes vLLM abort the request."""
        headers = self._headers | {"X-Request-Id": pair.request_id}
        try:
            with Call(instance) as call:
                url = instance.url + self._path
                async with self._session.post(
                    url, data=data, headers=headers, allow_redirects=False
                ) as response:
                    yield Upstream(response, call)
        except ReplyError as reply:
            reply.body = self._answer.censored(reply.body)
            if reply.code < 500 and reply.code != 429:
                raise
            raise _blame(instance, pair, "status", f"it answered {reply.code}", reply) from None
        except DeadlineError as error:
            raise _blame(instance, pair, "stalled", str(error)) from None
        except KVError as error:
            raise _blame(instance, pair, "broken", str(error)) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise _blame(
                instance, pair, "refused" if is_refusal(error) else "broken", describe(error)
            ) from None


def forwarded_headers(request: web.BaseRequest) -> dict[str, str]:
    """Not the client's request id, which could name any peer to a V0 engine."""
    given = ((name, request.headers.get(name)) for name in _FORWARDED_HEADERS)
    return {name: value for name, value in given if value and value.isascii() and value.isprintable()}


def unavailable(role: Role) -> ReplyError:
    return ReplyError.saying(503, f"no {_ROLE_NAMES[role]} instance is serving")


def _explain(failure: _AttemptError, body: Body) -> ReplyError:
    if failure.may_be_miss and body.scores_prompt:
        problem = f"the one at {failure.instance.address} answered 500, as it does if it must not"
        return ReplyError.saying(400, _CANNOT_SCORE.format(problem))
    return failure.reply


def _blame(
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
        instance, cause, reply or ReplyError.saying(504 if cause == "stalled" else 502, message)
    )


def _wait() -> None:
    pass
