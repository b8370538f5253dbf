"""A trainer and a worker for child processes, and weights to pass between them."""

import os
import signal

import torch

from ascend_kv import WeightPublisher, emulator
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.weights import reader
from tests.support import Hosted

BUCKET_BYTES = 1 << 16


def awkward_weights(seed):
    torch.manual_seed(seed)
    return {
        "small": torch.randn(3, 5),
        "three buckets and a bit": torch.randn(BUCKET_BYTES * 3 // 2 + 7).bfloat16(),
        "transposed": torch.randn(40, 30).t(),
        "scale": torch.randn(()).double(),
        "empty": torch.zeros(0, 4),
        "fp8": torch.randn(33).to(torch.float8_e4m3fn),
        **{f"layer {number}": torch.randn(5000) for number in range(20)},
    }


def described(named):
    return [(name, t.dtype, t.shape, t.double().flatten().tolist()) for name, t in named]


class Trainer(Hosted):
    """A WeightPublisher in a child process."""

    def __init__(self, **settings):
        if settings.get("transport") == "datadist":
            emulator.install()
        self.publisher = WeightPublisher(**{"bucket_bytes": BUCKET_BYTES} | settings)
        self.push, self.close = self.publisher.push, self.publisher.close

    def publish(self, version, folder=None):
        """Publishes a version, and returns the publisher's address."""
        self.weights = folder or awkward_weights(version)
        self.publisher.publish(version, self.weights)
        return self.publisher.address

    def take_a_step(self):
        self.weights["layer 19"] += 1

    def die_at_bucket(self, number):
        fill = self.publisher._fill

        def fill_or_die(request):
            if request.number == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return fill(request)

        self.publisher._fill = fill_or_die


class Worker(Hosted):
    """A reader in a child process, which can stop after the first tensor."""

    def __init__(self, transport="auto"):
        if transport == "datadist":
            emulator.install()
            torch.npu.set_device(1)

    def start(self, address, version):
        self.tensors = reader.pull(Settings(), Address.parse(address), str(version))
        self.taken = [next(self.tensors)]

    def rest(self):
        return described([*self.taken, *self.tensors])

    def pull(self, address, version):
        self.start(address, version)
        return self.rest()
