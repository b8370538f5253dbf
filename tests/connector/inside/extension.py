"""What the tests do inside a worker, through `collective_rpc`."""

from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from ascend_kv.errors import PeerError

from .stalls import Stalls


class Extension(Stalls):
    vllm_config: Any
    model_runner: Any
    rank: int

    def prepare_pipeline(self) -> None:
        """A later stage makes its input buffers in the warm-up, which an eager CPU engine skips."""
        if self.vllm_config.parallel_config.pipeline_parallel_size > 1:
            runner = self.model_runner
            make = runner.model.make_empty_intermediate_tensors
            runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)

    def spoil_next_read(self, rank: int) -> None:
        """On that rank only, the next read moves nothing and fails."""
        store = get_kv_transfer_group()._worker._agent.store

        def fail(*_: object) -> None:
            del store.read
            raise PeerError("the test cut this link")

        if rank == self.rank:
            store.read = fail

    @torch.inference_mode()
    def zero_blocks(self, blocks_by_layer: dict[str, list[int]]) -> None:
        layers = self.vllm_config.compilation_config.static_forward_context
        for name, blocks in blocks_by_layer.items():
            caches = layers[name].kv_cache if name in layers else []  # it may be another stage's
            for cache in caches if isinstance(caches, list | tuple) else [caches]:
                cache[blocks] = 0
