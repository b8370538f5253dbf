"""Probes, which transfer test data in place of real workers.

Each runs in a process of its own, so that a device that hangs or crashes fails only its own pairs.
"""

import time
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any

import torch

from ascend_kv.base.settings import Settings
from ascend_kv.core.node import Node
from ascend_kv.errors import ConfigError, KVError
from ascend_kv.memory import npu
from ascend_kv.tools.doctor.npus import Inventory
from ascend_kv.tools.doctor.scope import Worker
from ascend_kv.transports.datadist import library, modes

_SCATTERED = [5, 0, 7, 2, 3, 6, 1, 4]
_SHAPE = len(_SCATTERED), 128 << 10
_LEASE_S = 3600
BYTES = _SHAPE[0] * _SHAPE[1] * 4


class Runtime:
    """The NPU runtime of a child process, real or emulated."""

    def __init__(self, emulate: str | None) -> None:
        if emulate:
            from ascend_kv import emulator

            emulator.install(emulate)

    def inventory(self, settings: Settings, *, needs_datadist: bool, needs_mode: bool) -> Inventory:
        if needs_datadist:
            library.load()
        first = npu.Device(0)
        if not (count := vars(torch)["npu"].device_count()):
            raise ConfigError("torch_npu sees no NPU")
        if not needs_mode:
            return Inventory(count, first.name)
        return Inventory(
            count, first.name, str(modes.resolve(settings, first.name)), modes.advice(settings, first.name)
        )


class Probe(ABC):
    """A worker with no model, which offers and pulls test patterns. `number` is unique in a launch."""

    def __init__(self, number: int, worker: Worker, emulate: str | None) -> None:
        Runtime(emulate)
        self.number = number
        self._device = None if worker.index is None else npu.Device(worker.index)

    @abstractmethod
    def offer(self) -> Any:
        """Offers this probe's pattern, and returns what one reader needs to pull it once."""

    def pull(self, offer: Any, owner: int) -> float:
        """Pulls and verifies the pattern of `owner`, and returns the seconds that the pull took."""
        self._clear()
        began = time.perf_counter()
        received = self._receive(offer)
        seconds = time.perf_counter() - began
        if wrong := int((received.cpu() != _pattern(owner)).sum()):
            raise KVError(f"wrong bytes arrived: {wrong:,} of {received.numel():,} words differ")
        return seconds

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _receive(self, offer: Any) -> torch.Tensor: ...


class _LinkingNode(Node):
    """A Node that can link to a store without pulling from it."""

    def link(self, store: bytes) -> None:
        self._agent.store.connect(store)


class NodeProbe(Probe):
    """A probe that transfers through a Node."""

    def __init__(self, number: int, worker: Worker, settings: Settings, emulate: str | None) -> None:
        super().__init__(number, worker, emulate)
        device = self._device
        memory = npu.aligned_empty(device, 2 * BYTES) if device else torch.empty(2 * BYTES, dtype=torch.int8)
        blocks = memory.view(torch.int32).view(-1, _SHAPE[1])
        ours, self._inbox = blocks.chunk(2)
        ours.copy_(_pattern(number)[torch.tensor(_SCATTERED).argsort()])
        given = settings.model_dump(exclude={"secret_file"})
        given.update(secret=settings.secret_bytes or None, lease_s=_LEASE_S, max_lease_s=_LEASE_S)
        if device and settings.transport in ("auto", "datadist"):  # doctor itself says if it is unset
            given["datadist_mode"] = modes.resolve(settings, device.name).name
        self._node = _LinkingNode([blocks], **given)

    def link(self, store: bytes) -> None:
        self._node.link(store)

    def offer(self) -> dict[str, Any]:
        return self._node.offer(_SCATTERED).ticket

    def close(self) -> None:
        self._node.close()

    def _clear(self) -> None:
        self._inbox.zero_()
        if self._device:
            self._device.fence()()

    def _receive(self, offer: dict[str, Any]) -> torch.Tensor:
        self._node.pull(offer, range(_SHAPE[0], 2 * _SHAPE[0])).result()
        return self._inbox


class PoolProbe(Probe):
    """A probe that transfers through the V0 pipe, on LLMDataDist's pool."""

    def __init__(self, number: int, worker: Worker, settings: Settings, emulate: str | None) -> None:
        from ascend_kv.pipe.pipe import AscendPipe  # it imports vLLM, which takes long

        super().__init__(number, worker, emulate)
        transfer = SimpleNamespace(**(worker.pipe or {}) | {"kv_buffer_size": 32 * BYTES})
        transfer.kv_connector_extra_config |= {"expiry_s": _LEASE_S, "secret": settings.secret_bytes or None}
        self._pipe = AscendPipe(
            worker.tp_rank, worker.index or 0, transfer, worker.host, port_offset=worker.tp_rank
        )
        self._desc = SimpleNamespace(shape=_SHAPE)
        self._sent = 0

    def offer(self) -> dict[str, int]:
        self._sent += 1
        key = {"cluster_id": self._pipe.cluster_id, "req_id": self._sent}
        self._pipe.send_tensor(_pattern(self.number), self._desc, SimpleNamespace(**key))
        return key

    def close(self) -> None:
        self._pipe.close()

    def _clear(self) -> None:
        """Does nothing, because the pipe returns a new tensor each time."""

    def _receive(self, offer: dict[str, int]) -> torch.Tensor:
        _, tensor = self._pipe.recv_tensor(self._desc, SimpleNamespace(**offer))
        if tensor is None:
            raise KVError("wrong bytes arrived: None was sent in place of a tensor")
        return tensor


def _pattern(owner: int) -> torch.Tensor:
    """Returns a probe's test data. No word is zero, or recurs in it or in the next 2,000 probes' data."""
    words = _SHAPE[0] * _SHAPE[1]
    return torch.arange(1 + owner * words, 1 + (owner + 1) * words).to(torch.int32).view(_SHAPE)
