"""Watches vLLM's block pool for a lender. Call it on the scheduler's thread."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ascend_kv.vllm_support.internals import is_scheduling


class BlockWatcher:
    """Reports each watched block just before it is given to another request, or the cache is reset."""

    def __init__(self, manager: Any, is_lent: Callable[[int], bool], on_reuse: Callable[[int], None]) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self._is_lent = is_lent
        self._on_reuse = lambda block: on_reuse(block.block_id)
        self._free_blocks, self._pool.free_blocks = self._pool.free_blocks, self._free

    def watch(self, block_ids: Iterable[int]) -> None:
        """It leaves every reference count as it was."""
        blocks = [self._pool.blocks[each] for each in block_ids]
        self._pool.touch(blocks)
        self._pool.unpin_blocks(blocks, self._on_reuse)

    def longest_cached(self, request: Any, at_most: int, stride: int) -> tuple[int, list[list[int]]]:
        """The longest multiple of `stride` at which the prefix cache could resume a request, and its blocks.

        A hit that ends inside a block is passed over, because its owner may still write to that block.
        """
        # While a step is half built, the cache names blocks that it will write only after the workers' fence.
        if not self._pool.enable_caching or is_scheduling():
            return 0, []
        for keeper in self._manager.coordinator.single_type_managers:
            # From 0.35 a decoded state is cached only as its request is freed. A second call adds nothing.
            if hasattr(keeper, "cache_blocks_on_free"):
                keeper.cache_blocks_on_free(request)
        while at_most > 0:
            groups, tokens, *_ = self._manager.coordinator.find_longest_cache_hit(
                request.block_hashes, at_most
            )
            if not tokens % stride:
                return tokens, [[block.block_id for block in group] for group in groups]
            at_most = tokens // stride * stride
        return 0, []

    def has_windows(self, tokens: int, block_ids: Sequence[Sequence[int]]) -> bool:
        """Whether these tables still have each window as it was after that many tokens."""
        return all(
            self._pool.null_block.block_id
            not in table[keeper.get_num_skipped_tokens(tokens) // keeper.block_size :]
            for keeper, table in zip(self._manager.coordinator.single_type_managers, block_ids, strict=True)
        )

    def _free(self, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        """vLLM reuses first the blocks that it has not cached. Those that can be lent go last instead."""
        lent: list[Any] = []
        others: list[Any] = []
        for block in ordered_blocks:
            is_cached = block.block_hash is not None and self._pool.enable_caching
            (lent if not is_cached and self._is_lent(block.block_id) else others).append(block)
        self._pool.unpin_blocks(lent, self._on_reuse)
        self._free_blocks(others, *args, **kwargs)
