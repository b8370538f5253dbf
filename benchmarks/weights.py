"""Times publishing and pulling 1 GiB of weights between two processes.

It compares that with the pipe on the same bytes, and with the checksums taken out.
"""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from statistics import median
from types import SimpleNamespace

import torch

from ascend_kv import AscendPipe, KVError, WeightPublisher
from ascend_kv.base import net
from ascend_kv.base.settings import Settings
from ascend_kv.tools.child import Child
from ascend_kv.weights import reader, weight
from benchmarks import goals

_WORDS = 256 << 20
_WEIGHTS, _PIPED = 128, 8  # tensors: of 8 MiB as in a model, and of 128 MiB as in the pipe's benchmark
_WORDS_PER_PAGE = 1024


class _PipeUser:
    """A process with one end of an `AscendPipe`."""

    def __init__(self, role: str, port: int) -> None:
        torch.set_num_threads(1)
        self._pipe = AscendPipe(0, 0, SimpleNamespace(kv_role=role, kv_port=port))
        self.close = self._pipe.close


class _Trainer(_PipeUser):
    """The process that publishes the weights, or sends them through the pipe."""

    def __init__(self, port: int) -> None:
        super().__init__("kv_producer", port)
        self._words = torch.arange(_WORDS, dtype=torch.int32)
        self._publisher = WeightPublisher()
        self._checksum = weight._checksum

    def publish(self, with_checksums: bool) -> str:
        weight._checksum = self._checksum if with_checksums else lambda data: 0
        self._publisher.publish(1, {str(n): part for n, part in enumerate(self._words.chunk(_WEIGHTS))})
        return self._publisher.address

    def send(self) -> None:
        for part in self._words.chunk(_PIPED):
            self._pipe.send_tensor(part)


class _Worker(_PipeUser):
    """The process that receives the weights. It checks every `step`th word, and keeps no tensor."""

    def pull(self, publisher: str, step: int) -> None:
        _check((tensor for _, tensor in reader.pull(Settings(), net.Address.parse(publisher), "1")), step)

    def receive(self, step: int) -> None:
        _check((self._pipe.recv_tensor() for _ in range(_PIPED)), step)


def _check(tensors: Iterable[torch.Tensor | None], step: int) -> None:
    at = 0
    for tensor in tensors:
        if tensor is None or not tensor[::step].equal(torch.arange(at, at + len(tensor), step).int()):
            raise KVError("wrong bytes arrived")
        at += len(tensor)
    if at != _WORDS:
        raise KVError("too few bytes arrived")


def _gb_per_s(trainer: Child, worker: Child, api: str, step: int = _WORDS_PER_PAGE) -> float:
    began = time.perf_counter()
    if api != "pipe":
        worker.pull(trainer.publish(with_checksums=api == "weights"), step)
    else:
        worker.begin("receive", step)
        trainer.send()
        worker.finish()
    return _WORDS * 4 / (time.perf_counter() - began) / 1e9


def main() -> None:
    rounds = goals.parser(__doc__, rounds=9).parse_args().rounds
    port = net.free_port()
    with ExitStack() as stack:
        children = (
            stack.enter_context(Child(_Trainer, port)),
            stack.enter_context(Child(_Worker, "kv_consumer", port)),
        )
        trials = {api: partial(_gb_per_s, *children, api) for api in ("weights", "unchecked", "pipe")}
        for trial in trials.values():
            trial(step=1)  # the warm-up checks every byte, and timed rounds a word of each page
        weights, unchecked, pipe = map(median, goals.interleaved(trials, rounds).values())
    goals.show(
        [
            goals.ratio("weight sync over the pipe", weights, pipe, "GB/s", at_least=0.7),
            goals.ratio("weight sync over the same without checksums", weights, unchecked, "GB/s"),
        ]
    )


if __name__ == "__main__":
    main()
