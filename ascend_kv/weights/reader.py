"""A worker's side: pulls a version's buckets, a little ahead of the code that consumes its tensors."""

import secrets
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch

from ascend_kv.base import config
from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.net import Address
from ascend_kv.base.settings import TRANSPORTS, Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.core.mailbox import Mailbox
from ascend_kv.errors import ConfigError, DeadlineError, LeaseError
from ascend_kv.weights import buckets
from ascend_kv.weights.buckets import Bucket, DescribeWeights, FillBucket, FillReply, Manifest

NamedTensor = tuple[str, torch.Tensor]

_PREFETCH_BUCKETS = 2  # one is being filled while the other travels
_STAGING_BYTES = 32 << 20
# For how long a reader asks to keep a bucket that others want, on its first attempt and on its second.
_HOLDS_S = 1.0, 8.0


def pull_weights(publisher: str, version: str | int, **settings: Any) -> Iterator[NamedTensor]:
    """Yields the names and tensors of a version, from the WeightPublisher whose `address` this is.

    `settings` are a Node's. A tensor that changed after it was published raises LeaseError in its turn.
    """
    if unknown := settings.keys() - Settings.model_fields.keys():
        raise TypeError(f"pull_weights() got an unexpected keyword argument {min(unknown)!r}")
    return pull(config.parse(Settings, settings), Address.parse(publisher), str(version).strip())


def describe(settings: Settings, publisher: Address, version: str) -> Manifest:
    with closing(Caller(settings)) as caller:
        manifest: Manifest = caller.call(publisher, DescribeWeights(version), Manifest).result()
    return manifest


def pull(settings: Settings, publisher: Address, version: str) -> Generator[NamedTensor, None, None]:
    """Yields a version's tensors in their published order.

    Each keeps its batch's buffer alive, and no buffer is reused.
    """
    manifest = describe(settings, publisher, version)
    if manifest.transport not in ("auto", *TRANSPORTS):
        raise ConfigError(f"the publisher's transport {manifest.transport!r} is unknown to this release")
    overrides = {
        "transport": "datadist" if manifest.datadist_mode else manifest.transport,
        "datadist_mode": manifest.datadist_mode or settings.datadist_mode,
        "timeout_s": max(manifest.timeout_s, settings.timeout_s),
        "staging_bytes": _STAGING_BYTES,
        "port": 0,
    }
    with closing(_Reader(settings.model_copy(update=overrides), publisher, manifest)) as reader:
        yield from reader.tensors()


class _Reader:
    """Fetches one version's buckets, `_PREFETCH_BUCKETS` at a time, and turns them back into tensors."""

    def __init__(self, settings: Settings, publisher: Address, manifest: Manifest) -> None:
        self._settings = settings
        self._publisher = publisher
        self._manifest = manifest
        self._mailbox = Mailbox(settings, size=1, expiry_s=1)  # it sends nothing
        self._executor = KeyedExecutor("ascend_kv-bucket", _PREFETCH_BUCKETS)

    def tensors(self) -> Iterator[NamedTensor]:
        pending: deque[tuple[Bucket, torch.Tensor, Future[None]]] = deque()
        for number, bucket in enumerate(buckets.split(self._manifest.metas, self._manifest.bucket_bytes)):
            if not bucket.start:
                buffer = self._mailbox.empty(bucket.batch.size)
            fetch = partial(self._fetch, number, buffer[bucket.start : bucket.stop])
            pending.append((bucket, buffer, self._executor.submit(None, fetch)))
            if len(pending) > _PREFETCH_BUCKETS:
                yield from self._tensors_of(*pending.popleft())
        while pending:
            yield from self._tensors_of(*pending.popleft())

    def close(self) -> None:
        self._mailbox.close()
        self._executor.close()

    def _fetch(self, number: int, into: torch.Tensor) -> None:
        for hold_s in _HOLDS_S:
            ticket = self._await_fill(number, hold_s)
            with suppress(LeaseError):  # we were slow, and the slot went to another reader
                self._mailbox.fetch(ticket, into).result()
                return
        self._mailbox.fetch(self._await_fill(number, None), into).result()

    def _await_fill(self, number: int, hold_s: float | None) -> dict[str, Any]:
        request = FillBucket(self._manifest.id, number, secrets.token_hex(16), hold_s)
        call, wait_s = self._mailbox.endpoint.call, self._settings.max_lease_s
        deadline = time.monotonic() + wait_s
        while time.monotonic() < deadline:
            ticket: FillReply = call(
                self._publisher, request, FillReply, self._settings.timeout_s / 2
            ).result()
            if ticket:
                return ticket
        raise DeadlineError(f"timed out: {self._publisher} had no free bucket for {wait_s:g} s")

    def _tensors_of(
        self, bucket: Bucket, buffer: torch.Tensor, fetched: "Future[None]"
    ) -> Iterator[NamedTensor]:
        fetched.result()
        if bucket.stop == bucket.batch.size:
            for index, offset in bucket.batch.offsets.items():
                meta = self._manifest.metas[index]
                yield self._manifest.names[index], meta.view(buffer[offset : offset + meta.size])
