"""Every difference between vLLM versions, told apart by feature. Importing it refuses those too old."""

import platform
from importlib import import_module
from typing import Any

import torch
import vllm
from vllm import distributed
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform

from ascend_kv.base.versions import series
from ascend_kv.errors import ConfigError
from ascend_kv.memory.tensors import dtype_name
from ascend_kv.sharding.spec import Attention, Coordinates, EngineSpec, Group, Identity, Kind, State
from ascend_kv.vllm_support import ascend, refusals

_NEEDED_HOOKS = ("on_new_request", "build_connector_worker_meta", "set_xfer_handshake_metadata_pp_aware")
if _missing := [hook for hook in _NEEDED_HOOKS if not hasattr(base.KVConnectorBase_V1, hook)]:
    raise ConfigError(
        f"AscendKVConnector needs vLLM 0.23 or later; vLLM {vllm.__version__} lacks {', '.join(_missing)}"
    )

FAILS_BY_REQUEST = hasattr(base, "KVConnectorTransferResults")
"""Before this, a failed load is reported by its blocks, which kills an engine with several cache groups."""

KEEPS_HANDSHAKES_APART = hasattr(
    import_module(f"{base.__package__}.multi_connector"), "MultiKVConnectorHandshakeMetadata"
)
"""Otherwise MultiConnector gives one connector's handshake metadata to all, in place of their own."""

POLLS_SCHEDULER_STATS = hasattr(base.KVConnectorBase_V1, "has_pending_push_work")
"""Before this, the scheduler's statistics are collected only in steps in which a worker has some."""

# By the stem of a spec's class name, or from 0.35 of its manager's. The nearest ancestor decides.
_KINDS: dict[str, Kind | None] = {
    "FullAttention": "all",
    "SlidingWindow": "window",
    "ChunkedLocalAttention": "window",
    "Mamba": "state",
    "EncoderOnlyAttention": "nothing",
    "CircularBuffer": "circular",
    "AscendIndexerKPoolTail": "circular",  # although its ancestor is a window
    "HiSparse": None,
}


def describe_engine(vllm_config: Any, kv_cache_config: Any) -> EngineSpec:
    """Reads an EngineSpec from vLLM's configs, and refuses the settings that cannot work."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise ConfigError("the external_launcher backend is not supported: it runs a scheduler on every rank")
    groups = kv_cache_config.kv_cache_groups
    on_ascend = type(current_platform).__module__.startswith("vllm_ascend")
    if refusal := next(refusals.find(_setup(vllm_config, groups, on_ascend)), None):
        raise ConfigError(refusal.message)
    dtype, cache_dtype = dtype_name(model.dtype), vllm_config.cache_config.cache_dtype
    shards = [_token_shards(group, parallel.decode_context_parallel_size) for group in groups]
    return EngineSpec(
        identity=Identity(
            str(model.served_model_name), dtype, dtype if cache_dtype == "auto" else cache_dtype
        ),
        groups=tuple(
            Group(_kind(group), _block_size(group) * n) for group, n in zip(groups, shards, strict=True)
        ),
        layers={
            name: _layer(spec, index, shards[index], ascend.keeps_heads_first(vllm_config, name))
            for index, group in enumerate(groups)
            for name, spec in _specs(group).items()
        },
        tensor_parallel=parallel.tensor_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
        cpu_packing=_cpu_packing(model.dtype) if vllm_config.device_config.device_type == "cpu" else None,
        on_ascend=on_ascend,
        latent_nz=ascend.keeps_latents_in_nz(vllm_config),
        prefill_context_parallel=parallel.prefill_context_parallel_size,
        decode_context_parallel=parallel.decode_context_parallel_size,
        interleave=parallel.cp_kv_cache_interleave_size,
        blocks=kv_cache_config.num_blocks,
    )


def _setup(vllm_config: Any, groups: list[Any], on_ascend: bool) -> refusals.Setup:
    model, cache, parallel = vllm_config.model_config, vllm_config.cache_config, vllm_config.parallel_config
    outputs = getattr(vllm_config, "aux_output_config", None)
    flags = {
        "enable_sleep_mode": model.enable_sleep_mode,
        "enable_return_routed_experts": getattr(outputs, "enable_return_routed_experts", False),
        "calculate_kv_scales": getattr(cache, "calculate_kv_scales", False),
        "use_replayssm": getattr(cache, "use_replayssm", False),
        "kv_cache_dtype": cache.cache_dtype,
        "additional_config": vllm_config.additional_config,
        "speculative_config": {"method": getattr(vllm_config.speculative_config, "method", None)},
    }
    return refusals.Setup(
        flags,
        prefills=vllm_config.kv_transfer_config.is_kv_producer,
        vllm_ascend=series(ascend.installed_release()) if on_ascend else (),
        # Earlier groups do not say which caches are divided, and earlier prefill ranks divide tokens too.
        has_context_parallelism=on_ascend and all(hasattr(group, "dcp_sharded") for group in groups),
        tp=parallel.tensor_parallel_size,
        pcp=parallel.prefill_context_parallel_size,
        dcp=parallel.decode_context_parallel_size,
        architectures=model.architectures or (),
        model=model.hf_text_config.to_dict(),
    )


def coordinates() -> Coordinates:
    """Asks vLLM where this worker stands. Releases order a context parallel group in different ways."""
    groups = (
        distributed.get_pp_group,
        distributed.get_pcp_group,
        distributed.get_tp_group,
        distributed.get_dcp_group,
    )
    return Coordinates(*(group().rank_in_group for group in groups))


def skips_external_kv(request: Any) -> bool:
    """Whether vLLM computes the request's whole prompt, as for prompt log-probabilities."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def transfer_results(served: set[str], loaded: set[str], failed: set[str]) -> Any:
    return base.KVConnectorTransferResults(served, loaded, failed)


