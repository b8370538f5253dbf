"""Prints the table of docs/ascend.md. It is MODELLED from the vendor's figures, and measures nothing."""

from collections import Counter
from typing import NamedTuple

from ascend_kv.tools.bench import models
from ascend_kv.transports.datadist import cost, profiles

_TOKENS = 8192
_SLOT_BYTES = 8 << 20
_LINK = "a2/two-hosts/roce"


class _Case(NamedTuple):
    """One decode rank's share of a request."""

    label: str
    model: str
    tp: int | None = None
    sources: int = 1  # the prefill ranks that it reads, each with a slice of every block
    is_hnd: bool = True


_CASES = [
    _Case("Qwen2.5-7B", "qwen2.5-7b"),
    _Case("Llama-3-8B", "llama-3-8b"),
    _Case("Qwen3-235B, TP 8", "qwen3-235b"),
    _Case("DeepSeek-V3", "deepseek-v3"),
    _Case("Llama-3-8B, TP 8 to 4, HND", "llama-3-8b", 4, sources=2),
    _Case("The same in NHD", "llama-3-8b", 4, sources=2, is_hnd=False),
]


def _row(case: _Case) -> list[str]:
    workload = models.find(case.model, _TOKENS, case.tp)
    slices = [size // case.sources for size in workload.block_bytes * case.sources]
    runs = {size: count * workload.pulled for size, count in Counter(slices).items()}
    row = [case.label, f"{workload.size / 1e6:.0f}", f"{sum(runs.values()):,}" if case.is_hnd else "none"]
    for path in ("default", "hixl_cs"):
        profile = profiles.load(f"{_LINK}/{path}")
        estimate = cost.estimate(runs, profile, _SLOT_BYTES, len(slices))
        is_packed = estimate.prefers_packed or not case.is_hnd
        seconds = estimate.packed_link_s + estimate.packing_s if is_packed else estimate.direct_s
        share = workload.size / seconds / 1e9 / max(profile.gb_per_s)
        row += [f"{seconds * 1e3:.0f} {'packed' if is_packed else 'direct'}", f"{share:.0%}"]
    return row


def table() -> str:
    headings = (
        "Model",
        "MB",
        "Descriptors, direct",
        "listen, ms",
        "Of the peak",
        "`auto` on 9.1, ms",
        "Of the peak",
    )
    lines = [f"| {' | '.join(row)} |" for row in (headings, *map(_row, _CASES))]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(headings) - 1), *lines[1:]])


if __name__ == "__main__":
    print(table())
