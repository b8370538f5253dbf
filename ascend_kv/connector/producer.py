"""P's scheduler: leases the blocks of each finished prefill."""

import hmac
import logging
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.connector import media, params
from ascend_kv.connector.metadata import ServeTask
from ascend_kv.connector.params import FindPrompt, PromptInfo, TransferParams
from ascend_kv.connector.provenance import ProvenanceTracker
from ascend_kv.connector.stats import StatsBuffer
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.discovery.registration import ListStores, Withdraw
from ascend_kv.errors import KVError, LeaseError
from ascend_kv.leases.server import Lease, LeaseServer
from ascend_kv.leases.table import Ending
from ascend_kv.leases.ticket import Ticket
from ascend_kv.sharding import tables
from ascend_kv.sharding.spec import EngineSpec
from ascend_kv.vllm_support.connector_config import ConnectorSettings

log = logging.getLogger(__name__)


_Key = str | tuple[str | None, int]
"""A lease is found by its request's parent id, and by its place in a batch."""


class _Offered(NamedTuple):
    """A live lease, with what D was told about it."""

    transfer: TransferParams
    digest: bytes
    lease: Lease
    request: Any


class Producer:
    """Leases the blocks of finished prefills, and makes their tickets."""

    def __init__(
        self,
        settings: ConnectorSettings,
        engine: EngineSpec,
        provenance: ProvenanceTracker,
        stats: StatsBuffer,
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._provenance = provenance
        self._stats = stats
        self._tasks: list[ServeTask] = []
        self._batch_key = secrets.token_bytes(16)
        self._lock = threading.Lock()
        self._live: dict[_Key, _Offered] = {}
        self._leases: dict[str, _Offered] = {}  # by transfer id, since request ids can repeat
        self._unfinished: dict[Any, str] = {}  # the prefills for a D, each with its completion
        self._hashing = KeyedExecutor("ascend_kv-media", width=2)
        self.leases_ended = 0
        self.stores: Sequence[bytes] = ()  # the workers' metadata, once vLLM has passed it on
        self._endpoint = Endpoint(settings)
        self._lease_server = LeaseServer(self._endpoint, stores=engine.workers)
        self._endpoint.server.handle(FindPrompt, self._find)
        self._endpoint.server.handle(ListStores, lambda _: self.stores)
        self._endpoint.server.handle(Withdraw, self._withdraw)
        self._endpoint.server.handle(media.HashMedia, self._hash_media)
        self.address = self._endpoint.address
        log.info("leasing KV at %s", self.address)

    @property
    def has_leases(self) -> bool:
        return bool(self._leases)

    def on_new_request(self, request: Any) -> None:
        if params.is_for_remote_decode(request):
            self._unfinished[request] = params.completion_of(request.request_id)

    def cut_prompt(self, request: Any) -> bool:
        """Drops the prompt's last token, if D could not undo it. Returns whether it did.

        D must run that token itself to sample, and recurrent state or a sliding window cannot be stepped
        back.
        """
        kept = request.num_prompt_tokens - 1
        if (
            self._engine.can_drop_last_token
            or not params.is_for_remote_decode(request)
            or not _can_cut(request, kept)
        ):
            return False
        if request.prompt_token_ids is not None:
            request.prompt_token_ids = request.prompt_token_ids[:kept]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:kept]
        request.num_prompt_tokens = kept
        request.max_tokens = 1  # a second token would move the state on
        return True

    def finish(self, request: Any, block_ids: Sequence[Sequence[int]]) -> tuple[bool, TransferParams | None]:
        """Leases a finished prefill's blocks. Returns whether vLLM must keep them, and what to tell D."""
        self._unfinished.pop(request, None)
        if not (params.is_for_remote_decode(request) and params.ran_to_its_end(request)):
            return False, None
        count = min(request.num_computed_tokens, request.num_prompt_tokens)
        if not count or (count != request.num_computed_tokens and not self._engine.can_drop_last_token):
            return False, None
        completion, index = params.place_in_batch(request.request_id)
        batch = hmac.digest(self._batch_key, completion.encode(), "sha256")[:16].hex() if completion else None
        prompt = PromptInfo(
            count, media.label(request.mm_features), batch, self._provenance.weights.version.name
        )
        digest = params.prompt_digest(request, prompt)
        parent = params.parent_id(request.request_id)
        # The samples of one request share a lease, because only one of their tickets is returned.
        sibling = self._live.get(parent)
        if parent != request.request_id and sibling and sibling.digest == digest:
            return False, sibling.transfer

        keys: list[_Key] = [parent, (batch, index)] if index else [parent]
        groups = tables.covering(count, self._engine.groups, block_ids)
        with self._lock:
            try:
                lease = self._lease_server.offer(
                    groups,
                    first_term_s=self._settings.first_lease_s,
                    digest=digest,
                    provenance=wire.encode(self._provenance.of(request)),
                    on_end=partial(self._ended, request.request_id, keys),
                )
            except KVError as error:
                log.warning("cannot offer the KV of request %r: %s", request.request_id, error)
                return False, None
            transfer = TransferParams(Ticket.parse(lease.ticket, self._settings.secret_bytes), prompt)
            offered = self._leases[transfer.ticket.id] = _Offered(transfer, digest, lease, request)
            self._live.update(dict.fromkeys(keys, offered))
            self._stats.note("leases", len(self._lease_server))
        self._tasks.append(ServeTask(request.request_id, transfer.ticket, groups))
        return True, transfer

    def end_leases(self) -> None:
        for offered in self._offered():
            offered.lease.revoke()

    def end_an_unreachable_lease(self) -> None:
        """Ends the newest lease, if every lease's ticket is held back by a prompt that is still queued.

        vLLM answers for a list of prompts, or for several samples, only when all have finished.
        """
        unfinished = set(self._unfinished.values())
        leases = self._offered() if unfinished else []
        if leases and all(params.completion_of(each.request.request_id) in unfinished for each in leases):
            request_id = leases[-1].request.request_id
            log.warning(
                "the KV of request %r is dropped: its completion is larger than the cache", request_id
            )
            leases[-1].lease.revoke()

    def take_tasks(self) -> list[ServeTask]:
        tasks, self._tasks = self._tasks, []
        return tasks

    def close(self) -> None:
        self._lease_server.close()
        self._endpoint.close()
        self._hashing.close()

    def _offered(self) -> list[_Offered]:
        with self._lock:
            return list(self._leases.values())

    def _hash_media(self, request: media.HashMedia) -> "Future[bytes]":
        if not (offered := self._leases.get(request.id)):
            raise LeaseError("the lease has ended")
        return self._hashing.submit(
            None, partial(self._provenance.media.content, offered.request.mm_features)
        )

    def _find(self, request: FindPrompt) -> TransferParams:
        if offered := self._live.get((request.batch, request.index)):
            return offered.transfer
        raise LeaseError(f"prompt {request.index} of the ticket's list has no lease")

    def _withdraw(self, message: Withdraw) -> None:
        with self._lock:
            named = [
                each for key, each in self._live.items() if isinstance(key, str) and message.request in key
            ]
        for offered in named:
            if self._lease_server.is_unheld(offered.transfer.ticket.id):  # claims run on this thread too
                offered.lease.revoke()

    def _ended(self, request_id: str, keys: Sequence[_Key], transfer_id: str, ending: Ending) -> None:
        with self._lock:
            del self._leases[transfer_id]
            self.leases_ended += 1
            for key in keys:
                if key in self._live and self._live[key].transfer.ticket.id == transfer_id:
                    del self._live[key]
            self._stats.note("leases", len(self._lease_server))
        if ending == "expired":
            self._stats.note("expired", 1)
            log.warning("the lease of request %r expired: it was never claimed, or its D died", request_id)


def _can_cut(request: Any, kept: int) -> bool:
    """Whether the prompt can end after `kept` tokens. An image cannot lose a placeholder."""
    places = [item.mm_position for item in request.mm_features]
    return kept > 0 and all(place.offset + place.length <= kept for place in places)
