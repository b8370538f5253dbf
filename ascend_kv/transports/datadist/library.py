"""Wraps the llm_datadist package: its import, its one instance per process, and its status codes."""

import importlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ascend_kv import errors
from ascend_kv.base.net import Address
from ascend_kv.errors import ConfigError, KVError
from ascend_kv.transports.datadist import devices

_CHECK_THE_LINK = (
    "check that the peer is up, that `hccn_tool -i <device> -ping -g address <peer's device IP>` answers, "
    "and that TLS is set alike on both devices"
)
_ERRORS: dict[str, tuple[type[KVError], str]] = {
    "TIMEOUT": (errors.DeadlineError, f"raise timeout_s, or {_CHECK_THE_LINK}"),
    "WAIT_PROCESS_TIMEOUT": (errors.DeadlineError, f"raise timeout_s, or {_CHECK_THE_LINK}"),
    "LINK_FAILED": (errors.PeerError, _CHECK_THE_LINK),
    "NOT_YET_LINK": (errors.PeerError, _CHECK_THE_LINK),
    "ALREADY_LINK": (
        errors.PeerError,
        "the link stays half made, though the library was restarted; the peer's CANN log says why its list "
        "of caches does not come (ASCEND_GLOBAL_LOG_LEVEL=1)",
    ),
    "KV_CACHE_NOT_EXIST": (errors.LeaseError, "the peer no longer has that memory; prefill again"),
    "FEATURE_NOT_ENABLED": (
        ConfigError,
        "the two have no HCCS between them; set HCCL_INTRA_ROCE_ENABLE=1 on both",
    ),
    "OUT_OF_MEMORY": (errors.CapacityError, "leave more device memory free"),
    "DEVICE_OUT_OF_MEMORY": (errors.CapacityError, "raise kv_buffer_size, or leave more device memory free"),
    "PARAM_INVALID": (errors.DeviceError, "check that both sides run the same CANN release and mode"),
    "SUSPECT_REMOTE_ERROR": (errors.DeviceError, "the peer's device memory faulted; restart the peer"),
    "DEVICE_MEM_ERROR": (errors.DeviceError, "this device's memory faulted; restart this worker"),
}

TIMEOUTS = frozenset({"TIMEOUT", "WAIT_PROCESS_TIMEOUT"})
LINK_LOST = TIMEOUTS | {"FAILED", "NOT_YET_LINK", "SUSPECT_REMOTE_ERROR", "UNKNOWN_ERROR"}
"""After one of these statuses a link is unusable until it has been force-unlinked and linked again."""

_one_instance = threading.Lock()


class StatusError(Exception):
    """An LLMDataDist status other than SUCCESS.

    It is identified by name, because its number and its class differ between CANN releases.
    """

    _default: tuple[type[KVError], str] = (
        errors.DeviceError,
        "the peer may have died; CANN's log has more (ASCEND_GLOBAL_LOG_LEVEL=1)",
    )

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name

    def explained(self, action: str, *likelier: str) -> KVError:
        """Returns the KVError for this status, with the action that failed and the remedies to try."""
        kind, remedy = _ERRORS.get(self.name, self._default)
        return kind(f"LLMDataDist gave {self.name} while {action}: {'; else '.join([*likelier, remedy])}")


class LinkError(StatusError):
    """A status that an attempt to link gave. No bytes were under way."""

    _default = errors.PeerError, _CHECK_THE_LINK


@contextmanager
def statuses() -> Iterator[None]:
    """Turns LLMDataDist's exceptions into StatusError."""
    # From CANN 9.1 the pool's manager raises another package's LLMException. Both are RuntimeErrors.
    try:
        yield
    except RuntimeError as error:
        if not hasattr(error, "status_code"):
            raise
        raise StatusError(error.status_code.name.removeprefix("LLM_")) from error


def load() -> Any:
    try:
        return importlib.import_module("llm_datadist")
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"transfers between NPUs need llm_datadist, which cannot be imported ({error}). It ships with "
            "CANN: install the CANN toolkit (8.5 or later, or 8.2 for a pipe's pool), source its "
            "set_env.sh, and install the torch-npu that matches. "
            "Without an NPU, set the transport to local or tcp"
        ) from None


def retransmission_s() -> float:
    """How long after a timeout the NIC may still write, by HCCL's two variables. By default it is 34 s."""

    def number(variable: str, default: int, most: int) -> int:
        text = os.environ.get(variable, "").strip()
        return int(text) if text.isdecimal() and int(text) <= most else default

    return 4.096e-6 * (1 << number("HCCL_RDMA_TIMEOUT", 20, 31)) * (number("HCCL_RDMA_RETRY_CNT", 7, 7) + 1)


