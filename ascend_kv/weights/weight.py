"""One published tensor. It is not copied, so checksums show whether it is still what was published."""

import ctypes
from collections.abc import Sequence

import torch
import xxhash

from ascend_kv.errors import LayoutError
from ascend_kv.memory import _native, npu
from ascend_kv.memory.plan import Copy, as_blocks
from ascend_kv.memory.storage import read_mapped, require_storage
from ascend_kv.memory.tensor_meta import wrap
from ascend_kv.memory.tensors import Memory

_PIECE_BYTES = 4 << 20  # which bounds the temporary copies of NPU memory and of files
_ONLY_BLOCK = as_blocks([0])


class Weight:
    """A named tensor's bytes, and a checksum for each piece of them. No piece spans two buckets."""

    def __init__(self, name: str, tensor: torch.Tensor, bucket_bytes: int) -> None:
        """Call it on the thread that wrote the tensor, whose queued device work it waits for."""
        self.name = name
        self.meta, self._data = wrap(tensor, name)
        self.address = self._data.data_ptr()
        self._bucket_bytes = bucket_bytes
        self._checksums: list[list[int]] = []  # by bucket
        # Memory that torch did not allocate may be a file's, which someone can truncate.
        self._may_be_mapped = tensor.is_cpu and not tensor.untyped_storage().resizable()
        if self.meta.from_npu:
            npu.Device(self._data.device.index).fence()()

    @property
    def write_count(self) -> int:
        """Autograd's count of in-place changes. It is free to read, but misses fused steps and `.data`."""
        return 0 if self._data.is_inference() else self._data._version

    def record_checksums(self) -> None:
        self._checksums = self._current_checksums()

    def is_unchanged(self) -> bool:
        return self._checksums == self._current_checksums()

    def copy_if_unchanged(self, start: int, target: torch.Tensor) -> bool:
        """Copies one bucket's share of the bytes, and returns whether the copy is what was published.

        It checks the copy, because the tensor could change and change back in the meantime.
        """
        if not len(target):
            return True
        try:
            pairs = zip(self._pieces(start), torch.split(target, _PIECE_BYTES), strict=True)
            checksums = [_checksum(self._copy(piece, into)) for piece, into in pairs]
        except LayoutError:
            return False
        return checksums == self._checksums[start // self._bucket_bytes]

    def _current_checksums(self) -> list[list[int]]:
        def checksum(piece: torch.Tensor) -> int:
            return _checksum(self._copy(piece, torch.empty_like(piece)) if self._may_be_mapped else piece)

        starts = range(0, len(self._data), self._bucket_bytes)
        return [list(map(checksum, self._pieces(start))) for start in starts]

    def _pieces(self, start: int) -> Sequence[torch.Tensor]:
        data = require_storage(self._data, self.name)  # NPU memory may have been freed
        return torch.split(data[start : start + self._bucket_bytes], _PIECE_BYTES)

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if self._may_be_mapped:
            on_host = target if target.is_cpu else torch.empty_like(source)
            if not read_mapped(source, on_host):
                raise LayoutError(f"{self.name} is mapped from a file that has been truncated")
            source = on_host
        elif not (self.meta.from_npu or npu.is_npu_tensor(target)):
            whole = Copy(0, 0, _ONLY_BLOCK, _ONLY_BLOCK, len(source))
            _native.copy(
                [whole], Memory([source[None]], None).regions, Memory([target[None]], None).regions, 1
            )
            return target
        with torch.inference_mode():  # in which the target may have been made
            return target.copy_(source)


def _checksum(data: torch.Tensor) -> int:
    on_host, digest = data.cpu(), xxhash.xxh3_64()
    # Through `numpy()`, torch would refuse ever to resize the trainer's tensor again.
    digest.update(memoryview((ctypes.c_char * len(on_host)).from_address(on_host.data_ptr())))
    return digest.intdigest()
