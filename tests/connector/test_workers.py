"""Whole hand-overs between workers with stamped caches, on emulated NPUs."""

import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ascend_kv import emulator
from ascend_kv.base.settings import Settings
from ascend_kv.connector.metadata import LoadTask, ServeTask
from ascend_kv.connector.prelink import Prelinker
from ascend_kv.connector.worker import Worker
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.discovery.registration import ListStores, Prefiller
from ascend_kv.leases.client import LeaseClient
from ascend_kv.leases.server import LeaseServer
from ascend_kv.leases.ticket import Ticket
from ascend_kv.tools.child import Child
from tests.sharding.stamped import LATENT, LAYOUTS, Rank, Scenario, Side, scenarios
from tests.support import eventually, frozen


class Instance:
    """All ranks of one engine, and its scheduler's endpoint."""

    def __init__(self, device: int) -> None:
        emulator.install()
        torch.npu.set_device(device)
        self._open = ExitStack()

    def start(self, scenario: Scenario, side: Side, transport: str, timeout_s: float) -> None:
        self._open.close()
        options = Settings(transport=transport, host="127.0.0.1", staging_bytes=1 << 20, timeout_s=timeout_s)
        self._tables = [np.array(table) for table in scenario.tables(side)]
        self._ranks = [Rank(scenario, side, rank) for rank in range(len(side.places))]
        self._workers = [
            self._open.enter_context(closing(Worker(options, rank.engine, rank.place, rank.kv_caches)))
            for rank in self._ranks
        ]
        self._endpoint = self._open.enter_context(closing(Endpoint(options)))

    def offer(self) -> Ticket:
        self._lease = LeaseServer(self._endpoint, len(self._workers)).offer(self._tables, first_term_s=60)
        ticket = Ticket.parse(self._lease.ticket, b"")
        for worker in self._workers:
            worker.serve(ServeTask("request", ticket, self._tables))
        return ticket

    def claim(self, ticket: Ticket) -> None:
        self._claims = LeaseClient(self._endpoint)
        self._claim = self._claims.claim(ticket).result()

    def load(self, nothing: bool = False) -> list[str | None]:
        tables = [table * (not nothing) for table in self._tables]
        for worker in self._workers:
            worker.load(LoadTask("request", self._claim.leased, tables))
        return [report.failure for progress in self._progress() for _, report in progress.loads]

    def start_load_and_pause(self) -> None:
        """Returns once one of P's stores has been read, and before the other is."""
        (worker,) = self._workers
        store, read = worker._agent.store, worker._agent.store.read
        reads, self._may_go_on = threading.Semaphore(1), threading.Event()
        has_read = threading.Event()

        def pausing(*args):
            if not reads.acquire(blocking=False):
                self._may_go_on.wait(30)
            stats = read(*args)
            has_read.set()
            return stats

        store.read = pausing
        worker.load(LoadTask("request", self._claim.leased, self._tables))
        assert has_read.wait(30)

    def resume_load(self) -> list[str | None]:
        self._may_go_on.set()
        return [report.failure for progress in self._progress() for _, report in progress.loads]

    def load_many(self, count: int) -> list[str | None]:
        (worker,) = self._workers
        for _ in range(count):
            worker.load(LoadTask("request", self._claim.leased, self._tables))
        loads = []
        assert eventually(lambda: loads.extend(worker.progress().loads) or len(loads) == count, timeout_s=60)
        return [report.failure for _, report in loads]

    def check(self) -> None:
        for rank in self._ranks:
            rank.check()
        self._claims.release(*self._claim.hold).result()

    def take_counters(self) -> emulator.Counters:
        counters = emulator.counters()
        emulator.reset()
        return counters

    def links_made(self) -> int:
        return emulator.counters().links_made

    def stores(self) -> list[bytes]:
        return [worker.metadata for worker in self._workers]

    def link_to(self, stores: list[bytes]) -> None:
        prelinker = self._open.enter_context(closing(Prelinker(Settings(), None)))
        prelinker.set_workers(self.stores())
        self._endpoint.server.handle(ListStores, lambda _: stores)
        prelinker.on_prefillers([Prefiller("0" * 32, str(self._endpoint.address))])

    def revoke(self) -> None:
        self._lease.revoke()

    def served(self) -> list[set[str]]:
        return [progress.served for progress in self._progress()]

    def _progress(self):
        return [
            eventually(lambda w=worker: any(news := w.progress()) and news, 60) for worker in self._workers
        ]


@pytest.fixture(scope="module")
def instances():
    with Child(Instance, 0) as p, Child(Instance, 1) as d:
        yield p, d


