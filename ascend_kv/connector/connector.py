"""AscendKVConnector: vLLM's hooks, each passed on to the part that it concerns."""

from ascend_kv.vllm_support import compat  # isort: skip (first, because it refuses a vLLM that lacks the rest)

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)

from ascend_kv.base.closing import Closer
from ascend_kv.connector import data_parallel, membership, metrics, misses, params
from ascend_kv.connector.borrower import Terms
from ascend_kv.connector.consumer import Consumer
from ascend_kv.connector.deadlocks import DeadlockBreaker
from ascend_kv.connector.lender import Lender
from ascend_kv.connector.lora import LoraDigests
from ascend_kv.connector.media import MediaHasher
from ascend_kv.connector.metadata import LoadReport, LoadTask, ServeTask
from ascend_kv.connector.prelink import Prelinker
from ascend_kv.connector.producer import Producer
from ascend_kv.connector.provenance import ProvenanceTracker
from ascend_kv.connector.stats import Entries, StatsBuffer
from ascend_kv.connector.worker import Worker
from ascend_kv.discovery import lenders
from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.discovery.supervision import Membership
from ascend_kv.sharding import tables
from ascend_kv.vllm_support import ascend, checkpoint, connector_config, internals, sharing, weight_version
from ascend_kv.vllm_support.multi_connector import require_safe_neighbours

log = logging.getLogger(__name__)

Finished = tuple[bool, dict[str, Any] | None]
"""Whether the blocks stay held, and the `kv_transfer_params` of the answer."""


