"""A recipe from each P/D tutorial of vllm-ascend 0.35, with the flags that shape its caches.

Each has pairs of small parallel sizes: equal TP, unequal TP, and the kinds of parallelism that it uses.
"""

from typing import Any, NamedTuple

Options = dict[str, Any]

_SIZES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dcp": "decode_context_parallel_size",
}
_TP = "tp1:tp1", "tp2:tp1", "tp1:tp2"


class Recipe(NamedTuple):
    family: str
    both: Options
    p: Options = {}  # noqa: RUF012
    d: Options = {}  # noqa: RUF012
    pairs: tuple[str, ...] = _TP  # P's sizes, then D's
    draft: str = ""  # the family of a draft model that has a checkpoint of its own


def sizes_in(side: str) -> Options:
    """Reads "tp2-dcp2"."""
    return {_SIZES[size[:-1]]: int(size[-1]) for size in side.split("-")}


def _drafting(method: str, tokens: int, **more: Any) -> Options:
    return {
        "speculative_config": {
            "method": method,
            "num_speculative_tokens": tokens,
            "enforce_eager": True,
            **more,
        }
    }


def _additional(**options: Any) -> Options:
    return {"additional_config": options}


def _layout(name: str) -> Options:
    return {"env": {"VLLM_KV_CACHE_LAYOUT": name}}


_TEXT = {"language_model_only": True}
_EP = {"enable_expert_parallel": True}
_UNCACHED = {"enable_prefix_caching": False}
_RECOMPUTE = _additional(recompute_scheduler_enable=True)
_FLASHCOMM = _additional(enable_flashcomm1=True, enable_shared_expert_dp=True)
_INT8_INDEXER = {"attention_config": {"indexer_kv_dtype": "int8"}}
_INT8 = _INT8_INDEXER | {"kv_cache_dtype": "int8"}
_MINIMAX = _drafting("dspark", 7, kv_cache_dtype="bfloat16") | {"disable_hybrid_kv_cache_manager": True}
_MINIMAX_INT8 = _MINIMAX | {"block_size": 128, "kv_cache_dtype": "int8", "kv_cache_dtype_skip_layers": ["0"]}
_DIVIDED_INDEXER = {"attention_config": {"indexer_decode_cp": True}, "cp_kv_cache_interleave_size": 128}
# Offloading would need the vendor's runtime library, and moves no cache.
_QWEN4 = _TEXT | _EP | {"engram_config": {"cpu_offload": False}, "mamba_ssm_cache_dtype": "bfloat16"}
_STEP5 = _drafting("mtp", 3) | {"prefix_cache_retention_interval": 2048}

RECIPES = {
    "deepseek-v4": Recipe(  # Flash and Pro
        "v4-dspark",
        _EP | _INT8_INDEXER | _drafting("dspark", 5) | {"block_size": 32, "kv_cache_memory_bytes": 512 << 20},
        d=_UNCACHED | _RECOMPUTE,
        pairs=(*_TP, "tp2-pcp2:tp1"),
    ),
    "deepseek-v4.1": Recipe(
        "v4.1",
        _TEXT | _EP | _drafting("dspark", 5) | {"block_size": 128},
        {"swa_bounded_replay": True} | _additional(enable_shared_expert_dp=True),
        {"swa_bounded_replay": False} | _UNCACHED | _RECOMPUTE,
        (*_TP, "pcp2:tp1"),
    ),
    "glm5.2": Recipe(
        "glm5.2",
        _EP | _INT8 | _layout("HND"),
        _drafting("mtp", 1) | _FLASHCOMM,
        _drafting("mtp", 5) | _RECOMPUTE,
        (
            *_TP,
            "pp2-pcp2:tp2-dcp2",
            "tp2-pcp2-dcp4:tp2-dcp2",
            "tp2-dcp2:tp1",
            "tp2-dcp2:tp2-dcp2",
            "tp2-dcp2:tp4-dcp4",
        ),
    ),
    "glm5.3": Recipe(
        "glm5.3",
        _TEXT | _EP | _INT8 | _drafting("deepseek_mtp", 3) | {"prefix_cache_retention_interval": None},
        _FLASHCOMM,
        _RECOMPUTE,
        (*_TP, "tp2-pcp2:tp2"),
    ),
    "kimi-k3": Recipe(
        "k3",
        _TEXT | _EP | _drafting("dspark", 7, draft_sample_method="greedy"),
        _FLASHCOMM,
        _RECOMPUTE | {"block_size": 384, "cp_kv_cache_interleave_size": 384},
        (*_TP, "pp2:tp2-dcp2"),
        "k3-draft",
    ),
    "kimi-k3.1": Recipe(
        "k3.1",
        _TEXT
        | _EP
        | _INT8
        | _drafting("dspark", 3, draft_sample_method="greedy", kv_cache_dtype="bfloat16")
        | {"use_replayssm": True, "block_size": 768, "cp_kv_cache_interleave_size": 768}
        | {"env": {"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}},
        d=_RECOMPUTE,
        pairs=(*_TP, "pp2-pcp2-dcp2:tp2-dcp2", "tp2-pcp2-dcp2:tp2-dcp2"),
        draft="k3-draft",
    ),
    "minimax-m3": Recipe("minimax-m3", _MINIMAX, draft="minimax-m3-draft"),
    "minimax-m3.1": Recipe("minimax-m3.1", _MINIMAX_INT8, draft="minimax-m3.1-draft"),
    "minimax-m3.1-divided-indexer": Recipe(
        "minimax-m3.1",
        _MINIMAX_INT8,
        d=_DIVIDED_INDEXER,
        pairs=("tp2:tp2", "pp2:tp4"),
        draft="minimax-m3.1-draft",
    ),
    "qwen3-int8": Recipe("qwen3-int8", {"kv_cache_dtype": "int8"}),  # no tutorial has it
    "qwen3.5": Recipe("qwen3.5", _TEXT | _EP | _drafting("qwen3_5_mtp", 3), d=_RECOMPUTE),
    "qwen3.6": Recipe("qwen3.6", _TEXT | _layout("HND") | _drafting("mtp", 3)),
    "qwen3.8": Recipe("qwen3.8", _TEXT | _UNCACHED | _drafting("qwen3_5_mtp", 3), d=_RECOMPUTE),
    "qwen3.8-flash": Recipe(
        "qwen3.8-flash", _QWEN4 | _drafting("qwen3_5_mtp", 3), d=_RECOMPUTE, pairs=(*_TP, "pp2:tp2")
    ),
    "qwen4": Recipe(
        "qwen4",
        _QWEN4 | _layout("BLHNC") | _drafting("mtp", 3),
        d=_UNCACHED | _RECOMPUTE,
        pairs=(*_TP, "tp2-pcp2:tp1"),
    ),
    "qwen4-int8": Recipe(
        "qwen4-int8",
        _QWEN4 | _layout("BLHNC") | _drafting("mtp", 3) | {"quantization": "ascend"},
        d=_UNCACHED | _RECOMPUTE,
    ),
    "step5": Recipe("step5", _STEP5, pairs=("tp2:tp2", "tp2-pp2:tp2")),
    "step5-one-head": Recipe("step5-one-head", _STEP5, pairs=_TP[1:]),
}