class Instance:
    """The process's LLMDataDist, from `init` to `finalize`."""

    def __init__(
        self, role: str, cluster_id: int, device: int, properties: Mapping[str, object], where: str
    ) -> None:
        self.api = load()
        self._config = self.api.LLMConfig()
        for name, value in {"device_id": device, **properties}.items():
            setattr(self._config, name, value)
        self._identity = self.api.LLMRole[role], cluster_id
        self._device, self._where = device, where
        self._changed = threading.Condition()
        self._calls = 0
        self._is_restarting = False
        self._unfinished_restart: Callable[[], None] | None = None
        if not _one_instance.acquire(blocking=False):
            raise ConfigError(
                "LLMDataDist allows one instance a process, and a pipe on its pool cannot share it with "
                "another pipe or a Node; close the other, or use a process of its own"
            )
        try:
            self._start()
        except BaseException:
            _one_instance.release()
            raise

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Keeps the library from restarting while it is called, and turns its exceptions into StatusError."""
        if self._unfinished_restart and not self._is_restarting:
            self.restart(self._unfinished_restart)
        with self._changed:
            self._changed.wait_for(lambda: not self._is_restarting)
            if self._unfinished_restart:
                raise StatusError("ENGINE_FINALIZED")
            self._calls += 1
        try:
            with statuses():
                yield
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def restart(self, register_again: Callable[[], None]) -> None:
        """Finalizes the library once its calls have ended, and starts it again. Every link is then down.

        If that fails, the next call tries again.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._is_restarting)
            self._is_restarting, self._unfinished_restart = True, register_again
            self._changed.wait_for(lambda: not self._calls)
        try:
            self.datadist.finalize()
            self._start()
            with statuses():
                register_again()
            self._unfinished_restart = None
        finally:
            with self._changed:
                self._is_restarting = False
                self._changed.notify_all()

    def cluster(self, cluster_id: int, our_ip: str, theirs: Address) -> Any:
        cluster = self.api.LLMClusterInfo()
        cluster.remote_cluster_id = cluster_id
        cluster.append_local_ip_info(our_ip, 0)
        cluster.append_remote_ip_info(*theirs)
        return cluster

    def link(self, cluster: Any, timeout_s: float) -> bool:
        """Makes a link. Returns False if the library says that it has one already."""
        # Failures are returned, not raised. With device TLS on, a link needs 2 s.
        with self.calling():
            overall, each = self.datadist.link_clusters([cluster], milliseconds(max(timeout_s, 2)))
        if failures := [name for name in _names([*each, overall]) if name not in ("SUCCESS", "ALREADY_LINK")]:
            raise LinkError(failures[0])
        return "ALREADY_LINK" not in _names(each)

    def unlink(self, cluster: Any, timeout_s: float, *, force: bool = True) -> bool:
        """Drops a link, and returns whether that succeeded.

        With `force` it drops only this end, and needs no live peer.
        """
        if self._unfinished_restart and not self._is_restarting:
            return True
        try:
            with self.calling():
                overall, each = self.datadist.unlink_clusters([cluster], milliseconds(timeout_s), force)
        except StatusError:
            return False
        return set(_names([*each, overall])) == {"SUCCESS"}

    def bytes_desc(self, tensors: int, rows: int, row_bytes: int) -> Any:
        """Returns a CacheDesc of raw bytes.

        It declares int8, because the library has no fp8 and needs only the sizes.
        """
        return self.api.CacheDesc(tensors, [rows, row_bytes], self.api.DataType.DT_INT8)

    def finalize(self) -> None:
        """Shuts LLMDataDist down. No other call may be in progress."""
        try:
            self.datadist.finalize()
        finally:
            _one_instance.release()

    def _start(self) -> None:
        try:
            with statuses():
                self.datadist = self.api.LLMDataDist(*self._identity)
                self.datadist.init(self._config.generate_options())
        except StatusError as error:
            failed = f"LLMDataDist gave {error.name} while starting on {self._where}"
            if problem := devices.why_library_cannot_read(
                devices.HCCN_CONF, devices.physical_id(self._device)
            ):
                raise ConfigError(f"{failed}: {problem}") from error
            raise errors.DeviceError(
                f"{failed}: check that the address is ours, that the port is free, that no other process or "
                "library uses the device, and for hixl mode on CANN 9.1 that the driver is 25.5 or later"
            ) from error


def milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 1)


def _names(codes: Sequence[Any]) -> list[str]:
    return [code.name.removeprefix("LLM_") for code in codes]
