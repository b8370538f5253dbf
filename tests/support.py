"""Small tools for tests that run real processes."""

import os
import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import psutil

OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
"""A prefix for programs that listen at every address, whatever they are told."""
PORTS_PER_PROCESS = 500
_offsets = cycle(range(PORTS_PER_PROCESS))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def free_port():
    """Finds a port for a program that will listen later.

    It lies below the kernel's own range, from which any connection made meanwhile could take it.
    """
    for offset in islice(_offsets, PORTS_PER_PROCESS):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port := 15000 + process_number() * PORTS_PER_PROCESS + offset))
            return port
    raise OSError("all of this process's ports are in use")


@cache
def process_number():
    """A number below 11 that no other running test process has, from which each derives its own ports."""
    holder = socket.socket(socket.AF_UNIX)
    for number in range(11):
        with suppress(OSError):
            holder.bind(f"\0ascend_kv-tests-{number}")
            holder.detach()  # it stays open until the process ends
            return number
    raise OSError("too many test processes are running")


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
