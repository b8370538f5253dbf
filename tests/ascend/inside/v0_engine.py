"""A real V0 engine of vllm-ascend 0.9.1."""

import os
from typing import Any

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig

from . import answers

_DEFAULTS = {
    "dtype": "float16",
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "num_gpu_blocks_override": 64,
    "swap_space": 0,
    "enforce_eager": True,
    "skip_tokenizer_init": True,
}


class Engine:
    def __init__(self, model: str, transfer: dict[str, Any] | None = None, **options: Any) -> None:
        os.environ["VLLM_USE_V1"] = "0"
        config = transfer and KVTransferConfig(kv_connector="AscendPipeConnector", **transfer)
        arguments = EngineArgs(model, kv_transfer_config=config, **_DEFAULTS | options)
        self._engine = LLMEngine.from_engine_args(arguments)

    def generate_batch(self, prompts: dict[str, list[int]], **sampling: Any) -> dict[str, dict[str, Any]]:
        """The prompts are by request id, which is how D finds what P has sent."""
        greedy = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        for name, prompt in prompts.items():
            self._engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
        finished = {}
        while self._engine.has_unfinished_requests():
            finished |= {output.request_id: output for output in self._engine.step() if output.finished}
        return {
            name: {"tokens": list(output.outputs[0].token_ids), "margin": answers.margin_of(output)}
            for name, output in finished.items()
        }

    def generate(self, prompt: list[int], **sampling: Any) -> dict[str, Any]:
        return self.generate_batch({"alone": prompt}, **sampling)["alone"]

    def clear_case(self, *arguments: Any) -> tuple[list[int], list[int]]:
        return answers.clear_case(self.generate, *arguments)
