"""A check for each assumption. A function's name is the check's, and its docstring states the assumption."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ascend_kv.base import versions
from ascend_kv.errors import KVError
from ascend_kv.tools.accept import routes
from ascend_kv.tools.accept.subjects import BLOCK_BYTES, BareLibrary, BusyNode, Hardware, OneDevice, PoolEnd
from ascend_kv.tools.child import Child
from ascend_kv.transports.datadist import devices
from ascend_kv.transports.datadist.library import LINK_LOST, TIMEOUTS

_STEP_S = 180
_OVER_THE_LIMIT_BYTES = 52 * 10**9
_MADE_UP_DEVICE_IPS = "198.51.100.10", "198.51.100.20"  # the emulator uses these only as socket names


class Outcome(NamedTuple):
    """What a check found. It only observes where the library works either way."""

    verdict: Literal["holds", "fails", "observed", "not tried"]
    detail: str


@dataclass
class Trial:
    """One check's devices and mode, and the processes that it has started."""

    devices: tuple[int, int]
    hardware: tuple[Hardware, Hardware]
    emulate: str | None
    mode: str
    children: ExitStack

    @property
    def blocks(self) -> int:
        return 4 if self.emulate else 512

    def start(self, kind: Callable[..., object], side: int, *arguments: Any) -> Child:
        env = {"HCCL_RDMA_TIMEOUT": "14"} if self.emulate else {}  # there is no NIC to wait for
        child = Child(kind, self.devices[side], self.emulate, *arguments, env=env, timeout_s=_STEP_S)
        self.children.enter_context(child).finish()
        return child

    def linked_pair(self, timeout_s: float) -> tuple[Child, Child]:
        owner, reader = (self.start(BareLibrary, side, self.mode, self.blocks, timeout_s) for side in (0, 1))
        if (status := reader.link(owner.address())) != "SUCCESS":
            raise KVError(f"the link gave {status}")
        return owner, reader


def _holds_if(condition: object, detail: str) -> Outcome:
    return Outcome("holds" if condition else "fails", detail)


def loopback(trial: Trial) -> Outcome:
    """A loopback host links two devices of one machine, and a region may be part of an allocation."""
    status = trial.linked_pair(10)[1].pull(1)
    return _holds_if(status == "SUCCESS", f"a pull gave {status}")


def expandable_segments(trial: Trial) -> Outcome:
    """A region may span several of torch's expandable segments."""
    with _variable("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True"):
        result = routes.measure(trial.devices, trial.emulate, "datadist", "W4", trial.mode, "direct")
    return Outcome("holds", f"{result['bytes'] >> 20} MiB arrived")


def write_order(trial: Trial) -> Outcome:
    """Waiting for an event on another thread orders a device's writes before LLMDataDist's reads."""
    owner, reader = (trial.start(BusyNode, side, trial.mode, trial.blocks) for side in (0, 1))
    found = [reader.pull(owner.add_and_offer(100)) for _ in range(3)]
    return _holds_if(
        found == [(n, n) for n in (100, 200, 300)], f"after each 100 additions, words were {found}"
    )


def late_writes(trial: Trial) -> Outcome:
    """After a timeout and a forced unlink, no write lands later than the NIC may retransmit."""
    # On hardware, a frozen process still serves reads, so the pull must be too long for its timeout.
    owner, reader = trial.linked_pair(1 if trial.emulate else 0.001)
    if trial.emulate:
        reader.pull(1)
    os.kill(owner.pid, signal.SIGSTOP)
    trial.children.callback(owner.kill)
    if (status := reader.pull(trial.blocks)) not in TIMEOUTS:
        return Outcome("not tried", f"the pull gave {status}, and no timeout")
    last_s, window_s = reader.watch_after_unlinking()
    landed = "no write landed" if last_s is None else f"the last write landed after {last_s:.2f} s"
    return _holds_if((last_s or 0) <= window_s, f"{landed}; a failed pull waits {window_s:.2f} s")


def dead_peer(trial: Trial) -> Outcome:
    """A pull from a dead peer gives a status that we take for a lost link."""
    owner, reader = trial.linked_pair(10)
    owner.kill()
    began = time.monotonic()
    status = reader.pull(1)
    return _holds_if(status in LINK_LOST, f"it gave {status} after {time.monotonic() - began:.1f} s")


