"""The proxy's side of registration."""

import asyncio
import logging
import re
import secrets
import socket
import time

import zmq

from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.discovery import registration
from ascend_kv.discovery.registration import Beat, BeatReply, Prefiller
from ascend_kv.errors import CapacityError, ConfigError, ProtocolError
from ascend_kv.proxy import metrics
from ascend_kv.proxy.drain import Drain
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.rank_lenders import RankLenders
from ascend_kv.proxy.registry import InstanceRegistry

log = logging.getLogger(__name__)

_HOST = re.compile(r"[\w.-]+|[0-9a-fA-F:.]+", re.ASCII)
_CHALLENGE_S = 5.0
_HANDSHAKE_MS = 5000
_WARNING_S = 60.0
_SILENCE_S = 7.0
_FRAMES_PER_BATCH = 256
_PREFILLERS_PER_REPLY = 8  # so that it fits in a frame


class _DroppedError(Exception):
    """A heartbeat was rejected. Its arguments are a cause for the metric, and a sentence for the log."""


class HeartbeatServer:
    """A ZeroMQ ROUTER that verifies heartbeats, updates the registry from them, and replies."""

    def __init__(self, listener: socket.socket, registry: InstanceRegistry, secret: bytes) -> None:
        """Takes ownership of `listener`."""
        self._registry = registry
        self._secret = secret
        self._boot = secrets.token_hex(16)
        # The two challenges in force, the older first. For each, the last number of every boot id.
        self._challenges: dict[str, dict[str | None, int]] = {secrets.token_hex(16): {} for _ in range(2)}
        self._challenged_at = time.monotonic()
        self._warned_at: dict[str, float] = {}
        self._prefillers: list[Prefiller] = []
        self._rank_lenders = RankLenders()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._router = router = self._context.socket(zmq.ROUTER)
        wire.configure(router, b"", serving=True)  # not CURVE, which vllm-router could not read
        router.maxmsgsize, router.sndhwm, router.rcvhwm = 16 * registration.MAX_FRAME_BYTES, 16, 16
        router.handshake_ivl = _HANDSHAKE_MS
        router.router_handover = True  # a restarted engine may find its old connection still here
        address = Address(*listener.getsockname()[:2])
        router.ipv6 = ":" in address.host
        router.set(zmq.USE_FD, listener.detach())
        router.bind(f"tcp://{address}")
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(router.fileno(), self._drain)

    def sweep(self) -> None:
        self._drain()  # so that nobody expires because we were busy
        for instance in self._registry:  # one given by a flag outlives its beats
            if instance.is_static and time.monotonic() - instance.beat_at > _SILENCE_S:
                instance.drain.stop_following()
        self._rank_lenders.sweep(self._registry)
        beats = [instance.beat for instance in self._registry.live("P") if instance.beat]
        self._prefillers = [
            Prefiller(beat.boot, beat.zmq_address)
            for beat in beats
            if beat.boot and beat.links_ahead and beat.has_lease_server
        ]
        if time.monotonic() - self._challenged_at > _CHALLENGE_S:
            del self._challenges[next(iter(self._challenges))]
            self._challenges[secrets.token_hex(16)] = {}
            self._challenged_at = time.monotonic()

    def close(self) -> None:
        self._loop.remove_reader(self._router.fileno())
        self._context.destroy(linger=0)

    def _drain(self) -> None:
        """Handles a batch of waiting heartbeats, and reschedules itself if more remain.

        ZeroMQ's descriptor is edge-triggered, so it would not signal those again.
        """
        for _ in range(_FRAMES_PER_BATCH):
            if self._router.closed or not self._router.poll(0):
                return
            self._receive(self._router.recv_multipart())
        self._loop.call_soon(self._drain)

    def _receive(self, frames: list[bytes]) -> None:
        try:
            beat = self._read(frames[-1])
            is_stale = bool(self._secret) and beat.challenge not in self._challenges
            instance = None if is_stale else self._register(beat)
        except _DroppedError as dropped:
            self._count(*dropped.args)
            return
        except CapacityError as error:
            self._count("capacity", str(error))
            return
        if beat.boot:  # other connectors never read their socket
            if not instance and beat.type != "lender":
                instance = self._registry.find(beat.type, beat.http_address)
            is_same = instance and instance.beat and instance.beat.boot == beat.boot
            draining = instance.drain.is_on if instance and is_same else beat.draining
            challenge = next(reversed(self._challenges))
            answer = BeatReply(registration.VERSION, beat.boot, beat.number, challenge, draining, is_stale)
            answer.proxy, answer.busy = self._boot, draining and self._has_requests(beat.http_address)
            if instance and beat.type == "D" and beat.links_ahead and not is_stale:
                answer.prefillers = self._next_prefillers(instance)
            self._router.send_multipart([frames[0], registration.seal(answer, self._secret)], zmq.NOBLOCK)

    def _has_requests(self, address: str) -> bool:
        roles = self._registry.find("P", address), self._registry.find("D", address)
        return any(instance.requests for instance in roles if instance)

    def _next_prefillers(self, decoder: Instance) -> tuple[Prefiller, ...]:
        start = decoder.prefillers_named if decoder.prefillers_named < len(self._prefillers) else 0
        decoder.prefillers_named = start + _PREFILLERS_PER_REPLY
        return tuple(self._prefillers[start : decoder.prefillers_named])

    def _read(self, frame: bytes) -> Beat:
        try:
            beat = wire.decode(frame, Beat)
            http = _address(beat.http_address)
            if beat.has_lease_server:
                _address(beat.zmq_address)
        except (ProtocolError, ConfigError):
            raise _DroppedError(
                "malformed", "it is not a map of type, http_address and zmq_address"
            ) from None
        beat.http_address = str(http)
        if beat.version > registration.VERSION:
            raise _DroppedError(
                "version", f"{http} sent version {beat.version}; ours is {registration.VERSION}"
            )
        if not registration.is_authentic(frame, Beat, self._secret):
            raise _DroppedError("unauthenticated", f"the one for {http} is not signed with our secret")
        return beat

    def _register(self, beat: Beat) -> Instance | None:
        if self._secret:
            self._reject_replay(beat)
        if beat.type == "lender":
            self._rank_lenders.note(beat)
            return None
        instance = self._registry.find(beat.type, beat.http_address)
        if beat.leaving:
            if instance and instance.beat and instance.beat.boot == beat.boot:
                instance.beat = beat
                instance.drain.stop_following()
                self._registry.mark_gone(instance, "it said goodbye")
            return instance
        instance = instance or self._registry.add(
            Instance(beat.type, beat.http_address, f"http://{beat.http_address}")
        )
        _refresh(instance, beat)
        return instance

    def _reject_replay(self, beat: Beat) -> None:
        if any(beat.number <= numbers.get(beat.boot, 0) for numbers in self._challenges.values()):
            raise _DroppedError("replayed", f"the one for {beat.http_address} has been heard before")
        self._challenges[beat.challenge or ""][beat.boot] = beat.number

    def _count(self, cause: str, reason: str) -> None:
        metrics.dropped_frames.labels(cause).inc()
        now = time.monotonic()
        if now - self._warned_at.get(cause, -_WARNING_S) >= _WARNING_S:
            self._warned_at[cause] = now
            log.warning("dropping registrations: %s", reason)


def _address(text: str) -> Address:
    address = Address.parse(text)
    if not _HOST.fullmatch(address.host):
        raise ConfigError(f"{address.host!r} is not a host")
    return address


def _refresh(instance: Instance, beat: Beat) -> None:
    if not instance.beat or instance.beat.boot != beat.boot:
        instance.note_restart()
        instance.drain, instance.recomputes = Drain(beat.draining), beat.recomputes
        if beat.has_lease_server:
            instance.add_lease_server(Address.parse(beat.zmq_address))
    instance.drain.follow(beat)
    instance.beat, instance.beat_at, instance.is_gone = beat, time.monotonic(), False
