"""D's or a borrower's scheduler: claims each lease, starts the loads, and releases the leases."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.connector import borrower, media, params
from ascend_kv.connector.metadata import LoadReport, LoadTask, cause_of
from ascend_kv.connector.params import FindPrompt, PromptInfo, TransferParams
from ascend_kv.connector.prefixes import STEP, Prefixes
from ascend_kv.connector.provenance import Provenance, ProvenanceTracker
from ascend_kv.connector.stats import StatsBuffer
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Caller
from ascend_kv.discovery import lenders
from ascend_kv.errors import DeadlineError, KVError, LeaseError, TicketError
from ascend_kv.leases.client import ActiveClaim, LeaseClient
from ascend_kv.leases.ticket import Ticket
from ascend_kv.sharding import tables
from ascend_kv.sharding.spec import EngineSpec
from ascend_kv.vllm_support.weight_version import mismatch

log = logging.getLogger(__name__)

_CLAIMS_PER_PEER = 128
_WATCHED_AFTER_S = 0.5  # most requests have been loaded by then, and cost P no further message


class _Claimed(NamedTuple):
    """A claim that succeeded, and what its lease holds."""

    held: ActiveClaim
    prompt: PromptInfo
    provenance: Provenance | None  # None from a P of version 0.1.0
    groups: Sequence[int] = ()  # those that it fills, unless it fills all
    chain: Sequence[bytes] = ()  # the digests of a loan's prefixes, if our prefix cache will keep them


@dataclass(slots=True)
class _Waiting:
    """A request that has a ticket and no blocks yet."""

    claim: "Future[_Claimed]"
    min_borrow: int = 0  # if the lease is a loan, the fewest tokens that are worth a load
    cached: int = 0  # tokens that D had when vLLM last asked
    is_offered: bool = False  # vLLM was then told of a hit
    follows: list[str] | None = None  # the requests that were already borrowing its prefix
    has_ended: bool = False  # P has ended the lease

    @property
    def is_claimed(self) -> bool:
        return self.claim.done() and not (self.has_ended or self.claim.exception())


@dataclass(slots=True)
class _Loading:
    """A request whose workers are loading."""

    request: Any
    held: ActiveClaim
    borrowed: int  # tokens
    chain: Sequence[bytes]  # see `_Claimed`
    reports: list[LoadReport] = field(default_factory=list)


class Consumer:
    """Holds each request's claim from its arrival until its load has ended."""

    def __init__(
        self,
        settings: Settings,
        engine: EngineSpec,
        provenance: ProvenanceTracker,
        stats: StatsBuffer,
        *,
        expects_tickets: bool,
    ) -> None:
        self._secret = settings.secret_bytes
        self._engine = engine
        self._provenance = provenance
        self._stats = stats
        self._expects_tickets = expects_tickets
        self._unused: dict[str, Ticket] = {}  # discarded when their request ends
        self._waiting: dict[str, _Waiting] = {}
        self._loading: dict[str, _Loading] = {}
        self._given_up: set[str] = set()
        self._groups: dict[str, Sequence[int]] = {}  # see `_Claimed`; vLLM also asks once a load has ended
        self._has_warned = False
        self._tasks: list[LoadTask] = []
        self._caller = Caller(settings)
        self._lease_client = LeaseClient(self._caller)
        # A claim may take several calls, for which the scheduler's thread must not wait.
        self._executor = KeyedExecutor("ascend_kv-claim", _CLAIMS_PER_PEER)

    @property
    def has_claims(self) -> bool:
        """Whether a queued request is keeping some lease alive."""
        return bool(self._claimed_tickets())

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    def will_load(self, request_id: str) -> bool:
        """Whether the request is queued with a ticket that has not proved useless, or a loan of use."""
        waiting = self._waiting.get(request_id)
        return bool(waiting and (waiting.is_offered or not waiting.min_borrow))

    def loaded_groups(self, request_id: str) -> Sequence[int]:
        """The groups that the request's load fills."""
        every = [index for index, group in enumerate(self._engine.groups) if group.kind != "nothing"]
        return self._groups.get(request_id) or every

    def has_given_up(self, request_id: str) -> bool:
        return request_id in self._given_up

    def on_new_request(self, request: Any) -> None:
        """Claims the request's ticket at once, so that the lease is renewed while it is queued."""
        given = params.params_of(request)
        if not (given.get("do_remote_prefill") and "boot" in given):
            if given.get("do_remote_prefill") or (
                self._expects_tickets and not params.skips_prefill(request)
            ):
                self._stats.note("misses", "absent")
            return
        try:
            transfer = TransferParams.parse(given, self._secret)
            self._unused[request.request_id] = transfer.ticket
            if not request.abort_immediately:  # how vLLM passes on the ticket of a request that it rejected
                self._start_claim(request, transfer.ticket.address, partial(self._claim, request, transfer))
        except KVError as error:
            self._miss(request.request_id, error)

    def borrow(self, request: Any, terms: borrower.Terms) -> None:
        """Asks the lenders that the request names. If that fails, the request is simply computed."""
        # The last token must be run in any case.
        prefixes = Prefixes.of(request, (request.prompt_token_ids or [])[:-1], self._provenance)
        version = self._provenance.weights.version.name

        def claim(others: list[Address]) -> _Claimed:
            held, loan = borrower.borrow(self._caller, self._lease_client, others, prefixes, terms)
            prompt = PromptInfo(loan.tokens, weight_version=version)
            groups = terms.rules.cacheable_groups if loan.is_cacheable_only else ()
            chain = prefixes.chain[: loan.tokens // STEP + 1] if terms.rules.has_prefix_cache else ()
            return _Claimed(held, prompt, self._provenance_of(held), groups, chain)

        try:
            named = lenders.addresses_in(params.params_of(request)[lenders.KEY], self._secret)
            others = [lender for lender in named if lender != terms.own]
            if others and len(prefixes) >= terms.at_least and not request.abort_immediately:
                self._start_claim(request, others[0], partial(claim, others), terms.at_least)
        except KVError as error:
            self._lose_borrow(request.request_id, error)

    def loadable(self, request: Any, cached: int, wanted: int) -> int | None:
        """How many tokens after the `cached` ones can be loaded, up to `wanted`. None until P answers."""
        waiting = self._waiting.get(request.request_id)
        if waiting is None:
            return 0
        waiting.is_offered = False
        fewest = max(waiting.min_borrow, 1)
        if wanted - cached >= fewest:
            if not waiting.claim.done():
                return None
            if error := waiting.claim.exception() or self._why_unusable(waiting, request):
                self._release_unloaded(request.request_id)
                (self._lose_borrow if waiting.min_borrow else self._miss)(request.request_id, error)
                return 0
            claimed = waiting.claim.result()
            offered = claimed.prompt.num_tokens
            if offered - cached >= fewest and (offered <= wanted or self._engine.can_drop_last_token):
                if self._is_being_borrowed(waiting, claimed.chain, cached + fewest):
                    return None
                waiting.cached, waiting.is_offered = cached, True
                self._groups[request.request_id] = claimed.groups
                return min(offered, wanted) - cached
        return 0  # the lease is kept until blocks are allocated, since what is cached may change till then

    def allocated(self, request: Any, blocks: Sequence[Sequence[Any]], count: int) -> None:
        """Starts the load of `count` tokens into the blocks that vLLM has allocated."""
        if not count:  # nothing is missing, another connector was chosen, or this is vLLM's second call
            self._release_unloaded(request.request_id)
            return
        waiting = self._waiting.pop(request.request_id)
        claimed = waiting.claim.result()
        held = claimed.held
        # A block with a hash is in the prefix cache, where other requests read it.
        writable = [[tables.NULL_BLOCK if b.block_hash else b.block_id for b in group] for group in blocks]
        loaded = self.loaded_groups(request.request_id)
        writable = [table if index in loaded else [] for index, table in enumerate(writable)]
        groups = tables.covering(waiting.cached + count, self._engine.groups, writable)
        is_borrow = bool(waiting.min_borrow)
        self._unused.pop(request.request_id, None)
        self._loading[request.request_id] = _Loading(request, held, count if is_borrow else 0, claimed.chain)
        self._tasks.append(
            LoadTask(request.request_id, held.leased, groups, self._provenance.weights.version, is_borrow)
        )

    def give_up_claims(self) -> None:
        """Releases the leases of all queued requests, which this engine must then compute."""
        for request_id in self._claimed_tickets():
            self._release_unloaded(request_id)
            self._given_up.add(request_id)
            self._stats.note("misses", "deadlock")
            log.warning(
                "request %r is computed here, since our own leases leave no room to load it", request_id
            )

    def take_tasks(self) -> list[LoadTask]:
        tasks, self._tasks = self._tasks, []
        return tasks

    def on_reports(self, reports: Iterable[LoadReport], finished: Iterable[str]) -> list[tuple[Any, bool]]:
        """Takes the workers' reports, and the loads that all have ended.

        Returns each request whose load failed, with whether that was a borrow.
        """
        for report in reports:
            if loading := self._loading.get(report.request_id):
                loading.reports.append(report)
        failed = []
        for request_id in finished:
            if loading := self._loading.pop(request_id, None):
                self._lease_client.release(*loading.held.hold)
                if not self._record_load(request_id, loading) and not loading.request.is_finished():
                    failed.append((loading.request, bool(loading.borrowed)))
        return failed

    def finish(self, request: Any) -> None:
        """Releases the request's lease, however it ended. That also cuts a running load short."""
        request_id = request.request_id
        self._release_unloaded(request_id)
        self._given_up.discard(request_id)
        self._groups.pop(request_id, None)
        if loading := self._loading.get(request_id):
            self._lease_client.release(*loading.held.hold)
            # vLLM ends a request whose load failed before we hear why. An abort is no failure.
            if request.status.name != "FINISHED_ERROR":
                del self._loading[request_id]
        if ticket := self._unused.pop(request_id, None):
            self._lease_client.discard(ticket)

    def close(self) -> None:
        self._caller.close()
        self._executor.close()

    def _is_being_borrowed(self, waiting: _Waiting, chain: Sequence[bytes], tokens: int) -> bool:
        """Whether other requests are bringing that many tokens into the prefix cache, as one of `n` does.

        A request waits only for those that it first found, since the cache may not keep what they bring.
        """
        at = min(-(-tokens // STEP), len(chain) - 1)
        if at <= 0:
            return False
        if waiting.follows is None:
            loading = self._loading.items()
            waiting.follows = [name for name, each in loading if chain[at] in each.chain[at : at + 1]] or None
        return any(name in self._loading for name in waiting.follows or ())

    def _claimed_tickets(self) -> list[str]:
        """The queued requests whose leases hold blocks, as loans do not."""
        return [name for name, each in self._waiting.items() if each.is_claimed and not each.min_borrow]

    def _start_claim(
        self, request: Any, peer: Address, claim: Callable[[], _Claimed], min_borrow: int = 0
    ) -> None:
        waiting = self._waiting[request.request_id] = _Waiting(self._executor.submit(peer, claim), min_borrow)
        self._caller.loop.after(_WATCHED_AFTER_S, partial(self._watch, request.request_id, waiting))

    def _provenance_of(self, held: ActiveClaim) -> Provenance:
        try:
            return wire.decode(held.provenance, Provenance)
        except KVError:
            self._lease_client.abandon(*held.hold)
            raise

    def _claim(self, request: Any, transfer: TransferParams) -> _Claimed:
        ticket, prompt = transfer
        _, index = params.place_in_batch(request.request_id)
        if index and prompt.batch:
            question = FindPrompt(prompt.batch, index)
            found, prompt = self._caller.call(ticket.address, question, TransferParams).result()
            ticket = replace(found, host=ticket.host, port=ticket.port)
        held = self._await_claim(ticket, params.prompt_digest(request, prompt))
        claimed = _Claimed(held, prompt, self._provenance_of(held) if held.provenance else None)
        try:
            # A router may send D the tokens alone.
            if request.mm_features and not self._has_same_media(claimed, request.mm_features):
                raise TicketError("the ticket is for other images or media")
        except Exception:
            self._lease_client.abandon(*held.hold)
            raise
        return claimed

    def _await_claim(self, ticket: Ticket, digest: bytes) -> ActiveClaim:
        while True:
            try:
                return self._lease_client.claim(ticket, digest).result()
            except DeadlineError:
                # P's workers hear of a lease only between steps. Its first term bounds this loop.
                self._lease_client.confirm(ticket).result()

    def _has_same_media(self, claimed: _Claimed, features: Sequence[Any]) -> bool:
        hasher, ticket = self._provenance.media, claimed.held.leased.ticket
        if not claimed.provenance:
            return claimed.prompt.media == media.label(features)
        if claimed.provenance.media and claimed.provenance.media == hasher.quick(features):
            return True
        theirs = self._caller.call(ticket.address, media.HashMedia(ticket.id), bytes)
        return bool(hasher.content(features) == theirs.result())

    def _watch(self, request_id: str, waiting: _Waiting) -> None:
        """Listens for the end of a queued request's lease. That is then a miss, and not a failed load."""

        def is_queued() -> bool:
            return self._waiting.get(request_id) is waiting

        def watch(claim: "Future[_Claimed]") -> None:
            if not claim.exception():
                on_end = partial(setattr, waiting, "has_ended", True)
                self._lease_client.await_end(claim.result().held.leased.ticket, on_end, is_queued)

        waiting.claim.add_done_callback(watch)

    def _why_unusable(self, waiting: _Waiting, request: Any) -> KVError | None:
        held, prompt, provenance, *_ = waiting.claim.result()
        if waiting.has_ended:
            return LeaseError("P ended the lease while the request was queued here")
        if error := mismatch(prompt.weight_version, self._provenance.weights.version.name):
            return error
        if provenance:
            return self._provenance.mismatch(provenance, request)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "the P at %s has no fingerprint, so its weights go unchecked", held.leased.ticket.address
            )
        return None

    def _release_unloaded(self, request_id: str) -> None:
        """Releases a claim under which nothing will be loaded."""
        if waiting := self._waiting.pop(request_id, None):
            waiting.claim.add_done_callback(
                lambda c: c.exception() or self._lease_client.release(*c.result().held.hold)
            )

    def _miss(self, request_id: str, error: BaseException) -> None:
        self._stats.note("misses", cause_of(error))
        log.warning("the KV of request %r cannot be claimed: %s", request_id, error)

    def _lose_borrow(self, request_id: str, error: BaseException) -> None:
        self._stats.note(
            "borrows_lost", "absent" if isinstance(error, borrower.NoMatchError) else cause_of(error)
        )
        log.info("request %r borrows nothing: %s", request_id, error)

    def _record_load(self, request_id: str, loading: _Loading) -> bool:
        """Logs a load and notes its statistics. Returns whether every worker reported success."""
        reports = loading.reports
        causes = [report.failure for report in reports if report.failure]
        if causes or len(reports) != self._engine.workers:
            cause = causes[0] if causes else "internal"
            self._stats.note("borrows_lost" if loading.borrowed else "failures", cause)
            log.info("load request=%r outcome=failed cause=%s", request_id, cause)
            return False
        if loading.borrowed:
            self._stats.note("borrowed", loading.borrowed)
        size = sum(report.size for report in reports)
        queue_s = max(report.queue_s for report in reports)
        link_s = max(report.link_s for report in reports)
        copy_s = max(report.copy_s for report in reports)
        self._stats.note("bytes", size)
        self._stats.note("queue", queue_s)
        self._stats.note("link", link_s)
        self._stats.note("copy", copy_s)
        log.info(
            "load request=%r outcome=done bytes=%d queue_ms=%.1f link_ms=%.1f copy_ms=%.1f",
            request_id,
            size,
            *(1000 * seconds for seconds in (queue_s, link_s, copy_s)),
        )
        return True
