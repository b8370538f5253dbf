"""Runs a vLLM server, and on a signal lets its engines finish their work before it passes the signal on."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ascend_kv.discovery.supervision import DRAIN, IDLE, LEAVE, SOCKET_VARIABLE
from ascend_kv.errors import ConfigError

log = logging.getLogger(__name__)

_POLL_S = 0.1
_QUIET_S = 0.5  # an engine does not see a request that its API server is still reading or answering
_SAME_SIGNAL_S = 0.5  # a shell passes on a signal that its whole process group has had
_GOODBYE_S = 2.0
_EXIT_S = 15.0
_CLEAN_UP_S = 3.0


def supervise(command: Sequence[str], timeout_s: float, stdout: int | None = None) -> int:
    """Runs `command` to its end, and returns its exit status as a shell would."""
    with _process_group() as group:
        status = asyncio.run(_supervise(command, timeout_s, stdout, group))
        _end_leftovers(group)
    return status if status >= 0 else 128 - status


async def _supervise(command: Sequence[str], timeout_s: float, stdout: int | None, group: int) -> int:
    signals, engines, name = _Signals(), _Engines(), f"ascend_kv-supervisor-{secrets.token_hex(8)}"
    listener = await asyncio.start_unix_server(engines.accept, f"\0{name}")
    try:
        server = await asyncio.create_subprocess_exec(
            *command,
            env=os.environ | {SOCKET_VARIABLE: name},
            stdin=subprocess.DEVNULL if os.isatty(0) else None,  # reading it would suspend another group
            stdout=stdout,
            preexec_fn=partial(os.setpgid, 0, group),
        )
    except OSError as error:
        raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from None

    await _first_of(server.wait(), signals.next())
    if server.returncode is None:
        log.info("draining for up to %g s; another signal stops at once", timeout_s)
        if not await _first_of(server.wait(), signals.next(), engines.drain(), timeout_s=timeout_s):
            log.warning("work is left after %g s, and is dropped", timeout_s)
        await _first_of(engines.leave(), timeout_s=_GOODBYE_S)
    for number in (signal.SIGTERM, signal.SIGKILL):
        if server.returncode is None:
            log.info("sending %s to %s", number.name, command[0])
            with suppress(ProcessLookupError):
                os.kill(server.pid, number)
            await _first_of(server.wait(), timeout_s=_EXIT_S)
    listener.close()
    engines.close()
    return await server.wait()


class _Signals:
    """The requests to stop: SIGTERM and SIGINT."""

    def __init__(self) -> None:
        self._count = asyncio.Semaphore(0)
        self._last_at = -_SAME_SIGNAL_S
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._note)

    async def next(self) -> None:
        await self._count.acquire()

    def _note(self) -> None:
        if time.monotonic() - self._last_at >= _SAME_SIGNAL_S:
            self._last_at = time.monotonic()
            self._count.release()


class _Engines:
    """The server's ranks that have started. Each has connected to us, from our connector or pipe."""

    def __init__(self) -> None:
        self._ranks: dict[asyncio.StreamReader, asyncio.StreamWriter] = {}

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, user, _ = struct.unpack("iII", peer)
        if os.geteuid() in (user, 0):  # root's command may have changed its user
            self._ranks[reader] = writer
        else:
            writer.close()

    async def drain(self) -> None:
        """Returns once every rank that lives has been idle for a moment."""
        busy_at = time.monotonic()
        while self._ranks and time.monotonic() - busy_at < _QUIET_S:
            await asyncio.sleep(_POLL_S)
            if not all(await asyncio.gather(*map(self._is_idle, list(self._ranks)))):
                busy_at = time.monotonic()

    async def leave(self) -> None:
        """Returns once every rank has said goodbye, after which it hangs up."""
        for writer in self._ranks.values():
            writer.write(LEAVE)
        await asyncio.gather(*(reader.read() for reader in self._ranks), return_exceptions=True)

    def close(self) -> None:
        for writer in self._ranks.values():
            writer.close()

    async def _is_idle(self, reader: asyncio.StreamReader) -> bool:
        self._ranks[reader].write(DRAIN)
        try:
            return await reader.readexactly(1) == IDLE
        except (OSError, EOFError):
            self._ranks.pop(reader).close()
            return True


async def _first_of(*events: Awaitable[object], timeout_s: float | None = None) -> bool:
    """Waits for one of `events`, and cancels the rest. Returns False if the time ran out."""
    tasks = [asyncio.ensure_future(event) for event in events]
    done, _ = await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return bool(done)


@contextmanager
def _process_group() -> Iterator[int]:
    """Makes a process group that ends with this block or this process, and that Ctrl-C does not reach.

    Its leader kills it when our end of a pipe closes, which even SIGKILL brings about. A parent-death signal
    would reach only vLLM's first process.
    """
    script = "import os, sys; sys.stdin.read(); os.killpg(0, 9)"
    with subprocess.Popen(
        [sys.executable, "-ISc", script], stdin=subprocess.PIPE, preexec_fn=_lead_group
    ) as leader:
        yield leader.pid


def _end_leftovers(group: int) -> None:
    """Lets workers that outlive the server end, after which multiprocessing removes their shared memory."""
    with suppress(OSError):
        os.killpg(group, signal.SIGTERM)
    deadline = time.monotonic() + _CLEAN_UP_S
    while set(_living_members(group)) - {group} and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _living_members(group: int) -> Iterator[int]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, _, its_group, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if int(its_group) == group and state != b"Z":
                yield int(folder.name)


def _lead_group() -> None:
    os.setpgrp()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
