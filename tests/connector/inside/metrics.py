from collections import Counter
from collections.abc import Iterable
from typing import Any


def by_name(snapshot: Iterable[Any]) -> Counter[str]:
    """vLLM's metrics as "name" or "name:label". A histogram gives its count."""
    found: Counter[str] = Counter()
    for metric in snapshot:
        labels = [value for key, value in metric.labels.items() if key in ("source", "cause", "stage")]
        value = metric.count if hasattr(metric, "count") else getattr(metric, "value", 0)
        found[":".join([metric.name.removeprefix("vllm:"), *labels])] += value
    return found
