"""A real vllm-ascend engine, stepped by hand."""

import os
from typing import Any
from unittest.mock import patch

import ascend_kv
from tests.connector.inside import engine

from . import answers

_DEFAULTS = {
    "dtype": "float16",
    "block_size": None,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 24 << 20,
    "served_model_name": "tiny",
    "worker_extension_cls": "tests.ascend.inside.extension.Extension",
}


class Engine(engine.Engine):
    def __init__(self, model: str, env: dict[str, str] | None = None, **options: Any) -> None:
        os.environ.update(env or {})
        if options.get("transfer", {}).get("kv_role") in ("kv_consumer", "kv_both"):
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "4,5,6,7"
        extra = {"enable_cpu_binding": False} | options.pop("additional_config", {})
        super().__init__(model, **_DEFAULTS | options, additional_config=extra)

    def in_workers(self, method: str, *arguments: Any) -> list[Any]:
        return self._llm.collective_rpc(method, args=arguments)

    def held_tables(self) -> list[list[int]]:
        """The one held request's block tables, by group. The scheduler knows only one stage's layers."""
        (held,) = self._scheduler.requests
        return list(self._scheduler.kv_cache_manager.get_block_ids(held))

    def generate_stamps(self, prompt: list[int], params: Any, salt: str, **sampling: Any) -> dict[str, Any]:
        """In place of a forward pass, each step stamps what the request has computed by then."""
        schedule = self._scheduler.schedule

        def stamping(*arguments: Any) -> Any:
            step = schedule(*arguments)
            for request in map(self._scheduler.requests.get, step.num_scheduled_tokens):
                tokens = min(request.num_computed_tokens, request.num_tokens)  # without the drafts
                self.in_workers("stamp", self.held_tables(), tokens, salt)
            return step

        with patch.object(self._scheduler, "schedule", stamping):
            return self.generate(prompt, params, salt, **sampling)

    def rebuilt_layers(self, at_block_end: bool) -> set[str]:
        """Those of whose caches the one request needs nothing, once its load has ended.

        A ring is empty at the end of a block, and vLLM may have chosen to replay a window.
        """
        self.step_until("RUNNING", "FINISHED_LENGTH_CAPPED")
        (request,) = self._scheduler.requests.values()
        return {
            name
            for group in self._scheduler.kv_cache_config.kv_cache_groups
            for name, spec in group.kv_cache_specs.items()
            if (group.prefix_replay_tokens and request.replay_start)
            or (at_block_end and not (group.manager_cls.uses_slot_mapping or hasattr(spec, "mamba_type")))
        }

    def damage_lent(self, kind: str) -> None:
        """Zeroes all that can be lent, in the groups whose kind is named like `kind`."""
        entries = self._connector()._lender._loans._index._entries.values()
        keepers = self._scheduler.kv_cache_manager.coordinator.single_type_managers
        blocks = {
            name: [block for entry in entries for block in entry.tables[number]]
            for number, group in enumerate(self._scheduler.kv_cache_config.kv_cache_groups)
            for name in group.layer_names
            if kind in type(keepers[number]).__name__
        }
        assert any(blocks.values())
        self.in_workers("zero_blocks", blocks)

    def reuse_free_blocks(self) -> None:
        """Takes every free block as a request would, zeroes it, and frees it."""
        pool, groups = self._scheduler.kv_cache_manager.block_pool, self._scheduler.kv_cache_config
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        table = [block.block_id for block in blocks]
        self.in_workers(
            "zero_blocks", {n: table for each in groups.kv_cache_groups for n in each.layer_names}
        )
        pool.free_blocks(blocks)

    def scheduler_name(self) -> str:
        return type(self._scheduler).__name__

    def reset_prefix_cache(self) -> None:
        """Leaves the connectors' caches as they are."""
        assert self._scheduler.reset_prefix_cache()

    def is_saving(self) -> bool:
        """Whether the KV pool holds blocks that it has yet to store."""
        return self._scheduler.connector.has_pending_push_work()

    def release(self, params: dict[str, Any]) -> None:
        """As a router would. pytest cannot, from outside this network."""
        ascend_kv.release(params)

    def clear_case(self, *arguments: Any) -> tuple[list[int], list[int]]:
        return answers.clear_case(self.generate, *arguments)

    def _describe(self, output: Any) -> dict[str, Any]:
        return super()._describe(output) | {
            "margin": answers.margin_of(output),
            "logprob": output.outputs[0].cumulative_logprob,
        }
