"""The interface between a pipe and the backend that moves its tensors."""

from typing import Protocol

import torch

from ascend_kv.base.net import Address
from ascend_kv.core.mailbox import Validator


class PipeBackend(Protocol):
    """Moves a pipe's tensors: by key, or first in, first out if the key is None."""

    cluster_id: int

    @property
    def has_unread(self) -> bool:
        """Whether a tensor that was sent is still waiting for its reader. Any thread may ask."""

    def put(self, tensor: torch.Tensor | None, key: str | None, batch: str = "") -> None:
        """Sends a tensor. `batch` labels those that belong together, for the reader's Validator."""

    def withdraw(self, key: str) -> None:
        """Drops the tensor that waits under this key, if there is one."""

    def get(self, producer: int, key: str | None, validate: Validator | None) -> torch.Tensor | None:
        """Receives a tensor from the producer with this cluster id, or else from the default producer."""

    def cluster_id_at(self, producer: Address) -> int:
        """Returns the cluster id of the producer at this control address."""

    def close(self) -> None: ...
