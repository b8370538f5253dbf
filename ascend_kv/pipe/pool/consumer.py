"""The consumer's end of a pool pipe."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import torch

from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.core.mailbox import Validator
from ascend_kv.errors import ConfigError, DeadlineError, LeaseError
from ascend_kv.pipe import clusters
from ascend_kv.pipe.config import PipeConfig
from ascend_kv.pipe.pool.cursor import Cursor
from ascend_kv.pipe.pool.remote import RemoteRows
from ascend_kv.pipe.pool.rows import MISSING, RETRYABLE, Header, open_pool, retry
from ascend_kv.transports.datadist.library import StatusError

T = TypeVar("T")

_HEADERS_KEPT = 256


class PoolConsumer:
    """The receiving PipeBackend on the pool. It links to producers on first use, and polls for their rows."""

    def __init__(self, config: PipeConfig, settings: Settings, rank: int, device: int) -> None:
        here = config.consumer_address(rank)
        self.cluster_id = clusters.consumer_id(here)
        self._default_producer = config.producer_address(rank)
        self._timeout_s = settings.timeout_s
        self._pool = open_pool(self.cluster_id, here, config, settings, device)
        self._caller = Caller(settings)
        self._rows_at = cache(partial(RemoteRows, self._pool))
        self._fifo_lock = threading.Lock()
        self._cursor = Cursor(self._rows_at(self._default_producer))
        # A pull consumes its row, so a header is kept while its tensor is refused.
        self._headers: OrderedDict[tuple[Address, str], Header] = OrderedDict()

    @property
    def has_unread(self) -> bool:
        return False

    def put(self, tensor: torch.Tensor | None, key: str | None, batch: str = "") -> None:
        raise ConfigError("a kv_consumer cannot send: LLMDataDist's pool carries one way only")

    def withdraw(self, key: str) -> None:
        """Does nothing, because this side sends nothing."""

    def get(self, producer: int, key: str | None, validate: Validator | None) -> torch.Tensor | None:
        if key is None:
            return self._await(self._default_producer, self._take_next)
        at = clusters.address_in(producer) or self._default_producer
        header = self._await(at, partial(self._find_header, at, key))
        if validate:
            validate(header.meta, header.batch)
        self._headers.pop((at, key), None)
        rows = self._rows_at(at)
        try:
            # Only the producer that sent the header knows its nonce, so a new link is safe.
            data = retry(partial(rows.take_data, header), self._timeout_s, RETRYABLE)
            retry(partial(rows.take_seal, header), self._timeout_s, RETRYABLE)
        except StatusError as error:
            if error.name == MISSING:
                raise LeaseError(f"{key} expired before it was received, or its pull failed") from error
            raise error.explained(self._action(at)) from error
        return header.meta.open(data)

    def cluster_id_at(self, producer: Address) -> int:
        cluster_id: int = self._caller.call(producer, clusters.GetClusterId(), int).result()
        return cluster_id

    def close(self) -> None:
        self._caller.close()
        self._pool.close()

    def _await(self, at: Address, attempt: Callable[[], T]) -> T:
        try:
            return retry(attempt, self._timeout_s, RETRYABLE | {MISSING})
        except StatusError as error:
            explained = error.explained(self._action(at))
            if error.name not in RETRYABLE | {MISSING}:
                raise explained from error
            cause = "nothing was sent, or it has expired" if error.name == MISSING else explained
            raise DeadlineError(
                f"timed out: no tensor came from {at} in {self._timeout_s:g} s ({cause})"
            ) from error

    def _action(self, at: Address) -> str:
        return f"{self._pool.description} pulled from device IP {at}"

    def _take_next(self) -> torch.Tensor | None:
        with self._fifo_lock:
            return self._cursor.take()

    def _find_header(self, at: Address, key: str) -> Header:
        rows, header = self._rows_at(at), self._headers.get((at, key))
        if not (header and rows.has(f"seal {header.nonce}")):
            self._headers.pop((at, key), None)
            rows.pull(f"ready {key}", keep=False)
            header = self._headers[at, key] = retry(
                partial(rows.take_header, key), self._timeout_s, RETRYABLE
            )
            if len(self._headers) > _HEADERS_KEPT:
                self._headers.popitem(last=False)
        return header
