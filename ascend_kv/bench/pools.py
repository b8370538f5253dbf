"""Caches in which every word is different, so that any misplaced or missing byte shows."""

from collections.abc import Callable
from itertools import accumulate

import torch

from ascend_kv.bench.workloads import Workload
from ascend_kv.errors import KVError
from ascend_kv.plan import Blocks

Allocate = Callable[[int, int], torch.Tensor]
"""Makes an int32 tensor of so many blocks and words."""

_WORDS_AT_ONCE = 1 << 18


class Pools:
    def __init__(self, workload: Workload, allocate: Allocate) -> None:
        self.tensors = [allocate(workload.blocks, size // 4).zero_() for size in workload.block_bytes]
        # Word numbers start at 1, because 0 is what a missing word reads.
        self._first_words = list(accumulate((tensor.numel() for tensor in self.tensors), initial=1))

    def stamp(self) -> None:
        for tensor, first in zip(self.tensors, self._first_words, strict=False):
            torch.arange(tensor.numel(), out=tensor.view(-1)).add_(_wrapped(first))

    def verify_and_clear(self, src: Blocks, dst: Blocks) -> None:
        """Blocks `dst` must hold a stamped pool's blocks `src`. They are zeroed for the next pull."""
        device = self.tensors[0].device
        sources, targets = torch.from_numpy(src).to(device), torch.from_numpy(dst).to(device)
        for index, (tensor, first) in enumerate(zip(self.tensors, self._first_words, strict=False)):
            words = tensor.shape[1]
            starts = (sources * words + first).to(torch.int32)[:, None]
            for at in range(0, words, _WORDS_AT_ONCE):
                found = tensor[:, at : at + _WORDS_AT_ONCE].index_select(0, targets)
                found -= starts
                found -= torch.arange(at, at + found.shape[1], dtype=torch.int32, device=device)
                if found.count_nonzero():
                    raise KVError(f"wrong bytes arrived in cache {index}")
            tensor.index_fill_(0, targets, 0)


def _wrapped(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31
