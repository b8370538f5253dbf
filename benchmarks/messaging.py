"""Backends for gloo and pyzmq: the consumer sends block ids, and the producer replies with the blocks."""

import threading
from abc import abstractmethod
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import zmq
from numpy.typing import NDArray
from torch._C._distributed_c10d import TCPStore

from ascend_kv.memory.plan import Blocks
from ascend_kv.tools.bench.harness import Backend

_TIMEOUT = timedelta(seconds=60)


class _MessagingBackend(Backend):
    """A backend that sends one message for each block, or with `gather`, one for each cache."""

    def __init__(self, name: str, *, gather: bool) -> None:
        self.name = name
        self._gather = gather

    @abstractmethod
    def listen(self) -> int:
        """Starts listening, and returns the port."""

    @abstractmethod
    def serve_forever(self) -> None: ...

    def serve(self, caches: list[torch.Tensor]) -> int:
        self._caches = [cache.numpy() for cache in caches]
        port = self.listen()
        threading.Thread(target=self._serve_until_disconnected, daemon=True).start()
        return port

    def _serve_until_disconnected(self) -> None:
        with suppress(RuntimeError):  # gloo raises this when the consumer disconnects
            self.serve_forever()


class Zmq(_MessagingBackend):
    """Sends blocks over a pyzmq PAIR socket."""

    def listen(self) -> int:
        self._socket = self._open()
        return self._socket.bind_to_random_port("tcp://127.0.0.1")

    def serve_forever(self) -> None:
        while True:
            blocks = np.frombuffer(self._socket.recv(), np.int64)
            for cache in self._caches:
                for message in [cache.take(blocks, 0)] if self._gather else (cache[b] for b in blocks):
                    self._socket.send(message.data, copy=False)

    def connect(self, caches: list[torch.Tensor], connection_info: int) -> None:
        self._caches = [cache.numpy() for cache in caches]
        self._socket = self._open()
        self._socket.rcvtimeo = _TIMEOUT.seconds * 1000
        self._socket.connect(f"tcp://127.0.0.1:{connection_info}")

    def pull(self, offered: Blocks, blocks: Blocks) -> None:
        self._socket.send(offered.tobytes())
        for cache in self._caches:
            if self._gather:
                cache[blocks] = np.frombuffer(self._socket.recv(copy=False).buffer, np.int32).reshape(
                    len(blocks), -1
                )
            else:
                for block in blocks:
                    self._socket.recv_into(cache[block])

    def _open(self) -> "zmq.Socket[Any]":
        socket = zmq.Context().socket(zmq.PAIR)
        socket.hwm = 0
        return socket


class Gloo(_MessagingBackend):
    """Sends blocks with gloo. All receives are posted up front, and gathered messages reuse their buffers."""

    env = {"GLOO_SOCKET_IFNAME": "lo"}  # noqa: RUF012

    def listen(self) -> int:
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=_TIMEOUT)
        return self._store.port

    def serve_forever(self) -> None:
        self._join(rank=0)
        request = np.zeros(len(self._caches[0]) + 1, np.int64)  # a count, then the ids
        while True:
            dist.recv(torch.from_numpy(request), 1)
            blocks = request[1 : request[0] + 1]
            sends = []
            for index, cache in enumerate(self._caches):
                messages = self._messages(index, blocks)
                if self._gather:
                    cache.take(blocks, 0, out=messages[0], mode="clip")  # the default mode copies twice
                sends += [dist.isend(torch.from_numpy(message), 1) for message in messages]
            self._wait(sends)

    def connect(self, caches: list[torch.Tensor], connection_info: int) -> None:
        self._caches = [cache.numpy() for cache in caches]
        self._store = TCPStore("127.0.0.1", connection_info, timeout=_TIMEOUT)
        self._join(rank=1)

    def pull(self, offered: Blocks, blocks: Blocks) -> None:
        dist.send(torch.from_numpy(np.append(len(offered), offered)), 0)
        expected = [self._messages(index, blocks) for index in range(len(self._caches))]
        receives = [[dist.irecv(torch.from_numpy(message), 0) for message in each] for each in expected]
        for cache, messages, pending in zip(self._caches, expected, receives, strict=True):
            self._wait(pending)
            if self._gather:
                cache[blocks] = messages[0]

    def _join(self, rank: int) -> None:
        dist.init_process_group("gloo", store=self._store, rank=rank, world_size=2, timeout=_TIMEOUT)
        self._buffers = [np.empty_like(cache) for cache in self._caches]

    def _messages(self, index: int, blocks: Blocks) -> list[NDArray[Any]]:
        if self._gather:
            return [self._buffers[index][: len(blocks)]]
        return [self._caches[index][block] for block in blocks]

    def _wait(self, works: list[dist.Work | None]) -> None:
        for work in filter(None, works):
            work.wait()


OVER_TCP: list[Backend] = [
    Gloo("gloo", gather=False),
    Gloo("gloo, gathered", gather=True),
    Zmq("pyzmq", gather=False),
    Zmq("pyzmq, gathered", gather=True),
]
