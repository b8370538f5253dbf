"""With bounded caches, every request ends: the connector's real parts, in the model checker's world.

Leases here never expire, so a wait that only an expiry would end is a deadlock.
"""

import itertools
import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as explore

from ascend_kv.connector import deadlocks, params
from ascend_kv.connector.consumer import Consumer
from ascend_kv.connector.deadlocks import DeadlockBreaker
from ascend_kv.connector.lora import LoraDigests
from ascend_kv.connector.media import MediaHasher
from ascend_kv.connector.producer import Producer
from ascend_kv.connector.provenance import ProvenanceTracker
from ascend_kv.connector.stats import StatsBuffer
from ascend_kv.connector.worker import Worker
from ascend_kv.sharding.spec import Attention, Coordinates, EngineSpec, Group, Identity
from ascend_kv.vllm_support.connector_config import ConnectorSettings
from tests.faults.world import World

BLOCKS, STEP_S, PAUSE_LIMIT_S = 4, 0.25, 10
ENGINE = EngineSpec(Identity(), (Group("all", 2),), {"layer": Attention(0, 1, 2)})
WHICH = st.integers(0, 2)


class Request:
    """Every token of a prompt is the same number, which is also its KV."""

    num_computed_tokens, mm_features, abort_immediately = 0, (), False
    lora_request = cache_salt = prompt_embeds = None
    status = SimpleNamespace(name="FINISHED_STOPPED")

    def __init__(self, request_id, token, blocks, transfer, on_end):
        self.request_id, self.kv_transfer_params, self.on_end = request_id, transfer, on_end
        self.token, self.size, self.blocks = token, blocks, []
        self.prompt_token_ids, self.num_prompt_tokens = [token] * 2 * blocks, 2 * blocks

    def is_finished(self):
        return False


class Engine:
    """A `kv_both` engine that schedules as vLLM does: in order of arrival, until a request does not fit."""

    def __init__(self, world):
        options = ConnectorSettings(
            transport="model", first_lease_s=1e6, max_lease_s=1e6, staging_bytes=1 << 20
        )
        provenance = ProvenanceTracker({}, (), LoraDigests(Path), MediaHasher())
        self.stats, self.cache = StatsBuffer(), torch.zeros(BLOCKS + 1, 2, 1, 8)
        self.producer = Producer(options, ENGINE, provenance, self.stats)
        self.consumer = Consumer(options, ENGINE, provenance, self.stats, expects_tickets=False)
        self.breaker = DeadlockBreaker(self.producer, self.consumer, lambda: world.now)
        self.worker = Worker(options, ENGINE, Coordinates(), {"layer": [self.cache, self.cache.clone()]})
        self.free, self.waiting, self.running, self.held = list(range(1, BLOCKS + 1)), [], [], {}
        self.is_paused = False

    def add(self, request):
        self.producer.on_new_request(request)
        self.consumer.on_new_request(request)
        self.waiting.append(request)

    def step(self):
        self._finish_running()
        self._hear_the_worker()
        if not self.is_paused:
            self._admit()
        self.breaker.on_step(is_running=bool(self.running), is_paused=self.is_paused)
        for serve in self.producer.take_tasks():
            self.worker.serve(serve)
        for load in self.consumer.take_tasks():
            self.worker.load(load)

    def _admit(self):
        for request in list(self.waiting):
            if params.is_for_remote_decode(request) and self.breaker.defers_prefills:
                continue
            if (count := self.consumer.loadable(request, 0, request.num_prompt_tokens - 1)) is None:
                continue
            if request.size > len(self.free):
                return
            self.waiting.remove(request)
            request.blocks = [self.free.pop() for _ in range(request.size)]
            blocks = [SimpleNamespace(block_id=block, block_hash=None) for block in request.blocks]
            self.consumer.allocated(request, [blocks], count)
            if count:
                self.held[request.request_id] = request
            else:
                self._compute(request)

    def _compute(self, request):
        self.cache[request.blocks] = request.token
        self.running.append(request)

    def _hear_the_worker(self):
        served, loads = self.worker.progress()
        for request_id in served:
            self.free += self.held.pop(request_id).blocks
        for load, report in loads:
            request = self.held.pop(load.request_id)
            if self.consumer.on_reports([report], [load.request_id]):
                self._compute(request)
            else:
                self.running.append(request)

    def _finish_running(self):
        while self.running:
            request = self.running.pop(0)
            assert (self.cache[request.blocks] == request.token).all(), "a request ran on wrong KV"
            request.num_computed_tokens = request.num_prompt_tokens
            self.consumer.finish(request)
            is_held, transfer = self.producer.finish(request, [request.blocks])
            if is_held:
                self.held[request.request_id] = request
            else:
                self.free += request.blocks
            request.on_end(transfer and transfer.as_params(request, "engine"))


