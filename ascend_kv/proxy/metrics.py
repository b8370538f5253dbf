"""What `/metrics` serves. No label takes its value from a client.

Each series exists before its first event, because `rate` misses one that starts above zero.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Literal, TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ascend_kv.discovery.registration import Role

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

State = Literal["starting", "serving", "resting", "unreachable", "draining", "drained", "gone"]
Cause = Literal["refused", "broken", "stalled", "status"]
Stage = Literal["receive", "retries", "prefill", "first_output", "decode"]

UNKNOWN_MODEL = "unknown"
_SECONDS = 0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120
_STATUSES = 200, 400, 401, 404, 413, 429, 499, 500, 502, 503, 504
_OUTCOMES = "served", "rejected", *get_args(Cause)
_FRAME_CAUSES = "malformed", "version", "unauthenticated", "replayed", "capacity"
_INSTANCE = {"role": (), "address": ()}

M = TypeVar("M", Counter, Gauge, Histogram)


def _metric(kind: type[M], name: str, meaning: str, **labels: Sequence[object]) -> M:
    """Makes a metric, with a series for each combination of the labels' known values."""
    options = {"buckets": _SECONDS} if kind is Histogram else {}
    metric = kind(f"ascend_kv_proxy_{name}", meaning, labels, registry=REGISTRY, **options)  # type: ignore[arg-type]
    for values in product(*labels.values()) if labels else ():
        metric.labels(*values)
    return metric


requests = _metric(Counter, "requests", "Completions, by status; 499 if the client left", status=_STATUSES)
failures = _metric(
    Counter,
    "failed_attempts",
    "Attempts that an engine failed, retried or not",
    role=get_args(Role),
    cause=get_args(Cause),
)
recomputed = _metric(Counter, "recomputed", "Choices that a D handed back unfinished")
skipped_prefills = _metric(
    Counter, "skipped_prefills", "Requests sent straight to a D", reason=("cached", "no_prefiller")
)
releases = _metric(Counter, "releases", "Tickets given back to their P", outcome=("done", "failed"))
dropped_frames = _metric(Counter, "dropped_frames", "Registrations not accepted", cause=_FRAME_CAUSES)
dropped_connections = _metric(
    Counter, "dropped_connections", "Clients cut off for silence", cause=("idle", "crowded")
)
stalled_seconds = _metric(Counter, "stalled_seconds", "Time for which the proxy itself did not run")
instances = _metric(Gauge, "instances", "Engines that the proxy knows", role=(), state=())
active = _metric(Gauge, "active_requests", "Completions in progress")
held_bytes = _metric(Gauge, "held_bytes", "The bodies of requests in progress")
prefill_seconds = _metric(Histogram, "prefill_seconds", "From asking P to its answer")
first_byte_seconds = _metric(Histogram, "first_byte_seconds", "From a streamed request to its first event")

instance_state = _metric(Gauge, "instance_state", "1 for an engine's state", **_INSTANCE, model=(), state=())
instance_requests = _metric(
    Gauge, "instance_requests", "An engine's requests in progress", **_INSTANCE, model=()
)
_instance_attempts = _metric(Counter, "instance_attempts", "An engine's attempts", **_INSTANCE, outcome=())
_instance_rests = _metric(Counter, "instance_rests", "Rests that an engine was given", **_INSTANCE)
_instance_seconds = _metric(Histogram, "instance_seconds", "Until an engine's first output", **_INSTANCE)

_model_requests = _metric(Counter, "model_requests", "Completions, by model", model=(), status=())
_model_seconds = _metric(Histogram, "model_stage_seconds", "A completion's stages", model=(), stage=())


class InstanceMetrics:
    """The counters of one instance."""

    def __init__(self, role: Role, address: str) -> None:
        self._labels = role, address
        self.attempts = {each: _instance_attempts.labels(role, address, each) for each in _OUTCOMES}
        self.rests = _instance_rests.labels(role, address)
        self.seconds = _instance_seconds.labels(role, address)

    def remove(self) -> None:
        """Removes the series, or they would pile up as pods come and go."""
        with suppress(KeyError):
            for outcome in _OUTCOMES:
                _instance_attempts.remove(*self._labels, outcome)
            _instance_rests.remove(*self._labels)
            _instance_seconds.remove(*self._labels)


def add_model(model: str) -> None:
    for status in _STATUSES:
        _model_requests.labels(model, status)
    for stage in get_args(Stage):
        _model_seconds.labels(model, stage)


def count_request(model: str, status: int, stages: dict[Stage, float]) -> None:
    requests.labels(status).inc()
    _model_requests.labels(model, status).inc()
    for stage, seconds in stages.items():
        _model_seconds.labels(model, stage).observe(seconds)


add_model(UNKNOWN_MODEL)