@dataclass
class ConnectorMetadata(KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler tells its workers in one step."""

    serves: list[ServeTask]
    loads: list[LoadTask]
    batch: int = 0  # see `Lender.take_batch`
    wants_stores: bool = False  # no handshake has brought them


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What the workers tell their scheduler in one step."""

    reports: list[LoadReport]
    weight_versions: set[weight_version.Version]
    stores: dict[int, bytes]  # by rank

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            self.reports + other.reports,
            self.weight_versions | other.weight_versions,
            self.stores | other.stores,
        )


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What a worker tells its scheduler once, at start-up."""

    store: bytes


class AscendKVConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """The KV connector. vLLM makes one in the scheduler and one in each worker."""

    _cache_hit_source = compat.peer_hit_source()

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        transfer = vllm_config.kv_transfer_config
        self._settings = connector_config.read(transfer, vllm_config.parallel_config.data_parallel_index)
        self._neighbours = internals.Neighbours(self)
        require_safe_neighbours(self._neighbours.configs)
        self._engine = engine = compat.describe_engine(vllm_config, kv_cache_config)
        shares = self._settings.share_prefixes
        self._sharing = sharing.rules_of(vllm_config, kv_cache_config, engine) if shares else None
        self._fails_by_block = not compat.FAILS_BY_REQUEST and len(engine.groups) == 1
        self._weights_can_change = weight_version.is_backend(vllm_config)
        self._stats = StatsBuffer()
        self._producer: Producer | None = None
        self._consumer: Consumer | None = None
        self._lender: Lender | None = None
        self._worker: Worker | None = None
        self._membership: Membership | None = None
        self._lender_heartbeat: Heartbeat | None = None
        self._prelinker: Prelinker | None = None
        self._deadlocks: DeadlockBreaker | None = None
        self._last_metadata: ConnectorMetadata | None = None
        self._has_stores = False
        self._reports: list[LoadReport] = []
        self._bad_blocks: set[int] = set()
        self._close = Closer(self._close_parts)
        if role == KVConnectorRole.SCHEDULER:
            self._start_in_scheduler()

    def _start_in_scheduler(self) -> None:
        settings, engine, transfer = self._settings, self._engine, self._kv_transfer_config
        self._scheduler = internals.SchedulerAccess(engine.has_state)
        if transfer.is_kv_consumer and engine.on_ascend:
            ascend.require_scheduler_to_load(self._vllm_config, engine)
        self._prefills = not transfer.is_kv_consumer or misses.can_prefill(
            settings.on_miss, self._scheduler.vllm_config, engine
        )
        self._provenance = provenance = _track_provenance(self._vllm_config, settings.compatible_fingerprints)
        self._weights = provenance.weights
        if transfer.is_kv_consumer or settings.share_prefixes:
            self._consumer = Consumer(
                settings, engine, provenance, self._stats, expects_tickets=not transfer.is_kv_producer
            )
        if self._sharing:
            sharing.warn_of_limits(self._vllm_config, engine, self._sharing)
            if not settings.proxies:
                log.warning("our proxy cannot name this engine as a lender, because proxy_ip is not set")
            self._lender = Lender(settings, engine, provenance, self._sharing)
            self._terms = Terms(settings.min_borrow_tokens, self._lender.address, engine, self._sharing)
            # With prefix caching off, nobody would think of flushing a cache.
            internals.watch_weight_updates(self._lender.clear)
        if transfer.is_kv_producer:
            self._producer = Producer(settings, engine, provenance, self._stats)
            self._deadlocks = DeadlockBreaker(self._producer, self._consumer)
        lease_server = self._producer.address if self._producer else None
        if transfer.is_kv_consumer and settings.proxies:
            self._prelinker = Prelinker(settings, lease_server)
        core = internals.EngineCoreAccess()
        lender = self._lender if self._sharing and self._sharing.can_lend else None
        heartbeat = membership.join(
            settings,
            self._vllm_config,
            lease_server,
            prefills=self._prefills,
            has_work=self._has_work,
            on_prefillers=self._prelinker.on_prefillers if self._prelinker else None,
            lender=lender.name if lender else None,
            api_server=core.api_server_id,
        )
        if lender and not heartbeat:
            self._lender_heartbeat = membership.announce_lender(
                settings, lender.name, lender.address, core.api_server_id
            )
        peers = data_parallel.peers_of(core, self._vllm_config.parallel_config)
        self._membership = Membership(heartbeat, self._has_work, peers)

    def _has_work(self) -> bool:
        """Whether a request or a lease is left. Any thread may ask."""
        producer = self._producer
        return self._scheduler.has_requests or bool(producer and producer.has_leases)

    def shutdown(self) -> None:
        self._close()

    def _close_parts(self) -> None:
        parts = (
            self._membership,
            self._lender_heartbeat,
            self._prelinker,
            self._producer,
            self._consumer,
            self._lender,
            self._worker,
        )
        self._prelinker = self._lender = self._lender_heartbeat = None
        self._membership = self._producer = self._consumer = self._worker = self._deadlocks = None
        for part in parts:
            if part:
                part.close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        if self._lender:
            self._lender.bind(kv_cache_manager)

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        """Limits our neighbours' hits. It is the first hook after MultiConnector has built them all."""
        if not self._engine.can_drop_last_token:
            self._neighbours.hide_last_token(gpu_block_pool.hash_block_size)
        if self._consumer:  # an earlier connector's partial hit would win, and leave the rest to compute
            self._neighbours.outrank(self._consumer.will_load, earlier_too=not self._prefills)

    def on_new_request(self, request: Any) -> None:
        computes_all = compat.skips_external_kv(request)
        if salt := self._provenance.on_new_request(request):
            internals.salt_block_hashes(request, salt)
        if self._producer:
            self._producer.on_new_request(request)
            if not computes_all and self._producer.cut_prompt(request):
                internals.shorten_token_history(request, self._vllm_config, self._kv_cache_config)
        if self._consumer and self._kv_transfer_config.is_kv_consumer:
            self._consumer.on_new_request(request)
        if self._consumer and self._may_borrow(request) and not computes_all:
            self._consumer.borrow(request, self._terms)
        if computes_all:  # some schedulers do not ask us about such a request
            self._refuse_to_prefill(request, 0)

    def may_load_async(self, request: Any) -> bool:
        return bool(params.params_of(request).get("do_remote_prefill")) or self._may_borrow(request)

    def _may_borrow(self, request: Any) -> bool:
        given = params.params_of(request)
        return bool(
            self._lender and self._prefills and given.get(lenders.KEY) and not given.get("do_remote_prefill")
        )

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        """How many tokens we will load. None makes vLLM ask again in the next step."""
        self._scheduler.restore_prefix(request)
        if self._weights.is_unknown or self._scheduler.is_failing(request):
            return None, False
        if self._deadlocks and params.is_for_remote_decode(request) and self._deadlocks.defers_prefills:
            return None, False
        count: int | None = 0
        if self._consumer:
            wanted = 0 if compat.skips_external_kv(request) else request.num_prompt_tokens - 1
            count = self._consumer.loadable(request, num_computed_tokens, wanted)
        if count is None or self._refuse_to_prefill(request, num_computed_tokens + count):
            return None, False
        if num_computed_tokens and not count and self._scheduler.hits_can_lack_state:
            self._scheduler.hide_prefix(request)  # only a load would have brought the state
            return None, False
        return count, bool(count)

    def _refuse_to_prefill(self, request: Any, present: int) -> bool:
        """Fails a request that lacks the KV of more than its last token, unless we may compute that."""
        missing = request.num_tokens - 1 - present
        is_for_decoding = not self._producer or params.is_for_local_decode(request)
        if self._prefills or missing <= 0 or not is_for_decoding:
            return False
        if self._consumer and self._consumer.has_given_up(request.request_id):
            return False  # only an engine that prefills does that
        if request.num_preemptions:
            cause = "it was preempted for want of KV memory (see recompute_scheduler_enable)"
        else:
            cause = f"it lacks the KV of {missing} tokens"
        log.warning(
            "request %r fails: %s, and this decoder does not prefill (see on_miss)", request.request_id, cause
        )
        self._stats.note("refused", 1)
        self._scheduler.fail(request)
        return True

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._consumer.loaded_groups(request.request_id) if self._consumer else ())

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._consumer:
            self._consumer.allocated(request, blocks.blocks, num_external_tokens)
        if self._lender:
            self._lender.allocated(request)

    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        if self._deadlocks:
            self._deadlocks.on_step(
                is_running=self._scheduler.is_running, is_paused=self._scheduler.is_paused
            )
        return ConnectorMetadata(
            self._producer.take_tasks() if self._producer else [],
            self._consumer.take_tasks() if self._consumer else [],
            self._lender.take_batch() if self._lender else 0,
            wants_stores=not self._has_stores,
        )

    def update_connector_output(self, connector_output: Any) -> None:
        reported, finished = connector_output.kv_connector_worker_meta, connector_output.finished_recving
        if reported and reported.stores:
            self._set_stores([store for _, store in sorted(reported.stores.items())])
        if reported and self._weights.on_reports(reported.weight_versions):
            self._end_leases()  # also those of this step, whose tickets name the old version
        if self._consumer and (reported or finished):
            failed = self._consumer.on_reports(reported.reports if reported else (), finished or ())
            for request, is_borrow in failed:
                if is_borrow:
                    self._scheduler.recompute(request)
                elif not (compat.FAILS_BY_REQUEST or self._fails_by_block):
                    self._apply_failure_policy(request)

    def _apply_failure_policy(self, request: Any) -> None:
        """Does for a failed load what later versions of vLLM do themselves."""
        self._scheduler.recompute(request)  # which keeps its blocks out of the prefix cache
        if self._scheduler.vllm_config.kv_transfer_config.kv_load_failure_policy == "fail":
            self._scheduler.fail(request)

    def request_finished(self, request: Any, block_ids: Sequence[int]) -> Finished:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: Sequence[Sequence[int]]) -> Finished:
        self._scheduler.restore_prefix(request)
        if self._consumer:
            self._consumer.finish(request)
        if self._lender:
            self._lender.finish(request, block_ids)
        if not self._producer:
            return False, None
        held, transfer = self._producer.finish(request, block_ids)
        return held, transfer.as_params(request, self._kv_transfer_config.engine_id) if transfer else None

    def reset_cache(self) -> bool:
        """Ends every lease. vLLM calls it to flush external caches, as for a weight update."""
        self._weights.is_unknown = self._weights_can_change
        self._end_leases()
        return True

    def _end_leases(self) -> None:
        if self._producer:
            self._producer.end_leases()
        if self._lender:
            self._lender.clear()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, ...], Any]) -> None:
        self._set_stores(
            [each.store for _, each in sorted(metadata.items()) if isinstance(each, HandshakeMetadata)]
        )

    def _set_stores(self, stores: Sequence[bytes]) -> None:
        """Takes the workers' stores, for loans and for links ahead of a request. A lease brings its own."""
        self._has_stores = len(stores) == self._engine.workers
        if self._producer and self._has_stores:
            self._producer.stores = stores
        if self._lender and self._has_stores:
            self._lender.set_workers(stores)
        if self._prelinker:
            self._prelinker.set_workers(stores)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return "HND" if ascend.gains_from_hnd(vllm_config) else None

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._worker:
            self._worker.close()
        self._worker = Worker(self._settings, self._engine, compat.coordinates(), kv_caches)

    def get_handshake_metadata(self) -> HandshakeMetadata | None:
        is_ours_alone = compat.KEEPS_HANDSHAKES_APART or get_kv_transfer_group() is self
        return HandshakeMetadata(self._worker.metadata) if self._worker and is_ours_alone else None

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        """Starts the step's transfers. `start_load_kv` may come only after a long forward pass."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker and connector_metadata is not self._last_metadata:
            self._last_metadata = connector_metadata
            if connector_metadata.batch:
                self._worker.note_batch(connector_metadata.batch)
            for serve in connector_metadata.serves:
                self._worker.serve(serve)
            for load in connector_metadata.loads:
                self._worker.load(load)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self._progress()[:2]

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return compat.transfer_results(*self._progress())

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        reports, self._reports = self._reports, []
        worker, step = self._worker, self._last_metadata
        stores = {worker.rank: worker.metadata} if worker and step and step.wants_stores else {}
        if not (reports or stores or self._weights_can_change):
            return None
        return WorkerMetadata(reports, {weight_version.WorkerVersion.version}, stores)

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return compat.registered_access()

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    def _progress(self) -> tuple[set[str], set[str], set[str]]:
        """The requests newly served, those newly loaded, and those of the latter that failed."""
        if not (self._worker and self._worker.has_progressed):
            return set(), set(), set()
        served, loads = self._worker.progress()
        loaded, failed = set(), set()
        for load, report in loads:
            self._reports.append(report)
            loaded.add(load.request_id)
            if report.failure and not load.is_borrow:
                failed.add(load.request_id)
                if self._fails_by_block:
                    self._bad_blocks |= set(load.tables[0].tolist()) - {tables.NULL_BLOCK}
        return served, loaded, failed

    # Statistics

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        entries = self._stats.take()
        prompts_scheduler = self._worker and not compat.POLLS_SCHEDULER_STATS
        return metrics.Stats(entries) if entries or prompts_scheduler else None

    @classmethod
    def build_kv_connector_stats(cls, data: Entries | None = None) -> metrics.Stats:
        return metrics.Stats({}).aggregate(metrics.Stats(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> metrics.Prometheus:
        return metrics.Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _track_provenance(vllm_config: Any, compatible: Sequence[str]) -> ProvenanceTracker:
    loras = LoraDigests(checkpoint.adapter_folder, vllm_config.lora_config)
    internals.watch_loras(loras.loading, loras.removed)
    media = MediaHasher(
        vllm_config.model_config.multimodal_config, vllm_config.cache_config.enable_prefix_caching
    )
    return ProvenanceTracker(checkpoint.fingerprint_of(vllm_config), compatible, loras, media)


def _log_through_vllm() -> None:
    """Sends our log lines to vLLM's handlers, since it sets up only its own logger."""
    ours, theirs = logging.getLogger("ascend_kv"), logging.getLogger("vllm")
    if theirs.handlers and not ours.hasHandlers():
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)