def both_dial(trial: Trial) -> Outcome:
    """Two peers that dial each other at once get an answer within their timeout."""
    ends = [trial.start(BareLibrary, side, trial.mode, 2, 10) for side in (0, 1)]
    for end, address in zip(ends, [end.address() for end in reversed(ends)], strict=True):
        end.begin("link", address, 5)
    return Outcome("observed", "they got " + " and ".join(Child.finish_all(ends)))


def same_npu(trial: Trial) -> Outcome:
    """Two processes on one NPU cannot link."""
    first = trial.start(BareLibrary, 0, trial.mode, 2, 10)
    try:
        second = trial.start(BareLibrary, 0, trial.mode, 2, 10)
    except KVError as error:
        return Outcome("observed", f"the second did not start: {error}")
    return Outcome("observed", f"the link gave {second.link(first.address())}")


def over_50_gb(trial: Trial) -> Outcome:
    """A process may register more than the manuals' 50 GB, and link within 1 s for each GB."""
    if min(each.free_bytes or 0 for each in trial.hardware) < _OVER_THE_LIMIT_BYTES * 1.02:
        return Outcome("not tried", "it needs 53 GB free on both NPUs")
    blocks = _OVER_THE_LIMIT_BYTES // BLOCK_BYTES
    owner, reader = (trial.start(BareLibrary, side, trial.mode, blocks, 10) for side in (0, 1))
    began = time.monotonic()
    status = reader.link(owner.address(), 10 + _OVER_THE_LIMIT_BYTES / 1e9)
    detail = f"the link gave {status} after {time.monotonic() - began:.1f} s"
    works = status == "SUCCESS" and reader.pull(1) == "SUCCESS"
    return _holds_if(works, detail if works else f"{detail}; set max_registered_bytes to 50e9")


def release(trial: Trial) -> Outcome:
    """The installed package matches the vendor's source: its status codes are ints from CANN 9.1."""
    if not (cann := trial.emulate or versions.installed().get("CANN")):
        return Outcome("not tried", "CANN's version is not recorded here")
    are_ints = trial.hardware[0].has_int_statuses
    return _holds_if(
        are_ints == (versions.series(cann) >= (9, 1)), f"on {cann} they are {'not ' * (not are_ints)}ints"
    )


def operators(trial: Trial) -> Outcome:
    """Gathers and scatters on dense views, of int32 and of int8, are right and make no copy of the cache."""
    device = trial.start(OneDevice, 0)
    (word_s, word_bytes), (byte_s, byte_bytes) = (device.pack(trial.blocks, size) for size in (4096, 1026))
    if trial.emulate:
        return Outcome("holds", "the bytes were right; time and memory mean nothing on the emulator")
    extra = max(word_bytes, byte_bytes)
    detail = f"int32 took {word_s * 1e6:.0f} us and int8 {byte_s * 1e6:.0f}, with {extra:,} bytes to spare"
    return _holds_if(extra < trial.blocks * BLOCK_BYTES // 2, detail)


def pinned_memory(trial: Trial) -> Outcome:
    """Copies to and from pinned memory have finished when their event has."""
    result = routes.measure(trial.devices, trial.emulate, "local", "W3", None, "packed")
    return Outcome("holds", f"{result['bytes'] >> 20} MiB arrived through the host")


def pool(trial: Trial) -> Outcome:
    """On the pool, scatter_update_ moves any bytes, an offset leaves the key, and small keys fit 1 MiB."""
    ips = _MADE_UP_DEVICE_IPS if trial.emulate else tuple(each.device_ip for each in trial.hardware)
    if devices.generation(trial.hardware[0].chip) == "a5" or not all(ips):
        return Outcome("not tried", "it needs Atlas A2 or A3, and both device IPs in hccn.conf")
    sender, receiver = (
        trial.start(PoolEnd, side, role, ips) for side, role in enumerate(("kv_producer", "kv_consumer"))
    )
    sender.send()
    return Outcome("holds", f"{receiver.receive()} tensors arrived")


Check = Callable[[Trial], Outcome]
IN_EACH_MODE: list[Check] = [
    loopback,
    expandable_segments,
    write_order,
    late_writes,
    dead_peer,
    both_dial,
    same_npu,
    over_50_gb,
]
ONCE: list[Check] = [release, operators, pinned_memory, pool]


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.copy()
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
