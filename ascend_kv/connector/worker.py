"""One rank: serves the blocks that its scheduler has leased, and carries out its loads."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.connector.loans import Serve
from ascend_kv.connector.metadata import LoadReport, LoadTask, ServeTask, cause_of
from ascend_kv.connector.prelink import LinkTo
from ascend_kv.control import wire
from ascend_kv.control.server import NotYet
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.pull import Read
from ascend_kv.core.store import ReadStats, RemoteStore
from ascend_kv.errors import DeadlineError, KVError, TicketError
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Groups
from ascend_kv.memory.tensors import Memory
from ascend_kv.sharding.caches import describe, head_bytes
from ascend_kv.sharding.layout import WorkerLayout
from ascend_kv.sharding.planner import ReshardPlanner
from ascend_kv.sharding.spec import Coordinates, EngineSpec
from ascend_kv.transports.base import StoreMetadata
from ascend_kv.vllm_support.weight_version import WorkerVersion

log = logging.getLogger(__name__)

_PEERS_KEPT = 512


class Progress(NamedTuple):
    """What has ended since the last look."""

    served: set[str]
    loads: list[tuple[LoadTask, LoadReport]]


class Worker:
    """Turns the scheduler's tasks into calls of a TransferAgent, and collects their outcomes."""

    def __init__(
        self, settings: Settings, engine: EngineSpec, place: Coordinates, kv_caches: Mapping[str, Any]
    ) -> None:
        layout, tensors = describe(engine, kv_caches, place)
        caches = Memory.of_caches(
            tensors, [cache.group for cache in layout.caches], head_bytes(engine, layout)
        )
        self.rank = engine.rank_of(place)
        self._block_counts = caches.block_counts
        self._served: deque[str] = deque()
        self._loaded: deque[tuple[LoadTask, LoadReport]] = deque()
        self._planner_for = lru_cache(_PEERS_KEPT)(partial(_planner_for, layout))
        settings = settings.model_copy(update={"port": 0})  # kv_port is the scheduler's
        self._agent = TransferAgent(settings, caches, adapter_info=wire.encode(layout))
        self._agent.endpoint.server.handle(LinkTo, self._link_to)
        self._agent.endpoint.server.handle(Serve, self._serve_loan)
        self.metadata = self._agent.store.metadata
        self._take_fence = caches.fence
        self._batch = 0
        self._written: Callable[[], None] | None = None
        self._loans = KeyedExecutor("ascend_kv-loan", width=1)

    def serve(self, task: ServeTask) -> None:
        try:
            self._serve(task.ticket, task.tables, partial(self._served.append, task.request_id))
        except KVError as error:
            # Without this rank the lease stays pending, so nobody can read the blocks that vLLM frees.
            log.error("the KV of request %r cannot be served: %s", task.request_id, error)
            self._served.append(task.request_id)

    def note_batch(self, batch: int) -> None:
        """Takes the fence after which a lender's new entries are written. Call it on the model's thread."""
        self._written = self._take_fence()
        self._batch = batch
        self._agent.endpoint.server.wake(Serve)

    def load(self, task: LoadTask) -> None:
        """Starts a load. Call it on the model's thread, whose queued work may still touch the blocks."""
        # An update that flushed no cache may have overtaken the scheduler.
        if task.weights != WorkerVersion.version:
            self._fail(task, TicketError("this engine's weights have changed since the KV was claimed"))
            return
        try:
            load = self._agent.load(
                task.leased,
                partial(self._plan, task),
                partial(self._succeed, task, time.monotonic()),
                is_pinned=not task.is_borrow,
            )
        except KVError as error:
            self._fail(task, error)
        else:
            load.add_done_callback(partial(self._fail_unless_loaded, task))

    @property
    def has_progressed(self) -> bool:
        return bool(self._served or self._loaded)

    def progress(self) -> Progress:
        return Progress(
            {self._served.popleft() for _ in range(len(self._served))},
            [self._loaded.popleft() for _ in range(len(self._loaded))],
        )

    def close(self) -> None:
        self._loans.close()
        self._agent.close()

    def _serve(
        self, ticket: Ticket, tables: Groups, on_end: Callable[[], object], *, is_pinned: bool = True
    ) -> None:
        # A pipeline stage may have no layer of some group.
        ours = [
            table if count else table[:0] for table, count in zip(tables, self._block_counts, strict=False)
        ]
        self._agent.serve(ticket, self.rank, ours, on_end, is_pinned=is_pinned)

    def _serve_loan(self, request: Serve) -> "Future[None] | NotYet":
        def serve() -> None:
            if written := self._written:
                written()
            self._serve(
                request.ticket,
                [np.array(table, np.int64) for table in request.tables],
                lambda: None,
                is_pinned=False,
            )

        if request.batch > self._batch:
            return NotYet(Serve, DeadlineError("timed out: the engine has not finished writing the blocks"))
        return self._loans.submit(None, serve)

    def _link_to(self, request: LinkTo) -> None:
        stores = tuple(request.stores)
        self._agent.link_ahead(lambda: [stores[rank] for rank in self._planner_for(stores).stores])

    def _plan(self, task: LoadTask, leased: LeasedBlocks) -> list[Read]:
        # Transfer ids are random, so requests spread evenly over the ranks that hold the same heads.
        replica = int(leased.ticket.id[:8], 16) + self.rank
        plans = self._planner_for(tuple(leased.stores)).plans(leased.groups, task.tables, replica)
        return [Read(RemoteStore.of(leased, rank), plan) for rank, plan in plans.items()]

    def _succeed(self, task: LoadTask, queued_at: float, reads: list[ReadStats]) -> None:
        now = time.monotonic()
        began_at = min((read.began_at for read in reads), default=now)
        link_s, size = max((read.link_s for read in reads), default=0), sum(read.size for read in reads)
        report = LoadReport(
            task.request_id, None, size, began_at - queued_at, link_s, now - began_at - link_s
        )
        self._loaded.append((task, report))

    def _fail_unless_loaded(self, task: LoadTask, load: "Future[None]") -> None:
        if error := load.exception():
            self._fail(task, error)

    def _fail(self, task: LoadTask, error: BaseException) -> None:
        trace = None if isinstance(error, KVError) else error
        log.error("the KV of request %r was not loaded: %s", task.request_id, error, exc_info=trace)
        self._loaded.append((task, LoadReport(task.request_id, cause_of(error))))


def _planner_for(ours: WorkerLayout, stores: tuple[bytes, ...]) -> ReshardPlanner:
    infos = (wire.decode(store, StoreMetadata).adapter_info for store in stores)
    return ReshardPlanner([wire.decode(info, WorkerLayout) for info in infos], ours)
