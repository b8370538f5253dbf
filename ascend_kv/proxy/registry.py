"""Tracks the fleet's instances: membership, health, and stalled requests."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import aiohttp

from ascend_kv.base.net import Address
from ascend_kv.discovery.registration import Beat, Role
from ascend_kv.errors import CapacityError, DeadlineError
from ascend_kv.proxy.drain import Drain
from ascend_kv.proxy.routing import Load

log = logging.getLogger(__name__)

MAX_INSTANCES = 4096
_MAX_LEASE_SERVERS = 512  # per instance, which has one for each data parallel rank
_EXPIRY_S = 7.0  # other connectors beat every 3 s, so one beat may be lost
_GRACE_S = 5.0  # how long a request may stay silent once its instance has vanished or frozen
_PROBE_S, _REPROBE_S = 3.0, 0.25
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)

State = Literal["starting", "serving", "unreachable", "draining", "drained", "gone"]


@dataclass(eq=False)
class Instance(Load):
    """One prefill or decode API server, with its health and load."""

    role: Role
    address: str
    url: str
    is_static: bool = False  # given by a flag, so it never expires
    beat: Beat | None = None
    beat_at: float = 0
    is_gone: bool = False
    is_up: bool | None = None
    probe_at: float = 0
    probe: "asyncio.Task[None] | None" = None
    frozen_since: float | None = None
    drain: Drain = field(default_factory=Drain)
    models: frozenset[str] = frozenset()  # empty while they are unknown
    recomputes: bool = False
    prefillers_named: int = 0  # where the list of Ps goes on, in the next reply to this D's heartbeat
    requests: int = 0  # in progress; on P, a request counts until its KV has been pulled
    calls: set["UpstreamCall"] = field(default_factory=set)
    lease_servers: dict[Address, None] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.role} at {self.address}"

    @property
    def state(self) -> State:
        if self.is_gone:
            return "gone"
        if self.drain.is_on:
            return "draining" if self.requests or self.drain.is_busy_elsewhere else "drained"
        return "starting" if self.is_up is None else "serving" if self.is_up else "unreachable"

    @property
    def prefills(self) -> bool | None:
        """Whether a D computes a prompt whose KV it lacks. None if it sends no heartbeat to say so."""
        return self.beat.prefills if self.beat else None

    @property
    def kv_address(self) -> str:
        return self.beat.zmq_address if self.beat else self.address

    def note_restart(self) -> None:
        """Forgets what was true only of the last process at this address."""
        self.prefixes.clear()
        self.lease_servers.clear()
        self.models = frozenset()

    def add_lease_server(self, address: Address) -> None:
        if len(self.lease_servers) < _MAX_LEASE_SERVERS:
            self.lease_servers[address] = None

    def note_health(self, problem: str | None) -> None:
        if problem and self.is_up:
            log.warning("%s is unreachable: %s", self, problem)
        elif not problem and not self.is_up:
            log.info("%s is serving", self)
        self.is_up = not problem
        self.probe_at = time.monotonic() + (_REPROBE_S if problem else _PROBE_S)


class UpstreamCall:
    """A context manager around one request to an instance.

    It raises DeadlineError if the registry aborts the request as stalled.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._task: Any = asyncio.current_task()
        self._cause = ""
        self.progress_at = time.monotonic()

    def __enter__(self) -> "UpstreamCall":
        self._instance.calls.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._instance.calls.discard(self)
        if self._cause and kind is asyncio.CancelledError:
            if sys.version_info >= (3, 11) and self._task.uncancel():
                return  # the client has left as well
            raise DeadlineError(self._cause)

    def note_progress(self) -> None:
        self.progress_at = time.monotonic()

    def abort(self, cause: str) -> None:
        if not self._cause:
            self._cause = cause
            self._task.cancel()


class InstanceRegistry:
    """The known instances, by role. It probes their health and drops those whose heartbeats stop."""

    def __init__(self, session: aiohttp.ClientSession, timeout_s: float) -> None:
        self._session = session
        self._timeout_s = timeout_s
        self._instances: dict[Role, dict[str, Instance]] = {"P": {}, "D": {}}

    def __iter__(self) -> Iterator[Instance]:
        return iter([instance for role in self._instances.values() for instance in role.values()])

    def live(self, role: Role) -> list[Instance]:
        """Lists the instances that can take a request.

        That includes one not yet probed, because a refused connection costs only a retry.
        """
        return [each for each in self._instances[role].values() if each.state in ("serving", "starting")]

    def missing_roles(self) -> list[Role]:
        serving = {instance.role for instance in self if instance.state == "serving"}
        return [role for role in get_args(Role) if role not in serving]

    def find(self, role: Role, address: str) -> Instance | None:
        return self._instances[role].get(address)

    def add(self, instance: Instance) -> Instance:
        if sum(map(len, self._instances.values())) >= MAX_INSTANCES:
            raise CapacityError(f"the fleet has {MAX_INSTANCES} instances, which is the limit")
        self._instances[instance.role][instance.address] = instance
        log.info("%s joined", instance)
        self._start_probe(instance)
        return instance

    def mark_gone(self, instance: Instance, cause: str) -> None:
        """Stops routing to an instance. Its requests in progress may still finish."""
        if not (instance.is_static or instance.is_gone):
            instance.is_gone = True
            log.info("%s left: %s", instance, cause)

    def sweep(self) -> None:
        """Expires instances, starts due probes and aborts stalled calls. Call it several times a second."""
        now = time.monotonic()
        for instance in self:
            if now - instance.beat_at > _EXPIRY_S:
                self.mark_gone(instance, f"no heartbeat for {_EXPIRY_S:g} s")
            if instance.is_gone and not instance.requests:
                del self._instances[instance.role][instance.address]
            elif now >= instance.probe_at and not (instance.probe or instance.is_gone):
                self._start_probe(instance)
            self._abort_stalled_calls(instance, now)

    def close(self) -> None:
        for instance in self:
            if instance.probe:
                instance.probe.cancel()

    def _abort_stalled_calls(self, instance: Instance, now: float) -> None:
        vanished = instance.is_gone and not (instance.beat and instance.beat.leaving)
        lost_at = instance.beat_at + _EXPIRY_S if vanished else instance.frozen_since
        for call in instance.calls:
            if lost_at and now - max(call.progress_at, lost_at) > _GRACE_S:
                call.abort("its heartbeat stopped" if vanished else "it stopped answering")
            elif now - call.progress_at > self._timeout_s:
                call.abort(f"no byte moved for {self._timeout_s:g} s")

    def _start_probe(self, instance: Instance) -> None:
        instance.probe = asyncio.create_task(self._probe(instance))

    async def _probe(self, instance: Instance) -> None:
        try:
            url = f"{instance.url}/health"
            async with self._session.get(url, timeout=_PROBE_TIMEOUT, allow_redirects=False) as response:
                status = response.status
            instance.frozen_since = None
            instance.note_health(f"/health answers {status}" if status >= 500 else None)
        except asyncio.TimeoutError:
            instance.frozen_since = instance.frozen_since or time.monotonic()
            instance.note_health("/health does not answer")
        except (aiohttp.ClientError, ValueError) as error:
            instance.note_health(describe(error))
        finally:
            instance.probe = None


def is_refusal(error: Exception) -> bool:
    return isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


def describe(error: Exception) -> str:
    """Describes a connection error. aiohttp's own message may quote what was sent or received."""
    if is_refusal(error):
        return "the connection was refused or is unreachable"
    return f"the connection broke ({type(error).__name__})"
