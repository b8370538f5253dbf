"""Backends for NIXL and Mooncake, with each of the settings under which they perform well."""

import logging
import threading
import time
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
import zmq

from ascend_kv.errors import KVError
from ascend_kv.memory.plan import Blocks
from ascend_kv.tools.bench.harness import Backend

_TIMEOUT_S = 60


class _EngineBackend(Backend):
    """A backend that reads the producer's registered memory, or with `push`, asks it to write."""

    def __init__(self, name: str, env: dict[str, str], push: bool) -> None:
        self.name = name
        self.env = env
        self._push = push

    @abstractmethod
    def register(self, caches: list[torch.Tensor], *, initiates: bool) -> bytes:
        """Registers the caches, and returns the metadata that the other side passes to `add_remote`."""

    @abstractmethod
    def add_remote(self, metadata: bytes, addresses: Blocks) -> None: ...

    @abstractmethod
    def transfer(self, ours: Blocks, theirs: Blocks) -> None: ...

    def serve(self, caches: list[torch.Tensor]) -> tuple[bytes, Blocks, int]:
        metadata = self._open(caches, initiates=self._push)
        socket = zmq.Context().socket(zmq.REP)
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        if self._push:
            threading.Thread(target=self._push_on_request, args=(socket,), daemon=True).start()
        return metadata, self.addresses, port

    def connect(self, caches: list[torch.Tensor], connection_info: tuple[bytes, Blocks, int]) -> None:
        metadata = self._open(caches, initiates=not self._push)
        if not self._push:
            return self.add_remote(*connection_info[:2])
        self._producer = zmq.Context().socket(zmq.REQ)
        self._producer.rcvtimeo = _TIMEOUT_S * 1000
        self._producer.connect(f"tcp://127.0.0.1:{connection_info[2]}")
        return self._request(metadata, self.addresses.tobytes())

    def pull(self, offered: Blocks, blocks: Blocks) -> None:
        if self._push:
            self._request(offered.tobytes(), blocks.tobytes())
        else:
            self.transfer(blocks, offered)

    def _open(self, caches: list[torch.Tensor], *, initiates: bool) -> bytes:
        self.sizes = np.array([cache[0].nbytes for cache in caches])
        starts = np.array([cache.data_ptr() for cache in caches])
        self.addresses = starts[:, None] + self.sizes[:, None] * np.arange(len(caches[0]))  # [cache, block]
        return self.register(caches, initiates=initiates)

    def _request(self, *frames: bytes) -> None:
        self._producer.send_multipart(frames)
        self._producer.recv()

    def _push_on_request(self, socket: "zmq.Socket[bytes]") -> None:
        metadata, addresses = socket.recv_multipart()
        self.add_remote(metadata, np.frombuffer(addresses, np.int64).reshape(self.addresses.shape))
        while True:
            socket.send(b"")
            self.transfer(*(np.frombuffer(frame, np.int64) for frame in socket.recv_multipart()))


