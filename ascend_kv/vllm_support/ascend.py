"""What vllm-ascend does differently from vLLM, read from its config. This imports neither."""

import importlib.metadata
import os
from collections.abc import Iterator
from typing import Any

from ascend_kv.errors import ConfigError
from ascend_kv.sharding.spec import EngineSpec, State
from ascend_kv.vllm_support import connector_config

# Set-ups in which tests/ascend/ has shown that a decoder computes a prompt correctly.
_CHECKED_LINES = "0.23.", "0.30.", "0.35."
_CHECKED_SCHEDULERS = "", "RecomputeScheduler", "AsyncRecomputeScheduler"
_CHECKED_OPTIONS = {
    "ascend_compilation_config",  # vllm-ascend adds this and the next by itself
    "ascend_fusion_config",
    "enable_cpu_binding",
    "recompute_scheduler_enable",
}


def hands_requests_back(vllm_config: Any) -> bool:
    """Whether its scheduler ends a request as "recomputed" where vLLM's would preempt it."""
    return bool(_options(vllm_config).get("recompute_scheduler_enable"))


def keeps_latents_in_nz(vllm_config: Any) -> bool:
    """Whether its MLA caches are in the NZ order. Only its decode kernels write that order."""
    return bool(_options(vllm_config).get("enable_kv_nz"))


def keeps_heads_first(vllm_config: Any, layer_name: str) -> bool:
    """Whether a layer's pages are HND. The releases choose that in different ways, so we ask its kernels."""
    kernels = getattr(vllm_config.compilation_config.static_forward_context.get(layer_name), "impl", None)
    return any(getattr(kernels, name, False) for name in ("use_bnsd_kv_cache", "use_hnd_kv_cache"))


def gains_from_hnd(vllm_config: Any) -> bool:
    """Whether to ask for HND pages, in which a head is contiguous and so crosses unequal TP unpacked.

    The same kernels take either order, and vllm-ascend's own connector asks for HND. Those of 0.30 follow
    only VLLM_KV_CACHE_LAYOUT, and 0.23 has no HND. Only `datadist_mode: auto` asks, because a peer of release
    0.1.0 cannot read such pages.
    """
    settings, model = connector_config.read_if_ours(vllm_config.kv_transfer_config), vllm_config.model_config
    if settings.datadist_mode != "auto" or settings.transport not in ("auto", "datadist") or not model:
        return False
    is_plain = not model.use_mla and vllm_config.cache_config.cache_dtype == "auto"
    return (
        is_plain
        and importlib.import_module("vllm.platforms").current_platform.device_type == "npu"
        and not installed_release().startswith(("0.23.", "0.30."))
    )


def require_scheduler_to_load(vllm_config: Any, engine: EngineSpec) -> None:
    """Refuses the two schedulers of 0.23 that never start a load if recurrent state is cached."""
    caches_state = engine.has_state and vllm_config.cache_config.enable_prefix_caching
    if not (caches_state and installed_release().startswith("0.23.")):
        return
    by_variable = int(os.environ.get("VLLM_ASCEND_BALANCE_SCHEDULING") or 0)
    if _scheduler_name(vllm_config) == "ProfilingChunkScheduler":
        option = "profiling_chunk_config"
    elif _options(vllm_config).get("enable_balance_scheduling", by_variable):
        option = "enable_balance_scheduling"
    else:
        return
    raise ConfigError(
        f"with {option} and prefix caching, vllm-ascend 0.23 never starts a hybrid model's load; "
        "turn it off, or pass --no-enable-prefix-caching"
    )


def doubts_about_prefill(vllm_config: Any, engine: EngineSpec) -> Iterator[str]:
    """Reasons why this decoder may give wrong tokens, or die, if it computes a prompt."""
    release = installed_release()
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    if engine.latent_nz:
        yield "with enable_kv_nz a prompt's KV is written in one order and read in another"
    if model.quantization and model.use_mla:
        yield "a quantised MLA decoder may free the weights that a prefill needs"
    if speculation and hands_requests_back(vllm_config) and release.startswith("0.23."):
        yield "the recompute scheduler of vllm-ascend 0.23 adds draft tokens to a prompt"
    for feature in _unchecked_features(vllm_config, engine, release):
        yield f"a decoder's prefill has not been checked with {feature}"


def _unchecked_features(vllm_config: Any, engine: EngineSpec, release: str) -> Iterator[str]:
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    mixers = {layer.mixer for layer in engine.layers.values() if isinstance(layer, State)}
    if not release.startswith(_CHECKED_LINES):
        yield f"vllm-ascend {release}"
    if model.quantization or engine.identity.cache_dtype != engine.identity.dtype:
        yield "quantisation"
    if hasattr(model.hf_text_config, "index_topk"):
        yield "sparse attention"
    if any(group.kind == "circular" for group in engine.groups):
        yield "circular caches"
    if engine.decode_context_parallel > 1 or engine.prefill_context_parallel > 1:
        yield "context parallelism"
    if mixers - {"GDN_ATTN"} or (mixers and model.use_mla):
        yield "this kind of recurrent model"
    if speculation and not (speculation.method == "mtp" and model.use_mla):
        yield "this kind of speculative decoding"
    if model.is_moe and vllm_config.parallel_config.data_parallel_size > 1:
        yield "experts over data parallel ranks"
    if (scheduler := _scheduler_name(vllm_config)) not in _CHECKED_SCHEDULERS:
        yield scheduler
    yield from sorted(_options(vllm_config).keys() - _CHECKED_OPTIONS)


def installed_release() -> str:
    return importlib.metadata.version("vllm-ascend")


def _scheduler_name(vllm_config: Any) -> str:
    """Empty for the default scheduler."""
    scheduler = vllm_config.scheduler_config.scheduler_cls or ""
    return str(getattr(scheduler, "__name__", scheduler)).rpartition(".")[2]


def _options(vllm_config: Any) -> dict[str, Any]:
    """From 0.30 the scheduler's options may also stand in a section of their own."""
    given = vllm_config.additional_config
    options = dict(given) if isinstance(given, dict) else {}
    section = options.pop("scheduler_config", None) or {}
    return {**options, **section}
