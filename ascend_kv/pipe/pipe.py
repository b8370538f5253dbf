"""AscendPipe, which sends tensors from a prefill worker to a decode worker."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, overload

import torch

from ascend_kv.base import net
from ascend_kv.base.closing import Closer
from ascend_kv.base.net import Address
from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.discovery.registration import Beat
from ascend_kv.discovery.supervision import Membership
from ascend_kv.errors import ClosedError, ConfigError, DeadlineError
from ascend_kv.pipe import config as pipe_config
from ascend_kv.pipe import server_load
from ascend_kv.pipe.backend import PipeBackend
from ascend_kv.pipe.keys import Desc, Key
from ascend_kv.pipe.mailbox_backend import MailboxBackend
from ascend_kv.pipe.pool.consumer import PoolConsumer
from ascend_kv.pipe.pool.producer import PoolProducer
from ascend_kv.pipe.vllm_bases import KVPipeBase

log = logging.getLogger(__name__)


@dataclass
class Buffer:
    """A stand-in for LLMDataDist's KvCache. It holds no memory, because the caller owns each tensor."""

    key: str


class AscendPipe(KVPipeBase):
    """vLLM's V0 tensor pipe. Tensors arrive first in, first out, or by key in any order.

    A key is a string, or LLMDataDist's CacheDesc and CacheKey. The config is a dict or a KVTransferConfig.
    The producer listens at `kv_port + port_offset`, and the consumer finds it at `kv_ip`. Neither side waits
    for the other to start.
    """

    def __init__(
        self, rank: int, local_rank: int, kv_transfer_config: Any, hostname: str = "", port_offset: int = 0
    ) -> None:
        config, settings = pipe_config.read(kv_transfer_config)
        self._port_offset = port_offset
        port = config.kv_port + port_offset
        if not 0 < port < 65536:
            raise ConfigError(
                f"bad value {config.kv_port} for kv_port: with offset {port_offset} it is no port"
            )
        hostname = (hostname or "").strip().strip("[]")
        if config.proxies:
            hostname = hostname or settings.host or net.default_host()
        hosts = [settings.host] if settings.host else _own_hosts(hostname, config)
        settings = settings.model_copy(update={"host": hosts[0], "port": port})

        with ExitStack() as parts:
            self._backend: PipeBackend
            if not config.uses_pool:
                self._backend = MailboxBackend(config, settings, local_rank, hosts)
            elif config.listens:
                self._backend = PoolProducer(config, settings, rank, local_rank, hosts)
            else:
                self._backend = PoolConsumer(config, settings, rank, local_rank)
            parts.callback(self._backend.close)
            heartbeat = self._http = None
            if config.http_port and port_offset == 0:
                self._http = Address(hostname or hosts[0], config.http_port)
            if config.proxies and self._http:
                beat = Beat(
                    "P" if config.listens else "D",
                    str(self._http),
                    str(Address(hostname, port)),
                    has_lease_server=config.listens and not config.uses_pool,
                )
                heartbeat = Heartbeat(config.proxies, [beat], settings.secret_bytes)
            parts.callback(Membership(heartbeat, self._has_work).close)
            self._close = Closer(parts.pop_all().close)
        self.cluster_id: int = self._backend.cluster_id

    @overload
    def send_tensor(self, tensor: torch.Tensor | None) -> None: ...
    @overload
    def send_tensor(self, tensor: torch.Tensor | None, key: str, /) -> Buffer: ...
    @overload
    def send_tensor(self, tensor: torch.Tensor | None, *, key: str) -> Buffer: ...
    @overload
    def send_tensor(self, tensor: torch.Tensor | None, tensor_desc: Any, tensor_key: Any) -> Buffer: ...
    def send_tensor(
        self,
        tensor: torch.Tensor | None,
        tensor_desc: Any = None,
        tensor_key: Any = None,
        *,
        key: str | None = None,
    ) -> Buffer | None:
        """Sends a copy of the tensor, which may then be overwritten. Waits while the buffer is full."""
        desc, parsed = _desc_and_key(tensor_desc, tensor_key, key)
        self.backend.put(desc.reshape(tensor) if desc else tensor, parsed and parsed.name)
        return Buffer(parsed.name) if parsed else None

    @overload
    def recv_tensor(self, key: str | None = None, /) -> torch.Tensor | None: ...
    @overload
    def recv_tensor(self, *, key: str) -> torch.Tensor | None: ...
    @overload
    def recv_tensor(self, tensor_desc: Any, tensor_key: Any) -> tuple[Buffer, torch.Tensor | None]: ...
    def recv_tensor(
        self, tensor_desc: Any = None, tensor_key: Any = None, *, key: str | None = None
    ) -> torch.Tensor | tuple[Buffer, torch.Tensor | None] | None:
        """Waits up to `timeout_s` for a tensor, which the caller then owns.

        Given two arguments, it returns a buffer and the tensor, as vllm-ascend's pipe does.
        """
        desc, parsed = _desc_and_key(tensor_desc, tensor_key, key)
        if not parsed:
            return self.backend.get(self.cluster_id, None, None)
        try:
            tensor = self.backend.get(parsed.cluster_id, parsed.name, desc.validate if desc else None)
        except DeadlineError as error:
            raise DeadlineError(f"{error}; the key is {parsed.name}") from None
        return tensor if tensor_key is None else (Buffer(parsed.name), tensor)

    def deallocate_buffer(self, buffer: Buffer) -> None:
        """Does nothing, because a received tensor is freed with its last reference."""

    def cluster_id_at(self, zmq_address: str) -> int:
        """Returns the cluster id of this rank's producer in the instance at that address, for xPyD."""
        instance = Address.parse(zmq_address)
        return self.backend.cluster_id_at(instance._replace(port=instance.port + self._port_offset))

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "AscendPipe":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def backend(self) -> PipeBackend:
        if self._close.was_called:
            raise ClosedError("the pipe has been closed")
        return self._backend

    def _has_work(self) -> bool:
        return self._backend.has_unread or bool(self._http and server_load.has_requests(self._http))


SimplePipe = AscendPipe


def _desc_and_key(desc: Any, key: Any, named: str | None) -> tuple[Desc | None, Key | None]:
    """Parses the arguments that name a tensor: none, a string alone, or a key after a desc or None."""
    if named is not None and key is not None:
        raise TypeError("give key or tensor_key, not both")
    key = key if named is None else named
    if key is None and desc is not None:
        if not isinstance(desc, str):
            raise ConfigError(
                f"a key must be a string or follow a desc, and this {type(desc).__name__} does neither"
            )
        desc, key = None, desc
    return None if desc is None else Desc.read(desc), None if key is None else Key.read(key)


def _own_hosts(hostname: str, config: pipe_config.PipeConfig) -> list[str]:
    """Returns the hosts to bind.

    Consumers connect to kv_ip, or to hostname through a proxy, but either may be a service's address rather
    than this machine's.
    """
    named = [host for host in (hostname, config.kv_ip.strip("[]")) if host and net.is_ours(host)]
    if not named and config.listens and not config.uses_pool:
        log.warning(
            "kv_ip %s is not this host's, so the pipe listens at %s", config.kv_ip, net.default_host()
        )
    return named or [net.default_host()]