class Fleet(RuleBasedStateMachine):
    """A router that sends each list of prompts whole, to any two of three engines or twice to one."""

    def __init__(self, seen):
        super().__init__()
        self.seen, self.patch = seen, pytest.MonkeyPatch()
        self.world = World(self.patch)
        self.patch.setattr(deadlocks, "random", random.Random(0))
        self.engines = [Engine(self.world) for _ in range(3)]
        self.numbers, self.unanswered, self.pausing = itertools.count(1), set(), {}

    @rule(p=WHICH, d=WHICH, sizes=st.lists(st.integers(1, BLOCKS), min_size=1, max_size=3))
    def send(self, p, d, sizes):
        name, tickets = next(self.numbers), {}
        prompts = [(next(self.numbers), size) for size in sizes]
        self.unanswered |= {token for token, _ in prompts}

        def prefilled(index, ticket):
            tickets[index] = ticket
            for at, (token, size) in enumerate(prompts if len(tickets) == len(prompts) else ()):
                answered = lambda _, token=token: self.unanswered.remove(token)  # noqa: E731
                self.engines[d].add(Request(f"cmpl-d{name}-{at}", token, size, tickets[0], answered))

        for index, (token, size) in enumerate(prompts):
            on_end = lambda ticket, index=index: prefilled(index, ticket)  # noqa: E731
            self.engines[p].add(
                Request(f"cmpl-p{name}-{index}", token, size, {"do_remote_decode": 1}, on_end)
            )

    @rule(which=WHICH)
    def step_one_engine(self, which):
        self.engines[which].step()

    @rule(steps=st.sampled_from([1, 4, 48]))
    def go_on(self, steps):
        for _ in range(steps):
            for engine in self.engines:
                engine.step()
            while self.world.move():
                pass
            self.world.advance(STEP_S)

    @rule(which=WHICH)
    def pause_or_resume(self, which):
        engine = self.engines[which]
        engine.is_paused = not engine.is_paused
        self.pausing[engine] = self.world.now

    @invariant()
    def a_pause_does_not_wait_long_for_leases(self):
        for engine, since in self.pausing.items():
            if engine.is_paused and self.world.now > since + PAUSE_LIMIT_S:
                assert not engine.held, "a pause never ended"

    def teardown(self):
        try:
            for engine in self.engines:
                engine.is_paused = False
            for _ in range(20 + 20 * len(self.unanswered)):
                if self.unanswered or any(engine.held for engine in self.engines):
                    self.go_on(1)
            assert not self.unanswered, "a request never ended"
            assert all(len(engine.free) == BLOCKS for engine in self.engines)
        finally:
            for engine in self.engines:
                stats = engine.stats.take()
                self.seen.update(stats.get("misses", []) + ["loaded"] * len(stats.get("bytes", ())))
                engine.worker.close()
            self.patch.undo()


def _explore(examples, **options):
    seen = Counter()
    options |= {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    chosen = settings(max_examples=examples, stateful_step_count=20, derandomize=True, **options)
    explore(lambda: Fleet(seen), settings=chosen)
    return seen


@pytest.mark.parametrize(
    "examples", [25, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
def test_every_request_ends(examples):
    assert _explore(examples).keys() >= {"loaded", "deadlock", "lease"}


@pytest.mark.parametrize(
    ("owner", "remedy", "symptom"),
    [
        (Consumer, "give_up_claims", "a request never ended"),
        (Producer, "end_an_unreachable_lease", "a request never ended"),
        pytest.param(Producer, "end_leases", "a pause never ended", marks=pytest.mark.slow),
    ],
)
def test_without_any_one_remedy_some_do_not(monkeypatch, owner, remedy, symptom):
    monkeypatch.setattr(owner, remedy, lambda _: None)
    with pytest.raises(AssertionError, match=symptom):
        _explore(2000, phases=[Phase.generate], report_multiple_bugs=False)
