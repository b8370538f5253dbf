"""Works out the workload of one request to a model, in vllm-ascend's cache layout."""

import logging
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ascend_kv.base import config
from ascend_kv.errors import ConfigError
from ascend_kv.tools import model_config
from ascend_kv.tools.bench.workloads import PATTERNS, Workload
from ascend_kv.tools.model_config import ModelConfig

log = logging.getLogger(__name__)

TOKENS_PER_BLOCK = 128  # vllm-ascend's default

_FULL, _WINDOW, _STATE = "full_attention", "sliding_attention", "linear_attention"
_INDEXED = "indexed_attention", "deepseek_sparse_attention"
# A field with such a name changes the cache, in a way that is not worked out here.
_NOT_MODELLED = re.compile(
    r"mamba|ssm_|state_size|lru_width|linear_attn|attn_type_list|hybrid_|compress_rat|index_topk_pattern"
    r"|kv_shar|shared_kv|kv_reuse|use_cla$|global_head_dim|swa_|block_configs|per_layer_config|_loops$|loop_num"
    r"|heads_per_layer|attention_chunk_size|^window_size|cross_attention_layers|is_encoder_decoder"
    r"|layer_group_size"
)


def _model(layers: int, heads: int, hidden_size: int, **others: int) -> dict[str, int]:
    return {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden_size, **others}


MODELS = {  # each with its usual tensor-parallel size
    "qwen2.5-0.5b": (_model(24, 14, 896, num_key_value_heads=2), 1),
    "qwen2.5-7b": (_model(28, 28, 3584, num_key_value_heads=4), 1),
    "llama-3-8b": (_model(32, 32, 4096, num_key_value_heads=8), 1),
    "qwen3-235b": (_model(94, 64, 4096, num_key_value_heads=4, head_dim=128), 8),
    "deepseek-v3": (_model(61, 128, 7168, kv_lora_rank=512, qk_rope_head_dim=64), 1),
}


def find(name: str, tokens: int, tp: int | None = None) -> Workload:
    """Returns one rank's share of a request to a model, given by its name, its config.json or its folder."""
    if name.lower() in MODELS:
        fields, usual_tp = MODELS[name.lower()]
        return _workload(name.lower(), config.parse(ModelConfig, fields), tokens, tp or usual_tp)
    if not os.path.exists(name):  # noqa: PTH110 (Path.exists raises for a long name)
        raise ConfigError(
            f"{name!r} is not one of {', '.join([*PATTERNS, 'segments', *MODELS])}, nor a model's config.json"
        )
    model = model_config.read(Path(name), with_transformers=True)
    try:
        workload = _workload(name, model, tokens, tp or 1)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    if not model.is_resolved:
        log.warning("%s is read without transformers, so check that its cache is: %s", name, workload.summary)
    return workload


def _workload(name: str, model: ModelConfig, tokens: int, tp: int) -> Workload:
    layers = _count_layers(model, tokens)
    pulled = -(-tokens // TOKENS_PER_BLOCK)
    layer = Workload(
        name, _attention_blocks(model), 2 * pulled, pulled, False, TOKENS_PER_BLOCK, model.kv_heads
    )
    layer = layer.with_heads(len(layer.heads_of(0, tp)))
    bounded = []
    if layers[_WINDOW] and model.sliding_window:
        # The next token attends to itself and to the window's other tokens.
        kept = max(pulled - (tokens - model.sliding_window + 1) // TOKENS_PER_BLOCK, 1)
        sizes = layer.block_bytes * layers[_WINDOW]
        bounded.append(replace(layer, block_bytes=sizes, blocks=2 * kept, pulled=kept))
    if layers[_STATE]:
        bounded.append(Workload(name, _state_blocks(model, tp) * layers[_STATE], blocks=2, pulled=1))
    whole = replace(layer, block_bytes=layer.block_bytes * layers[_FULL], bounded=tuple(bounded))
    kinds = " and ".join(f"{count} {kind}" for kind, count in layers.items() if count)
    shared = "an MLA latent" if model.kv_lora_rank else f"{whole.heads} of {model.kv_heads} KV heads"
    state = f", state in {model.mamba_ssm_dtype}" if layers[_STATE] and model.mamba_ssm_dtype else ""
    dtype = model.dtype.removeprefix("torch.")
    whole = replace(whole, summary=f"{tokens} tokens in {kinds} layers, with {shared}, in {dtype}{state}")
    if any(not size or size % (4 * group.tokens_per_block * group.heads) for group, size in whole.caches()):
        raise ConfigError("its heads are not whole 32-bit words, which bench needs to verify them")
    return whole


def _count_layers(model: ModelConfig, tokens: int) -> Counter[str]:
    """Counts the layers of each type. Raises ConfigError for anything that would make the size wrong."""
    window = model.sliding_window if model.use_sliding_window else None
    types = model.layer_types or [_WINDOW if window else _FULL] * model.num_hidden_layers
    same_as_full = _INDEXED if model.kv_lora_rank and model.index_head_dim else ()
    layers = Counter(_FULL if kind in same_as_full else kind for kind in types)
    known = {_FULL, _WINDOW} | ({_STATE} if model.linear_num_value_heads else set())
    unknown = [f"{kind} layers" for kind in layers if kind not in known]
    others = model.model_extra or {}
    unknown += [name for name, value in others.items() if value and _NOT_MODELLED.search(name)]
    if "shared" in str(others.get("indexer_types")) or others.get("index_topk_freq", 1) != 1:
        unknown.append("shared indexers")
    if not model.kv_lora_rank:
        unknown += ["indexer"] * bool(model.index_head_dim)
        unknown += ["v_head_dim"] * (model.v_head_dim not in (None, model.head_dim))
    if unknown:
        raise ConfigError(
            f"bench does not model the cache of its {', '.join(unknown[:4])}. "
            "`bench segments` gives the speed at each block size"
        )
    is_uneven = (window and tokens >= window) or model.linear_num_value_heads
    if is_uneven and not (model.layer_types or model.is_resolved):
        raise ConfigError(
            "bench cannot tell which layers have a window or a recurrent state. Add layer_types to a copy "
            "of the config, or install a transformers that knows the model"
        )
    if not window or tokens < window:
        layers[_FULL] += layers.pop(_WINDOW, 0)
    return layers


def _attention_blocks(model: ModelConfig) -> tuple[int, ...]:
    """Returns the bytes of a block in each of one attention layer's tensors, with all heads."""
    if model.kv_lora_rank:
        widths = [model.kv_lora_rank, model.qk_rope_head_dim, model.index_head_dim or 0]
    else:
        widths = [model.head_dim or model.hidden_size // model.num_attention_heads] * 2
    return tuple(TOKENS_PER_BLOCK * model.kv_heads * width * _bytes(model.dtype) for width in widths if width)


def _state_blocks(model: ModelConfig, tp: int) -> tuple[int, int]:
    """Returns the bytes of one rank's convolution state and recurrent state in a gated delta net layer."""
    values = model.linear_num_value_heads or 0
    keys = model.linear_num_key_heads or values
    if keys % tp or values % tp:
        raise ConfigError(f"{keys} linear attention heads cannot be shared among {tp} tensor-parallel ranks")
    channels = 2 * keys * model.linear_key_head_dim + values * model.linear_value_head_dim
    matrix = model.linear_key_head_dim * model.linear_value_head_dim
    return (
        (model.linear_conv_kernel_dim - 1) * channels // tp * _bytes(model.dtype),
        values // tp * matrix * _bytes(model.mamba_ssm_dtype or model.dtype),
    )


def _bytes(dtype: str) -> int:
    return 4 if dtype.endswith("float32") else 2
