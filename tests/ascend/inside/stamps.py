"""Says what each token's and each state's bytes should be, and where the engine itself would put them.

A stamp depends on the layer, the token and the head's number in the whole model, and on no parallel size.
Places come from the engine's own slot mapping. Nothing here is shared with the connector.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm import distributed


class Slots(NamedTuple):
    """`cache[at]` should equal `stamps`. Both are bytes."""

    name: str
    cache: torch.Tensor
    at: Any
    stamps: torch.Tensor


def slots_of(worker: Any, tables: list[list[int]], tokens: int, name_of_prompt: Any) -> Iterator[Slots]:
    """Covers the first `tokens` tokens of the request with these block tables, as far as they are here.

    A token's stamp is the same however many follow it, and a state's or a ring's is not.
    """
    groups = worker.model_runner.kv_cache_config.kv_cache_groups
    for group, table, slots in zip(groups, tables, _slot_mappings(worker, tables, tokens), strict=True):
        for name, spec in group.kv_cache_specs.items():
            layer = worker.vllm_config.compilation_config.static_forward_context[name]
            views = [view for view in tensors_in(layer.kv_cache) if view.numel()]
            for index, view in enumerate(views):
                label, seed = f"{name}[{index}]", f"{name} {index} {name_of_prompt}"
                if hasattr(spec, "mamba_type"):
                    stamps = _state(f"{seed} {tokens}", layer, spec, views, index)
                    yield Slots(label, view.view(torch.int8), table[(tokens - 1) // group.block_size], stamps)
                elif not group.manager_cls.uses_slot_mapping:  # a ring
                    ring = view.view(torch.int8)
                    yield Slots(label, ring, table[0], _noise(f"{seed} {tokens}", *ring.shape[1:]))
                else:
                    own = _indexer_slots(spec, table, slots)
                    yield Slots(label, *_tokens(seed, worker, spec, view, own))


def tensors_in(nested: Any) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    else:
        for each in nested or ():
            yield from tensors_in(each)


def _slot_mappings(worker: Any, tables: list[list[int]], tokens: int) -> torch.Tensor:
    """Each group's slot for each token, which is -1 where another rank has it."""
    engine = worker.model_runner.block_tables
    engine.append_block_ids(0, tuple(tables), overwrite=True)
    engine.apply_staged_writes()
    first, bounds = torch.tensor([0], dtype=torch.int32), torch.tensor([0, tokens], dtype=torch.int32)
    return engine.compute_slot_mappings(first, bounds, torch.arange(tokens), tokens).long()


def _indexer_slots(spec: Any, table: list[int], slots: torch.Tensor) -> torch.Tensor:
    """Two kinds of indexer do not use their group's slots as they are."""
    if (ranks := getattr(spec, "indexer_cp_size", 1)) > 1:
        from vllm_ascend.ops.triton.msa.remap_index_slots import remap_index_slots

        return remap_index_slots(
            slots, torch.empty_like(slots), ranks, distributed.get_tp_group().rank_in_group
        )
    if (ranks := getattr(spec, "sfa_dcp_replicated_indexer_size", 1)) > 1:
        from vllm_ascend.attention.context_parallel.sfa_dcp_utils import build_sfa_dcp_replicated_block_table

        columns, positions = torch.arange(len(table) * ranks), torch.arange(len(slots))
        blocks = build_sfa_dcp_replicated_block_table(
            torch.tensor([table]), torch.tensor([len(slots)]), columns[None].clone(), columns, ranks, 1
        )
        return blocks[0, positions // spec.block_size] * spec.block_size + positions % spec.block_size
    return slots


def _tokens(
    seed: str, worker: Any, spec: Any, view: torch.Tensor, slots: torch.Tensor
) -> tuple[torch.Tensor, Any, torch.Tensor]:
    cache, heads = _by_token(view, spec.num_kv_heads), spec.num_kv_heads
    is_latent = any("MLA" in kind.__name__ for kind in type(spec).__mro__)
    total = 1 if is_latent or not spec.head_size_v else worker.model_config.get_total_num_kv_heads()
    group = distributed.get_tp_group()
    first = group.rank_in_group * total // group.world_size
    slots = slots[:: spec.tokens_per_state]
    stamps = _noise(seed, len(slots), total, *cache.shape[3:])[:, first : first + heads]
    is_held = slots >= spec.block_size // getattr(spec, "indexer_cp_size", 1)  # and so not in the null block
    rows = slots[is_held] // spec.tokens_per_state
    return cache, (rows // cache.shape[1], rows % cache.shape[1]), stamps[is_held]


def _by_token(view: torch.Tensor, heads: int) -> torch.Tensor:
    """Gives [page, token, head, ...]. These models have fewer heads than a page has tokens."""
    view = view.view(torch.int8)
    if view.dim() == 5:
        return view.permute(0, 3, 1, 2, 4)
    if view.dim() == 3:
        return view[:, :, None]
    return view if view.shape[2] == heads else view.transpose(1, 2)


def _state(seed: str, layer: Any, spec: Any, views: list[torch.Tensor], index: int) -> torch.Tensor:
    """A conv state has Q, K and V side by side, and ranks divide each by itself."""
    shape = views[index].view(torch.int8).shape[1:]
    if spec.tp_replicated:
        return _noise(seed, *shape)
    if index == 1:
        return _noise(seed, layer.tp_size, *shape)[layer.tp_rank]
    steps, channels = shape
    value = views[1].shape[1] * views[1].shape[2] * views[0].itemsize
    widths = enumerate([(channels - value) // 2] * 2 + [value])
    parts = [_noise(f"{seed} {part}", steps, layer.tp_size * width) for part, width in widths]
    return torch.cat([part.chunk(layer.tp_size, 1)[layer.tp_rank] for part in parts], 1)


def _noise(seed: str, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    return torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)
