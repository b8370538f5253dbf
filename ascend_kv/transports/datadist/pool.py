"""Keyed rows of bytes in LLMDataDist's own pool, the only memory that its kv_cache_manager can move."""

import hmac
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ascend_kv.base.net import Address
from ascend_kv.errors import ClosedError, ConfigError
from ascend_kv.memory import npu
from ascend_kv.memory.tensor_meta import TensorMeta
from ascend_kv.transports.datadist import devices, library
from ascend_kv.transports.datadist.library import LINK_LOST, TIMEOUTS, StatusError, statuses

_USABLE_SHARE = 0.95  # the library's default llm.MemoryUtilization
_SLACK_BYTES = 1 << 20  # for the small rows beside each tensor
_LINK_TIMEOUT_S = 20


class Pool:
    """One end of a transfer through the pool. A row is a cache of one tensor of bytes, found by its name.

    Methods raise StatusError. A lock serialises them, because the library takes one call at a time.
    """

    def __init__(
        self,
        cluster_id: int,
        address: Address,
        *,
        listens: bool,
        device_index: int,
        size: int,
        timeout_s: float,
        secret: bytes,
    ) -> None:
        """`address` is this side's device IP. Only the side that listens can publish."""
        library.load()
        self.device = npu.Device(device_index)
        if devices.generation(self.device.name) == "a5":
            raise ConfigError(
                "Atlas A5 has no LLMDataDist pool; leave out the device IPs, and use the transport datadist"
            )
        self.description = f"NPU {devices.physical_id(device_index)} (device IP {address.host})"
        self._cluster_id = cluster_id
        self._ip = address.host
        self._timeout_s = timeout_s
        self._secret = secret
        self._lock = threading.RLock()
        self._links: dict[int, Any] = {}
        self._resting: list[tuple[float, Any]] = []  # rows that a NIC may still write, and until when
        self._closed = False
        properties: dict[str, object] = {
            "sync_kv_timeout": library.milliseconds(timeout_s),
            "ge_options": {"ge.flowGraphMemMaxSize": str(int(size / _USABLE_SHARE) + _SLACK_BYTES)},
        }
        if listens:
            properties["listen_ip_info"] = str(address)
        self._instance = library.Instance(
            "PROMPT" if listens else "DECODER", cluster_id, device_index, properties, self.description
        )
        self._manager = self._instance.datadist.kv_cache_manager

    def publish(self, name: str, meta: TensorMeta, data: torch.Tensor | None) -> None:
        """Allocates a named row and copies `data` into it. One pull consumes the row.

        A peer can pull the row as soon as it is allocated, but it holds `data` only when this returns.
        """
        with self._row(meta.size, name) as row:
            if data is not None:
                self._copy(
                    row, data if npu.is_npu_tensor(data) else self.device.upload(data), meta, into_row=True
                )

    def withdraw(self, name: str) -> None:
        with self._calling():
            self._manager.remove_cache_key(self._key(self._cluster_id, name))

    def pull(
        self,
        producer: int,
        at: Address,
        name: str,
        meta: TensorMeta,
        *,
        keep: bool = True,
        consume: bool = True,
    ) -> torch.Tensor:
        """Pulls a row into a new tensor. Fails at once with KV_CACHE_NOT_EXIST if the row is not there.

        Without `keep` the tensor is left unwritten. Without `consume` the row stays with the producer.
        """
        options = {} if consume else {"src_cache_offset": 0}  # with any offset, the library leaves the key
        with self._row(meta.size) as row:
            if producer not in self._links:
                cluster = self._instance.cluster(producer, self._ip, at)
                self._instance.link(cluster, min(self._timeout_s, _LINK_TIMEOUT_S))
                self._links[producer] = cluster
            try:
                with statuses():
                    self._manager.pull_cache(self._key(producer, name), row, 0, **options)
            except StatusError as error:
                if error.name in LINK_LOST:
                    self._instance.unlink(self._links.pop(producer), self._timeout_s)
                raise
            data = self.device.empty(meta.size)
            if keep:
                self._copy(row, data, meta, into_row=False)
            return data

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for cluster in self._links.values():
                # An unforced unlink also tells the producer, and so fails if the producer has gone.
                if not self._instance.unlink(cluster, min(self._timeout_s, 2), force=False):
                    self._instance.unlink(cluster, self._timeout_s)
            self._instance.finalize()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._lock, statuses():
            if self._closed:
                raise ClosedError("the pipe has been closed")
            yield

    @contextmanager
    def _row(self, size: int, name: str | None = None) -> Iterator[Any]:
        """Allocates a row for the duration of the block. A named row's key keeps its memory afterwards."""
        with self._calling():
            keys = [self._key(self._cluster_id, name)] if name else []
            while self._resting and self._resting[0][0] <= time.monotonic():
                self._manager.deallocate_cache(self._resting.pop(0)[1])
            row = self._manager.allocate_cache(self._instance.bytes_desc(1, 1, size), keys)
            has_timed_out = False
            try:
                yield row
            except StatusError as error:
                has_timed_out = error.name in TIMEOUTS and not isinstance(error, library.LinkError)
                raise
            finally:
                if has_timed_out:
                    self._resting.append((time.monotonic() + library.retransmission_s(), row))
                else:
                    self._manager.deallocate_cache(row)

    def _copy(self, row: Any, data: torch.Tensor, meta: TensorMeta, *, into_row: bool) -> None:
        """Copies between a row and a tensor.

        It waits for the device, because neither a pull nor freeing the row would.
        """
        shape, dtype = npu.fillable(meta.shape, meta.dtype)
        pooled = self.device.wrap(row.per_device_tensor_addrs[0][0], shape, dtype)
        ours = data.view(dtype).view(shape)
        self.device.fill(*((pooled, ours) if into_row else (ours, pooled)))
        self.device.fence()()

    def _key(self, cluster_id: int, name: str) -> Any:
        """Derives a row's CacheKey from its name and the secret.

        124 bits of an HMAC fill the key's two numbers, so a peer without the secret cannot name a row.
        """
        digest = hmac.digest(self._secret, f"pool {name}".encode(), "sha256")[:16]
        req_id, model_id = (int.from_bytes(half, "little") >> 2 for half in (digest[:8], digest[8:]))
        return self._instance.api.CacheKey(cluster_id, req_id, model_id)