def registered_access() -> Any:
    from vllm.config.kv_transfer import KVCacheAccess

    return KVCacheAccess.REGISTERS


def peer_hit_source() -> Any:
    """The label for hits that come from a peer, or None where vLLM has no such labels."""
    return base.CacheHitSource.P2P if hasattr(base, "CacheHitSource") else None


def _specs(group: Any) -> dict[str, Any]:
    holder = group if hasattr(group, "kv_cache_specs") else group.kv_cache_spec
    by_layer = getattr(holder, "kv_cache_specs", None)
    if by_layer is None:
        return dict.fromkeys(group.layer_names, holder)
    return {name: by_layer[name] for name in group.layer_names if name in by_layer}


def _block_size(group: Any) -> int:
    """The tokens of a block on one rank, before any indexer divides them."""
    return int((group if hasattr(group, "manager_cls") else group.kv_cache_spec).block_size)


def _token_shards(group: Any, ranks: int) -> int:
    """A ring is whole on every rank, whatever its group says."""
    return ranks if ranks > 1 and group.dcp_sharded and _kind(group) != "circular" else 1


def _kind(group: Any) -> Kind:
    if hasattr(group, "manager_cls"):
        described_by = group.manager_cls
    else:
        spec = group.kv_cache_spec
        described_by = type(next(iter(getattr(spec, "kv_cache_specs", {0: spec}).values())))
    known = (
        kind for name in _lineage(described_by) for stem, kind in _KINDS.items() if name.startswith(stem)
    )
    kind = next(known, None) if getattr(group, "enable_kv_transfer", True) else "nothing"
    if kind is None:
        raise ConfigError(f"caches of the kind {described_by.__name__} are not supported")
    return kind


def _layer(spec: Any, group: int, token_shards: int, heads_first: bool) -> Attention | State:
    lineage = " ".join(_lineage(type(spec)))
    if "MambaSpec" in lineage:
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        return State(
            group,
            spec.mamba_type.name,
            tuple(map(tuple, spec.shapes)),
            tuple(map(dtype_name, spec.dtypes)),
            channels_first=is_conv_state_dim_first(),
            replicated=getattr(spec, "tp_replicated", False),
            alignment=getattr(spec, "state_alignment", 1),
        )
    # vllm-ascend 0.23 gives a compressed cache's block size in rows already, and vLLM divides it again.
    rows = spec.num_states if hasattr(spec, "num_states") else max(spec.storage_block_size, 1)
    # vllm-ascend 0.23 keeps the indexer's keys with the attention layer's, and later versions apart.
    indexer = "Indexer" in lineage or getattr(spec, "sparse_head_dim", None) is not None
    layer = Attention(group, spec.num_kv_heads, rows, "MLA" in lineage, indexer, heads_first)
    layer = layer._replace(compressed=getattr(spec, "tokens_per_state", 1) > 1)
    if (ranks := getattr(spec, "indexer_cp_size", 1)) > 1:
        return layer._replace(rows=rows // ranks, tokens_divided_by="tensor")
    if getattr(spec, "sfa_dcp_replicated_indexer_size", 1) > 1:  # it has every rank's pages of each block
        return layer._replace(rows=rows * token_shards)
    return layer._replace(tokens_divided_by="decode_context" if token_shards > 1 else None)


def _lineage(kind: type) -> list[str]:
    return [ancestor.__name__ for ancestor in kind.__mro__]


def _cpu_packing(dtype: torch.dtype) -> str:
    """Names the way that vLLM's CPU kernels arrange a head, which depends on the instructions they use."""
    uses_amx = dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    return "AMX" if uses_amx else platform.machine()
