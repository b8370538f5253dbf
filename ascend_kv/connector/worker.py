"""One rank: serves the blocks that its scheduler has leased, and carries out its loads."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.connector.metadata import LoadReport, LoadTask, ServeTask, cause_of
from ascend_kv.control import wire
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.core.follower import Follower
from ascend_kv.core.store import ReadStats, RemoteStore, Store
from ascend_kv.errors import DeadlineError, KVError
from ascend_kv.leases.client import LeaseClient, LeasedBlocks
from ascend_kv.memory import npu
from ascend_kv.memory.plan import Plan
from ascend_kv.memory.tensors import Memory
from ascend_kv.sharding.caches import WorkerLayout, describe
from ascend_kv.sharding.planner import ReshardPlanner
from ascend_kv.sharding.spec import EngineSpec
from ascend_kv.transports.base import StoreMetadata
from ascend_kv.vllm_support import weight_version

log = logging.getLogger(__name__)

_LOADS_PER_PEER = 4
_PEERS_KEPT = 512


class Progress(NamedTuple):
    """What has ended since the last look."""

    served: set[str]
    loads: list[tuple[LoadTask, LoadReport]]


class _Peer:
    def __init__(self, route: ReshardPlanner) -> None:
        self.route = route
        self.timed_out_at = 0.0


class Worker:
    def __init__(
        self, settings: Settings, engine: EngineSpec, rank: int, kv_caches: Mapping[str, Any]
    ) -> None:
        """`rank` counts through the tensor parallel ranks of one pipeline stage after another."""
        self._about, tensors = describe(engine, kv_caches)
        self._tensor_rank = rank % engine.tensor_parallel
        self._caches = Memory.of_caches(tensors, [cache.group for cache in self._about.caches])
        self._served: deque[str] = deque()
        self._loaded: deque[tuple[LoadTask, LoadReport]] = deque()
        self._peer = lru_cache(_PEERS_KEPT)(self._meet)
        self._endpoint = Endpoint(settings.model_copy(update={"port": 0}))  # kv_port is the scheduler's
        try:
            self._store = Store(self._endpoint, self._caches, wire.encode(self._about))
        except Exception:
            self._endpoint.close()
            raise
        self._follower = Follower(self._endpoint, self._store, rank)
        self._lease_client = LeaseClient(self._endpoint)
        self._loads = KeyedExecutor("ascend_kv-load", _LOADS_PER_PEER)
        self._reads = KeyedExecutor("ascend_kv-read", _LOADS_PER_PEER)

    def serve(self, task: ServeTask) -> None:
        # A pipeline stage may have no layer of some group.
        counts = enumerate(self._caches.block_counts)
        ours = [task.tables[group] if count else task.tables[group][:0] for group, count in counts]
        try:
            self._follower.serve(task.ticket, ours, partial(self._served.append, task.request_id))
        except KVError as error:
            # Without this rank the lease stays pending, so nobody can read the blocks that vLLM frees.
            log.error("the KV of request %r cannot be served: %s", task.request_id, error)
            self._served.append(task.request_id)

    def load(self, task: LoadTask) -> None:
        """Call it on the model's thread: work queued there may still touch blocks that are now the load's."""
        if error := weight_version.mismatch(task.weight_version, weight_version.WorkerVersion.version):
            self._fail(task, error)  # an update that flushed no cache has overtaken the scheduler
            return
        work = partial(self._load, task, self._caches.fence(), time.monotonic())
        try:
            self._loads.submit(task.leased.ticket.boot, work).add_done_callback(partial(self._report, task))
        except KVError as error:
            self._fail(task, error)

    @property
    def has_progressed(self) -> bool:
        return bool(self._served or self._loaded)

    def progress(self) -> Progress:
        return Progress(
            {self._served.popleft() for _ in range(len(self._served))},
            [self._loaded.popleft() for _ in range(len(self._loaded))],
        )

    def close(self) -> None:
        self._store.interrupt()
        self._endpoint.close()
        self._loads.close()
        self._reads.close()
        self._store.close()

    def _meet(self, cards: tuple[bytes, ...]) -> _Peer:
        def about(card: bytes) -> WorkerLayout:
            return wire.decode(wire.decode(card, StoreMetadata).adapter_info, WorkerLayout)

        stages = [about(card) for card in cards[:: about(cards[0]).tensor_parallel]]
        return _Peer(ReshardPlanner(stages, self._about, self._tensor_rank))

    def _load(self, task: LoadTask, idle: npu.Fence | None, ordered_at: float) -> LoadReport:
        leased = task.leased
        peer = self._peer(tuple(leased.stores))
        # Loads queued behind a frozen peer would otherwise each take their own timeout.
        if peer.timed_out_at > ordered_at:
            raise DeadlineError(
                f"timed out: the peer at {leased.ticket.address} froze while this load was queued"
            )
        # Transfer ids are random, so requests spread evenly over the ranks that hold the same heads.
        plans = peer.route.plans(leased.groups, task.tables, replica=int(leased.ticket.id[:8], 16))
        if idle:
            idle()
        began = time.monotonic()
        try:
            receipts = self._read(leased, plans)
            self._lease_client.confirm(leased.ticket).result()
        except DeadlineError:
            peer.timed_out_at = time.monotonic()
            raise
        link_s = max((receipt.link_s for receipt in receipts), default=0)
        size = sum(receipt.size for receipt in receipts)
        return LoadReport(
            task.request_id, None, size, began - ordered_at, link_s, time.monotonic() - began - link_s
        )

    def _read(self, leased: LeasedBlocks, plans: Mapping[int, Plan]) -> list[ReadStats]:
        """Reads from all stores at once. It returns or raises only when no more bytes can land."""
        reads = [(RemoteStore.of(leased, rank), plan) for rank, plan in plans.items()]
        others = []
        try:
            for source, plan in reads[1:]:
                others.append(
                    self._reads.submit(source.metadata.boot, partial(self._store.read, source, plan))
                )
            return [self._store.read(*read) for read in reads[:1]] + [other.result() for other in others]
        finally:
            wait(others)

    def _report(self, task: LoadTask, outcome: "Future[LoadReport]") -> None:
        if error := outcome.exception():
            self._fail(task, error)
        else:
            self._loaded.append((task, outcome.result()))

    def _fail(self, task: LoadTask, error: BaseException) -> None:
        trace = None if isinstance(error, KVError) else error
        log.error("the KV of request %r was not loaded: %s", task.request_id, error, exc_info=trace)
        self._loaded.append((task, LoadReport(task.request_id, cause_of(error))))
