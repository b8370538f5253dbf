"""Encodes a payload as one run of bytes: tensors, arrays and large bytes raw, then the rest as msgpack."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Struct
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from ascend_kv.control import wire
from ascend_kv.core.arena import Part
from ascend_kv.errors import ProtocolError
from ascend_kv.memory import npu
from ascend_kv.memory.layout import Natural
from ascend_kv.memory.storage import require_storage
from ascend_kv.memory.tensor_meta import TensorMeta, aligned, wrap

_EXT_BUFFER, _EXT_OMNI = 1, 2  # msgpack extension codes
_EXTRACT_BYTES_FROM = 16 << 10
# Dataclasses that Omni's codec rebuilds, where msgpack alone would leave dicts.
_REBUILT_BY_OMNI = "vllm.outputs", "vllm_omni.outputs"


class _BufferRef(Struct, array_like=True):
    """Stands in the msgpack for a value whose raw bytes are stored earlier in the payload."""

    kind: Literal["tensor", "array", "bytes"]
    dtype: str
    shape: tuple[Natural, ...]
    offset: Natural


class EncodedPayload(NamedTuple):
    """A payload's bytes, as parts with their offsets."""

    parts: list[Part]  # the last one is the msgpack

    @property
    def msgpack_offset(self) -> int:
        return self.parts[-1].offset

    @property
    def size(self) -> int:
        return self.msgpack_offset + self.parts[-1].data.numel()


def encode(payload: Any, serialize: Callable[[Any], bytes]) -> EncodedPayload:
    """Encodes a payload. The parts may share the payload's memory.

    `serialize` is Omni's codec, which is used for images and request outputs.
    """
    collector = _BufferCollector(serialize)
    structure = bytearray()
    msgspec.msgpack.Encoder(enc_hook=collector.extract).encode_into(collector.walk(payload), structure)
    collector.add(torch.frombuffer(structure, dtype=torch.int8))
    return EncodedPayload(collector.parts)


def decode(data: torch.Tensor, msgpack_offset: int, deserialize: Callable[[bytes], Any]) -> Any:
    """Decodes a payload. Its tensors and arrays are views of `data`, and keep it alive."""
    flat = data.cpu().numpy()
    decoder = msgspec.msgpack.Decoder(ext_hook=partial(_restore, flat, deserialize))
    try:
        return decoder.decode(flat[msgpack_offset:].data)
    except (TypeError, ValueError, RuntimeError, msgspec.DecodeError) as error:
        raise ProtocolError(f"malformed payload: {error}") from None


class _BufferCollector:
    """Collects a payload's raw buffers, and replaces each with a reference."""

    def __init__(self, serialize: Callable[[Any], bytes]) -> None:
        self._serialize = serialize
        self._end = 0
        self.parts: list[Part] = []

    def add(self, data: torch.Tensor) -> int:
        offset = aligned(self._end)
        self._end = offset + data.numel()
        self.parts.append(Part(offset, data))
        return offset

    def walk(self, value: Any) -> Any:
        """Extracts the values that msgpack would encode natively, without calling `extract`."""
        if isinstance(value, dict):
            return {key: self.walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            is_numbers = value and isinstance(value[0], int | float)  # token ids are too many to visit
            return value if is_numbers else [self.walk(item) for item in value]
        if isinstance(value, bytes | bytearray) and len(value) >= _EXTRACT_BYTES_FROM:
            return self._reference("bytes", "", (len(value),), _as_tensor(np.frombuffer(value, np.int8)))
        return self.extract(value) if type(value).__module__.startswith(_REBUILT_BY_OMNI) else value

    def extract(self, value: Any) -> Ext:
        if isinstance(value, torch.Tensor):
            value = require_storage(value, "a tensor of the payload")
            meta, data = wrap(value if value.is_cpu or npu.is_npu_tensor(value) else value.cpu())
            return self._reference("tensor", meta.dtype_name or "", meta.shape, data)
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OVT":
            data = _as_tensor(np.ascontiguousarray(value).reshape(-1).view(np.int8))
            return self._reference("array", value.dtype.str, value.shape, data)
        return Ext(_EXT_OMNI, self._serialize(value))

    def _reference(self, kind: Any, dtype: str, shape: tuple[int, ...], data: torch.Tensor) -> Ext:
        offset = self.add(data) if data.numel() else 0
        return Ext(_EXT_BUFFER, wire.encode(_BufferRef(kind, dtype, shape, offset)))


def _restore(flat: NDArray[np.int8], deserialize: Callable[[bytes], Any], code: int, body: memoryview) -> Any:
    if code != _EXT_BUFFER:
        return deserialize(bytes(body)) if code == _EXT_OMNI else Ext(code, bytes(body))
    ref = wire.decode(bytes(body), _BufferRef)
    count = math.prod(ref.shape)
    if ref.kind == "bytes":
        return flat[ref.offset :][:count].tobytes()
    if ref.kind == "array":
        return np.frombuffer(flat, ref.dtype, count, ref.offset).reshape(ref.shape)
    dtype = TensorMeta(ref.dtype).dtype
    if not count:
        return torch.empty(ref.shape, dtype=dtype)
    # Unlike a view, this has a storage of its own size, so pickling it does not copy the whole payload.
    return torch.frombuffer(flat, dtype=dtype, count=count, offset=ref.offset).view(ref.shape)


def _as_tensor(array: NDArray[np.int8]) -> torch.Tensor:
    """Wraps an array as a tensor, which must only be read.

    The read-only flag is dropped, because torch warns about it.
    """
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))
