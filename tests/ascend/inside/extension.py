"""What the tests do inside a worker, through `collective_rpc`."""

from collections.abc import Iterator

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm_ascend.worker import worker

from ascend_kv import emulator

Tables = dict[str, list[int]]
"""A request's blocks, by layer."""


class Extension:
    def prepare_pipeline(self) -> None:
        """vllm-ascend needs no help with that."""

    def count_pulls(self) -> int:
        return emulator.counters().pulls

    def count_uploads(self) -> int:
        """The engine makes its own on the default stream with `to`, which is not counted there."""
        return emulator.counters().uploads

    def fail_next_pull(self, rank: int) -> None:
        if rank == self.rank:
            emulator.inject("pull_blocks", "PARAM_INVALID")  # a status that is not retried

    @torch.inference_mode()
    def zero_blocks(self, tables: Tables) -> None:
        for name, table in tables.items():
            for cache in self._caches(name):
                cache[table] = 0
        torch.npu.synchronize()

    @torch.inference_mode()
    def randomize_blocks(self, tables: Tables, seed_by_rank: bool) -> None:
        generator = torch.Generator().manual_seed(self.rank if seed_by_rank else 0)
        for name, table in tables.items():
            for cache in self._caches(name):
                noise = torch.empty_like(cache[table])
                noise.view(torch.int8).random_(generator=generator)
                cache[table] = noise
        torch.npu.synchronize()

    def read_blocks(self, tables: Tables) -> dict[str, list[np.ndarray]]:
        """Each cache as [block, page, ...], and as bytes in its last dimension."""
        return {
            name: [cache[table].view(torch.int8).numpy() for cache in self._caches(name)]
            for name, table in tables.items()
        }

    def _caches(self, name: str) -> list[torch.Tensor]:
        """A layer's tensors as its kernels see them, but as [block, page, ...]."""
        layer = self.vllm_config.compilation_config.static_forward_context[name]
        blocks = self.model_runner.kv_cache_config.num_blocks
        return [
            cache[: len(cache) // blocks * blocks].unflatten(0, (blocks, -1))
            for cache in _tensors(layer.kv_cache)
            if cache.numel()
        ]


def _tensors(nested) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    else:
        for each in nested or ():
            yield from _tensors(each)


class WorkerWithoutModel(worker.NPUWorker):
    """For families whose operators have no stand-ins. It has its real caches, but computes nothing."""

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        return worker.CompilationTimes(0, 0)

    def execute_model(self, step):
        runner = self.model_runner
        if hasattr(runner, "kv_connector"):  # the V2 runner
            transfers = runner.kv_connector.no_forward(step)
        else:
            transfers = runner.kv_connector_no_forward(step, self.vllm_config)
        requests = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(
            req_ids=requests, sampled_token_ids=[[2] for _ in requests], **_index(requests)
        )
        output.kv_connector_output = transfers.kv_connector_output
        return output


def _index(requests: list[str]) -> dict[str, dict[str, int]]:
    """Later versions work it out themselves."""
    takes_it = "req_id_to_index" in ModelRunnerOutput.__init__.__annotations__
    return {"req_id_to_index": {name: at for at, name in enumerate(requests)}} if takes_it else {}
