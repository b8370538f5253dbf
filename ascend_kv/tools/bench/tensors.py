"""Allocates a benchmark's caches, and fills them with distinct words so that any wrong byte is detected."""

from collections.abc import Callable
from itertools import accumulate

import torch

from ascend_kv.errors import DeviceError, KVError
from ascend_kv.memory import npu
from ascend_kv.memory.plan import Blocks
from ascend_kv.memory.tensors import empty
from ascend_kv.tools.bench.workloads import Workload
from ascend_kv.transports.datadist import library

Allocate = Callable[[int, int], torch.Tensor]
"""Allocates an int32 tensor of shape (blocks, words)."""

_CHUNK_WORDS = 1 << 18
_OWNER_STRIDE = 0x9E3779B1  # odd, so that each owner's first word differs modulo 2**32


def select_device(index: int, emulate: str | None) -> npu.Device:
    """Makes an NPU this thread's device. `emulate` names a CANN release to emulate first."""
    if emulate:
        from ascend_kv import emulator

        emulator.install(emulate)
    library.load()
    device = npu.Device(index)
    try:
        device.select()
    except RuntimeError as error:
        raise DeviceError(f"cannot use NPU {index}: {error}") from None
    return device


def allocate(device: npu.Device | None, mapped: bool, blocks: int, words: int) -> torch.Tensor:
    if device:
        return npu.aligned_empty(device, blocks * words * 4).view(torch.int32).view(blocks, words)
    return (empty if mapped else torch.empty)((blocks, words), dtype=torch.int32)


def first_word(owner: int) -> int:
    """Returns the value at which an owner's words start. It is not 0, which a cleared word holds."""
    return _wrap_int32(1 + owner * _OWNER_STRIDE)


class StampedCaches:
    """One rank's cache tensors, which `stamp` fills with a pattern that a reader can verify.

    A word's value depends on its owner and on its position in the unsharded cache, so ranks with different TP
    sizes expect the same values.
    """

    def __init__(self, workload: Workload, allocate: Allocate, heads: range | None = None) -> None:
        """Allocates zeroed caches for `heads` of each token, or by default for all heads."""
        heads = heads or range(workload.heads)
        self._words = [size // 4 for size in workload.block_bytes]  # in a block with all heads
        self._offsets = list(accumulate((words * workload.blocks for words in self._words), initial=0))
        self.tensors = [
            allocate(workload.blocks, words // workload.heads * len(heads)).zero_() for words in self._words
        ]
        self._word_offsets = {
            words: torch.arange(words, dtype=torch.int32, device=self.tensors[0].device)
            .view(workload.tokens_per_block, workload.heads, -1)[:, heads.start : heads.stop]
            .flatten()
            for words in set(self._words)
        }

    def stamp(self, owner: int = 0) -> None:
        for index, tensor in enumerate(self.tensors):
            first_words = self._first_words(index, torch.arange(len(tensor), device=tensor.device), owner)
            torch.add(first_words, self._word_offsets[self._words[index]], out=tensor)

    def verify_and_clear(self, src: Blocks, dst: Blocks, owner: int = 0) -> None:
        """Checks that blocks `dst` hold `owner`'s blocks `src`, and zeroes them for the next pull."""
        device = self.tensors[0].device
        sources, targets = torch.from_numpy(src).to(device), torch.from_numpy(dst).to(device)
        for index, tensor in enumerate(self.tensors):
            first_words = self._first_words(index, sources, owner)
            word_offsets = self._word_offsets[self._words[index]]
            for at in range(0, len(word_offsets), _CHUNK_WORDS):
                found = tensor[:, at : at + _CHUNK_WORDS].index_select(0, targets)
                found -= first_words
                found -= word_offsets[at : at + _CHUNK_WORDS]
                if found.count_nonzero():
                    raise KVError(f"wrong bytes arrived in cache {index}")
            tensor.index_fill_(0, targets, 0)

    def _first_words(self, cache: int, blocks: torch.Tensor, owner: int) -> torch.Tensor:
        return (blocks * self._words[cache] + (self._offsets[cache] + first_word(owner))).int()[:, None]


def _wrap_int32(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31
