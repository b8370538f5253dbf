"""What the checks run, each in a process of its own, so that a hang or a crash fails only that check."""

import time
from typing import Any, NamedTuple

import numpy as np
import torch

from ascend_kv.base import config, net
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.core.node import Node
from ascend_kv.errors import ConfigError, KVError
from ascend_kv.memory import device_copy, npu
from ascend_kv.memory.plan import Copy
from ascend_kv.memory.tensors import Memory
from ascend_kv.tools.bench.tensors import select_device
from ascend_kv.transports.datadist import devices, library, modes
from ascend_kv.transports.datadist.library import StatusError

BLOCK_BYTES = 1 << 20
_HOST = "127.0.0.1"
_LINK_S = 10
_POLL_S = 0.02


class Hardware(NamedTuple):
    """What one NPU is, and what it offers."""

    chip: str
    modes: dict[str, str]  # each value of datadist_mode that works, with what it selects
    has_int_statuses: bool
    free_bytes: int | None  # None on the emulator
    device_ip: str | None


class OneDevice:
    """An NPU by itself."""

    def __init__(self, index: int, emulate: str | None) -> None:
        self._device, self._emulate = select_device(index, emulate), emulate

    def describe(self) -> Hardware:
        found = {}
        for name in ("listen", "hixl"):
            try:
                found[name] = str(modes.resolve(Settings(datadist_mode=name), self._device.name))
            except ConfigError:
                continue
        return Hardware(
            self._device.name,
            found,
            issubclass(library.load().LLMStatusCode, int),
            None if self._emulate else self._device.free_bytes(),
            devices.device_ip(devices.physical_id(self._device.index)),
        )

    def pack(self, blocks: int, length: int) -> tuple[float, int | None]:
        """Moves `length` bytes of two blocks to two others, by way of a buffer, and checks the whole cache.

        Returns the seconds of one gather and scatter, and the most device memory that they allocated.
        """
        expected = torch.randint(-128, 128, (blocks, BLOCK_BYTES), dtype=torch.int8)
        cache = Memory([self._device.upload(expected)], self._device)
        plan = [Copy(0, 0, np.array([2, 0]), np.array([1, 3]), length)]
        expected[[1, 3], :length] = expected[[2, 0], :length]
        buffer, runtime, seconds = self._device.empty(2 * length), vars(torch)["npu"], []
        self._device.fence()()
        if not self._emulate:
            runtime.reset_peak_memory_stats()
        for _ in range(10):
            began = time.perf_counter()
            with self._device.side_stream():
                device_copy.gather(plan, cache, buffer)
                device_copy.scatter(plan, buffer, cache)
                self._device.fence()()
            seconds.append(time.perf_counter() - began)
        extra = None if self._emulate else runtime.max_memory_allocated() - runtime.memory_allocated()
        if not torch.equal(cache.tensors[0].cpu(), expected):
            raise KVError("wrong bytes arrived")
        return min(seconds), extra


