"""D's scheduler: claims each ticket as it arrives, starts the loads, and releases P's leases."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.connector import params
from ascend_kv.connector.metadata import LoadReport, LoadTask, cause_of
from ascend_kv.connector.params import FindPrompt, PromptInfo, TransferParams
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
    """A claim that succeeded, and what its lease holds."""

    held: ActiveClaim
    prompt: PromptInfo


@dataclass(slots=True)
class _Waiting:
    """A request that has a ticket and no blocks yet."""

    claim: "Future[_Claimed]"
    cached: int = 0  # tokens that D had when vLLM last asked


@dataclass(slots=True)
class _Loading:
    """A request whose workers are loading."""

    request: Any
    held: ActiveClaim
    reports: list[LoadReport] = field(default_factory=list)


class Consumer:
    """Holds each request's claim from its arrival until its load has ended."""

    def __init__(
        self, settings: Settings, engine: EngineSpec, stats: StatsBuffer, *, expects_tickets: bool
    ) -> None:
        self._secret = settings.secret_bytes
        self._engine = engine
        self._stats = stats
        self._expects_tickets = expects_tickets
        self._unused: dict[str, Ticket] = {}  # discarded when their request ends
        self._waiting: dict[str, _Waiting] = {}
        self._loading: dict[str, _Loading] = {}
        self._tasks: list[LoadTask] = []
        self._caller = Caller(settings)
        self._lease_client = LeaseClient(self._caller)
        # A claim may take several calls, for which the scheduler's thread must not wait.
        self._executor = KeyedExecutor("ascend_kv-claim", _CLAIMS_PER_PEER)

    def on_new_request(self, request: Any) -> None:
        """Claims the request's ticket at once, so that the lease is renewed while it is queued."""
        given = params.params_of(request)
        if not (given.get("do_remote_prefill") and "boot" in given):
            if given.get("do_remote_prefill") or self._expects_tickets:
                self._stats.note("misses", "absent")
            return
        try:
            transfer = TransferParams.parse(given, self._secret)
            self._unused[request.request_id] = transfer.ticket
            if not request.abort_immediately:  # how vLLM passes on the ticket of a request that it rejected
                claim = self._executor.submit(
                    transfer.ticket.address, partial(self._claim, request, transfer)
                )
                self._waiting[request.request_id] = _Waiting(claim)
        except KVError as error:
            self._miss(request.request_id, error)

    def loadable(self, request_id: str, cached: int, wanted: int, weight_version: Version) -> int | None:
        """How many tokens after the `cached` ones can be loaded, up to `wanted`. None until P answers."""
        waiting = self._waiting.get(request_id)
        if waiting is None:
            return 0
        if wanted > cached:
            if not waiting.claim.done():
                return None
            if error := waiting.claim.exception() or mismatch(
                waiting.claim.result().prompt.weight_version, weight_version
            ):
                self._release_unloaded(request_id)
                self._miss(request_id, error)
                return 0
            offered = waiting.claim.result().prompt.num_tokens
            if offered > cached and (offered <= wanted or self._engine.can_drop_last_token):
                waiting.cached = cached
                return min(offered, wanted) - cached
        return 0  # the lease is kept until blocks are allocated, since what is cached may change till then

    def allocated(self, request: Any, blocks: Sequence[Sequence[Any]], count: int) -> None:
        """Starts the load of `count` tokens into the blocks that vLLM has allocated."""
        if not count:  # nothing is missing, another connector was chosen, or this is vLLM's second call
            self._release_unloaded(request.request_id)
            return
        waiting = self._waiting.pop(request.request_id)
        held, prompt = waiting.claim.result()
        # A block with a hash is in the prefix cache, where other requests read it.
        writable = [[tables.NULL_BLOCK if b.block_hash else b.block_id for b in group] for group in blocks]
        groups = tables.covering(waiting.cached + count, self._engine.groups, writable)
        del self._unused[request.request_id]
        self._loading[request.request_id] = _Loading(request, held)
        self._tasks.append(LoadTask(request.request_id, held.leased, groups, prompt.weight_version))

    def take_tasks(self) -> list[LoadTask]:
        tasks, self._tasks = self._tasks, []
        return tasks

    def on_reports(self, reports: Iterable[LoadReport], finished: Iterable[str]) -> list[Any]:
        """Takes the workers' reports, and the loads that all have ended. Returns the failed requests."""
        for report in reports:
            if loading := self._loading.get(report.request_id):
                loading.reports.append(report)
        failed = []
        for request_id in finished:
            if loading := self._loading.pop(request_id, None):
                self._lease_client.release(loading.held)
                if not self._record_load(loading.reports) and not loading.request.is_finished():
                    failed.append(loading.request)
        return failed

    def finish(self, request: Any) -> None:
        """Releases the request's lease, however it ended. That also cuts a running load short."""
        request_id = request.request_id
        self._release_unloaded(request_id)
        if loading := self._loading.get(request_id):
            self._lease_client.release(loading.held)
            # vLLM ends a request whose load failed before we hear why. An abort is no failure.
            if request.status.name != "FINISHED_ERROR":
                del self._loading[request_id]
        if ticket := self._unused.pop(request_id, None):
            self._lease_client.discard(ticket)

    def close(self) -> None:
        self._caller.close()
        self._executor.close()

    def _claim(self, request: Any, transfer: TransferParams) -> _Claimed:
        ticket, prompt = transfer
        _, index = params.place_in_batch(request.request_id)
        if index and prompt.batch:
            question = FindPrompt(prompt.batch, index)
            found, prompt = self._caller.call(ticket.address, question, TransferParams).result()
            ticket = replace(found, host=ticket.host, port=ticket.port)
        digest = params.prompt_digest(request, prompt)
        while True:
            try:
                return _Claimed(self._lease_client.claim(ticket, digest).result(), prompt)
            except DeadlineError:
                # P's workers hear of a lease only between steps. Its first term bounds this loop.
                self._lease_client.confirm(ticket).result()

    def _release_unloaded(self, request_id: str) -> None:
        """Releases a claim under which nothing will be loaded."""
        if waiting := self._waiting.pop(request_id, None):
            waiting.claim.add_done_callback(
                lambda c: c.exception() or self._lease_client.release(c.result().held)
            )

    def _miss(self, request_id: str, error: BaseException) -> None:
        self._stats.note("misses", cause_of(error))
        log.warning("the KV of request %r cannot be claimed: %s", request_id, error)

    def _record_load(self, reports: list[LoadReport]) -> bool:
        """Notes a load's statistics. Returns whether every worker reported success."""
        causes = [report.failure for report in reports if report.failure]
        if causes or len(reports) != self._engine.workers:
            self._stats.note("failures", causes[0] if causes else "internal")
            return False
        self._stats.note("bytes", sum(report.size for report in reports))
        self._stats.note("queue", max(report.queue_s for report in reports))
        self._stats.note("link", max(report.link_s for report in reports))
        self._stats.note("copy", max(report.copy_s for report in reports))
        return True
