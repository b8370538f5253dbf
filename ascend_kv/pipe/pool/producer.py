"""The producer's end of a pool pipe."""

import logging
import secrets
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.core.mailbox import Validator
from ascend_kv.errors import (
    CapacityError,
    ConfigError,
    DeadlineError,
    DuplicateError,
)
from ascend_kv.memory.tensor_meta import wrap
from ascend_kv.pipe import clusters
from ascend_kv.pipe.config import PipeConfig
from ascend_kv.pipe.pool.rows import (
    BUSY,
    HAS_PROGRESS,
    PROGRESS,
    SMALL_ROW,
    Header,
    Progress,
    fifo_name,
    open_pool,
    retry,
)
from ascend_kv.transports.datadist.library import StatusError

log = logging.getLogger(__name__)

_TOMBSTONES = 256
_SWEEP_S = 0.25
_LINGER_S = 2.0


class _Sent(NamedTuple):
    """A published tensor, which is tracked until it expires."""

    name: str
    nonce: str
    in_order: bool
    expires_at: float


class PoolProducer:
    """The sending PipeBackend on the pool. It publishes rows, and withdraws those that nobody pulls."""

    def __init__(
        self, config: PipeConfig, settings: Settings, rank: int, device: int, hosts: list[str]
    ) -> None:
        """Consumers ask for our cluster id at `hosts` and `settings.port`, which only xPyD needs."""
        here = config.producer_address(rank)
        self.cluster_id = clusters.producer_id(here)
        self._config = config
        self._timeout_s = settings.timeout_s
        self._pool = open_pool(self.cluster_id, here, config, settings, device)
        self._send_lock = threading.Lock()
        self._boot = secrets.token_hex(16)
        self._sent_in_order = self._expired_in_order = 0
        self._records_lock = threading.Lock()
        self._sent: deque[_Sent] = deque()
        self._latest: dict[str, str] = {}  # the nonce that each name was last sent with
        self._tombstones: deque[_Sent] = deque()
        self._announced: Progress | None = None
        try:
            self._announce()
            self._pool.publish(HAS_PROGRESS, SMALL_ROW, None)
        except StatusError as error:
            self._pool.close()
            raise error.explained(f"starting on {self._pool.description}") from error
        self._endpoint: Endpoint | None = None
        try:
            self._endpoint = Endpoint(settings, hosts[1:])
            self._endpoint.server.handle(clusters.GetClusterId, lambda _: self.cluster_id)
        except ConfigError as error:
            if config.proxies:
                self._pool.close()
                raise
            log.warning("only a consumer with our device IP in its config can find us: %s", error)
        self._closing = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, name="ascend_kv-expiry", daemon=True)
        self._sweeper.start()

    @property
    def has_unread(self) -> bool:
        with self._records_lock:
            try:
                for sent in reversed(self._sent):
                    self._require_read(sent)
            except StatusError:
                return True
        return False

    def put(self, tensor: torch.Tensor | None, key: str | None, batch: str = "") -> None:
        meta, data = wrap(tensor)
        if meta.size > self._config.kv_buffer_size:
            raise CapacityError(
                f"a tensor of {meta.size} bytes cannot fit the pool of {self._config.kv_buffer_size}; "
                "raise kv_buffer_size on both sides"
            )
        with self._send_lock:
            name = fifo_name(self._sent_in_order) if key is None else key
            header = Header(meta, secrets.token_hex(16), batch)
            try:
                retry(partial(self._publish, name, header, data, in_order=key is None), self._timeout_s, BUSY)
            except StatusError as error:
                if error.name == "DEVICE_OUT_OF_MEMORY":
                    raise DeadlineError(
                        f"timed out: the pool stayed full of unread tensors for {self._timeout_s:g} s; "
                        "read faster or raise kv_buffer_size"
                    ) from error
                raise error.explained(f"sending from {self._pool.description}") from error
            self._sent_in_order += key is None

    def withdraw(self, key: str) -> None:
        try:
            with self._records_lock:
                if nonce := self._latest.get(key):
                    self._withdraw_data(nonce)
                    self._withdraw_header(key, nonce)
        except StatusError as error:
            raise error.explained(f"withdrawing from {self._pool.description}") from error

    def get(self, producer: int, key: str | None, validate: Validator | None) -> None:
        raise ConfigError("a kv_producer cannot receive: LLMDataDist's pool carries one way only")

    def cluster_id_at(self, producer: Address) -> int:
        raise ConfigError("a kv_producer has no use for another's cluster id")

    def close(self) -> None:
        """Closes the pool, after waiting up to `_LINGER_S` for the consumer to take each unread tensor."""
        self._closing.set()
        self._sweeper.join()
        with self._send_lock, suppress(StatusError):
            for sent in self._sent:
                retry(partial(self._require_read, sent), _LINGER_S, BUSY | {"FAILED"})
        if self._endpoint:
            self._endpoint.close()
        self._pool.close()

    def _require_read(self, sent: _Sent) -> None:
        """Raises FAILED if the tensor is unread. Publishing is the only way to ask whether a key is there."""
        self._pool.publish(f"seal {sent.nonce}", SMALL_ROW, None)
        self._pool.withdraw(f"seal {sent.nonce}")

    def _publish(self, name: str, header: Header, data: torch.Tensor, *, in_order: bool) -> None:
        rows = [
            (f"seal {header.nonce}", SMALL_ROW, None),
            (f"data {header.nonce}", header.meta, data),
            (f"header {name}", SMALL_ROW, header.as_row(name)),
            (f"ready {name}", SMALL_ROW, None),
        ]
        published = []
        with self._records_lock:
            try:
                for row_name, meta, content in rows:
                    if meta.size:
                        self._pool.publish(row_name, meta, content)
                        published.append(row_name)
            except StatusError as error:
                for published_name in published:
                    self._pool.withdraw(published_name)
                if error.name == "FAILED" and row_name == f"header {name}":
                    raise DuplicateError(f"a tensor is still waiting under the key {name}") from error
                raise
            self._latest[name] = header.nonce
            self._sent.append(_Sent(name, header.nonce, in_order, time.monotonic() + self._config.expiry_s))

    def _sweep(self) -> None:
        while not self._closing.wait(_SWEEP_S):
            try:
                with self._records_lock:
                    now = time.monotonic()
                    while self._sent and self._sent[0].expires_at <= now:
                        self._expire(self._sent[0])
                        self._sent.popleft()
                    self._announce()
            except StatusError as error:
                log.warning("%s", error.explained("expiring a key"))

    def _expire(self, sent: _Sent) -> None:
        """Withdraws an expired tensor's rows. Withdrawing a row that was already pulled does nothing."""
        if not sent.in_order:
            self._withdraw_data(sent.nonce)
            self._withdraw_header(sent.name, sent.nonce)
            return
        self._retract()  # a consumer that misses the data must not find the old positions
        self._withdraw_data(sent.nonce)
        if len(self._tombstones) >= _TOMBSTONES:
            self._withdraw_header(self._tombstones[0].name, self._tombstones[0].nonce)
            self._tombstones.popleft()
        self._tombstones.append(sent)
        self._expired_in_order += 1

    def _withdraw_data(self, nonce: str) -> None:
        self._pool.withdraw(f"seal {nonce}")
        self._pool.withdraw(f"data {nonce}")

    def _withdraw_header(self, name: str, nonce: str) -> None:
        if self._latest.get(name) == nonce:
            self._pool.withdraw(f"ready {name}")
            self._pool.withdraw(f"header {name}")
            del self._latest[name]

    def _announce(self) -> None:
        """Publishes the progress row anew, if it is out of date."""
        expired = self._expired_in_order
        progress = Progress(self._boot, self._sent_in_order, expired, expired - len(self._tombstones))
        if progress != self._announced:
            self._announced = None
            self._pool.withdraw(PROGRESS)
            self._pool.publish(PROGRESS, SMALL_ROW, progress.as_row(PROGRESS))
            self._announced = progress

    def _retract(self) -> None:
        if self._announced:
            self._pool.withdraw(PROGRESS)
            self._announced = None
