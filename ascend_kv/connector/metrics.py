"""Our statistics, as vLLM's log lines and Prometheus metrics. docs/monitoring.md lists the names."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from ascend_kv.connector.metadata import known_causes
from ascend_kv.connector.stats import Entries

_STAGES = ("queue", "link", "copy")
_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass
class Stats(KVConnectorStats):  # type: ignore[misc]
    """The measurements of some steps, and their summary for vLLM's log."""

    data: Entries

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        for entry, values in other.data.items():
            self.data.setdefault(entry, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        summary: dict[str, float] = {}
        if sizes := self.data.get("bytes"):
            summary = {"loads": len(sizes), "MiB loaded": round(sum(sizes) / 2**20, 1)}
            summary |= {f"mean {stage} ms": round(1000 * fmean(self.data[stage]), 2) for stage in _STAGES}
        for entry in ("misses", "failures", "borrows_lost"):
            summary |= {f"{entry} ({cause})": n for cause, n in Counter(self.data.get(entry, ())).items()}
        if "borrowed" in self.data:
            summary["tokens borrowed"] = sum(self.data["borrowed"])
        if "refused" in self.data:
            summary["refused prefills"] = len(self.data["refused"])
        if "leases" in self.data:
            summary["live leases"] = self.data["leases"][-1]
        if "expired" in self.data:
            summary["expired leases"] = len(self.data["expired"])
        return summary


class Prometheus(KVConnectorPromMetrics):  # type: ignore[misc]
    """Turns measurements into metrics, in vLLM's API server."""

    def __init__(
        self, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)

        def metric(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            # vLLM clears only metrics with its own prefix before it makes them again.
            names = [*labelnames, *labels]
            return kind(name=f"vllm:ascend_kv_{name}", documentation=text, labelnames=names, **options)

        counter, gauge = self._counter_cls, self._gauge_cls
        self._totals = {
            "bytes": metric(counter, "loaded_bytes", "KV loaded from producers."),
            "refused": metric(counter, "refused_prefills", "Requests failed here instead of being computed."),
            "borrowed": metric(counter, "borrowed_tokens", "Tokens whose KV was borrowed."),
            "expired": metric(counter, "expired_leases", "Leases that no decoder released."),
        }
        self._seconds = metric(
            self._histogram_cls, "load_seconds", "A load's slowest rank.", "stage", buckets=_BUCKETS_S
        )
        self._by_cause = {
            "misses": metric(counter, "misses", "Requests that came without a usable ticket.", "cause"),
            "failures": metric(counter, "failures", "Loads that failed after their claim.", "cause"),
            "borrows_lost": metric(counter, "borrows_lost", "Borrows that were computed instead.", "cause"),
        }
        self._leases = metric(gauge, "leases", "Leases that hold blocks.", multiprocess_mode="mostrecent")
        for labels in per_engine_labelvalues.values():  # a series that appears at 1 shows no increase
            for starts_at_zero in (*self._totals.values(), self._leases):
                starts_at_zero.labels(*labels)
            for stage in _STAGES:
                self._seconds.labels(*labels, stage)
            for cause in known_causes():
                self._by_cause["failures"].labels(*labels, cause)
            for cause in ("absent", *known_causes()):
                self._by_cause["borrows_lost"].labels(*labels, cause)
            for cause in ("absent", "deadlock", *known_causes()):
                self._by_cause["misses"].labels(*labels, cause)

    def observe(self, transfer_stats_data: Entries, engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for entry, values in transfer_stats_data.items():
            if entry == "leases":
                self._leases.labels(*labels).set(values[-1])
            elif entry in _STAGES:
                for seconds in values:
                    self._seconds.labels(*labels, entry).observe(seconds)
            elif entry in self._by_cause:
                for cause in values:
                    self._by_cause[entry].labels(*labels, cause).inc()
            else:
                self._totals[entry].labels(*labels).inc(sum(values))
