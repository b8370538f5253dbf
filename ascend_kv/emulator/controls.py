"""Test controls for this process's emulator: fault injection, limits and counters."""

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .cann import STATUS_VALUES
from .errors import StatusError

_FALLIBLE_CALLS = (
    "init",
    "link_clusters",
    "unlink_clusters",
    "check_link_status",
    "allocate_cache",
    "deallocate_cache",
    "remove_cache_key",
    "pull_cache",
    "register_blocks_cache",
    "unregister_cache",
    "pull_blocks",
    # The listener's part of a link: the first step, and in hixl mode the second.
    "accept",
    "send_cache_table",
)


@dataclass(frozen=True)
class Counters:
    """A snapshot of the emulator's totals and current state."""

    # Totals since the process started, or since `reset`. Only pulls that succeeded count.
    pulls: int = 0
    descriptors: int = 0
    bytes: int = 0
    links_made: int = 0
    synchronisations: int = 0
    # The present state.
    live_links: int = 0
    regions: int = 0
    pool_bytes: int = 0
    pool_keys: int = 0
    # Further totals. They are not compared, because programs written for release 0.1.0 do not list them.
    launches: int = field(default=0, compare=False)  # of operators, on side streams
    uploads: int = field(default=0, compare=False)
    blocking_uploads: int = field(default=0, compare=False)
    starts: int = field(default=0, compare=False)  # calls of `init`


@dataclass
class Settings:
    """The hardware, limits and checks that `configure` changes."""

    max_links: int = 512
    check_destinations: bool = True
    check_side_streams: bool = True
    chip: str = "Ascend910B"
    has_driver_25_5: bool = True
    hccs_group: int = 16  # so many neighbouring devices share HCCS
    hccn_conf: str = ""  # a path
    max_registered_bytes: float = math.inf
    link_s_per_gb: float = 0  # to register memory with the NIC

    @property
    def is_a5(self) -> bool:
        return "Ascend950" in self.chip


settings = Settings()
read_gauges: Callable[[], dict[str, int]] = dict  # replaced by the engine's `gauges` while one runs

_lock = threading.Lock()
_totals: Counter[str] = Counter()
_statuses: defaultdict[str, deque[str]] = defaultdict(deque)
_delays: defaultdict[str, deque[float]] = defaultdict(deque)


def inject(call_name: str, status_name: str, times: int = 1) -> None:
    """Make the next `times` calls fail with a status, spelt with or without its `LLM_` prefix."""
    status = status_name.removeprefix("LLM_")
    _check_choice("call", call_name, _FALLIBLE_CALLS)
    _check_choice("status", status, tuple(name for name in STATUS_VALUES if name != "SUCCESS"))
    with _lock:
        _statuses[call_name].extend([status] * times)


def delay(call_name: str, seconds: float, times: int = 1) -> None:
    """Make the next `times` calls slow. `synchronize` stands for every kind of synchronisation."""
    _check_choice("call", call_name, (*_FALLIBLE_CALLS, "synchronize"))
    with _lock:
        _delays[call_name].extend([seconds] * times)


def configure(**changes: Any) -> None:
    """Change fields of `Settings`. None leaves one as it is."""
    Settings(**changes)  # raises for an unknown name
    vars(settings).update({name: value for name, value in changes.items() if value is not None})


def counters() -> Counters:
    gauges = read_gauges()
    with _lock:
        return Counters(**_totals, **gauges)


def reset() -> None:
    """Forget pending faults and delays, zero the totals and undo `configure`."""
    with _lock:
        _statuses.clear()
        _delays.clear()
        _totals.clear()
    configure(**vars(Settings()))


def count(**amounts: int) -> None:
    with _lock:
        _totals.update(amounts)


def apply_faults(call_name: str) -> None:
    """Apply the next delay and the next status that a test injected for this call."""
    with _lock:
        seconds = _delays[call_name].popleft() if _delays[call_name] else None
        status = _statuses[call_name].popleft() if _statuses[call_name] else None
    if seconds:
        time.sleep(seconds)
    if status:
        raise StatusError(status, "injected by a test")


def _check_choice(kind: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {kind} {value!r}; choose from {', '.join(choices)}")