class BareLibrary:
    """LLMDataDist with one registered cache, and none of our care around it. Calls return its status."""

    def __init__(self, index: int, emulate: str | None, mode: str, blocks: int, timeout_s: float) -> None:
        self._device = select_device(index, emulate)
        settings = config.parse(Settings, {"datadist_mode": mode, "timeout_s": timeout_s})
        self._address = Address(_HOST, net.free_port())
        properties = modes.properties(modes.resolve(settings, self._device.name), settings)
        properties["listen_ip_info"] = str(self._address)
        self._instance = library.Instance("PROMPT", self._address.port, index, properties, f"NPU {index}")
        self.close = self._instance.finalize
        self._cache = npu.aligned_empty(self._device, blocks * BLOCK_BYTES).fill_(1)
        self._device.fence()()
        self._handle = self._instance.datadist.cache_manager.register_blocks_cache(
            self._instance.bytes_desc(1, blocks, BLOCK_BYTES),
            [self._cache.data_ptr()],
            self._instance.api.BlocksCacheKey(self._address.port, 0),
        )

    def address(self) -> Address:
        return self._address

    def link(self, peer: Address, timeout_s: float = _LINK_S) -> str:
        self._peer = self._instance.cluster(peer.port, _HOST, peer)
        try:
            return "SUCCESS" if self._instance.link(self._peer, timeout_s) else "ALREADY_LINK"
        except StatusError as error:
            return error.name

    def pull(self, blocks: int) -> str:
        key, ids = self._instance.api.BlocksCacheKey(self._peer.remote_cluster_id, 0), list(range(blocks))
        try:
            with self._instance.calling():
                self._instance.datadist.cache_manager.pull_blocks(key, self._handle, ids, ids)
        except StatusError as error:
            return error.name
        return "SUCCESS"

    def watch_after_unlinking(self) -> tuple[float | None, float]:
        """Returns the seconds until the last write that landed, if any, and how long a pull would wait."""
        self._instance.unlink(self._peer, _LINK_S)
        began, window_s, last_s = time.monotonic(), library.retransmission_s(), None
        self._cache.zero_()
        while time.monotonic() < began + 1.25 * window_s:
            time.sleep(_POLL_S)
            if self._cache.count_nonzero():
                last_s = time.monotonic() - began
                self._cache.zero_()
        return last_s, window_s


class BusyNode:
    """A Node whose device is still writing the blocks when they are offered."""

    def __init__(self, index: int, emulate: str | None, mode: str, blocks: int) -> None:
        device = select_device(index, emulate)
        self._cache = (
            npu.aligned_empty(device, blocks * BLOCK_BYTES).view(torch.int32).view(blocks, -1).zero_()
        )
        self._node = Node([self._cache], transport="datadist", host=_HOST, datadist_mode=mode, lease_s=60)
        self.close = self._node.close

    def add_and_offer(self, times: int) -> dict[str, Any]:
        for _ in range(times):
            self._cache.add_(1)
        return self._node.offer(range(len(self._cache))).ticket

    def pull(self, ticket: dict[str, Any]) -> tuple[int, int]:
        """Returns the least and the greatest word that arrived."""
        self._node.pull(ticket, range(len(self._cache))).result()
        words = self._cache.cpu()
        return int(words.min()), int(words.max())


class PoolEnd:
    """One end of a pipe on the pool, with room for just the tensors that it carries."""

    _SMALL, _LARGE_BYTES = 100, 8 << 20

    def __init__(self, index: int, emulate: str | None, role: str, device_ips: tuple[str, str]) -> None:
        from ascend_kv.pipe.pipe import AscendPipe  # it imports vLLM, which takes long

        select_device(index, emulate)
        settings = {
            "kv_role": role,
            "kv_port": net.free_port(),
            "kv_buffer_size": self._LARGE_BYTES + (64 << 10),
        }
        settings |= {"prefill_device_ips": device_ips[0], "decode_device_ips": device_ips[1]}
        self._pipe = AscendPipe(0, index, settings)
        self.close = self._pipe.close

    def send(self) -> None:
        self._pipe.send_tensor(self._tensor(self._LARGE_BYTES), "large")
        for size in range(1, self._SMALL + 1):
            self._pipe.send_tensor(self._tensor(size))

    def receive(self) -> int:
        """Checks every tensor, and returns how many there were."""
        for size in [*range(1, self._SMALL + 1), self._LARGE_BYTES]:
            tensor = self._pipe.recv_tensor("large" if size == self._LARGE_BYTES else None)
            if tensor is None or not torch.equal(tensor.cpu(), self._tensor(size)):
                raise KVError(f"wrong bytes arrived in a tensor of {size}")
        return self._SMALL + 1

    @staticmethod
    def _tensor(size: int) -> torch.Tensor:
        return (torch.arange(size) % 251).to(torch.uint8)
