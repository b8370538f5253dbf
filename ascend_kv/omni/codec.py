"""A payload as one run of bytes: its large tensors, arrays and bytes raw, and then the rest as msgpack."""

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
from ascend_kv.memory.tensor_meta import TensorMeta, aligned, wrap

_LIFTED, _OMNIS = 1, 2  # msgpack extension codes
_LIFT_BYTES_FROM = 16 << 10
# Dataclasses that Omni's codec rebuilds, where msgpack alone would leave dicts.
_REBUILT_BY_OMNI = "vllm.outputs", "vllm_omni.outputs"


class _Lifted(Struct, array_like=True):
    """Stands in the skeleton for a value whose bytes lie before it."""

    kind: Literal["tensor", "array", "bytes"]
    dtype: str
    shape: tuple[Natural, ...]
    offset: Natural


class Packed(NamedTuple):
    parts: list[Part]  # the skeleton is the last

    @property
    def skeleton_at(self) -> int:
        return self.parts[-1].offset

    @property
    def size(self) -> int:
        return self.skeleton_at + self.parts[-1].data.numel()


def pack(payload: Any, serialize: Callable[[Any], bytes]) -> Packed:
    """`serialize` is Omni's codec, for images and request outputs. The parts may be the payload's memory."""
    packer = _Packer(serialize)
    skeleton = bytearray()
    msgspec.msgpack.Encoder(enc_hook=packer.lift).encode_into(packer.walk(payload), skeleton)
    packer.add(torch.frombuffer(skeleton, dtype=torch.int8))
    return Packed(packer.parts)


def unpack(data: torch.Tensor, skeleton_at: int, deserialize: Callable[[bytes], Any]) -> Any:
    """Tensors and arrays keep `data` alive, and lie in it."""
    flat = data.cpu().numpy()
    decoder = msgspec.msgpack.Decoder(ext_hook=partial(_restore, flat, deserialize))
    try:
        return decoder.decode(flat[skeleton_at:].data)
    except (TypeError, ValueError, RuntimeError, msgspec.DecodeError) as error:
        raise ProtocolError(f"malformed payload: {error}") from None


class _Packer:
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
        """Lifts what msgpack would take itself, without asking `lift`."""
        if isinstance(value, dict):
            return {key: self.walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            is_numbers = value and isinstance(value[0], int | float)  # token ids are too many to visit
            return value if is_numbers else [self.walk(item) for item in value]
        if isinstance(value, bytes | bytearray) and len(value) >= _LIFT_BYTES_FROM:
            return self._marker("bytes", "", (len(value),), _as_tensor(np.frombuffer(value, np.int8)))
        return self.lift(value) if type(value).__module__.startswith(_REBUILT_BY_OMNI) else value

    def lift(self, value: Any) -> Ext:
        if isinstance(value, torch.Tensor):
            meta, data = wrap(value if value.is_cpu or npu.is_npu_tensor(value) else value.cpu())
            return self._marker("tensor", meta.dtype_name or "", meta.shape, data)
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OVT":
            data = _as_tensor(np.ascontiguousarray(value).reshape(-1).view(np.int8))
            return self._marker("array", value.dtype.str, value.shape, data)
        return Ext(_OMNIS, self._serialize(value))

    def _marker(self, kind: Any, dtype: str, shape: tuple[int, ...], data: torch.Tensor) -> Ext:
        offset = self.add(data) if data.numel() else 0
        return Ext(_LIFTED, wire.encode(_Lifted(kind, dtype, shape, offset)))


def _restore(flat: NDArray[np.int8], deserialize: Callable[[bytes], Any], code: int, body: memoryview) -> Any:
    if code != _LIFTED:
        return deserialize(bytes(body)) if code == _OMNIS else Ext(code, bytes(body))
    lifted = wire.decode(bytes(body), _Lifted)
    count = math.prod(lifted.shape)
    if lifted.kind == "bytes":
        return flat[lifted.offset :][:count].tobytes()
    if lifted.kind == "array":
        return np.frombuffer(flat, lifted.dtype, count, lifted.offset).reshape(lifted.shape)
    dtype = TensorMeta(lifted.dtype).dtype
    if not count:
        return torch.empty(lifted.shape, dtype=dtype)
    # Unlike a view, this has a storage of its own size, so pickling it does not copy its neighbours.
    return torch.frombuffer(flat, dtype=dtype, count=count, offset=lifted.offset).view(lifted.shape)


def _as_tensor(array: NDArray[np.int8]) -> torch.Tensor:
    """Only to be read. torch warns of memory that is marked read-only, so the mark is left off."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, kind=array)))
