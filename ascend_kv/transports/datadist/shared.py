"""The one LLMDataDist instance that all Nodes of a process share."""

import random
import secrets
import threading
from contextlib import suppress
from typing import ClassVar, NamedTuple

from ascend_kv.base import net
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.errors import ConfigError, DeviceError
from ascend_kv.memory import npu
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.datadist import devices, library, links
from ascend_kv.transports.datadist.registry import Locations, Registry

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
        api = library.load()
        self.device = device
        self.stores: dict[str, RegisteredStore] = {}
        properties: dict[str, object] = {
            "device_id": device.index,
            "sync_kv_timeout": library.milliseconds(settings.timeout_s),
            "local_comm_res": "",  # the library finds the device's addresses itself
        }
        # LLMConfig silently drops a property that its release lacks. Status codes are ints from CANN 9.1.
        self.uses_hixl_cs = settings.datadist_mode == "hixl" and issubclass(api.LLMStatusCode, int)
        if not hasattr(api.LLMConfig, "local_comm_res"):
            raise ConfigError(
                "datadist needs CANN 8.5 or later; with an older one, use tcp, or a pipe's pool"
            )
        if settings.datadist_mode == "hixl":
            if not hasattr(api.LLMConfig, "transfer_backend"):
                raise ConfigError("bad value 'hixl' for datadist_mode: it needs CANN 9.0 or later")
            properties["transfer_backend"] = "hixl"
        if self.uses_hixl_cs:
            properties["local_comm_res"] = '{"version": "1.3"}'
        self.cluster, self.instance = _start(host, settings, device, properties)
        self.registry = Registry(self.instance, self.cluster.id, 4096 if self.uses_hixl_cs else 240)
        limit = None if self.uses_hixl_cs else links.MAX_LINKS
        self.links = links.Links(self.instance, self.cluster, settings.timeout_s, limit)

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
        if (device.index, settings.datadist_mode) != (self.device.index, self.cluster.mode):
            raise ConfigError(
                f"this process's LLMDataDist runs on device {self.device.index} in {self.cluster.mode} mode, "
                f"so it cannot also serve device {device.index} in {settings.datadist_mode} mode"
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


def _start(
    host: str, settings: Settings, device: npu.Device, properties: dict[str, object]
) -> tuple[links.Cluster, library.Instance]:
    ip = net.resolve(host)
    if ":" in ip:
        raise ConfigError(f"bad value {host!r} for host: LLMDataDist listens on IPv4 only")
    description = devices.describe(device.index, ip)

    def attempt() -> tuple[links.Cluster, library.Instance]:
        # The library does not say which port it bound, so we find a free one for it.
        # vLLM gives every rank's `random` the same seed, so they would all try the same ports.
        ports = random.SystemRandom().sample(settings.free_ports, len(settings.free_ports))
        with net.listen([ip], ports)[0] as probe:
            address = Address(ip, probe.getsockname()[1])
        # The id is random, so that a restarted peer is never mistaken for the old one, whose memory is gone.
        cluster = links.Cluster(secrets.randbits(62), address, settings.datadist_mode, description)
        listening = {**properties, "listen_ip_info": str(address)}
        return cluster, library.Instance("PROMPT", cluster.id, listening, description)

    for _ in range(_START_ATTEMPTS - 1):
        with suppress(DeviceError):  # another rank may have found the same port
            return attempt()
    return attempt()
