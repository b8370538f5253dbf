"""A real vLLM engine, stepped by hand."""

import itertools
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import msgspec
import numpy as np
import torch
from PIL import Image
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

from ascend_kv.connector import AscendKVConnector

from .metrics import by_name

_DEFAULTS = {
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 128 << 20,
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
    "worker_extension_cls": "tests.connector.inside.extension.Extension",
}


class Engine:
    def __init__(self, model: str, transfer: dict[str, Any] | None = None, **options: Any) -> None:
        config = transfer and KVTransferConfig(**{"kv_connector": "AscendKVConnector", **transfer})
        torch.set_num_threads(1)
        self._llm = LLM(model, kv_transfer_config=config, **_DEFAULTS | options)
        self._llm.collective_rpc("prepare_pipeline")
        self._engine = self._llm.llm_engine
        self._core = self._engine.engine_core.engine_core
        self._scheduler = self._core.scheduler
        self._names = map(str, itertools.count())
        self._finished: dict[str, Any] = {}
        self._loras: dict[str, LoRARequest] = {}
        self._paused = False
        self._patches = ExitStack()
        self._record_every_step()

    @property
    def busy(self) -> bool:
        return not self._paused and self._scheduler.has_requests()

    def step(self) -> None:
        self._finished |= {output.request_id: output for output in self._engine.step() if output.finished}

    def step_times(self, count: int) -> None:
        for _ in range(count):
            self.step()

    def pause(self, paused: bool = True) -> None:
        self._paused = paused

    def submit(
        self,
        tokens: list[int],
        params: Any = None,
        salt: str | None = None,
        name: str = "",
        lora: str = "",
        image: int = 0,
        uuid: str | None = None,
        **sampling: Any,
    ) -> str:
        """`lora` names a loaded adapter, and `image` is the seed of a random picture."""
        name = name or next(self._names)
        defaults = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "detokenize": False}
        extra = {"kv_transfer_params": params} if params else None
        prompt = TokensPrompt(prompt_token_ids=tokens, **{"cache_salt": salt} if salt else {})
        if image:
            pixels = np.random.default_rng(image).integers(256, size=(32, 32, 3), dtype=np.uint8)
            prompt["multi_modal_data"] = {"image": Image.fromarray(pixels)}
            prompt |= {"multi_modal_uuids": {"image": [uuid]}} if uuid else {}
        sampling = SamplingParams(**defaults | sampling, extra_args=extra)
        self._engine.add_request(name, prompt, sampling, lora_request=self._loras.get(lora))
        return name

    def load_lora(self, name: str, folder: str, in_place: bool = False) -> None:
        """As the API server does it: an adapter gets a new id unless it is loaded in place."""
        number = self._loras[name].lora_int_id if in_place else int(next(self._names)) + 1
        self._loras[name] = LoRARequest(name, number, folder, load_inplace=in_place)
        self._engine.add_lora(self._loras[name])

    def collect(self, name: str) -> dict[str, Any]:
        self._paused = False
        while name not in self._finished:
            self.step()
        self.step()  # which brings the last statistics
        return self._describe(self._finished.pop(name))

    def _describe(self, output: Any) -> dict[str, Any]:
        return {
            "tokens": list(output.outputs[0].token_ids),
            "reason": output.outputs[0].finish_reason,
            "params": output.kv_transfer_params,
            "cached": output.num_cached_tokens,
        }

    def generate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.collect(self.submit(*args, **kwargs))

    def score(self, prompt: list[int], answer: list[int]) -> list[tuple[float, float]]:
        """The log-probability of each token of an answer, and that of the engine's own choice there."""
        name = self.submit(prompt + answer, max_tokens=1, prompt_logprobs=1)
        while name not in self._finished:
            self.step()
        steps = self._finished.pop(name).prompt_logprobs[len(prompt) :]
        return [
            (step[token].logprob, max(each.logprob for each in step.values()))
            for token, step in zip(answer, steps, strict=True)
        ]

    def abort(self, name: str) -> None:
        self._engine.abort_request([name])

    def abort_after_streaming(self, tokens: list[int], salt: str) -> None:
        """Decodes from the first part of a streamed input, as `AsyncLLM` would send it."""
        name = self.submit(tokens, salt=salt, max_tokens=50)
        (request,) = self._scheduler.requests.values()
        request.resumable = True
        self.step_times(5)
        self.abort(name)

    def reload_weights(self) -> None:
        self._llm.collective_rpc("reload_weights")

    def preempt_all(self) -> None:
        assert self._scheduler.reset_prefix_cache(reset_running_requests=True)

    def await_claims(self) -> None:
        """Raises unless every waiting request now holds its lease."""
        assert [expected.claim.result() for expected in self._connector()._consumer._waiting.values()]

    def lender(self) -> dict[str, str]:
        """The `kv_transfer_params` that name this engine as the lender."""
        return {"lender": self._connector()._lender.name}

    def ignore_endings(self, is_on: bool) -> None:
        """Keeps its stores serving, and its queued requests hoping, after their leases have ended."""
        if not is_on:
            self._patches.close()
            return
        # By name, since this module also runs on earlier releases, which lack them.
        for name in "core.store.Store.revoke_access", "connector.consumer.Consumer._watch":
            self._patches.enter_context(patch(f"ascend_kv.{name}", lambda *_: None))

    def _connector(self) -> AscendKVConnector:
        connectors = getattr(self._scheduler.connector, "_connectors", [self._scheduler.connector])
        (ours,) = (connector for connector in connectors if isinstance(connector, AscendKVConnector))
        return ours

    def step_until(self, *statuses: str) -> None:
        while not any(request.status.name in statuses for request in self._scheduler.requests.values()):
            assert self._scheduler.get_num_unfinished_requests(), f"no request came to be {statuses}"
            self.step()

    def computed_tokens(self) -> int:
        """Of the one request, with those that it is loading."""
        (request,) = self._scheduler.requests.values()
        return request.num_computed_tokens

    def block_size(self) -> int:
        """Of its first cache group that is no ring."""
        managers = self._scheduler.kv_cache_manager.coordinator.single_type_managers
        return next(each.block_size for each in managers if getattr(each, "uses_slot_mapping", True))

    def used_blocks(self) -> int:
        pool = self._scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def damage(self, kind: str, first: int | None = None) -> None:
        """Zeroes the one held request's blocks, in the groups whose kind is named like `kind`."""
        blocks = {name: table[:first] for name, table in self.held_blocks(kind).items()}
        assert blocks
        self._llm.collective_rpc("zero_blocks", args=(blocks,))

    def held_blocks(self, kind: str = "") -> dict[str, list[int]]:
        """The one held request's block table, by layer, in the groups whose kind is named like `kind`."""
        (held,) = self._scheduler.requests
        manager = self._scheduler.kv_cache_manager
        groups = zip(
            self._scheduler.kv_cache_config.kv_cache_groups,
            manager.coordinator.single_type_managers,
            manager.get_block_ids(held),
            strict=True,
        )
        return {
            name: table
            for group, keeper, table in groups
            for name in group.layer_names
            if kind in type(keeper).__name__
        }

    def spoil_next_read(self, rank: int) -> None:
        self._llm.collective_rpc("spoil_next_read", args=(rank,))

    def metrics(self) -> Counter[str]:
        return by_name(self._llm.get_metrics())

    def _record_every_step(self) -> None:
        """A server serialises and records each step's statistics. `LLM` skips steps that yield no token."""
        client, get_output = self._engine.engine_core, self._engine.engine_core.get_output

        def recording() -> Any:
            outputs = get_output()
            if stats := outputs.scheduler_stats:
                stats.kv_connector_stats = msgspec.to_builtins(stats.kv_connector_stats)
            if stats and not outputs.outputs:
                self._engine.logger_manager.record(stats, None)
                outputs.scheduler_stats = None
            return outputs

        client.get_output = recording
