"""An engine's side of `ascend-kv supervise`, and the one-byte messages between the two."""

import logging
import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.errors import ClosedError

log = logging.getLogger(__name__)

SOCKET_VARIABLE = "ASCEND_KV_SUPERVISOR"
"""Holds the name of the supervisor's abstract Unix socket."""

DRAIN, LEAVE = b"d", b"l"
"""The supervisor's requests. The first is repeated until all are IDLE. The second asks for a goodbye."""
BUSY, IDLE = b"b", b"i"

_POLL_S = 0.5
_CLOSE_S = 1.0


class Peers(Protocol):
    """The processes that would fail without this rank, and that another supervisor may run."""

    def is_any_stopping(self) -> bool: ...

    def are_idle(self, is_idle: bool) -> bool:
        """Tells them that this rank is stopping, and whether it is idle. Returns whether it may go."""


class Membership:
    """A rank's place in its fleet: its heartbeat and its answers to a supervisor, if it has either."""

    def __init__(
        self, heartbeat: Heartbeat | None, has_work: Callable[[], bool], peers: Peers | None = None
    ) -> None:
        """Takes ownership of `heartbeat`. `has_work` and `peers` run on another thread, and may block."""
        self._heartbeat = heartbeat
        self._has_work = has_work
        self._peers = peers
        self._supervisor = _connect()
        self._thread = threading.Thread(target=self._serve, name="ascend_kv-supervision", daemon=True)
        if self._supervisor:
            self._thread.start()

    def close(self) -> None:
        if self._heartbeat:
            self._heartbeat.close()
        if self._supervisor:
            with suppress(OSError):
                self._supervisor.shutdown(socket.SHUT_RDWR)
            self._thread.join(_CLOSE_S)

    def _serve(self) -> None:
        assert self._supervisor
        requests = select.poll()
        requests.register(self._supervisor, select.POLLIN)
        with self._supervisor as supervisor, suppress(OSError, ClosedError):
            while True:
                if not requests.poll(1000 * _POLL_S):
                    if self._peers and self._peers.is_any_stopping():
                        self._drain()
                elif supervisor.recv(1) == DRAIN:
                    supervisor.sendall(IDLE if self._drain() else BUSY)
                else:
                    break
            # This cannot wait for vLLM's shutdown, which kills the engine's process at once by default.
            if self._heartbeat:
                self._heartbeat.close()

    def _drain(self) -> bool:
        is_idle = (not self._heartbeat or self._heartbeat.drain_for_good()) and not self._has_work()
        return self._peers.are_idle(is_idle) if self._peers else is_idle


def _connect() -> socket.socket | None:
    if not (name := os.environ.get(SOCKET_VARIABLE)):
        return None
    supervisor = socket.socket(socket.AF_UNIX)
    try:
        supervisor.connect(f"\0{name}")
    except OSError as error:
        supervisor.close()
        log.warning("ascend-kv supervise is out of reach, so it will not wait for this rank: %s", error)
        return None
    return supervisor
