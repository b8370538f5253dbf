"""What the proxy knows of one engine."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from ascend_kv.base.net import Address
from ascend_kv.discovery.registration import Beat, Role
from ascend_kv.proxy import metrics
from ascend_kv.proxy.drain import Drain
from ascend_kv.proxy.metrics import InstanceMetrics, State
from ascend_kv.proxy.resting import Rest
from ascend_kv.proxy.routing import Load
from ascend_kv.proxy.upstream import UpstreamCall

log = logging.getLogger(__name__)

ROLE_NAMES = {"P": "prefill", "D": "decode"}
_MAX_LEASE_SERVERS = 512  # one for each data parallel rank
_PROBE_S, _REPROBE_S = 3.0, 0.25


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
    rest: Rest = field(default_factory=Rest)
    models: frozenset[str] = frozenset()  # empty while they are unknown
    model: str = metrics.UNKNOWN_MODEL  # the first of them, which is no adapter
    list_models_at: float = 0
    needs_key: bool = False  # to list them
    recomputes: bool = False
    skips_prefill_at: float = 0  # a D that has refused a request with no ticket gets no other until then
    prefillers_named: int = 0  # where the list of Ps goes on, in the next reply to this D's heartbeat
    requests: int = 0  # in progress; on P, a request counts until its KV has been pulled
    calls: set[UpstreamCall] = field(default_factory=set)
    lease_servers: dict[Address, None] = field(default_factory=dict)
    other_lenders: list[str] = field(default_factory=list)  # of its data parallel ranks but the first
    metrics: InstanceMetrics = field(init=False)

    def __str__(self) -> str:
        return f"{self.role} at {self.address}"

    @property
    def state(self) -> State:
        if self.is_gone:
            return "gone"
        if self.drain.is_on:
            return "draining" if self.requests or self.drain.is_busy_elsewhere else "drained"
        if not self.is_up:
            return "starting" if self.is_up is None else "unreachable"
        return "resting" if self.rest.is_on else "serving"

    @property
    def is_live(self) -> bool:
        """Whether it can take a request. One not yet probed can, because a refusal costs only a retry."""
        return not (self.is_gone or self.drain.is_on or self.is_up is False)

    @property
    def prefills(self) -> bool | None:
        """Whether a D computes a prompt whose KV it lacks. None if it sends no heartbeat to say so."""
        return self.beat.prefills if self.beat else None

    @property
    def may_skip_prefill(self) -> bool:
        """Whether a D may be sent a prompt that no P has seen."""
        if not self.beat:
            return time.monotonic() >= self.skips_prefill_at
        # `prefills` is true by default, so only a connector that also knows `links_ahead` has said it.
        return self.beat.prefills and self.beat.links_ahead

    @property
    def shares_prefixes(self) -> bool:
        return bool(self.beat and self.beat.lender)

    @property
    def lenders(self) -> list[str]:
        return [self.beat.lender, *self.other_lenders] if self.beat and self.beat.lender else []

    @property
    def may_be_v0(self) -> bool:
        """Whether it registered by the plain frame, or as a D with our pipe, which has a port of its own."""
        if not (beat := self.beat):
            return False
        is_connector = beat.links_ahead or beat.zmq_address == beat.http_address
        return not beat.boot or (self.role == "D" and not is_connector)

    @property
    def kv_address(self) -> str:
        return self.beat.zmq_address if self.beat else self.address

    def shares_model_with(self, other: "Instance") -> bool:
        """Whether both have one model, as far as is known."""
        return not (self.models and other.models and self.models.isdisjoint(other.models))

    def note_restart(self) -> None:
        """Forgets what was true only of the last process at this address."""
        self.prefixes.clear()
        self.lease_servers.clear()
        self.models, self.list_models_at, self.probe_at, self.rest = frozenset(), 0, 0, Rest()

    def add_lease_server(self, address: Address) -> None:
        if len(self.lease_servers) < _MAX_LEASE_SERVERS:
            self.lease_servers[address] = None

    def note_health(self, problem: str | None) -> None:
        if problem and self.is_up:
            log.warning("%s is unreachable: %s", self, problem)
            self.list_models_at = 0  # another program may answer next
        elif not problem and not self.is_up:
            log.info("%s is serving", self)
        self.is_up = not problem
        self.probe_at = time.monotonic() + (_REPROBE_S if problem else _PROBE_S)
