"""Registration with a P/D proxy or router."""

from contextlib import suppress
from typing import Literal

import msgpack
import zmq

from ascend_kv.control.loop import Loop
from ascend_kv.errors import ConfigError
from ascend_kv.net import Address

# vllm-router forgets an instance after 4 to 5 s, so three beats in a row may be lost.
_PERIOD_S = 1.0


class Heartbeat:
    """Has a thread of its own, which no forward pass or transfer can block. ZeroMQ reconnects unaided."""

    def __init__(self, proxy: Address, role: Literal["P", "D"], http: Address, zmq_address: Address) -> None:
        self._frame = msgpack.packb(
            {"type": role, "http_address": str(http), "zmq_address": str(zmq_address)}
        )
        self._loop = Loop()
        self._socket = self._loop.context.socket(zmq.DEALER)
        self._socket.sndhwm = 1  # old beats are not worth queueing for a proxy that is down
        self._socket.ipv6 = ":" in proxy.host
        try:
            self._socket.identity = str(zmq_address).encode()
            self._socket.connect(f"tcp://{proxy}")
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(f"bad value {proxy.host!r} for proxy_ip: {error}") from None
        self._loop.every(_PERIOD_S, self._beat)

    def close(self) -> None:
        self._loop.close(lambda: self._socket.close(0))

    def _beat(self) -> None:
        with suppress(zmq.Again):
            self._socket.send(self._frame, zmq.NOBLOCK)
