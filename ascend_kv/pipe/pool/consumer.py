"""The consumer's end of a pool pipe."""

import threading
from collections import OrderedDict
from contextlib import nullcontext

import torch

from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.errors import (
    ConfigError,
    DeadlineError,
    LeaseError,
)
from ascend_kv.memory.tensor_meta import TensorMeta
from ascend_kv.pipe import clusters
from ascend_kv.pipe.backend import Validator
from ascend_kv.pipe.config import PipeConfig
from ascend_kv.pipe.pool.rows import BUSY, SMALL_ROW, Header, fifo_name, open_pool, retry
from ascend_kv.transports.datadist.library import LINK_LOST, StatusError

_HEADERS_KEPT = 256
_MISSING = "KV_CACHE_NOT_EXIST"
_RETRYABLE = BUSY | LINK_LOST


class PoolConsumer:
    """The receiving PipeBackend on the pool. It links to producers on first use, and polls for their rows."""

    def __init__(self, config: PipeConfig, settings: Settings, rank: int, device: int) -> None:
        here = config.consumer_address(rank)
        self.cluster_id = clusters.consumer_id(here)
        self._default_producer = config.producer_address(rank)
        self._timeout_s = settings.timeout_s
        self._pool = open_pool(self.cluster_id, here, config, settings, device)
        self._caller = Caller(settings)
        self._fifo_lock = threading.Lock()
        self._received_in_order = 0
        self._may_have_restarted = False
        # A pull consumes its row, so a header is kept until its tensor has been taken too.
        self._headers: OrderedDict[tuple[Address, str], Header] = OrderedDict()

    def put(self, tensor: torch.Tensor | None, key: str | None) -> None:
        raise ConfigError("a kv_consumer cannot send: LLMDataDist's pool carries one way only")

    def get(self, producer: int, key: str | None, validate: Validator | None) -> torch.Tensor | None:
        at = clusters.address_in(producer) or self._default_producer
        action = f"{self._pool.description} pulled from device IP {at}"
        with self._fifo_lock if key is None else nullcontext():
            try:
                name, header = retry(
                    lambda: self._next_header(at, key), self._timeout_s, _RETRYABLE | {_MISSING}
                )
            except StatusError as error:
                if error.name not in _RETRYABLE | {_MISSING}:
                    raise error.explained(action) from error
                cause = (
                    "nothing was sent, or it has expired"
                    if error.name == _MISSING
                    else error.explained(action)
                )
                raise DeadlineError(
                    f"timed out: no tensor came from {at} in {self._timeout_s:g} s ({cause})"
                ) from error
            if validate:
                validate(header.meta)
            self._headers.pop((at, name), None)
            self._received_in_order += key is None
            try:
                return self._take(at, header)
            except StatusError as error:
                if error.name == _MISSING:
                    raise LeaseError(f"{name} expired before it was received") from error
                raise error.explained(action) from error

    def cluster_id_at(self, producer: Address) -> int:
        cluster_id: int = self._caller.call(producer, clusters.GetClusterId(), int).result()
        return cluster_id

    def close(self) -> None:
        self._caller.close()
        self._pool.close()

    def _next_header(self, at: Address, key: str | None) -> tuple[str, Header]:
        if key is not None:
            return key, self._header(at, key)
        # A restarted producer counts from 0 again. We consumed its old 0, so finding one means a restart.
        if self._may_have_restarted and self._received_in_order:
            try:
                self._header(at, fifo_name(0))
                self._received_in_order = 0
            except StatusError as error:
                if error.name != _MISSING:
                    raise
        name = fifo_name(self._received_in_order)
        header = self._header(at, name)
        self._may_have_restarted = False
        return name, header

    def _header(self, at: Address, name: str) -> Header:
        if (at, name) not in self._headers:
            self._pull(at, f"ready {name}", SMALL_ROW, keep=False)
            self._headers[at, name] = Header.from_row(
                self._pull_with_retry(at, f"header {name}", SMALL_ROW), name
            )
            if len(self._headers) > _HEADERS_KEPT:
                self._headers.popitem(last=False)
        return self._headers[at, name]

    def _take(self, at: Address, header: Header) -> torch.Tensor | None:
        meta = header.meta
        data = (
            self._pull_with_retry(at, f"data {header.nonce}", meta)
            if meta.size
            else self._pool.device.empty(0)
        )
        self._pull_with_retry(at, f"seal {header.nonce}", SMALL_ROW, keep=False)
        return meta.open(data)

    def _pull_with_retry(
        self, at: Address, name: str, meta: TensorMeta, *, keep: bool = True
    ) -> torch.Tensor:
        return retry(lambda: self._pull(at, name, meta, keep=keep), self._timeout_s, _RETRYABLE)

    def _pull(self, at: Address, name: str, meta: TensorMeta, *, keep: bool) -> torch.Tensor:
        try:
            return self._pool.pull(clusters.producer_id(at), at, name, meta, keep=keep)
        except StatusError as error:
            self._may_have_restarted |= error.name in LINK_LOST
            raise
