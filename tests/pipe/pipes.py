"""Pipes in child processes, on each backend."""

import time
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ascend_kv import AscendLookupBuffer, AscendPipe
from ascend_kv.memory import npu
from tests import clock
from tests.rigs import CANN_MODES
from tests.support import Hosted, eventually, free_port


@dataclass(frozen=True)
class BackendCase:
    """A backend to test: its config keys, and the CANN release to emulate."""

    name: str
    extra: dict = field(default_factory=dict)
    cann: str | None = None


def pool(cann="9.1"):
    return BackendCase(f"pool-{cann}", {}, cann)


TCP = BackendCase("tcp", {"transport": "tcp"})
MAILBOXES = [
    BackendCase("local", {"transport": "local"}),
    TCP,
    *(
        BackendCase(
            f"datadist-{cann}-{mode}",
            {"transport": "datadist", "datadist_mode": mode, "staging_bytes": 1 << 20},
            cann,
        )
        for cann, mode in CANN_MODES
    ),
]
POOLS = [pool(cann) for cann in ("8.5", "9.0", "9.1")]


def over(backends):
    older = pytest.mark.slow
    cases = [pytest.param(b, id=b.name, marks=[] if b.cann in (None, "9.1") else older) for b in backends]
    return pytest.mark.parametrize("backend", cases)


def make_config(role, port, size=16 << 20, **extra):
    return SimpleNamespace(
        kv_role=role, kv_ip="127.0.0.1", kv_port=port, kv_buffer_size=size, kv_connector_extra_config=extra
    )


class PipePair:
    """Starts the two ends of one pipe, in any order."""

    def __init__(self, spawn, backend, number=0, host=None):
        self.spawn, self.backend, self.port = spawn, backend, free_port()
        self.host, self.extra = host or PipeHost, dict(backend.extra)
        if backend in POOLS:  # to the emulator, device IPs are only names
            self.extra |= {
                "prefill_device_ips": [f"198.51.100.{10 + number}"],
                "decode_device_ips": [f"198.51.100.{20 + number}"],
                "llmdatadist_comm_port": self.port,
            }

    def producer(self, **options):
        return self._start("kv_producer", 0, options)

    def consumer(self, **options):
        return self._start("kv_consumer", 1, options)

    def _start(self, role, device, options):
        return self.spawn(
            self.host, self.backend.cann, device, make_config(role, self.port, **self.extra | options)
        )


def samples():
    """Returns tensors of many dtypes and layouts. They are the same in every process."""
    random = torch.Generator().manual_seed(0)
    noise = torch.randint(-128, 128, (3 << 20,), dtype=torch.int8, generator=random)
    dtypes = "uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn uint16"
    return {
        "none": None,
        "0-d": torch.tensor(3.5),
        "empty": torch.empty(2, 0, 3, dtype=torch.bfloat16),
        "bool": noise[:77] > 0,
        "transposed": noise[:6000].view(torch.float16).view(30, 100).T,
        "strided": noise[1:9000:7],
        "one strided element": noise[:64].view(torch.int32)[3::100],
        "expanded": torch.arange(4).expand(3, 4),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "needs grad": torch.ones(2, 2, requires_grad=True),
        "9 dimensions": noise[:512].view([2] * 9),
        "large": noise[5:],
        **{name: noise[:4800].view(getattr(torch, name)).view(2, 3, -1) for name in dtypes.split()},
    }


def fingerprint(tensor):
    if tensor is None:
        return None
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return tensor.dtype, tuple(tensor.shape), dense.view(-1).view(torch.uint8).numpy().tobytes()


def desc(shape=(1, 4, 8), data_type="DT_FLOAT"):
    return SimpleNamespace(num_tensors=1, shape=list(shape), data_type=SimpleNamespace(name=data_type))


def key(req_id, model_id=0, cluster_id=0):
    return SimpleNamespace(cluster_id=cluster_id, req_id=req_id, model_id=model_id, prefix_id=2**64 - 1)


def filled(value, shape=(1, 4, 8)):
    return torch.full(shape, float(value))


def value_of(tensor):
    (value,) = tensor.unique().tolist()
    return value


class PipeHost(Hosted):
    """One end of a pipe, with its lookup buffer, in a child process."""

    def __init__(self, cann, device, config):
        torch.set_num_threads(1)
        if cann:
            from ascend_kv import emulator

            emulator.install(cann)
            npu.Device(device).select()
        self.arguments = 0, device, config
        self.open()

    def open(self):
        self.pipe = AscendPipe(*self.arguments)
        self.lookup = AscendLookupBuffer(self.pipe)

    def cluster_id(self):
        return self.pipe.cluster_id

    def cluster_id_at(self, address):
        return self.pipe.cluster_id_at(address)

    def send_samples(self):
        for tensor in samples().values():
            self.pipe.send_tensor(tensor)

    def receive_samples(self):
        received = [self.pipe.recv_tensor() for _ in samples()]
        return [fingerprint(tensor) for tensor in received]

    def send(self, *values, shape=(1, 4, 8)):
        """Sends each value from one tensor, which is overwritten after each send."""
        tensor = torch.empty(shape)
        for value in values:
            self.pipe.send_tensor(tensor.fill_(value))
        tensor.fill_(-1)

    def receive(self, count=1):
        received = [self.pipe.recv_tensor() for _ in range(count)]
        return [value_of(tensor) for tensor in received]

    def send_keyed(self, value, its_key, its_desc=None):
        self.pipe.send_tensor(filled(value), its_desc or desc(), its_key)

    def receive_keyed(self, its_key, its_desc=None):
        buffer, tensor = self.pipe.recv_tensor(its_desc or desc(), its_key)
        assert buffer  # vllm-ascend's SimpleBuffer tests this
        self.pipe.deallocate_buffer(buffer)
        return value_of(tensor)

    def insert(self, tokens, value, *req_id):
        self.lookup.insert(
            torch.tensor(tokens), None, filled(value), filled(value + 1), filled(value + 2), *req_id
        )

    def drop_select(self, tokens, *req_id):
        *found, _ = self.lookup.drop_select(torch.tensor(tokens), None, *req_id)
        return [None if tensor is None else value_of(tensor) for tensor in found]

    def close(self):
        self.pipe.close()


class AgingHost(PipeHost):
    """One end of a pipe, whose tensors expire when a test says so."""

    def open(self):
        clock.install()
        super().open()

    def age(self, seconds):
        """Moves this process's clock on, and waits until what is overdue has expired."""
        clock.skip(seconds)
        backend = self.pipe.backend
        if hasattr(backend, "_mailbox"):
            leases = backend._mailbox._agent.lease_server
            backend._mailbox.endpoint.loop.run(partial(leases._locked, leases._leases.expire))
        else:
            assert eventually(lambda: all(s.expires_at > time.monotonic() for s in backend._sent.copy()), 60)
