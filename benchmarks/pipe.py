"""Times one 128 MiB tensor between two processes, from send to arrival: AscendPipe against gloo."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from statistics import median
from types import SimpleNamespace

import torch
import torch.distributed as dist

from ascend_kv import AscendPipe, KVError
from ascend_kv.base import net
from ascend_kv.tools.child import Child
from benchmarks import goals

_WORDS = 32 << 20
_WARM_UPS = 2


class _Worker:
    """The sender or the receiver, with both a pipe and a gloo process group."""

    def __init__(self, rank: int, port: int, folder: str) -> None:
        torch.set_num_threads(1)
        self._sent = torch.arange(_WORDS, dtype=torch.int32)
        role = "kv_consumer" if rank else "kv_producer"
        self._pipe = AscendPipe(0, 0, SimpleNamespace(kv_role=role, kv_port=port))
        self.close = self._pipe.close
        rendezvous = f"file://{folder}/gloo"
        dist.init_process_group("gloo", rendezvous, timedelta(seconds=60), world_size=2, rank=rank)
        reused = torch.zeros_like(self._sent)
        self._receivers: dict[str, Callable[[], torch.Tensor | None]] = {
            "pipe": self._pipe.recv_tensor,
            "gloo": lambda: _filled_by_gloo(reused),
            "gloo, new": lambda: _filled_by_gloo(torch.empty_like(reused)),
        }

    def advance(self) -> None:
        """Changes the tensor's values, so that bytes left from the last round fail the check."""
        self._sent += 1

    def send(self, api: str) -> float:
        time.sleep(0.01)  # so that the receiver is waiting
        began = time.monotonic()
        if api == "pipe":
            self._pipe.send_tensor(self._sent)
        else:
            dist.send(self._sent, 1)
        return began

    def receive(self, api: str) -> float:
        tensor = self._receivers[api]()
        arrived = time.monotonic()
        if tensor is None or not torch.equal(tensor, self._sent):
            raise KVError(f"wrong bytes arrived by {api}")
        return arrived


def _filled_by_gloo(tensor: torch.Tensor) -> torch.Tensor:
    dist.recv(tensor, 0)
    return tensor


def _gb_per_s(sender: Child, receiver: Child, api: str) -> float:
    sender.advance()
    receiver.advance()
    receiver.begin("receive", api)
    began: float = sender.send(api)
    arrived: float = receiver.finish()
    return _WORDS * 4 / (arrived - began) / 1e9


def main() -> None:
    rounds = goals.parser(__doc__, rounds=11).parse_args().rounds
    port = net.free_port()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        sender, receiver = (stack.enter_context(Child(_Worker, n, port, folder, env=env)) for n in range(2))
        trials = {api: partial(_gb_per_s, sender, receiver, api) for api in ("pipe", "gloo", "gloo, new")}
        results = goals.interleaved(trials, _WARM_UPS + rounds)
    pipe, gloo, gloo_new = (median(speeds[_WARM_UPS:]) for speeds in results.values())
    goals.show(
        [
            goals.ratio("the pipe over gloo, which reuses one destination", pipe, gloo, "GB/s", at_least=2),
            goals.ratio("the pipe over gloo, which gets a new one, as the pipe must", pipe, gloo_new, "GB/s"),
        ]
    )


if __name__ == "__main__":
    main()
