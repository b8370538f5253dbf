"""The two processes of a pipe's soak. Every word of a tensor says which tensor it belongs to."""

import json
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ascend_kv import AscendPipe, KVError, emulator
from ascend_kv.errors import DeadlineError, GapError
from ascend_kv.memory import npu
from benchmarks.soak.peers import Rig, cut_connections

_KEYED_LIFE = 1 << 12  # stands for the life in a keyed tensor's stamp
_LARGE_WORDS = 150_000  # over 1 MiB; three fill the buffer


class _End:
    """The base of both ends."""

    cut_connections = staticmethod(cut_connections)

    def __init__(self, rig: Rig, device: int, config: SimpleNamespace) -> None:
        torch.set_num_threads(1)
        if rig.prepare:
            rig.prepare()
        if rig.memory == "emulated":
            emulator.install()
            npu.Device(device).select()
        self._pipe = AscendPipe(0, device, config)


class Sender(_End):
    """Numbers its tensors in order from 0, in each of its lives."""

    def __init__(self, rig: Rig, config: SimpleNamespace, life: int) -> None:
        super().__init__(rig, 0, config)
        self._life, self._position = life, 0

    def send(self, count: int) -> tuple[int, int]:
        """Sends until the buffer stays full. Returns the life and position of the next tensor."""
        with suppress(DeadlineError):
            for _ in range(count):
                self._pipe.send_tensor(_stamped(self._life, self._position))
                self._position += 1
        return self._life, self._position

    def send_keyed(self, numbers: range) -> list[int]:
        sent = []
        with suppress(DeadlineError):
            for number in numbers:
                self._pipe.send_tensor(_stamped(_KEYED_LIFE, number), *_desc_and_key(number))
                sent.append(number)
        return sent


class Receiver(_End):
    """Writes each event to a journal, which outlives it, as the name and arguments of a Ledger's method."""

    def __init__(self, rig: Rig, config: SimpleNamespace, journal: Path) -> None:
        super().__init__(rig, 1, config)
        self._journal = journal.open("a", buffering=1)

    def receive(self, count: int, numbers: list[int]) -> None:
        """Receives in order and by key in turns. Each kind stops at its first timeout."""
        while count or numbers:
            if numbers and not self._record(partial(self._by_key, numbers.pop())):
                numbers = []
            if count:
                count = count - 1 if self._record(self._in_order) else 0

    def _record(self, receive: Callable[[], list[Any]]) -> bool:
        try:
            event = receive()
        except GapError as error:
            event = ["restart"] if "restarted" in str(error) else ["gap", error.lost]
        except KVError as error:
            event = ["failure", type(error).__name__]
        self._journal.write(json.dumps(event) + "\n")
        return "failure" not in event

    def _in_order(self) -> list[Any]:
        tensor = self._pipe.recv_tensor()
        stamp = divmod(int(tensor[0]) >> 20, 1 << 28) if tensor is not None and len(tensor) else (0, 0)
        return _checked(tensor, _stamped(*stamp), ["tensor", *stamp])

    def _by_key(self, number: int) -> list[Any]:
        _, tensor = self._pipe.recv_tensor(*_desc_and_key(number))
        return _checked(tensor, _stamped(_KEYED_LIFE, number), ["keyed", number])


def _checked(tensor: torch.Tensor | None, expected: torch.Tensor, event: list[Any]) -> list[Any]:
    return event if tensor is not None and torch.equal(tensor, expected) else ["failure", "wrong bytes"]


def _words(position: int) -> int:
    choice = random.Random(position)
    return _LARGE_WORDS if choice.random() < 0.01 else choice.randint(1, 4096)


def _stamped(life: int, position: int) -> torch.Tensor:
    return torch.arange(_words(position)) + ((life << 28 | position) << 20)


def _desc_and_key(number: int) -> tuple[SimpleNamespace, SimpleNamespace]:
    return SimpleNamespace(shape=[_words(number)], data_type=torch.int64), SimpleNamespace(req_id=number)
