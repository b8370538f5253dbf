"""What `/metrics` serves. No label takes its value from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS = 0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"ascend_kv_proxy_{name}", meaning, labels, registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"ascend_kv_proxy_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"ascend_kv_proxy_{name}", meaning, buckets=_SECONDS, registry=REGISTRY)


requests = _counter("requests", "Completions, by status; 499 if the client left", "status")
failures = _counter("failed_attempts", "Attempts that an engine failed, retried or not", "role", "cause")
recomputed = _counter("recomputed", "Choices that a D handed back unfinished")
releases = _counter("releases", "Tickets given back to their P", "outcome")
dropped_frames = _counter("dropped_frames", "Registrations that were not accepted", "cause")
dropped_connections = _counter("dropped_connections", "Clients cut off for silence", "cause")
instances = _gauge("instances", "Engines that the proxy knows", "role", "state")
active = _gauge("active_requests", "Completions in progress")
prefill_seconds = _histogram("prefill_seconds", "From asking P to its answer")
first_byte_seconds = _histogram("first_byte_seconds", "From a streamed request to its first event")