def claimed(instances, scenario: Scenario, transport: str, timeout_s: float = 30):
    p, d = instances
    p.start(scenario, scenario.p, transport, timeout_s)
    d.start(scenario, scenario.d, transport, timeout_s)
    d.claim(p.offer())
    return p, d


def hand_over(instances, scenario: Scenario, transport: str) -> None:
    p, d = claimed(instances, scenario, transport)
    assert d.load() == [None] * scenario.d.ranks
    d.check()
    assert p.served() == [{"request"}] * len(scenario.p.places)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transport", ["datadist", "tcp"])
def test_each_layout_between_unequal_ranks(instances, layout, transport):
    heads = 1 if layout in LATENT else 4
    sides = Side(4, 2, 4, decodes=False), Side(2, 1, 4, decodes=True)
    hand_over(instances, Scenario(layout, *sides, heads, cached_blocks=1, state_groups=4), transport)


@pytest.mark.parametrize("transport", ["datadist", "tcp"])
@pytest.mark.parametrize("tokens", [1, 37])
def test_between_unequal_context_parallel_sizes(instances, transport, tokens):
    """A prompt of one token leaves three of D's ranks with none."""
    p = Side(1, 2, 8, decodes=False, prefill_context=2, decode_context=2, interleave=8)
    hand_over(
        instances, Scenario("sparse", p, Side(4, 1, 4, True, decode_context=4), tokens=tokens), transport
    )


@pytest.mark.parametrize("transport", ["datadist", "tcp"])
def test_a_rank_with_nothing_to_read_still_reports(instances, transport):
    scenario = Scenario("gqa", Side(1, 1, 4, decodes=False), Side(1, 1, 4, decodes=True))
    _, d = claimed(instances, scenario, transport)
    assert [d.load(nothing=True), d.load(), d.load(nothing=True)] == [[None]] * 3


@pytest.mark.parametrize("transport", ["datadist", "tcp"])
def test_tp_8_to_4_uploads_once_a_chunk_and_never_blocks(instances, transport):
    """The emulator would refuse an operator that runs on the AI CPU."""
    scenario = Scenario("gqa", Side(8, 1, 4, decodes=False), Side(4, 1, 4, decodes=True), heads=8, layers=12)
    p, d = claimed(instances, scenario, transport)
    for side in instances:
        side.take_counters()
    assert d.load() == [None] * 4
    d.check()
    chunks, caches = 8, 2 * scenario.layers  # each of P's ranks sends one
    for counters in (p.take_counters(), d.take_counters()):
        assert (counters.blocking_uploads, counters.uploads) == (0, chunks)
        assert chunks < counters.launches <= chunks * (caches + 2)


def test_workers_link_to_a_named_prefiller_before_any_load(instances):
    scenario = Scenario("gqa", Side(2, 1, 4, decodes=False), Side(1, 1, 4, decodes=True), heads=2)
    p, d = claimed(instances, scenario, "datadist")
    before = d.links_made()  # `live_links` would also count a link that is still being made
    d.link_to(p.stores())
    assert eventually(lambda: d.links_made() > before)
    assert (d.load(), d.links_made()) == ([None], before + 1)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(
    max_examples=10,
    deadline=None,
    derandomize=True,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_every_rank_gets_exactly_its_share(instances, layout, data):
    # All of P's workers share one process here, and so LLMDataDist's 240 regions.
    hand_over(instances, data.draw(scenarios(layout, most_in_a_stage=16)), "datadist")


@pytest.mark.parametrize("transport", ["datadist", "tcp"])
def test_no_rank_reports_success_once_the_lease_has_ended(instances, transport):
    scenario = Scenario("gqa", Side(1, 1, 4, decodes=False), Side(2, 1, 4, decodes=True), heads=2)
    p, d = claimed(instances, scenario, transport)
    p.revoke()
    assert d.load() == ["lease", "lease"]


def test_loads_queued_behind_a_frozen_producer_share_one_timeout(instances):
    scenario = Scenario("gqa", Side(1, 1, 4, decodes=False), Side(1, 1, 4, decodes=True))
    p, d = claimed(instances, scenario, "tcp", timeout_s=2)
    with frozen(p):
        assert d.load_many(400) == ["deadline"] * 400


@pytest.mark.parametrize("transport", ["datadist", "tcp"])
def test_a_lease_that_is_revoked_in_mid_read_is_the_cause(instances, transport):
    scenario = Scenario("gqa", Side(2, 1, 4, decodes=False), Side(1, 1, 4, decodes=True), heads=2)
    p, d = claimed(instances, scenario, transport)
    d.start_load_and_pause()
    p.revoke()
    p.served()
    assert d.resume_load() == ["lease"]
