"""What a pipe needs from whatever carries its tensors."""

from collections.abc import Callable
from typing import Protocol

import torch

from ascend_kv.base.net import Address
from ascend_kv.memory.tensor_meta import TensorMeta

Accept = Callable[[TensorMeta], None]
"""Looks at what was sent before it is taken. If it raises, the tensor stays where it is."""


class Carrier(Protocol):
    cluster_id: int

    def put(self, tensor: torch.Tensor | None, key: str | None) -> None: ...

    def get(self, producer: int, key: str | None, accept: Accept | None) -> torch.Tensor | None:
        """A cluster id that names no producer means the default one."""

    def identify(self, producer: Address) -> int:
        """The cluster id of the producer that takes control messages there."""

    def close(self) -> None: ...
