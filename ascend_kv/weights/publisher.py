"""The trainer's side: serves one version's tensors, a bucket at a time, to any number of workers."""

import asyncio
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import ConfigDict, Field

from ascend_kv.base import config
from ascend_kv.base.config import Count
from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.control.server import NotYet
from ascend_kv.core.arena import Part
from ascend_kv.core.mailbox import Mailbox
from ascend_kv.errors import ConfigError, DeadlineError, KVError, LayoutError, LeaseError
from ascend_kv.memory import npu
from ascend_kv.memory.tensor_meta import wrap
from ascend_kv.weights import buckets, folder, push
from ascend_kv.weights.buckets import Bucket, DescribeWeights, FillBucket, FillReply, Manifest

Weights = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]

_BUCKETS = 6  # a reader takes two, so a stalled one leaves room for others
_FILL_THREADS = 2
# Each bucket costs three round trips, but a device has little memory to spare.
_HOST_BUCKET_BYTES, _DEVICE_BUCKET_BYTES = 64 << 20, 32 << 20


class _PublisherSettings(Settings):
    """A Node's settings, and the bucket size."""

    model_config = ConfigDict(extra="forbid")

    bucket_bytes: Annotated[Count, Field(ge=1 << 12)] | None = None
    staging_bytes: Annotated[Count, Field(ge=1 << 20)] = 32 << 20


class _Publication(NamedTuple):
    """One published version and its tensors' bytes."""

    version: str
    manifest: Manifest
    buckets: list[Bucket]
    data: list[torch.Tensor]
    write_counts: list[int]  # each tensor's in-place write count when it was published


class WeightPublisher:
    """Serves a trainer's weights to vLLM workers.

    It takes `bucket_bytes` and the settings of a Node, and is thread-safe.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = config.parse(_PublisherSettings, settings)
        usual = _DEVICE_BUCKET_BYTES if self._settings.transport == "datadist" else _HOST_BUCKET_BYTES
        self._bucket_bytes = self._settings.bucket_bytes or usual
        self._published: _Publication | None = None
        self._fills: dict[str, Future[FillReply]] = {}  # only the control thread touches it
        self._executor = KeyedExecutor("ascend_kv-fill", _FILL_THREADS)
        # A reader claims its bucket at once, so one that stays unclaimed for long is a dead reader's.
        size, expiry_s = _BUCKETS * self._bucket_bytes, self._settings.timeout_s / 2
        self._mailbox = Mailbox(self._settings, size, expiry_s, size_setting="bucket_bytes")
        self._endpoint = self._mailbox.endpoint
        self._endpoint.server.handle(DescribeWeights, self._describe)
        self._endpoint.server.handle(FillBucket, self._await_fill)
        self.address = str(self._endpoint.address)

    def publish(self, version: str | int, weights: Weights) -> None:
        """Publishes a version in place of the last one.

        `weights` are named as in a checkpoint, or are the path of a folder of safetensors files. Nothing is
        copied, so the tensors must not change while they are pulled.
        """
        if isinstance(weights, str | os.PathLike):
            weights = folder.tensors_in(Path(weights))
        tensors = _by_name(weights.items() if isinstance(weights, Mapping) else weights)
        metas, data = map(list, zip(*(wrap(tensor, name) for name, tensor in tensors.items()), strict=True))
        for index in {each.device.index for each in data if npu.is_npu_tensor(each)}:
            npu.Device(index).fence()()  # our threads' copies are not ordered after the optimiser's writes
        settings = self._settings
        mode = settings.datadist_mode if settings.transport == "datadist" else None
        manifest = Manifest(
            secrets.token_hex(16), list(tensors), metas, self._bucket_bytes, mode, settings.timeout_s
        )
        all_buckets = buckets.split(metas, self._bucket_bytes)
        self._published = _Publication(
            str(version), manifest, all_buckets, data, list(map(_write_count, data))
        )

    def push(self, engines: Sequence[str], *, pause: str = "wait", timeout_s: float = 600) -> None:
        """Updates the vLLM servers at these URLs to the published version. Raises KVError if any fails."""
        if not (published := self._published):
            raise ConfigError("nothing is published")
        source = {"publisher": self.address, "version": published.version}
        pushing = partial(
            push.push, [engines] if isinstance(engines, str) else engines, source, pause, timeout_s
        )
        # On another thread, because the caller's may be running an event loop.
        outcomes = self._executor.submit("push", lambda: asyncio.run(pushing())).result()
        if failures := [f"{outcome.url}: {outcome.error}" for outcome in outcomes if outcome.error]:
            raise KVError(f"{len(failures)} of {len(outcomes)} engines failed. {'; '.join(failures)}")

    def withdraw(self) -> None:
        """Drops the published tensors. Pulls that have not finished fail."""
        self._published = None

    def close(self) -> None:
        self.withdraw()
        self._mailbox.close()
        self._executor.close()

    def __enter__(self) -> "WeightPublisher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, request: DescribeWeights) -> Manifest:
        published = self._published
        if not published or published.version != request.version:
            there = f"version {published.version!r}" if published else "nothing"
            raise LeaseError(f"version {request.version!r} is not published: {self.address} has {there}")
        _require_unchanged(published, range(len(published.data)))
        return published.manifest

    def _await_fill(self, request: FillBucket) -> FillReply | NotYet:
        """Starts filling a bucket, and replies when it is full.

        The queue may outlast a reader's timeout, so the reader is periodically told to ask again.
        """
        key = request.request
        if key not in self._fills:
            self._fills[key] = self._executor.submit("fill", partial(self._fill, request))
            self._fills[key].add_done_callback(lambda _: self._wake_reader(key))
        return self._fills.pop(key).result() if self._fills[key].done() else NotYet(key, None)

    def _wake_reader(self, key: str) -> None:
        self._endpoint.server.wake(key)
        self._endpoint.loop.after(self._settings.timeout_s, partial(self._forget, key))

    def _forget(self, key: str) -> None:
        if key in self._fills and self._fills[key].done():
            del self._fills[key]

    def _fill(self, request: FillBucket) -> FillReply:
        published = self._published
        if not published or published.manifest.id != request.publication:
            raise LeaseError("the version was withdrawn or replaced while it was being pulled")
        (offsets, _), start, stop = published.buckets[request.number]
        parts = [
            Part(max(offset - start, 0), published.data[index][max(start - offset, 0) : stop - offset])
            for index, offset in offsets.items()
        ]
        try:
            posted = self._mailbox.post(parts)
        except DeadlineError:
            return None  # slow readers hold every bucket
        try:
            _require_unchanged(published, offsets)
        except LeaseError:
            posted.revoke()
            raise
        return posted.ticket


def _by_name(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, tensor in named:
        if not isinstance(name, str) or name in tensors:
            raise LayoutError(f"each weight needs a name of its own, and {name!r:.80} is not one")
        if tensor is None or hasattr(tensor, "full_tensor"):
            raise LayoutError(f"{name} is None or sharded; publish whole tensors, as from `full_tensor()`")
        tensors[name] = tensor
    if not tensors:
        raise LayoutError("there are no weights to publish")
    return tensors


def _write_count(tensor: torch.Tensor) -> int:
    """Returns autograd's count of in-place changes to a tensor, which its views share."""
    return 0 if tensor.is_inference() else tensor._version


def _require_unchanged(published: _Publication, indices: Iterable[int]) -> None:
    for index in indices:
        if _write_count(published.data[index]) != published.write_counts[index]:
            name = published.manifest.names[index]
            raise LeaseError(f"{name} has changed since version {published.version!r} was published")
