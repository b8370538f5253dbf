"""Checks that test_vllm_0_9_1.py runs under that release."""

import os
import sys
from types import SimpleNamespace

import torch

from ascend_kv.tools.child import Child
from tests.support import free_port

LAYERS, BLOCKS, BLOCK, HEADS, HEAD, HIDDEN, TOKENS = 2, 4, 8, 2, 4, 16, 5
REQUEST = "cmpl-42-0"

# vllm-ascend's own plug-ins need a real NPU.
os.environ["VLLM_PLUGINS"] = "ascend_kv_pipe"
os.environ["VLLM_USE_V1"] = "0"


def transfer_config(role, port, **fields):
    from vllm.config import KVTransferConfig

    return KVTransferConfig(
        kv_connector="AscendPipeConnector", kv_role=role, kv_buffer_device="npu", kv_port=str(port), **fields
    )


def pool_config(role, port):
    extra = {
        "prompt_device_ips": ["198.51.100.10"],
        "decode_device_ips": ["198.51.100.20"],
        "llmdatadist_comm_port": port,
    }
    return transfer_config(role, port, kv_buffer_size=1e7, kv_connector_extra_config=extra)


def emulate():
    import vllm.config  # noqa: F401  (first, so that vLLM does not take this for an NPU platform)

    from ascend_kv import emulator

    emulator.install("8.5")


def random_kv():
    torch.manual_seed(0)
    keys, values = torch.rand(2, LAYERS, TOKENS, HEADS, HEAD, dtype=torch.float16)
    return keys, values, torch.rand(TOKENS, HIDDEN, dtype=torch.float16)


def base_classes():
    from vllm.distributed.kv_transfer.kv_lookup_buffer.base import KVLookupBufferBase
    from vllm.distributed.kv_transfer.kv_pipe.base import KVPipeBase

    from ascend_kv import AscendLookupBuffer, AscendPipe

    port = free_port()
    first, second = (AscendPipe(0, 0, transfer_config("kv_both", port, kv_rank=rank)) for rank in (0, 1))
    assert isinstance(first, KVPipeBase)
    assert isinstance(AscendLookupBuffer(first), KVLookupBufferBase)
    for sender, receiver in [(first, second), (second, first)]:
        sender.send_tensor(torch.arange(5))
        sender.send_tensor(None)
        assert receiver.recv_tensor().tolist() == [0, 1, 2, 3, 4]
        assert receiver.recv_tensor() is None


class BufferHost:
    """vllm-ascend's SimpleBuffer on our pipe, in a child process."""

    def __init__(self, role, port):
        emulate()
        from vllm_ascend.distributed.kv_transfer.simple_buffer import SimpleBuffer

        from ascend_kv import AscendPipe

        self.buffer = SimpleBuffer(AscendPipe(0, 0, pool_config(role, port)))
        vars(self.buffer).update(
            num_layers=LAYERS, num_heads=HEADS, head_size=HEAD, hidden_size=HIDDEN, dtype=torch.float16
        )

    def insert(self, request):
        self.buffer.insert(torch.arange(TOKENS), None, *random_kv(), request)

    def finds(self, request):
        return all(
            map(torch.equal, self.buffer.drop_select(torch.arange(TOKENS), None, request), random_kv())
        )


def simple_buffer_on_the_pool():
    port = free_port()
    with (
        Child(BufferHost, "kv_producer", port) as producer,
        Child(BufferHost, "kv_consumer", port) as consumer,
    ):
        for request in ("first", "second"):
            producer.insert(request)
            assert consumer.finds(request)


class ConnectorHost:
    """The connector as vLLM's factory builds it. No engine runs, so the model's parts are plain objects."""

    def __init__(self, role, port):
        emulate()
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        heads = SimpleNamespace(num_key_value_heads=HEADS, num_attention_heads=4, hidden_size=HIDDEN)
        config = SimpleNamespace(
            kv_transfer_config=pool_config(role, port),
            model_config=SimpleNamespace(hf_config=heads, is_deepseek_mla=False),
            parallel_config=SimpleNamespace(tensor_parallel_size=1),
        )
        self.connector = KVConnectorFactory.create_connector_v0(0, 0, config)
        self.close = self.connector.close

    def send(self):
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        keys, values, hidden = random_kv()
        slots = torch.arange(TOKENS) + 11
        caches = torch.zeros(LAYERS, 2, BLOCKS * BLOCK, HEADS, HEAD, dtype=torch.float16)
        caches[:, 0, slots], caches[:, 1, slots] = keys, values
        batch = SimpleNamespace(
            input_tokens=torch.arange(TOKENS),
            request_ids_to_seq_ids={REQUEST: [0]},
            attn_metadata=SimpleNamespace(seq_lens=[TOKENS], slot_mapping=slots, num_prefill_tokens=TOKENS),
        )
        model = SimpleNamespace(model=SimpleNamespace(start_layer=0, end_layer=LAYERS))
        self.connector.send_kv_caches_and_hidden_states(model, batch, list(caches), hidden)

    def finds(self):
        return all(map(torch.equal, self.connector.select(torch.arange(TOKENS), None, REQUEST), random_kv()))


def connector_by_config():
    port, env = free_port(), {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        Child(ConnectorHost, "kv_producer", port, env=env) as producer,
        Child(ConnectorHost, "kv_consumer", port) as consumer,
    ):
        producer.send()
        assert consumer.finds()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
