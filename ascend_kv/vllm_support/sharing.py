"""What an engine's config says of the prefixes that it can lend and borrow."""

import logging
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from ascend_kv.errors import ConfigError
from ascend_kv.sharding.spec import EngineSpec, SharingRules

log = logging.getLogger(__name__)

_NOT_CAUSAL = {"HrmTextForCausalLM"}  # a prompt's tokens attend to later ones


def rules_of(vllm_config: Any, kv_cache_config: Any, engine: EngineSpec) -> SharingRules:
    """Refuses an engine that cannot share prefixes."""
    model, cache, drafts = vllm_config.model_config, vllm_config.cache_config, vllm_config.speculative_config
    if not hasattr(BlockPool, "unpin_blocks"):
        raise ConfigError(
            f"share_prefixes needs vLLM 0.30 or later: {vllm.__version__} does not say when a block is reused"
        )
    if model.rswa_window or _NOT_CAUSAL & set(model.architectures):
        raise ConfigError(
            f"share_prefixes cannot be used with {model.architecture}: its KV depends on where a prompt ends"
        )
    lookahead = drafts.num_speculative_tokens if drafts else 0
    lookahead = getattr(vllm_config, "num_prefill_lookahead_tokens", lookahead)
    # Drafts that were rejected have moved a state on, and with replay it lags behind.
    has_exact_state = not (drafts or getattr(cache, "use_replayssm", False))
    loads_some_groups = hasattr(KVConnectorBase_V1, "get_loaded_kv_cache_group_ids")
    return SharingRules(
        lookahead,
        has_exact_state,
        may_drop_steps=vllm_config.parallel_config.enable_fault_tolerance,
        # A chunk must then stop at the block's end, and must not stop that near the prompt's: it would hang.
        needs_whole_blocks=engine.has_state and cache.enable_prefix_caching and lookahead > 1,
        cacheable_groups=tuple(kv_cache_config.prefix_cacheable_group_ids) if loads_some_groups else (),
        can_lend=has_exact_state or cache.enable_prefix_caching or not engine.has_state_or_ring,
        has_prefix_cache=cache.enable_prefix_caching,
    )


def warn_of_limits(vllm_config: Any, engine: EngineSpec, rules: SharingRules) -> None:
    """Says which flag would let an engine lend more, if it can lend only what its prefix cache keeps."""
    if rules.has_exact_state or not engine.has_state_or_ring:
        return
    has_windows = any(group.kind == "window" for group in engine.groups)
    keeps_answers = vllm_config.cache_config.prefix_cache_retention_interval != 0 or (
        hasattr(MambaManager, "cache_blocks_on_free") and not has_windows
    )
    cause = "with drafts or replay, only the prefix cache can resume this model"
    if not rules.can_lend:
        log.warning("this engine can lend nothing: %s. Set --enable-prefix-caching", cause)
    elif vllm_config.kv_transfer_config.is_kv_consumer and not keeps_answers:
        log.warning("this engine can lend no answer: %s. Set --prefix-cache-retention-interval", cause)
