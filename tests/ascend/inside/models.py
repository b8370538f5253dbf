"""Tiny models with random weights, large enough that their output depends on every KV block."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

_WEIGHTS = "model.safetensors"
_COMMON = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 40960,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
# Each token goes to every expert, so that no rounding error can change its route.
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
_MLA = _EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_GDN = _EXPERTS | {
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
}
_QWEN3_NEXT = {
    "head_dim": 256,
    "num_attention_heads": 16,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SPARSE = {
    "index_head_dim": 128,
    "index_n_heads": 64,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
}
_DEEPSEEK_V32 = _SPARSE | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_topk": 2048,
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
}
_DEEPSEEK_V4 = _SPARSE | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "sliding_window": 128,
    "index_topk": 512,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": 4,
    "num_hash_layers": 0,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "topk_method": "noaux_tc",
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
_WINDOW = {"head_dim": 64, "sliding_window": 160, "layer_types": ["sliding_attention", "full_attention"]}


@dataclass
class _Checkpoint:
    config: dict[str, Any]
    weights: dict[str, torch.Tensor]
    quantization: dict[str, str] = field(default_factory=dict)  # as ModelSlim describes it

    def save(self, folder: Path) -> None:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        _tokenizer().save_pretrained(folder)
        if self.weights:
            save_file({name: weight.clone() for name, weight in self.weights.items()}, folder / _WEIGHTS)
        if self.quantization:
            description = dict.fromkeys(self.weights, "FLOAT") | self.quantization
            (folder / "quant_model_description.json").write_text(json.dumps(description))


def _tokenizer() -> Any:
    """Each token is written as its number."""
    words = tokenizers.Tokenizer(WordLevel({str(n): n for n in range(_COMMON["vocab_size"])}, unk_token="2"))
    words.pre_tokenizer = WhitespaceSplit()
    special = {"bos_token": "0", "pad_token": "0", "eos_token": "1", "unk_token": "2"}
    chat = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat, **special)


def _random(kind: str, **fields: Any) -> _Checkpoint:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # at its default, a state would forget all but the last few tokens
            parameter.data.fill_(-6)
    with TemporaryDirectory() as folder:  # saving gives the weights their published names
        model.save_pretrained(folder)
        saved = json.loads(Path(folder, "config.json").read_text())
        return _Checkpoint(saved, load_file(Path(folder, _WEIGHTS)))


def _with_mtp(model: _Checkpoint) -> _Checkpoint:
    """Adds DeepSeek's draft layer, as a copy of the last."""
    weights, width = model.weights, model.config["hidden_size"]
    draft = {name.removeprefix("model.layers.1."): w for name, w in weights.items() if ".layers.1." in name}
    draft |= {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    draft["shared_head.head.weight"] = weights["lm_head.weight"]
    draft["eh_proj.weight"] = torch.randn(width, 2 * width) / 12
    weights |= {f"model.layers.2.{name}": weight for name, weight in draft.items()}
    model.config["num_nextn_predict_layers"] = 1
    return model


def _in_w8a8(model: _Checkpoint, static: str) -> _Checkpoint:
    """Quantises the experts with a scale per token, and layers that match `static` with a fixed one."""
    for name, weight in list(model.weights.items()):
        is_static = bool(re.search(rf"layers\.[01]\..*({static})\.weight", name))
        if not (is_static or re.search(r"layers\.[01]\.mlp\.experts\.", name)):
            continue
        scale = weight.abs().amax(1, keepdim=True) / 127
        parts = {"weight": (weight / scale).round().char(), "weight_scale": scale, "weight_offset": 0 * scale}
        if is_static:
            parts |= {
                "input_scale": torch.tensor([1 / 32]),
                "input_offset": torch.zeros(1, dtype=torch.int8),
                "deq_scale": scale[:, 0] / 32,
                "quant_bias": torch.zeros(len(scale), dtype=torch.int32),
            }
        parts = {name.removesuffix("weight") + part: value for part, value in parts.items()}
        model.weights |= parts
        model.quantization |= dict.fromkeys(parts, "W8A8" if is_static else "W8A8_DYNAMIC")
    return model


def _with_int8_cache(model: _Checkpoint) -> _Checkpoint:
    channels = model.config["num_key_value_heads"] * model.config["head_dim"]
    for layer, half in itertools.product(range(model.config["num_hidden_layers"]), "kv"):
        stem = f"model.layers.{layer}.self_attn.{half}_proj.kv_cache"
        parts = {f"{stem}_scale": torch.full((channels,), 1 / 24), f"{stem}_offset": torch.zeros(channels)}
        model.weights |= parts
        model.quantization |= dict.fromkeys(parts, "C8") | {"kv_cache_type": "C8"}
    return model


def _without_weights(**fields: Any) -> _Checkpoint:
    return _Checkpoint(_COMMON | {"hidden_act": "silu", "rms_norm_eps": 1e-6} | fields, {})


_MLA_INPUTS = "q_a_proj|kv_a_proj_with_mqa|q_b_proj"
_FAMILIES: dict[str, Callable[[], _Checkpoint]] = {
    "gqa": lambda: _random("qwen3", head_dim=64),
    "window": lambda: _random("ministral", **_WINDOW),
    "mla": lambda: _random("deepseek_v3", **_MLA),
    "mtp": lambda: _with_mtp(_random("deepseek_v3", **_MLA)),
    "w8a8": lambda: _in_w8a8(_random("deepseek_v3", **_MLA), _MLA_INPUTS),
    "gdn": lambda: _random("qwen3_next", **_GDN),
    "c8": lambda: _with_int8_cache(_random("qwen3", head_dim=64)),
    # With the real sizes of heads
    "qwen3-next": lambda: _random("qwen3_next", **_GDN | _QWEN3_NEXT),
    "v3.2": lambda: _without_weights(**_MLA | _DEEPSEEK_V32),
    "v4": lambda: _without_weights(**_EXPERTS | _DEEPSEEK_V4),
    # Those of the ready fleets
    "qwen2": lambda: _random("qwen2"),
    "qwen3-moe": lambda: _in_w8a8(_random("qwen3_moe", head_dim=64, num_experts=4, **_EXPERTS), "[qkv]_proj"),
    "deepseek": lambda: _in_w8a8(
        _with_mtp(_random("deepseek_v3", **_MLA | {"first_k_dense_replace": 1})), _MLA_INPUTS
    ),
}


class Model:
    def __init__(self, family: str, folder: str) -> None:
        _FAMILIES[family]().save(Path(folder))


class Transformers:
    """An implementation that shares nothing with vllm-ascend or with our operators."""

    def __init__(self, folder: str) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()

    @torch.inference_mode()
    def generate(self, prompt: list[int], max_tokens: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(max_tokens):
            tokens.append(int(self._model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
        return tokens[len(prompt) :]
