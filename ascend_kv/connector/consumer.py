"""D's scheduler: claims each ticket as it arrives, orders the loads, and lets P go."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.connector import params
from ascend_kv.connector.metadata import Load, Report, cause_of
from ascend_kv.connector.params import Contents, FindPrompt, Handover
from ascend_kv.connector.stats import StatsBuffer
from ascend_kv.control.endpoint import Caller
from ascend_kv.errors import DeadlineError, KVError
from ascend_kv.leases.client import ActiveClaim, LeaseClient
from ascend_kv.leases.ticket import Ticket
from ascend_kv.sharding import tables
from ascend_kv.sharding.spec import EngineSpec
from ascend_kv.vllm_support.weight_version import Version, mismatch

log = logging.getLogger(__name__)

_CLAIMS_PER_PEER = 128


class _Claimed(NamedTuple):
    hold: ActiveClaim
    contents: Contents


@dataclass(slots=True)
class _Expected:
    claim: "Future[_Claimed]"
    cached: int = 0  # tokens that D had when vLLM last asked


@dataclass(slots=True)
class _Loading:
    request: Any
    hold: ActiveClaim
    reports: list[Report] = field(default_factory=list)


class Consumer:
    def __init__(
        self, settings: Settings, engine: EngineSpec, stats: StatsBuffer, *, expects_tickets: bool
    ) -> None:
        self._secret = settings.secret_bytes
        self._engine = engine
        self._stats = stats
        self._expects_tickets = expects_tickets
        self._unused: dict[str, Ticket] = {}  # discarded when their request ends
        self._expected: dict[str, _Expected] = {}
        self._loading: dict[str, _Loading] = {}
        self._orders: list[Load] = []
        self._caller = Caller(settings)
        self._claims = LeaseClient(self._caller)
        # Even starting a call may wait for a name server, which the scheduler's thread must not.
        self._lanes = KeyedExecutor("ascend_kv-claim", _CLAIMS_PER_PEER)

    def admit(self, request: Any) -> None:
        """Claims at once, so that the lease is renewed for as long as the request is queued."""
        given = params.params_of(request)
        if not (given.get("do_remote_prefill") and "boot" in given):
            if given.get("do_remote_prefill") or self._expects_tickets:
                self._stats.note("misses", "absent")
            return
        try:
            handover = Handover.parse(given, self._secret)
            self._unused[request.request_id] = handover.ticket
            if not request.abort_immediately:  # how vLLM passes on the ticket of a request that it rejected
                claim = self._lanes.submit(handover.ticket.address, partial(self._claim, request, handover))
                self._expected[request.request_id] = _Expected(claim)
        except KVError as error:
            self._miss(request.request_id, error)

    def loadable(self, request_id: str, cached: int, wanted: int, weight_version: Version) -> int | None:
        """How many tokens after the `cached` ones, up to `wanted`. None until the claim is answered."""
        expected = self._expected.get(request_id)
        if expected is None:
            return 0
        if wanted > cached:
            if not expected.claim.done():
                return None
            if error := expected.claim.exception() or mismatch(
                expected.claim.result().contents.weight_version, weight_version
            ):
                self._forgo(request_id)
                self._miss(request_id, error)
                return 0
            offered = expected.claim.result().contents.num_tokens
            if offered > cached and (offered <= wanted or self._engine.can_drop_last_token):
                expected.cached = cached
                return min(offered, wanted) - cached
        return 0  # the lease is kept until blocks are allocated, since what is cached may change till then

    def allocated(self, request: Any, blocks: Sequence[Sequence[Any]], count: int) -> None:
        if not count:  # nothing is missing, another connector was chosen, or this is vLLM's second call
            self._forgo(request.request_id)
            return
        expected = self._expected.pop(request.request_id)
        hold, contents = expected.claim.result()
        # A block with a hash is in the prefix cache, where other requests read it.
        writable = [[tables.NULL_BLOCK if b.block_hash else b.block_id for b in group] for group in blocks]
        groups = tables.covering(expected.cached + count, self._engine.groups, writable)
        del self._unused[request.request_id]
        self._loading[request.request_id] = _Loading(request, hold)
        self._orders.append(Load(request.request_id, hold.leased, groups, contents.weight_version))

    def take_orders(self) -> list[Load]:
        orders, self._orders = self._orders, []
        return orders

    def hear(self, reports: Iterable[Report], finished: Iterable[str]) -> list[Any]:
        """`finished` are the loads that every worker has ended. Returns live requests whose load failed."""
        for report in reports:
            if loading := self._loading.get(report.request_id):
                loading.reports.append(report)
        failed = []
        for request_id in finished:
            if loading := self._loading.pop(request_id, None):
                self._claims.release(loading.hold)
                if not self._account(loading.reports) and not loading.request.is_finished():
                    failed.append(loading.request)
        return failed

    def finish(self, request: Any) -> None:
        """However the request ended, P is told. That also cuts a running load short."""
        request_id = request.request_id
        self._forgo(request_id)
        if loading := self._loading.get(request_id):
            self._claims.release(loading.hold)
            # vLLM ends a request whose load failed before we hear why. An abort is no failure.
            if request.status.name != "FINISHED_ERROR":
                del self._loading[request_id]
        if ticket := self._unused.pop(request_id, None):
            with suppress(KVError):
                self._lanes.submit(ticket.address, partial(self._claims.discard, ticket))

    def close(self) -> None:
        self._caller.close()
        self._lanes.close()

    def _claim(self, request: Any, handover: Handover) -> _Claimed:
        ticket, contents = handover
        _, index = params.place_in_batch(request.request_id)
        if index and contents.batch:
            question = FindPrompt(contents.batch, index)
            found, contents = self._caller.call(ticket.address, question, Handover).result()
            ticket = replace(found, host=ticket.host, port=ticket.port)
        binding = params.prompt_digest(request, contents)
        while True:
            try:
                return _Claimed(self._claims.claim(ticket, binding).result(), contents)
            except DeadlineError:
                # P's workers hear of a lease only between steps. Its first term bounds this loop.
                self._claims.confirm(ticket).result()

    def _forgo(self, request_id: str) -> None:
        if expected := self._expected.pop(request_id, None):
            expected.claim.add_done_callback(lambda c: c.exception() or self._claims.release(c.result().hold))

    def _miss(self, request_id: str, error: BaseException) -> None:
        self._stats.note("misses", cause_of(error))
        log.warning("the KV of request %r cannot be claimed: %s", request_id, error)

    def _account(self, reports: list[Report]) -> bool:
        """A load is good only if every worker said so."""
        causes = [report.failure for report in reports if report.failure]
        if causes or len(reports) != self._engine.workers:
            self._stats.note("failures", causes[0] if causes else "internal")
            return False
        self._stats.note("bytes", sum(report.size for report in reports))
        self._stats.note("queue", max(report.queue_s for report in reports))
        self._stats.note("link", max(report.link_s for report in reports))
        self._stats.note("copy", max(report.copy_s for report in reports))
        return True
