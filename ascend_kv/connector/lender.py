"""Any engine's scheduler: lends what finished requests have left in its cache."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.connector import params
from ascend_kv.connector.loans import Borrow, Loans, Serve
from ascend_kv.connector.metadata import addresses_of
from ascend_kv.connector.prefix_index import Entry, PrefixIndex, Tables
from ascend_kv.connector.prefixes import STEP, Prefixes
from ascend_kv.connector.provenance import ProvenanceTracker
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.discovery import lenders
from ascend_kv.leases.server import LeaseServer
from ascend_kv.sharding import tables
from ascend_kv.sharding.spec import EngineSpec, SharingRules
from ascend_kv.vllm_support.block_pool import BlockWatcher

log = logging.getLogger(__name__)


class _Prefix(NamedTuple):
    """What a finished request can lend, as in `Entry`."""

    tokens: int
    matched: int
    block_ids: Tables


class Lender:
    """Indexes each finished request's blocks, and answers borrowers on its control thread."""

    def __init__(
        self, settings: Settings, engine: EngineSpec, provenance: ProvenanceTracker, rules: SharingRules
    ) -> None:
        self._engine = engine
        self._provenance = provenance
        self._rules = rules
        # In whole digests, so that an entry's key covers all that its blocks depend on.
        self._lookahead = -(-rules.lookahead // STEP) * STEP
        sizes = (group.block_size for group in engine.groups if group.kind not in ("nothing", "circular"))
        self._stride = math.lcm(STEP, *sizes)
        self._current: WeakSet[Any] = WeakSet()  # the requests that began under today's weights
        self._workers: list[Address] = []
        self._watcher: BlockWatcher | None = None
        self._batch, self._has_new_entries = 0, False
        self._endpoint = Endpoint(settings.model_copy(update={"port": 0}))  # kv_port is the producer's
        self._lease_server = LeaseServer(self._endpoint, stores=engine.workers)
        index = PrefixIndex(self._stride if engine.can_drop_last_token else None)
        self._loans = Loans(index, self._lease_server, settings.secret_bytes, self._tell_workers)
        self._endpoint.server.handle(Borrow, self._loans.lend)
        self.address = self._endpoint.address
        self.name = lenders.name_of(self.address, settings.secret_bytes)
        log.info("lending prefixes at %s", self.address)

    def bind(self, kv_cache_manager: Any) -> None:
        self._watcher = BlockWatcher(kv_cache_manager, self._loans.__contains__, self._loans.on_reuse)

    def set_workers(self, stores: Sequence[bytes]) -> None:
        self._workers = addresses_of(stores)

    def allocated(self, request: Any) -> None:
        # vLLM winds a streamed input's count back, past a step that has already moved its state on.
        if request.resumable or _lacks_its_media(request):
            return
        if not request.num_computed_tokens:  # otherwise a load has just ended
            self._current.add(request)

    def finish(self, request: Any, block_ids: Tables) -> None:
        """Indexes a request's blocks, just before vLLM frees them."""
        if not (self._watcher and request in self._current and _has_whole_kv(request)):
            return
        prefixes = Prefixes.of(request, list(request.all_token_ids), self._provenance)
        written = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        longest = min(written, len(prefixes) - self._lookahead) // self._stride * self._stride
        if self._engine.can_drop_last_token:
            found = list(self._each_stride(longest, block_ids))
        else:
            found = self._checkpoints(self._watcher, request, longest, written, len(prefixes), block_ids)
        entries = [self._entry(prefixes, each) for each in found]
        if entries:
            self._watcher.watch(set().union(*(entry.blocks for _, entry in entries)))
            self._loans.provenance = wire.encode(replace(self._provenance.of(request), lora=None, media=None))
            self._loans.add(entries)
            self._has_new_entries = True

    def take_batch(self) -> int:
        """The number of the fence that the workers must take in this step, or 0 if nothing is new."""
        is_new, self._has_new_entries = self._has_new_entries, False
        self._batch += is_new
        return self._batch if is_new else 0

    def clear(self) -> None:
        """Forgets all KV, and that of running requests too, because the weights change."""
        self._current.clear()
        self._loans.clear()

    def close(self) -> None:
        self._lease_server.close()
        self._endpoint.close()

    def _each_stride(self, longest: int, block_ids: Tables) -> Iterator[_Prefix]:
        counts = [
            0 if group.kind == "nothing" else self._stride // group.block_size
            for group in self._engine.groups
        ]
        for number in range(longest // self._stride):
            blocks = [
                table[number * n : (number + 1) * n] for table, n in zip(block_ids, counts, strict=True)
            ]
            tokens = (number + 1) * self._stride
            yield _Prefix(tokens, tokens + self._lookahead, blocks)

    def _checkpoints(
        self, watcher: BlockWatcher, request: Any, longest: int, written: int, known: int, block_ids: Tables
    ) -> list[_Prefix]:
        """The lengths at which windows and states can resume: the last that vLLM cached, and the very end."""
        rules = self._rules
        tokens, cached_ids = watcher.longest_cached(request, longest, self._stride)
        found = [_Prefix(tokens, tokens + self._lookahead, cached_ids)] if tokens else []
        if self._engine.has_state_or_ring:
            # A step that is still in flight moves the state on, by a token that we know.
            end = request.num_computed_tokens
            may_be_dropped = rules.may_drop_steps and request.num_in_flight_tokens
            can_resume = rules.has_exact_state and params.ran_to_its_end(request) and not may_be_dropped
        else:
            end = min(written, known - rules.lookahead)
            can_resume = end > 0 and watcher.has_windows(end, block_ids)
        matched = end + rules.lookahead
        # The index has one entry for each digest, and the shorter serves more prompts.
        if can_resume and matched <= known and all(matched // STEP != each.matched // STEP for each in found):
            found.append(_Prefix(end, matched, block_ids))
        return found

    def _entry(self, prefixes: Prefixes, prefix: _Prefix) -> tuple[bytes, Entry]:
        tokens, matched, block_ids = prefix
        groups = self._engine.groups
        blocks = [table.tolist() for table in tables.covering(tokens, groups, block_ids)]
        lacks_some = any(not table for table, g in zip(blocks, groups, strict=True) if g.kind != "nothing")
        entry = Entry(tokens, matched, prefixes.digest(matched), blocks, self._batch + 1, lacks_some)
        return prefixes.chain[matched // STEP], entry

    def _tell_workers(self, message: Serve) -> None:
        for worker in self._workers:
            self._endpoint.call(worker, message, None, self._endpoint.settings.lease_s)


def _lacks_its_media(request: Any) -> bool:
    """Whether a router sent D the tokens alone, which then do not name the KV that P made of the media."""
    return bool(params.params_of(request).get("remote_media")) and not request.mm_features


def _has_whole_kv(request: Any) -> bool:
    """Whether all that vLLM counts as computed has been written. It also counts a load that is under way."""
    is_aborted_in_decode = request.status.name == "FINISHED_ABORTED" and not request.num_preemptions
    return bool(request.num_output_tokens) and (params.ran_to_its_end(request) or is_aborted_in_decode)
