"""Times one 4 KiB offer, pull and confirmed release against a bare pyzmq request and reply."""

import argparse
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import zmq

from ascend_kv import KVError, Node
from ascend_kv.tools.child import Child

_WORDS = 1024
_BATCH = 200


def _timed(action: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return action(), time.perf_counter() - began


class _Worker:
    """A `Node` with a cache of 4 KiB blocks."""

    def __init__(self, transport: str) -> None:
        self._cache = torch.zeros(_BATCH, _WORDS, dtype=torch.int32)
        self._stamps = torch.arange(self._cache.numel(), dtype=torch.int32).view_as(self._cache)
        self._node = Node([self._cache], transport=transport, host="127.0.0.1", lease_s=60)
        self.close = self._node.close


class _Producer(_Worker):
    """The process that offers blocks, and echoes pyzmq requests."""

    def listen(self) -> int:
        self._cache.copy_(self._stamps)
        socket = zmq.Context().socket(zmq.REP)
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        threading.Thread(target=self._echo, args=(socket,), daemon=True).start()
        return port

    def offer(self) -> list[tuple[dict[str, Any], float]]:
        timed = [_timed(partial(self._node.offer, [block])) for block in range(_BATCH)]
        return [(lease.ticket, seconds) for lease, seconds in timed]

    def _echo(self, socket: "zmq.Socket[bytes]") -> None:
        while True:
            socket.send(socket.recv())


class _Consumer(_Worker):
    """The process that times the pulls and the pyzmq round trips."""

    def connect(self, port: int) -> None:
        self._socket = zmq.Context().socket(zmq.REQ)
        self._socket.connect(f"tcp://127.0.0.1:{port}")

    def echo(self) -> list[float]:
        return [_timed(self._request)[1] for _ in range(_BATCH)]

    def pull(self, offers: list[tuple[dict[str, Any], float]]) -> list[float]:
        self._cache.numpy().fill(0)
        seconds = [
            offer_s + _timed(partial(self._pull, ticket, block))[1]
            for block, (ticket, offer_s) in enumerate(offers)
        ]
        if (self._cache.numpy() != self._stamps.numpy()).any():
            raise KVError("wrong bytes arrived")
        return seconds

    def _request(self) -> None:
        self._socket.send(b"?")
        self._socket.recv()

    def _pull(self, ticket: dict[str, Any], block: int) -> None:
        self._node.pull(ticket, [block]).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    for transport in ("local", "tcp"):
        seconds: dict[str, list[float]] = defaultdict(list)
        with Child(_Producer, transport) as producer, Child(_Consumer, transport) as consumer:
            consumer.connect(producer.listen())
            for _ in range(rounds):
                seconds["bare"] += consumer.echo()
                seconds["ours"] += consumer.pull(producer.offer())
        bare, ours = (statistics.median(seconds[name]) * 1e6 for name in ("bare", "ours"))
        print(f"{transport}: p50 {ours:.0f} us, bare pyzmq {bare:.0f} us, {ours / bare:.1f}x")


if __name__ == "__main__":
    main()
