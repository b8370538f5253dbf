"""What the tests do inside a worker, through `collective_rpc`."""

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm_ascend.worker import worker

from ascend_kv import emulator
from tests.connector.inside.stalls import Stalls

from . import stamps

Tables = dict[str, list[int]]
"""A request's blocks, by layer."""


class Extension(Stalls):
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

    @torch.inference_mode()
    def stamp(self, tables: list[list[int]], tokens: int, name_of_prompt: object) -> None:
        for slots in stamps.slots_of(self, tables, tokens, name_of_prompt):
            slots.cache[slots.at] = slots.stamps
        torch.npu.synchronize()

    @torch.inference_mode()
    def compare_stamps(self, tables: list[list[int]], tokens: int, name_of_prompt: object) -> dict[str, bool]:
        """For each cache in which this rank has some of the tokens, whether all of them are right."""
        found = stamps.slots_of(self, tables, tokens, name_of_prompt)
        return {
            each.name: torch.equal(each.cache[each.at], each.stamps) for each in found if len(each.stamps)
        }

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
            for cache in stamps.tensors_in(layer.kv_cache)
            if cache.numel()
        ]


class WorkerWithoutModel(worker.NPUWorker):
    """For families whose operators have no stand-ins. It has its real caches, but computes nothing."""

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self._tokens_left: dict[str, int] = {}

    def load_model(self, *arguments, **options) -> None:
        if self.model_config.hf_config.model_type.startswith("qwen4"):
            from vllm_ascend.models.qwen4_exp.c8_formats import QSAStaticInt8VParameters

            # It only checks that the scales are calibrated, which dummy weights are not.
            QSAStaticInt8VParameters.process_weights_after_loading = lambda _: None
        super().load_model(*arguments, **options)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, *arguments, **options) -> None:
        # Kimi's layers would have kernels planned for their state, which must then be on a real NPU.
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            layer._requires_kda_state_copy = False
        super().initialize_from_config(*arguments, **options)

    def compile_or_warm_up_model(self):
        return worker.CompilationTimes(0, 0)

    def execute_model(self, step):
        runner = self.model_runner
        if hasattr(runner, "kv_connector"):  # the V2 runner
            transfers = runner.kv_connector.no_forward(step)
        else:
            transfers = runner.kv_connector_no_forward(step, self.vllm_config)
        requests = list(step.num_scheduled_tokens)
        tokens = [[2] if self._reaches_prompt_end(name, step) else [] for name in requests]
        self._output = ModelRunnerOutput(req_ids=requests, sampled_token_ids=tokens, **_index(requests))
        self._output.kv_connector_output = transfers.kv_connector_output
        return None if requests else self._output  # a pipelined engine always calls `sample_tokens` next

    def sample_tokens(self, grammar):
        return self._output

    def _reaches_prompt_end(self, name: str, step) -> bool:
        """A token after an earlier chunk would end the request there. Recurrent models have many chunks."""
        for new in step.scheduled_new_reqs:
            if new.req_id == name:
                self._tokens_left[name] = len(new.prompt_token_ids) - new.num_computed_tokens
        self._tokens_left[name] -= step.num_scheduled_tokens[name]
        return self._tokens_left[name] <= 0


def _index(requests: list[str]) -> dict[str, dict[str, int]]:
    """Later versions work it out themselves."""
    takes_it = "req_id_to_index" in ModelRunnerOutput.__init__.__annotations__
    return {"req_id_to_index": {name: at for at, name in enumerate(requests)}} if takes_it else {}
