"""Programs that use only the public interface, and so run under every release."""

from pathlib import Path
from types import SimpleNamespace

import torch

import ascend_kv
from ascend_kv import emulator

torch.set_num_threads(1)


class Peer:
    def home(self):
        return Path(ascend_kv.__file__).parents[1]


class Node(Peer):
    """Each element of a block holds the block's number plus `first`."""

    def __init__(self, first, **settings):
        self._cache = (torch.arange(first, first + 16)[:, None] * torch.ones(256)).contiguous()
        if settings.get("transport") == "datadist":
            emulator.install()
            torch.npu.set_device(1 if first else 0)
            self._cache = self._cache.npu()
        self._node = ascend_kv.Node([self._cache], **settings)

    def offer(self, blocks):
        self._lease = self._node.offer(blocks)
        return self._lease.ticket

    def pull(self, ticket, blocks):
        self._node.pull(ticket, blocks).result()
        return [self._cache[block].unique().item() for block in blocks]

    def has_ended(self):
        return self._lease.wait(10)


class Weights(Peer):
    """A worker's reader is not public, but every release so far has it under one name."""

    def publish(self, values):
        self._publisher = ascend_kv.WeightPublisher(bucket_bytes=4096)
        self._publisher.publish(1, {name: torch.tensor(each) for name, each in values.items()})
        return self._publisher.address

    def pull(self, address):
        from ascend_kv.weights import reader

        pulled = reader.pull(reader.Settings(), reader.Address.parse(address), "1")
        return {name: tensor.tolist() for name, tensor in pulled}


class Pipe(Peer):
    def __init__(self, role, port, **extra):
        if "decode_device_ips" in extra:
            emulator.install()
        config = SimpleNamespace(
            kv_role=role, kv_ip="127.0.0.1", kv_port=port, kv_connector_extra_config=extra
        )
        self._pipe = ascend_kv.AscendPipe(0, int(role == "kv_consumer"), config, hostname="127.0.0.1")

    def send(self, values):
        self._pipe.send_tensor(values and torch.tensor(values))

    def receive(self):
        tensor = self._pipe.recv_tensor()
        return None if tensor is None else tensor.tolist()

    def insert(self, tokens, value):
        parts = [torch.tensor([value + part]) for part in range(3)]
        ascend_kv.AscendLookupBuffer(self._pipe).insert(torch.tensor(tokens), None, *parts)

    def select(self, tokens):
        parts = ascend_kv.AscendLookupBuffer(self._pipe).drop_select(torch.tensor(tokens), None)
        return [None if part is None else part.item() for part in parts]

    def close(self):
        self._pipe.close()
