"""A real vllm-ascend engine, stepped by hand."""

import os
from typing import Any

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
        return super()._describe(output) | {"margin": answers.margin_of(output)}
