"""Host memory for the mailbox's received tensors."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from ascend_kv.base.resources import capacity_errors, require_addressable
from ascend_kv.memory.tensor_meta import aligned

_REUSED_FROM, _REUSED_UP_TO = 4 << 20, 1 << 30
_SPARES = 4


class Buffers:
    """Allocates host buffers, and reuses large ones that the caller has dropped.

    The kernel clears each new page, which costs as much as the copy into it. A buffer is made only when no
    spare is left, so spares add nothing to the peak. There is no lock, because the garbage collector may
    bring one back at any moment.
    """

    def __init__(self) -> None:
        self._spares: deque[NDArray[np.int8]] = deque(maxlen=_SPARES)

    @capacity_errors()
    def empty(self, size: int) -> torch.Tensor:
        if size < _REUSED_FROM:
            return torch.empty(size, dtype=torch.int8, device="cpu")
        is_reused = size <= _REUSED_UP_TO
        capacity = 1 << (size - 1).bit_length() if is_reused else size  # untouched pages cost nothing
        room = self._spare_or_new(capacity + aligned(1))
        lent = room[aligned(room.ctypes.data) - room.ctypes.data :][:size]
        if is_reused:
            weakref.finalize(lent, self._keep, room)  # once its last view has gone
        return torch.from_numpy(lent)

    def drop_spares(self) -> None:
        self._spares.clear()

    def close(self) -> None:
        self._spares = deque(maxlen=0)

    def _keep(self, room: NDArray[np.int8]) -> None:
        self._spares.append(room)

    def _spare_or_new(self, size: int) -> NDArray[np.int8]:
        with suppress(IndexError):
            while True:
                if len(spare := self._spares.pop()) == size:
                    return spare
        require_addressable(size)
        return np.empty(size, np.int8)  # NumPy asks the kernel for huge pages, and torch does not
