"""Stage connectors in child processes, made by Omni's factory."""

import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from ascend_kv.memory import npu
from tests.pipe import pipes
from tests.support import Hosted

from . import upstream


def everything():
    """Returns a payload with every kind of value. It is the same in every process."""
    noise = np.random.default_rng(0).integers(0, 256, 1 << 18, dtype=np.uint8)
    return {
        "tensors": pipes.samples(),
        "arrays": [noise.view(np.float32).reshape(256, -1).T, np.array(7), np.empty((0, 2)), np.array(["é"])],
        "frozen": np.frombuffer(noise.tobytes(), np.int16),
        "bytes": [b"", b"short", noise.tobytes()],
        "by layer": {0: torch.ones(2), -3: {"deep": [None, [torch.tensor(True)]]}},
        "scalars": [True, False, 1, 0, -(1 << 63), 0.5, "text", None],
        "ids": list(range(32_000)),
        "after a number": [1, torch.arange(3)],
        "image": Image.fromarray(noise[:48].reshape(4, 4, 3)),
        "output": upstream.CompletionOutput(0, "hi", [1, 2], None),
    }


def described(value):
    """Returns a form of the value that is equal only for equal types, shapes and bytes."""
    if isinstance(value, dict):
        return [(described(key), described(item)) for key, item in value.items()]
    if isinstance(value, list):
        return [described(item) for item in value]
    if isinstance(value, torch.Tensor):
        return pipes.fingerprint(value)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return type(value).__name__, value.tobytes() if isinstance(value, Image.Image) else repr(value)


class Stage(Hosted):
    """One stage's connector in a child process."""

    def __init__(self, host_folder, stage_id, extra):
        """Stages with different `host_folder`s share no HostDirectory, as if they were on different hosts."""
        torch.set_num_threads(1)
        import_module("ascend_kv.omni.host_directory").ROOT = Path(host_folder)
        if extra.get("transport") == "datadist":
            import_module("ascend_kv.emulator").install()
            npu.Device(stage_id).select()
        self.connector = upstream.create("AscendKVConnector", {"stage_id": stage_id, **extra})
        self.health, self.cleanup = self.connector.health, self.connector.cleanup
        self.close = self.connector.close

    def put(self, key, data, edge="01"):
        return self.connector.put(from_stage=edge[0], to_stage=edge[1], put_key=key, data=data)

    def get(self, key, metadata=None, edge="01"):
        got = self.connector.get(from_stage=edge[0], to_stage=edge[1], get_key=key, metadata=metadata)
        return got and got[0]

    def wait(self, key, metadata=None, seconds=20, edge="01"):
        got = self.connector.get_with_deadline(*edge, key, metadata, deadline=time.monotonic() + seconds)
        return got and got[0]

    def put_everything(self, key):
        return self.put(key, everything())

    def gets_everything(self, key, metadata):
        payload = self.get(key, metadata) if metadata else self.wait(key)
        return described(payload) == described(everything())

    def send_request(self, request_id, inputs):
        notices, sizes = [], []
        metrics = SimpleNamespace(on_forward=lambda *record: sizes.append(record[3]))
        send = upstream.load("adapter").try_send_via_connector
        assert send(self.connector, 0, 1, request_id, inputs, {"seed": 1}, "prompt", notices.append, metrics)
        return notices[0], sizes[0]

    def receive_request(self, notice):
        return upstream.load("adapter").try_recv_via_connector(notice, {("0", "1"): self.connector}, 1)

    def stream(self, requests, chunks):
        """Sends each request's chunks from one tensor, which is overwritten after each send."""
        structs = import_module("vllm_omni.data_entry_keys")
        hidden = torch.empty(3, 5000)
        for chunk in range(chunks):
            for number, request in enumerate(requests):
                payload = structs.OmniPayloadStruct(
                    hidden_states=structs.HiddenStatesStruct(layers={24: hidden.fill_(100 * number + chunk)}),
                    meta=structs.MetaStruct(finished=torch.tensor(chunk == chunks - 1), chunk_seq=chunk),
                )
                assert self.put(f"{request}_0_{chunk}", payload)[0]

    def start_polling(self, requests):
        """Starts receiving the requests' chunks on the polling thread of Omni's own adapter."""
        self.chunks = {request: [] for request in requests}

        def poll(adapter, request):
            chunks = self.chunks[request.request_id]
            if payload := self.get(f"{request.request_id}_0_{len(chunks)}"):
                chunks.append(payload)
            return bool(payload and payload["meta"]["finished"])

        base = upstream.load("transfer_adapter.base").OmniTransferAdapterBase
        self.adapter = type("Adapter", (base,), {"connector": self.connector, "_poll_single_request": poll})(
            {}
        )
        self.adapter._pending_load_reqs.extend(SimpleNamespace(request_id=request) for request in requests)

    def streamed(self):
        return {request: described(chunks) for request, chunks in self.chunks.items()}

    def prompt_after(self, key):
        """Returns the prompt that Omni's scheduler builds from a chunk.

        That code distinguishes True from 1.
        """
        request = SimpleNamespace(
            prompt_token_ids=[5, 6],
            _all_token_ids=[5, 6, 7],
            _output_token_ids=[7],
            num_prompt_tokens=2,
            num_computed_tokens=3,
            block_hashes=[],
            update_block_hashes=lambda: None,
        )
        construct = upstream.load("adapter").construct_next_stage_streaming_input_prompt
        return construct(self.wait(key), request), request.prompt_token_ids
