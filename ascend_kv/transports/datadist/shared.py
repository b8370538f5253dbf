"""The one LLMDataDist instance that all Nodes of a process share."""

import logging
import math
import os
import random
import secrets
import threading
from contextlib import suppress
from functools import cache
from typing import ClassVar, NamedTuple

from ascend_kv.base import net
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.errors import ConfigError, DeviceError
from ascend_kv.memory import npu
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.datadist import devices, library, links, modes
from ascend_kv.transports.datadist.peers import Cluster
from ascend_kv.transports.datadist.registry import Limits, Locations, Registry

log = logging.getLogger(__name__)

_START_ATTEMPTS = 4


class RegisteredStore(NamedTuple):
    """One store's memory, and where it is registered with LLMDataDist."""

    caches: Memory
    arena: Memory
    cache_locations: Locations
    arena_locations: Locations
    generation: int


class SharedDatadist:
    """The process's LLMDataDist with its registry and links. It runs while any store is registered."""

    _shared: ClassVar["SharedDatadist | None"] = None
    _lock: ClassVar[threading.Lock] = threading.Lock()

    @classmethod
    def acquire(
        cls, boot: str, host: str, settings: Settings, caches: Memory, arena: Memory, device: npu.Device
    ) -> "SharedDatadist":
        """Registers a store's memory, and starts LLMDataDist if this is the first store."""
        with cls._lock:
            shared = cls._shared = cls._shared or cls(host, settings, device)
            try:
                shared._add_store(boot, settings, caches, arena, device)
            except BaseException:
                shared._stop_if_unused()
                raise
            return shared

    def __init__(self, host: str, settings: Settings, device: npu.Device) -> None:
        self.device = device
        self.stores: dict[str, RegisteredStore] = {}
        self.mode = mode = modes.resolve(settings, device.name)
        if advice := modes.advice(settings, device.name):
            _advise_once(advice)
        self.cluster, self.instance = _start(host, settings, device, mode)
        # Only HCCS needs the alignment. This variable forces RoCE, and Atlas A5 has no such rule.
        is_free = os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "1" or devices.generation(device.name) == "a5"
        limits = Limits(
            4096 if mode.uses_hixl_cs else 240,
            settings.max_registered_bytes or math.inf,
            1 if is_free else npu.HCCS_ALIGNMENT,
        )
        self.registry = Registry(self.instance, self.cluster.id, limits)
        limit = None if mode.uses_hixl_cs else links.MAX_LINKS
        self.links = links.Links(self.instance, self.cluster, self.registry, settings.timeout_s, limit)

    def release(self, boot: str) -> None:
        """Unregisters a store, and stops LLMDataDist if it was the last.

        None of the store's calls may be in progress.
        """
        with self._lock:
            store = self.stores.pop(boot)
            self._unregister(store.arena_locations + store.cache_locations)
            self._stop_if_unused()

    def _add_store(
        self, boot: str, settings: Settings, caches: Memory, arena: Memory, device: npu.Device
    ) -> None:
        mode = modes.resolve(settings, device.name).name if self.stores else self.mode.name
        if (device.index, mode) != (self.device.index, self.cluster.mode):
            raise ConfigError(
                f"this process's LLMDataDist runs on device {self.device.index} in {self.cluster.mode} mode, "
                f"so it cannot also serve device {device.index} in {mode} mode"
            )
        # Register the arena first: with it, caches that cannot be registered can still take the packed route.
        arena_locations = self.registry.add(arena)
        if isinstance(refusal := arena_locations[0], str):
            raise ConfigError(f"the staging arena cannot be registered: {refusal}")
        self.stores[boot] = RegisteredStore(
            caches, arena, self.registry.add(caches), arena_locations, self.registry.generation
        )

    def _unregister(self, locations: Locations) -> None:
        if self.registry.remove(locations):
            self.links.drop_all()  # memory cannot be unregistered while a link holds it
            self.registry.unregister_unused()

    def _stop_if_unused(self) -> None:
        if not self.stores:
            SharedDatadist._shared = None
            self.instance.finalize()


@cache
def _advise_once(advice: str) -> None:
    log.warning("%s. Set it to auto on every peer", advice)


def _start(
    host: str, settings: Settings, device: npu.Device, mode: modes.Mode
) -> tuple[Cluster, library.Instance]:
    ip = net.resolve(host)
    if ":" in ip:
        raise ConfigError(f"bad value {host!r} for host: LLMDataDist listens on IPv4 only")
    description = devices.describe(device.index, ip)
    which_npu = f"{devices.machine()}/{devices.physical_id(device.index)}"

    def attempt() -> tuple[Cluster, library.Instance]:
        # The library does not say which port it bound, so we find a free one for it.
        # vLLM gives every rank's `random` the same seed, so they would all try the same ports.
        ports = random.SystemRandom().sample(settings.free_ports, len(settings.free_ports))
        with net.listen([ip], ports)[0] as probe:
            address = Address(ip, probe.getsockname()[1])
        # The id is random, so that a restarted peer is never mistaken for the old one, whose memory is gone.
        cluster = Cluster(
            secrets.randbits(62),
            address,
            mode.name,
            description,
            which_npu,
            mode.uses_hixl_cs,
            dials_on_request=True,
        )
        listening = {**modes.properties(mode, settings), "listen_ip_info": str(address)}
        return cluster, library.Instance("PROMPT", cluster.id, device.index, listening, description)

    for _ in range(_START_ATTEMPTS - 1):
        with suppress(DeviceError):  # another rank may have found the same port
            return attempt()
    return attempt()
