"""Backends for the bare C loops of bare.c, which show the machine's limit. They need x86-64 with AVX2."""

import ctypes
import fcntl
import mmap
import os
import socket
import subprocess
import tempfile
import threading
from abc import abstractmethod
from functools import cache
from pathlib import Path

import numpy as np
import torch

from ascend_kv.errors import KVError
from ascend_kv.memory.plan import Blocks
from ascend_kv.tools.bench.harness import Backend

_POOL_BYTES = 1 << 31  # only the pages that are used take memory
_Spans = tuple[ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64]


@cache
def _loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/bare.so"
        subprocess.run(
            ["cc", "-O3", "-mavx2", "-pthread", "-shared", "-fPIC", source, "-o", built], check=True
        )
        return ctypes.CDLL(built)


class _SharedFile:
    """A mapping of a new memfd, or of another process's."""

    def __init__(self, size: int, path: str | None = None) -> None:
        file = os.open(path, os.O_RDWR) if path else os.memfd_create("bare")
        os.ftruncate(file, size)
        self.path = f"/proc/{os.getpid()}/fd/{file}"
        self.memory = mmap.mmap(file, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))


class _BareBackend(Backend):
    """A backend for caches whose blocks all have one size."""

    def _describe(self, caches: list[torch.Tensor]) -> None:
        self._starts, self._size = np.array([each.data_ptr() for each in caches]), caches[0][0].nbytes
        self._loops = _loops()

    def _spans(self, starts: Blocks, blocks: Blocks) -> _Spans:
        addresses = starts[:, None] + blocks * self._size
        pointer = addresses.ctypes.data_as(ctypes.c_void_p)  # which keeps the array alive
        return pointer, ctypes.c_uint64(addresses.size), ctypes.c_uint64(self._size)


class _TwoSided(_BareBackend):
    """A backend whose producer sends the blocks that the consumer names on a TCP connection."""

    @abstractmethod
    def send(self, spans: _Spans) -> None: ...

    @abstractmethod
    def receive(self, spans: _Spans) -> None: ...

    def listen(self, caches: list[torch.Tensor]) -> int:
        self._describe(caches)
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._serve, args=(listener,), daemon=True).start()
        return int(listener.getsockname()[1])

    def dial(self, caches: list[torch.Tensor], port: int) -> None:
        self._describe(caches)
        self._use(socket.create_connection(("127.0.0.1", port)))

    def pull(self, offered: Blocks, blocks: Blocks) -> None:
        self._socket.sendall(np.append(len(offered), offered).tobytes())
        self.receive(self._spans(self._starts, blocks))

    def _use(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def _serve(self, listener: socket.socket) -> None:
        self._use(listener.accept()[0])
        requests = self._socket.makefile("rb")
        while count := int.from_bytes(requests.read(8), "little"):
            self.send(self._spans(self._starts, np.frombuffer(requests.read(8 * count), np.int64)))


class Ring(_TwoSided):
    """The producer fills a shared ring while the consumer drains it. Both spin."""

    name = "bare ring"

    def serve(self, caches: list[torch.Tensor]) -> tuple[int, str]:
        self._map(None)
        return self.listen(caches), self._ring.path

    def connect(self, caches: list[torch.Tensor], connection_info: tuple[int, str]) -> None:
        port, path = connection_info
        self._map(path)
        self.dial(caches, port)

    def send(self, spans: _Spans) -> None:
        self._loops.fill_ring(ctypes.c_void_p(self._ring.address), *spans)

    def receive(self, spans: _Spans) -> None:
        self._loops.drain_ring(ctypes.c_void_p(self._ring.address), *spans)

    def _map(self, path: str | None) -> None:
        self._ring = _SharedFile(ctypes.c_uint64.in_dll(_loops(), "ring_bytes").value, path)


class Splice(_TwoSided):
    """The producer splices its pages into the connection, and the consumer scatters them."""

    name = "bare splice"

    def serve(self, caches: list[torch.Tensor]) -> int:
        self._pipe = os.pipe()
        fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, 1 << 20)
        return self.listen(caches)

    def connect(self, caches: list[torch.Tensor], connection_info: int) -> None:
        self.dial(caches, connection_info)

    def send(self, spans: _Spans) -> None:
        _require_zero(self._loops.splice_out(self._socket.fileno(), *self._pipe, *spans))

    def receive(self, spans: _Spans) -> None:
        _require_zero(self._loops.receive(self._socket.fileno(), *spans))


class Copy(_BareBackend):
    """The consumer maps the producer's caches, and copies on two threads."""

    name = "bare copy"

    def prepare(self, *, producing: bool) -> None:
        self._pool, self._used = _SharedFile(_POOL_BYTES), 0

    def allocate(self, blocks: int, words: int) -> torch.Tensor:
        start, self._used = self._used, self._used + blocks * words * 4
        flat = torch.frombuffer(self._pool.memory, dtype=torch.int32, count=blocks * words, offset=start)
        return flat.view(blocks, words)

    def serve(self, caches: list[torch.Tensor]) -> tuple[str, Blocks]:
        self._describe(caches)
        return self._pool.path, self._starts - self._pool.address

    def connect(self, caches: list[torch.Tensor], connection_info: tuple[str, Blocks]) -> None:
        path, offsets = connection_info
        self._describe(caches)
        self._theirs = _SharedFile(_POOL_BYTES, path)
        self._their_starts = offsets + self._theirs.address
        self._theirs.memory[: self._used : mmap.PAGESIZE]  # so that no pull meets a page fault

    def pull(self, offered: Blocks, blocks: Blocks) -> None:
        self._loops.copy(self._spans(self._their_starts, offered)[0], *self._spans(self._starts, blocks))


def _require_zero(status: int) -> None:
    if status:
        raise KVError("a bare loop's system call failed")
