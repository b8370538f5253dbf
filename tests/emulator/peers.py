"""Small users of the emulated library, for tests to run in child processes."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch

from ascend_kv import emulator

PORT = 26000
BLOCKS, BLOCK_BYTES = 8, 3000  # not whole pages, so that blocks share them
OK, ALREADY = "LLM_SUCCESS", "LLM_ALREADY_LINK"


class ChildError(Exception):
    """An exception in the child. The message starts with its status, or else its class."""


class Reporting:
    """Wraps a child's object, because the stand-ins' exceptions do not exist in the test's process."""

    def __init__(self, factory: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._subject = _reported(factory, *args, **kwargs)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(_reported, getattr(self._subject, method))


def _reported(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    try:
        return function(*args, **kwargs)
    except BaseException as error:  # pytest's failures are not Exceptions
        kind = error.status_code.name if hasattr(error, "status_code") else type(error).__name__
        raise ChildError(f"{kind}: {error}") from error


def fails(kind: str, text: str = "") -> Any:
    """Expect a child to fail with this status or exception class."""
    return pytest.raises(ChildError, match=rf"^(LLM_)?{kind}: .*{text}")


def fatal(text: str) -> Any:
    return fails("ViolationError", text)


def aligned(size: int) -> torch.Tensor:
    raw = torch.empty(size + (2 << 20), dtype=torch.int8)
    return raw[-raw.data_ptr() % (2 << 20) :][:size]


def ip_of(host: int) -> str:
    # A made-up address. The forkserver's pid keeps simultaneous test runs apart.
    return f"198.{18 + (os.getppid() >> 8) % 2}.{os.getppid() % 256}.{host}"


class Caller:
    """Runs any function in the child process."""

    def run(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        return function(*args, **kwargs)


class Peer(Caller):
    """A process with an initialised `LLMDataDist`."""

    def __init__(
        self, cluster_id: int, role: str, cann: str, options: dict[str, str], host: int | None
    ) -> None:
        emulator.install(cann)
        import llm_datadist

        self.lib, self.id, self.ip = llm_datadist, cluster_id, ip_of(host or cluster_id)
        self.dist = llm_datadist.LLMDataDist(llm_datadist.LLMRole[role], cluster_id)
        self.dist.init({"ge.exec.deviceId": "0", "llm.listenIpInfo": f"{self.ip}:{PORT}", **options})

    def counters(self) -> emulator.Counters:
        return emulator.counters()

    def synchronize(self) -> None:
        torch.npu.synchronize()

    def cluster(self, cluster_id: int, host: int | None = None) -> Any:
        cluster = self.lib.LLMClusterInfo()
        cluster.remote_cluster_id = cluster_id
        cluster.append_local_ip_info(self.ip, 0)
        cluster.append_remote_ip_info(ip_of(host or cluster_id), PORT)
        return cluster

    def link_all(self, *cluster_ids: int) -> tuple[str, list[str]]:
        overall, each = self.dist.link_clusters([self.cluster(cluster_id) for cluster_id in cluster_ids])
        return overall.name, [status.name for status in each]

    def link(self, cluster_id: int, host: int | None = None, timeout: int = 10_000) -> str:
        return self.dist.link_clusters([self.cluster(cluster_id, host)], timeout)[1][0].name

    def unlink(self, cluster_id: int, force: bool = False, host: int | None = None) -> str:
        return self.dist.unlink_clusters([self.cluster(cluster_id, host)], force=force)[1][0].name


class BlockPeer(Peer):
    """A v2 user. Block b of tensor t starts as bytes of `10 * t + b`, or as -1 if the cache is `blank`."""

    def __init__(
        self,
        cluster_id: int,
        mode: str = "listen",
        cann: str = "9.1",
        *,
        resource: str = "",
        timeout_ms: int = 10_000,
        host: int | None = None,
    ) -> None:
        options = {"llm.LocalCommRes": resource, "llm.SyncKvCacheWaitTime": str(timeout_ms)}
        if mode == "hixl":
            options["llm.TransferBackend"] = "hixl"
        super().__init__(cluster_id, "MIX", cann, options, host)
        self.manager = self.dist.cache_manager
        self.tensors: dict[int, list[torch.Tensor]] = {}
        self.caches: dict[int, Any] = {}

    def register(
        self,
        model: int = 0,
        *,
        blank: bool = False,
        tensors: int = 2,
        blocks: int = BLOCKS,
        block_bytes: int = BLOCK_BYTES,
        dtype: str = "DT_INT8",
        alias_of: int | None = None,
    ) -> None:
        if alias_of is None:
            memory = [aligned(blocks * block_bytes).view(blocks, -1) for _ in range(tensors)]
            for index, tensor in enumerate(memory):
                tensor[:] = -1 if blank else 10 * index + torch.arange(blocks)[:, None]
        else:
            memory = self.tensors[alias_of]
        desc = self.lib.CacheDesc(tensors, [blocks, block_bytes], self.lib.DataType[dtype])
        key = self.lib.BlocksCacheKey(self.id, model)
        self.caches[model] = self.manager.register_blocks_cache(desc, [t.data_ptr() for t in memory], key)
        self.tensors[model] = memory

    def unregister(self, model: int = 0) -> None:
        self.manager.unregister_cache(self.caches[model].cache_id)

    def write(self, block: int, value: int) -> None:
        self.tensors[0][0][block] = value

    def pull(
        self, owner: int, sources: Any, destinations: Any, model: int = 0, into: int = 0, **kw: Any
    ) -> None:
        key = self.lib.BlocksCacheKey(owner, model)
        self.manager.pull_blocks(key, self.caches[into], sources, destinations, **kw)

    def fill(self, block: int, value: int) -> None:
        self.tensors[0][0].view(BLOCKS, -1)[block] = value

    def values(self, tensor: int = 0) -> list[int | None]:
        """The byte that fills each block, or None where a block's bytes differ."""
        return [int(block[0]) if (block == block[0]).all() else None for block in self.tensors[0][tensor]]


class PoolPeer(Peer):
    """A v1 user, whose caches are one row of int32."""

    def __init__(
        self,
        cluster_id: int,
        role: str,
        cann: str = "9.1",
        *,
        pool_bytes: int = 1 << 20,
        timeout_ms: int = 10_000,
        host: int | None = None,
    ) -> None:
        options = {"ge.flowGraphMemMaxSize": str(pool_bytes), "llm.SyncKvCacheWaitTime": str(timeout_ms)}
        super().__init__(cluster_id, role, cann, options, host)
        self.manager = self.dist.kv_cache_manager

    def key(self, owner: int, name: int, prefix: bool = False) -> Any:
        return (
            self.lib.CacheKey(owner, 2**64 - 1, prefix_id=name) if prefix else self.lib.CacheKey(owner, name)
        )

    def allocate(self, length: int, keys: Any = (), tensors: int = 1) -> tuple[Any, list[torch.Tensor]]:
        from torchair.llm_datadist import create_npu_tensors

        desc = self.lib.CacheDesc(tensors, [1, length], self.lib.DataType.DT_INT32)
        cache = self.manager.allocate_cache(desc, keys)
        return cache, create_npu_tensors(desc.shape, torch.int32, cache.per_device_tensor_addrs[0])

    def publish(self, name: int, *rows: list[int], prefix: bool = False, synchronize: bool = True) -> int:
        import torch_npu

        cache, tensors = self.allocate(len(rows[0]), [self.key(self.id, name, prefix)], len(rows))
        for tensor, row in zip(tensors, rows, strict=True):
            torch_npu.scatter_update_(tensor, torch.tensor([0]), torch.tensor([row], dtype=torch.int32), -1)
        if synchronize:
            torch.npu.current_stream().synchronize()
        self.manager.deallocate_cache(cache)
        return cache.cache_id

    def remove(self, name: int, prefix: bool = False) -> None:
        self.manager.remove_cache_key(self.key(self.id, name, prefix))

    def fetch(self, owner: int, name: int, length: int, *, by: str = "request", **kwargs: Any) -> list[int]:
        key = (
            self.lib.CacheKeyByIdAndIndex(owner, name)
            if by == "id"
            else self.key(owner, name, by == "prefix")
        )
        cache, (tensor,) = self.allocate(length)
        self.manager.pull_cache(key, cache, **kwargs)
        return tensor[0].tolist()

    def check(self, owner: int) -> None:
        self.dist.check_link_status(owner)
