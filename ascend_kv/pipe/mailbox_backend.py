"""The pipe backend that has a mailbox at each end, over local, tcp or datadist."""

import threading

import torch

from ascend_kv.base import net
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.wire import Message
from ascend_kv.core.mailbox import Mailbox, Validator
from ascend_kv.errors import ClosedError, DeadlineError
from ascend_kv.memory import npu
from ascend_kv.pipe import clusters
from ascend_kv.pipe.config import VLLM_BUFFER_SIZE, PipeConfig
from ascend_kv.transports.datadist import library

_REGISTER_INTERVAL_S = 0.25
# vLLM has already taken nearly all device memory, so together they stay under 256 MiB unless configured.
_DEVICE_ARENA_BYTES = 220 << 20
_DEVICE_STAGING_BYTES = 32 << 20


class RegisterPeer(Message):
    """Tells the listening side where the other side's mailbox is, so that tensors can go both ways."""

    kind = "Introduce"
    address: Address


class MailboxBackend:
    """A PipeBackend that puts tensors in its own mailbox, and gets them from its peer's."""

    def __init__(self, config: PipeConfig, settings: Settings, local_rank: int, hosts: list[str]) -> None:
        """`settings.port` is the listening side's. This side binds `hosts`, and advertises the first."""
        self._timeout_s = settings.timeout_s
        self._listener = Address(config.kv_ip.strip("[]"), settings.port)
        self._listens = config.listens
        # Without a rank, kv_both has no other side and reads its own mailbox.
        is_alone = config.kv_role == "kv_both" and config.kv_rank is None
        self._peer = self._listener if is_alone or not config.listens else None
        self._peer_known = threading.Event()
        self._producers: dict[int, Address] = {}

        size, device = config.kv_buffer_size, _device(config, local_rank)
        ours = {"port": settings.port if config.listens else 0}
        if device and size == VLLM_BUFFER_SIZE:
            size = _DEVICE_ARENA_BYTES
        if device and "staging_bytes" not in settings.model_fields_set:
            ours["staging_bytes"] = _DEVICE_STAGING_BYTES
        self._mailbox = Mailbox(settings.model_copy(update=ours), size, config.expiry_s, device, hosts[1:])
        endpoint = self._mailbox.endpoint
        here = Address(net.resolve(endpoint.address.host), endpoint.address.port)
        self.cluster_id = clusters.producer_id(here) if config.listens else clusters.consumer_id(here)
        if config.listens:
            endpoint.server.handle(clusters.GetClusterId, lambda _: self.cluster_id)
            endpoint.server.handle(RegisterPeer, self._handle_register_peer)
        else:
            endpoint.loop.every(_REGISTER_INTERVAL_S, self._register_with_listener)
            if device:
                self._mailbox.link_ahead(self._listener)

    @property
    def has_unread(self) -> bool:
        return len(self._mailbox) > 0

    def put(self, tensor: torch.Tensor | None, key: str | None, batch: str = "") -> None:
        self._mailbox.put(tensor, key, batch)
        if not self._listens:
            self._register_with_listener()

    def withdraw(self, key: str) -> None:
        self._mailbox.withdraw(key)

    def get(self, producer: int, key: str | None, validate: Validator | None) -> torch.Tensor | None:
        named = (
            None
            if producer == self.cluster_id
            else self._producers.get(producer) or clusters.address_in(producer)
        )
        return self._mailbox.get(lambda: named or self._await_peer(), key, self._timeout_s, validate)

    def cluster_id_at(self, producer: Address) -> int:
        cluster_id: int = self._mailbox.endpoint.call(producer, clusters.GetClusterId(), int).result()
        self._producers[cluster_id] = producer
        return cluster_id

    def close(self) -> None:
        self._peer_known.set()
        self._mailbox.close()

    def _await_peer(self) -> Address:
        if not (self._peer or self._peer_known.wait(self._timeout_s)):
            raise DeadlineError(f"timed out: no consumer sent a tensor in {self._timeout_s:g} s")
        if not self._peer:
            raise ClosedError("the pipe has been closed")
        return self._peer

    def _register_with_listener(self) -> None:
        if len(self._mailbox):
            self._mailbox.endpoint.call(self._listener, RegisterPeer(self._mailbox.endpoint.address))

    def _handle_register_peer(self, request: RegisterPeer) -> None:
        self._peer = request.address
        self._peer_known.set()


def _device(config: PipeConfig, local_rank: int) -> npu.Device | None:
    """Returns the NPU that holds the mailbox's arena, or None for host memory."""
    if config.transport == "datadist":
        library.load()
    elif not (config.transport == "auto" and config.kv_buffer_device.startswith("npu") and npu.available()):
        return None
    return npu.Device(local_rank)
