"""An engine's side of its registration with a P/D proxy or router."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import zmq
from msgspec.structs import replace

from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.control.loop import Loop
from ascend_kv.discovery import registration
from ascend_kv.discovery.registration import Beat, BeatReply, Prefiller
from ascend_kv.errors import ConfigError, ProtocolError

# vllm-router forgets an instance after 4 to 5 s, so three beats in a row may be lost.
_PERIOD_S = 1.0
_GOODBYE_MS = 200
_QUEUED_FRAMES = 8


class Heartbeat:
    """Sends an engine's heartbeats, on a thread that no forward pass or transfer can block."""

    def __init__(
        self,
        proxy: Address,
        beats: Sequence[Beat],
        secret: bytes,
        on_prefillers: Callable[[Sequence[Prefiller]], None] | None = None,
    ) -> None:
        """`beats` describe the engine, one for each of its roles. `on_prefillers` must not block."""
        self._on_prefillers = on_prefillers
        self._beats = beats
        self._secret = secret
        self._boot = secrets.token_hex(16)
        self._number = 0
        self._answer: BeatReply | None = None
        self._loop = Loop()
        socket = self._loop.context.socket(zmq.DEALER)
        socket.sndhwm, socket.maxmsgsize = _QUEUED_FRAMES, registration.MAX_FRAME_BYTES
        socket.immediate = True  # old beats are not worth queueing for a proxy that is down
        socket.set(zmq.TCP_MAXRT, 5000)  # or one whose host vanished would be retried for minutes
        socket.connect_timeout = 2000
        socket.ipv6 = ":" in proxy.host
        try:
            if not secret:  # an identity that can be guessed can be taken over
                socket.identity = beats[0].zmq_address.encode()
            monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
            socket.connect(f"tcp://{proxy}")
        except zmq.ZMQError as error:
            self._loop.close(partial(self._loop.context.destroy, 0))
            raise ConfigError(f"bad value {proxy.host!r} for proxy_ip: {error}") from None
        self._loop.run(partial(self._attach, socket, monitor))
        self._loop.every(_PERIOD_S, self._beat)

    def close(self) -> None:
        self._loop.close(self._say_goodbye)

    def _attach(self, socket: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
        self._channel = self._loop.attach(socket, self._hear)
        self._monitor = self._loop.attach(monitor, lambda _: self._greet())

    def _greet(self) -> None:
        """Beats as soon as a connection is made, so that a new proxy need not wait."""
        self._channel.drain()  # which also makes the socket notice its new connection
        self._beat()

    def _beat(self, *, leaving: bool = False) -> None:
        challenge, draining = (
            (self._answer.challenge, self._answer.draining) if self._answer else (None, False)
        )
        for beat in self._beats:
            self._number += 1
            ours = replace(beat, version=registration.VERSION, boot=self._boot, number=self._number)
            ours = replace(ours, challenge=challenge, draining=draining, leaving=leaving)
            with suppress(zmq.ZMQError):
                self._channel.send(registration.seal(ours, self._secret))

    def _hear(self, frames: list[bytes]) -> None:
        try:
            answer = wire.decode(frames[-1], BeatReply)
        except ProtocolError:
            return
        is_new = answer.boot == self._boot and answer.number > (self._answer.number if self._answer else 0)
        if is_new and registration.is_authentic(frames[-1], BeatReply, self._secret):
            self._answer = answer
            if self._on_prefillers:
                self._on_prefillers(answer.prefillers)
            if answer.again and answer.number == self._number:
                self._beat()

    def _say_goodbye(self) -> None:
        self._beat(leaving=True)
        self._channel.socket.disable_monitor()
        self._monitor.close()
        self._channel.close(_GOODBYE_MS)
