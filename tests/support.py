"""Small tools for tests that run real processes."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from ascend_kv.base.net import free_port as free_port

OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
"""A prefix for programs that listen at every address, whatever they are told."""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def eventually(condition, timeout_s=15):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


@contextmanager
def frozen(child):
    os.kill(child.pid, signal.SIGSTOP)
    assert eventually(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        os.kill(child.pid, signal.SIGCONT)


def resources(pid):
    """A process's threads, descriptors and mappings of our shared memory."""
    process = psutil.Process(pid)
    mappings = Path(f"/proc/{pid}/maps").read_text().count("memfd:ascend_kv")
    return process.num_threads(), process.num_fds(), mappings


class Hosted:
    """The base of objects that tests build in a child."""

    def run(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)

    def emulator(self, control, *args, **kwargs):
        from ascend_kv import emulator

        return getattr(emulator, control)(*args, **kwargs)

    def take_out_synchronisation(self):
        from ascend_kv.memory import npu

        npu.Device.fence = lambda device: lambda: None