class Nixl(_EngineBackend):
    """Transfers with NIXL over UCX. Descriptor lists are prepared once, and each pull indexes into them."""

    def __init__(
        self,
        name: str,
        env: dict[str, str],
        *,
        push: bool = False,
        passive_progress: bool = True,
        **backend_options: str,
    ) -> None:
        super().__init__(name, {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR", **env}, push)
        self._passive_progress = passive_progress
        self._backend_options = backend_options

    def register(self, caches: list[torch.Tensor], *, initiates: bool) -> bytes:
        from nixl_cu12 import _api

        logging.disable(logging.INFO)
        # The progress thread spins, so it runs only where UCX needs the passive side's help.
        spins = self._passive_progress and not initiates
        config = _api.nixl_agent_config(enable_prog_thread=spins, backends=[])
        self._agent = _api.nixl_agent("active" if initiates else "passive", config)
        self._agent.create_backend("UCX", self._backend_options)
        self._agent.register_memory(caches)
        if not (initiates or spins):
            threading.Thread(target=self._poll_periodically, daemon=True).start()
        return bytes(self._agent.get_agent_metadata())

    def add_remote(self, metadata: bytes, addresses: Blocks) -> None:
        remote = self._agent.add_remote_agent(metadata)
        self._lists = self._prepare("NIXL_INIT_AGENT", self.addresses), self._prepare(remote, addresses)
        caches, blocks = addresses.shape
        self._first_index = (np.arange(caches) * blocks)[:, None]

    def transfer(self, ours: Blocks, theirs: Blocks) -> None:
        local, remote = ((self._first_index + blocks).ravel().astype(np.int32) for blocks in (ours, theirs))
        operation = "WRITE" if self._push else "READ"
        handle = self._agent.make_prepped_xfer(operation, self._lists[0], local, self._lists[1], remote)
        deadline = time.monotonic() + _TIMEOUT_S
        state = self._agent.transfer(handle)
        while state == "PROC" and time.monotonic() < deadline:
            state = self._agent.check_xfer_state(handle)
        self._agent.release_xfer_handle(handle)
        if state != "DONE":
            raise KVError(f"NIXL's transfer ended in state {state}")

    def _prepare(self, agent: str, addresses: Blocks) -> Any:
        sizes = np.broadcast_to(self.sizes[:, None], addresses.shape)
        rows = np.stack([addresses, sizes, np.zeros_like(addresses)], axis=-1).reshape(-1, 3)
        return self._agent.prep_xfer_dlist(agent, rows.astype(np.uint64), "DRAM")

    def _poll_periodically(self) -> None:
        while True:
            self._agent.get_new_notifs()
            time.sleep(0.005)


class Mooncake(_EngineBackend):
    """Transfers with Mooncake's transfer engine over TCP."""

    def __init__(self, name: str, *, push: bool = False) -> None:
        env = {
            "MC_FORCE_TCP": "1",
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # the default refuses W1's 8,192 segments
            "MC_TCP_SLICE_SIZE": str(4 << 20),
            "GLOG_minloglevel": "3",
        }
        super().__init__(name, env, push)

    def register(self, caches: list[torch.Tensor], *, initiates: bool) -> bytes:
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        _require_zero(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        for cache in caches:
            _require_zero(self._engine.register_memory(cache.data_ptr(), cache.nbytes))
        return f"127.0.0.1:{self._engine.get_rpc_port()}".encode()

    def add_remote(self, metadata: bytes, addresses: Blocks) -> None:
        self._peer, self._peer_addresses = metadata.decode(), addresses

    def transfer(self, ours: Blocks, theirs: Blocks) -> None:
        call = self._engine.batch_transfer_sync_write if self._push else self._engine.batch_transfer_sync_read
        local, remote = self.addresses[:, ours].ravel(), self._peer_addresses[:, theirs].ravel()
        _require_zero(
            call(self._peer, local.tolist(), remote.tolist(), self.sizes.repeat(len(ours)).tolist())
        )


def _require_zero(status: int) -> None:
    if status != 0:
        raise KVError(f"Mooncake returned {status}")


_POSIX = {"UCX_TLS": "posix,self"}
_WIDE_POSIX = {**_POSIX, "UCX_POSIX_SEG_SIZE": "60k"}
_TCP = {"UCX_TLS": "tcp"}
_WIDE_TCP = {**_TCP, "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}

# UCX has its posix transport only if it need not handle a peer's failure.
ON_ONE_HOST: list[Backend] = [
    Nixl("nixl cma", {}, passive_progress=False),
    Nixl("nixl cma, 2 threads", {}, passive_progress=False, num_threads="2", split_batch_size="256"),
    Nixl("nixl posix", _POSIX, ucx_error_handling_mode="none"),
    Nixl("nixl posix, wide", _WIDE_POSIX, ucx_error_handling_mode="none"),
    Nixl("nixl posix, wide, write", _WIDE_POSIX, push=True, ucx_error_handling_mode="none"),
]
OVER_TCP: list[Backend] = [
    Nixl("nixl tcp", _TCP),
    Nixl("nixl tcp, write", _TCP, push=True),
    Nixl("nixl tcp, wide", _WIDE_TCP),
    Nixl("nixl tcp, wide, write", _WIDE_TCP, push=True),
    Mooncake("mooncake"),
    Mooncake("mooncake, write", push=True),
]
