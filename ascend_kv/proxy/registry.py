"""Tracks the fleet's instances: membership, health, and stalled requests."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import get_args

import aiohttp

from ascend_kv.discovery.registration import Role
from ascend_kv.errors import CapacityError
from ascend_kv.proxy import metrics
from ascend_kv.proxy.instance import ROLE_NAMES, Instance
from ascend_kv.proxy.metrics import InstanceMetrics
from ascend_kv.proxy.models import ModelLister
from ascend_kv.proxy.replies import ReplyError
from ascend_kv.proxy.stalls import StallDetector
from ascend_kv.proxy.upstream import describe

log = logging.getLogger(__name__)

MAX_INSTANCES = 4096
_EXPIRY_S = 7.0  # other connectors beat every 3 s, so one beat may be lost
_GRACE_S = 5.0  # how long a request may stay silent once its instance has vanished or frozen
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)


class InstanceRegistry:
    """The known instances, by role. It probes their health and drops those whose heartbeats stop."""

    def __init__(self, session: aiohttp.ClientSession, timeout_s: float, *, may_skip_prefill: bool) -> None:
        self._session = session
        self._timeout_s = timeout_s
        self._may_skip_prefill = may_skip_prefill
        self._instances: dict[Role, dict[str, Instance]] = {"P": {}, "D": {}}
        self.stalls = StallDetector()
        self.models = ModelLister(session)

    def __iter__(self) -> Iterator[Instance]:
        return iter([instance for role in self._instances.values() for instance in role.values()])

    def live(self, role: Role, model: str | None = None) -> list[Instance]:
        """Lists the instances that can take a request, for `model` if it is given."""
        live = [each for each in self._instances[role].values() if each.is_live]
        if not model or (found := [each for each in live if model in each.models or not each.models]):
            return found if model else live
        # It may be an adapter that was loaded a moment ago. If nobody has it, an engine will say so.
        having = [each for each in self if model in each.models]
        return [each for each in live if not having or any(map(each.shares_model_with, having))]

    def missing_roles(self) -> list[Role]:
        """The roles for want of which no request can be served."""
        up = [instance for instance in self if instance.is_live and instance.is_up]
        if self._may_skip_prefill and any(each.role == "D" and each.may_skip_prefill for each in up):
            return []
        return [role for role in get_args(Role) if not any(each.role == role for each in up)]

    def find(self, role: Role, address: str) -> Instance | None:
        return self._instances[role].get(address)

    def add(self, instance: Instance) -> Instance:
        if sum(map(len, self._instances.values())) >= MAX_INSTANCES:
            raise CapacityError(f"the fleet has {MAX_INSTANCES} instances, which is the limit")
        self._instances[instance.role][instance.address] = instance
        instance.metrics = InstanceMetrics(instance.role, instance.address)
        log.info("%s joined", instance)
        self.probe(instance)
        return instance

    def mark_gone(self, instance: Instance, cause: str) -> None:
        """Stops routing to an instance. Its requests in progress may still finish."""
        if not (instance.is_static or instance.is_gone):
            instance.is_gone = True
            log.info("%s left: %s", instance, cause)

    def probe(self, instance: Instance) -> None:
        """Asks for its /health in the background, unless that is under way."""
        if not (instance.probe or instance.is_gone):
            instance.probe = asyncio.create_task(self._probe(instance))

    def sweep(self) -> None:
        """Expires instances, starts due probes and aborts stalled calls. Call it several times a second."""
        if stall_s := self.stalls.tick():
            self._discount(stall_s)
        now = time.monotonic()
        for instance in self:
            if now - instance.beat_at > _EXPIRY_S:
                self.mark_gone(instance, f"no heartbeat for {_EXPIRY_S:g} s")
            if instance.is_gone and not instance.requests:
                del self._instances[instance.role][instance.address]
                instance.metrics.remove()
            elif now >= instance.probe_at:
                self.probe(instance)
            if instance.rest.is_on and not self._has_peer_awake(instance):
                instance.rest.is_on = False
            self._abort_stalled_calls(instance, now)

    def close(self) -> None:
        self.models.close()
        for instance in self:
            if instance.probe:
                instance.probe.cancel()

    def _has_peer_awake(self, instance: Instance) -> bool:
        peers = self._instances[instance.role].values()
        return any(peer.state == "serving" and peer.shares_model_with(instance) for peer in peers)

    def _discount(self, stall_s: float) -> None:
        """Takes a stall of our own out of every engine's silence."""
        log.warning("this process did not run for %.1f s", stall_s)
        metrics.stalled_seconds.inc(stall_s)
        now = time.monotonic()
        for instance in self:
            instance.beat_at = min(instance.beat_at + stall_s, now)
            instance.frozen_since = instance.frozen_since and instance.frozen_since + stall_s
            for call in instance.calls:
                call.progress_at = min(call.progress_at + stall_s, now)

    def _abort_stalled_calls(self, instance: Instance, now: float) -> None:
        vanished = instance.is_gone and not (instance.beat and instance.beat.leaving)
        lost_at = instance.beat_at + _EXPIRY_S if vanished else instance.frozen_since
        for call in instance.calls:
            if lost_at and now - max(call.progress_at, lost_at) > _GRACE_S:
                call.abort("its heartbeat stopped" if vanished else "it stopped answering")
            elif now - call.progress_at > self._timeout_s:
                call.abort(f"no byte moved for {self._timeout_s:g} s")

    async def _probe(self, instance: Instance) -> None:
        began_at = time.monotonic()
        try:
            url = f"{instance.url}/health"
            async with self._session.get(url, timeout=_PROBE_TIMEOUT, allow_redirects=False) as response:
                status = response.status
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
            if self.stalls.has_stalled_since(began_at):
                return  # it is still due
            if is_frozen := isinstance(error, asyncio.TimeoutError):
                instance.frozen_since = instance.frozen_since or time.monotonic()
            instance.note_health("/health does not answer" if is_frozen else describe(error))
        else:
            instance.frozen_since = None
            instance.note_health(f"/health answers {status}" if status >= 500 else None)
            if instance.is_up and not instance.needs_key:
                self.models.refresh([instance], [])
        finally:
            instance.probe = None


def unavailable(role: Role, model: str | None = None) -> ReplyError:
    return ReplyError.from_message(
        503, f"no {ROLE_NAMES[role]} instance is serving" + (f" the model {model!r:.200}" if model else "")
    )
