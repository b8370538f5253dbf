"""Measures `tcp` between two network namespaces, over a link that is shaped to 1 Gbit/s. It needs root."""

import ctypes
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

import numpy as np

from ascend_kv.tools.bench import harness, workloads
from ascend_kv.tools.bench.backends import NodeBackend
from ascend_kv.tools.bench.workloads import MIB, Workload
from ascend_kv.tools.child import Child
from benchmarks import goals

_CLONE_NEWNET = 0x40000000
_HOSTS = "10.77.0.1", "10.77.0.2"
_SHAPER = "tbf rate 1gbit burst 256kb latency 20ms"


class _Host(harness.Worker):
    """A producer or consumer in its own network namespace."""

    def __init__(self, workload: Workload, producing: bool) -> None:
        if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
            raise PermissionError("cannot make a network namespace; run this as root")
        self._address = _HOSTS[producing]
        # Both ends have their own address, so the reader opens as many connections as between machines.
        super().__init__(NodeBackend("tcp", transport="tcp", host=self._address), workload, producing)

    def shape(self) -> None:
        _run(f"ip address add {self._address}/24 dev wire")
        _run("ip link set wire up")
        _run(f"tc qdisc add dev wire root {_SHAPER}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _gbit_per_s(workload: Workload, rounds: int) -> Iterator[float]:
    with ExitStack() as stack:
        hosts = producer, consumer = [stack.enter_context(Child(_Host, workload, p)) for p in (True, False)]
        Child.finish_all(hosts)
        _run(f"ip link add name wire netns {producer.pid} type veth peer name wire netns {consumer.pid}")
        for host in hosts:
            host.shape()
        consumer.connect(producer.serve())
        for _ in range(rounds):
            source, target = (harness.random_blocks(workload, np.random.default_rng()) for _ in range(2))
            (seconds,), _ = consumer.pull(producer.offer([source]), [source], [target], producer.pid)
            yield workload.size * 8 / seconds / 1e9


def main() -> None:
    rounds = goals.parser(__doc__, rounds=3).parse_args().rounds
    large = [workload for workload in workloads.PATTERNS.values() if workload.size > MIB]
    basis = "payload over 1 Gbit/s; TCP's headers leave at most 95.6%"
    goals.show(
        goals.Figure(w.name, 100 * median(_gbit_per_s(w, rounds)), "%", basis, at_least=90) for w in large
    )


if __name__ == "__main__":
    main()
