"""The trainer's side: serves one version's tensors, a bucket at a time, to any number of workers."""

import asyncio
import os
import secrets
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import ConfigDict, Field

from ascend_kv import transports
from ascend_kv.base import config
from ascend_kv.base.config import Count
from ascend_kv.base.executor import KeyedExecutor
from ascend_kv.base.settings import Settings
from ascend_kv.control.server import NotYet
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.staging import PAGE_BYTES, Slots, slots_of
from ascend_kv.errors import ConfigError, DeadlineError, KVError, LayoutError, LeaseError
from ascend_kv.memory import npu, tensors
from ascend_kv.memory.tensors import Memory
from ascend_kv.transports.datadist import modes
from ascend_kv.weights import buckets, folder, push
from ascend_kv.weights.buckets import Bucket, DescribeWeights, FillBucket, FillReply, Manifest
from ascend_kv.weights.weight import Weight

Weights = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]

_BUCKETS = 6  # a reader takes two, so a stalled one leaves room for others
_CHECKSUMS_QUEUED = 16
# Each bucket costs three round trips, but a device has little memory to spare.
_HOST_BUCKET_BYTES, _DEVICE_BUCKET_BYTES = 64 << 20, 32 << 20


class _PublisherSettings(Settings):
    """A Node's settings, and the bucket size."""

    model_config = ConfigDict(extra="forbid")

    bucket_bytes: Annotated[Count, Field(ge=1 << 12)] | None = None
    staging_bytes: Annotated[Count, Field(ge=1 << 20)] = 32 << 20


class _Publication(NamedTuple):
    """One published version and its tensors."""

    version: str
    manifest: Manifest
    buckets: list[Bucket]
    weights: list[Weight]
    write_counts: list[int]  # each weight's, when it was published

    def changed(self, weight: Weight) -> LeaseError:
        return LeaseError(f"{weight.name} has changed since version {self.version!r} was published")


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
        self._executor = KeyedExecutor("ascend_kv-fill", max(self._settings.threads, 2))
        arena = _arena(self._settings.transport, self._bucket_bytes)
        self._slots = Slots(slots_of(arena, _BUCKETS))
        self._agent = TransferAgent(self._settings, arena)
        self._endpoint = self._agent.endpoint
        self._endpoint.server.handle(DescribeWeights, self._describe)
        self._endpoint.server.handle(FillBucket, self._await_fill)
        self.address = str(self._endpoint.address)

    def publish(self, version: str | int, weights: Weights) -> None:
        """Publishes a version in place of the last one.

        `weights` are named as in a checkpoint, or are the path of a folder of safetensors files. Nothing is
        copied: a pull fails if it finds that a tensor has changed since.
        """
        if isinstance(weights, str | os.PathLike):
            weights = folder.mapped_tensors_in(Path(weights))
        if isinstance(weights, torch.nn.Module):
            raise LayoutError("publish takes a module's state_dict() or named_parameters(), not the module")
        named = weights.items() if isinstance(weights, Mapping) else weights
        # An iterator may change one tensor to make the next.
        listed = self._checksummed(named, _CHECKSUMS_QUEUED if isinstance(weights, dict | list) else 0)
        names, metas = [weight.name for weight in listed], [weight.meta for weight in listed]
        settings = self._settings
        mode = modes.resolve(settings, npu.Device().name).name if settings.transport == "datadist" else None
        manifest = Manifest(
            secrets.token_hex(16),
            names,
            metas,
            self._bucket_bytes,
            mode,
            settings.timeout_s,
            settings.transport,
        )
        all_buckets = buckets.split(metas, self._bucket_bytes)
        write_counts = [weight.write_count for weight in listed]
        self._published = _Publication(str(version), manifest, all_buckets, listed, write_counts)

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
        self._slots.close()
        self._agent.close()
        self._executor.close()

    def __enter__(self) -> "WeightPublisher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checksummed(self, named: Iterable[tuple[str, torch.Tensor]], queued: int) -> list[Weight]:
        """Records each tensor's checksums. Up to `queued` may be unfinished when the next is asked for."""
        by_name: dict[str, Weight] = {}
        by_address: dict[int, Weight] = {}
        recording: deque[Future[None]] = deque()
        for name, tensor in named:
            if not isinstance(name, str) or name in by_name:
                raise LayoutError(f"each weight needs a name of its own, and {name!r:.80} is not one")
            if tensor is None:
                raise LayoutError(f"{name} is None, not a tensor")
            weight = by_name[name] = Weight(name, tensor, self._bucket_bytes)
            if not queued and (earlier := by_address.get(weight.address)) and not earlier.is_unchanged():
                raise LayoutError(f"{name} has overwritten {earlier.name} in a reused buffer; yield copies")
            by_address[weight.address] = weight
            recording.append(self._executor.submit("checksum", weight.record_checksums))
            if len(recording) > queued:
                recording.popleft().result()
        for unfinished in recording:
            unfinished.result()
        if not by_name:
            raise LayoutError("there are no weights to publish")
        return list(by_name.values())

    def _describe(self, request: DescribeWeights) -> Manifest:
        published = self._published
        if not published or published.version != request.version:
            there = f"version {published.version!r}" if published else "nothing"
            raise LeaseError(f"version {request.version!r} is not published: {self.address} has {there}")
        # Most changes show here, before an engine has been paused for them.
        for weight, write_count in zip(published.weights, published.write_counts, strict=True):
            if weight.write_count != write_count:
                raise published.changed(weight)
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
        bucket = published.buckets[request.number]
        try:
            slot = self._slots.take(self._settings.timeout_s)
        except DeadlineError:
            return None  # slow readers hold every slot
        try:
            _copy_bucket(published, bucket, slot.buffer)
            lease = self._agent.offer(
                [slot.pages(bucket.stop - bucket.start)],
                # A reader claims its bucket at once, so one that stays unclaimed for long is a dead reader's.
                first_term_s=self._settings.timeout_s / 2,
                on_end=lambda _: self._slots.give_back(slot),
            )
        except BaseException:
            self._slots.give_back(slot)
            raise
        self._slots.allow_preemption(slot, request.hold_s, lease.revoke)
        return lease.ticket


def _arena(transport: str, bucket_bytes: int) -> Memory:
    """Allocates whole pages for each bucket, where the transport needs them."""
    device = transports.choose(transport, on_npu=False).buffer_device(None)
    size = _BUCKETS * (bucket_bytes + -bucket_bytes % PAGE_BYTES)
    buffer = npu.aligned_empty(device, size) if device else tensors.empty(size, torch.int8)
    return Memory([buffer.view(-1, PAGE_BYTES)], device)


def _copy_bucket(published: _Publication, bucket: Bucket, into: torch.Tensor) -> None:
    # Only a tensor that is alone in its batch spans buckets.
    for index, offset in bucket.batch.offsets.items():
        weight = published.weights[index]
        size = min(weight.meta.size, bucket.stop) - bucket.start
        if not weight.copy_if_unchanged(bucket.start, into[offset : offset + size]):
            raise published.changed(weight)
