"""An engine's connection to one proxy."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import zmq

from ascend_kv.base.net import Address
from ascend_kv.control.loop import Loop
from ascend_kv.discovery.registration import MAX_FRAME_BYTES, BeatReply

_QUEUED_FRAMES = 8
_SILENCE_S = 6.0  # vllm-router forgets an instance after 4 to 5 s


class ProxyConnection:
    """A ZeroMQ DEALER, and what its proxy last said. Use it only on the loop."""

    def __init__(
        self,
        loop: Loop,
        address: Address,
        identity: bytes | None,
        on_connected: Callable[["ProxyConnection"], None],
        on_frame: Callable[["ProxyConnection", bytes], None],
    ) -> None:
        self.address = address
        self.answer: BeatReply | None = None
        self.has_left = False  # the proxy has had our goodbye
        self._answered_at = self._sent_at = self._replaced_at = -math.inf
        socket = loop.context.socket(zmq.DEALER)
        socket.sndhwm, socket.maxmsgsize = _QUEUED_FRAMES, MAX_FRAME_BYTES
        socket.immediate = True  # old beats are not worth queueing for a proxy that is down
        socket.set(zmq.TCP_MAXRT, 5000)  # or one whose host vanished would be retried for minutes
        socket.connect_timeout = 2000
        socket.ipv6 = ":" in address.host
        if identity:
            socket.identity = identity
        monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        socket.connect(f"tcp://{address}")
        self._channel = loop.attach(socket, lambda frames: on_frame(self, frames[-1]))
        self._monitor = loop.attach(monitor, partial(self._greet, on_connected))

    @property
    def is_answering(self) -> bool:
        return time.monotonic() - self._answered_at < _SILENCE_S

    @property
    def is_newly_replaced(self) -> bool:
        """Whether another proxy answered at this address until lately."""
        return time.monotonic() - self._replaced_at < _SILENCE_S

    @property
    def remembers_us(self) -> bool:
        """Whether a beat went out so lately that even a router that never answers may still route to us."""
        return time.monotonic() - self._sent_at < _SILENCE_S

    @property
    def proxy_id(self) -> str | None:
        """The id of the proxy that answers here. One that gives none does not follow the engine's drain."""
        return self.answer.proxy if self.answer else None

    def note_answer(self, answer: BeatReply) -> None:
        if self.answer and self.answer.proxy != answer.proxy:
            self._replaced_at = self._answered_at
        self.answer, self._answered_at = answer, time.monotonic()

    def send(self, frame: bytes) -> None:
        with suppress(zmq.ZMQError):
            self._channel.send(frame)
            self._sent_at = time.monotonic()

    def close(self, linger_ms: int = 0) -> None:
        self._channel.socket.disable_monitor()
        self._monitor.close()
        self._channel.close(linger_ms)

    def _greet(self, on_connected: Callable[["ProxyConnection"], None], _: list[bytes]) -> None:
        self._channel.drain()  # which also makes the socket notice its new connection
        on_connected(self)
