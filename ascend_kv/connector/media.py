"""Tells whether two requests have the same images and other media, whose placeholder tokens are all alike."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ascend_kv.control import wire
from ascend_kv.control.wire import Message
from ascend_kv.leases.ticket import Id
from ascend_kv.memory.tensor_meta import wrap
from ascend_kv.vllm_support import fingerprint

_VLLMS_HASH = re.compile(r"(.*:)?[0-9a-f]{64,}", re.DOTALL)  # after the name of a LoRA, if any


class HashMedia(Message):
    """Asks P for the `MediaHasher.content` of a lease's prompt."""

    kind = "HashMedia"
    id: Id


class MediaHasher:
    """Gives two digests of media: a quick one that may tell equal media apart, and an exact one."""

    def __init__(self, config: Any = None, caches_prefixes: bool = True) -> None:
        """`config` is vLLM's MultiModalConfig, if the model has one."""
        caches_inputs = bool(config and config.mm_processor_cache_gb)
        self._ids_are_hashes = caches_inputs or caches_prefixes  # otherwise vLLM counts its requests
        self._data_is_elsewhere = caches_inputs and config.mm_processor_cache_type == "shm"
        self._settings = fingerprint.as_text(config and [config.mm_processor_kwargs, config.media_io_kwargs])

    def quick(self, features: Sequence[Any]) -> str | None:
        """A digest of vLLM's own hashes, which also cover the model's path. None if it has made none."""
        if not (features and self._ids_are_hashes):
            return None
        if not all(_VLLMS_HASH.fullmatch(item.identifier) for item in features):  # a client's uuid
            return None
        return fingerprint.hashed(wire.encode((label(features), self._settings)))

    def content(self, features: Sequence[Any]) -> bytes:
        """A digest of the tensors that the model is given. Too slow for the scheduler's thread."""
        digest = hashlib.sha256()
        for item in features:
            digest.update(wire.encode((item.modality, item.mm_position.offset, item.mm_position.length)))
            if item.data is None or self._data_is_elsewhere:
                digest.update(wire.encode(item.identifier))
                continue
            for key in sorted(item.data):
                for part in _parts([key, item.data[key].data]):
                    digest.update(part)
        return digest.digest()


def label(features: Sequence[Any]) -> str | None:
    """A digest of whatever vLLM calls the media. It goes in the ticket, and is all that 0.1.0 compares."""
    items = [(item.identifier, item.mm_position.offset) for item in features]
    return hashlib.sha256(wire.encode(items)).hexdigest()[:32] if items else None


def _parts(value: object) -> Iterator[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        meta, data = wrap(value.cpu())
        yield wire.encode(meta)
        yield data.numpy().data
    elif isinstance(value, list | tuple):
        yield wire.encode(len(value))
        for item in value:
            yield from _parts(item)
    else:
        yield wire.encode(repr(value))
