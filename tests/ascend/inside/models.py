"""Tiny models with random weights, large enough that their output depends on every KV block."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from .configs import COMMON, EXPERTS, GDN, MLA, QWEN3_NEXT, WINDOW, WITHOUT_WEIGHTS

_WEIGHTS = "model.safetensors"
_FUSED = (
    "self_attn.qkv_proj",
    "linear_attn.in_proj_qkvz",
    "linear_attn.in_proj_ba",
    "mlp.gate_up_proj",
    "mlp.shared_expert.gate_up_proj",
    "mlp.experts",
    "ple.kv_proj",
)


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
    words = tokenizers.Tokenizer(WordLevel({str(n): n for n in range(COMMON["vocab_size"])}, unk_token="2"))
    words.pre_tokenizer = WhitespaceSplit()
    special = {"bos_token": "0", "pad_token": "0", "eos_token": "1", "unk_token": "2"}
    chat = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat, **special)


def _random(kind: str, **fields: Any) -> _Checkpoint:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | fields)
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


def _with_qwen_mtp(model: _Checkpoint) -> _Checkpoint:
    """Adds Qwen3-Next's draft layer, as a copy of the attention layer."""
    weights, width = model.weights, model.config["hidden_size"]
    draft = {
        name.replace("model.layers.1.", "layers.0."): w for name, w in weights.items() if ".layers.1." in name
    }
    draft |= {
        f"{name}.weight": torch.zeros(width)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    draft["fc.weight"] = torch.randn(width, 2 * width) / 12
    weights |= {f"mtp.{name}": weight for name, weight in draft.items()}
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


def _with_int8_attention(family: str, layers: list[str], types: dict[str, str]) -> _Checkpoint:
    """Selects a cache with scales. vllm-ascend then wants a type for each fused module too."""
    model = _Checkpoint(WITHOUT_WEIGHTS[family], {})
    for layer in layers:
        model.quantization |= {f"{layer}.{module}.weight": "FLOAT" for module in _FUSED}
        model.quantization |= {f"{layer}.{module}.quant_type": kind for module, kind in types.items()}
    return model


_MLA_INPUTS = "q_a_proj|kv_a_proj_with_mqa|q_b_proj"
_FAMILIES: dict[str, Callable[[], _Checkpoint]] = {
    "gqa": lambda: _random("qwen3", head_dim=64),
    "window": lambda: _random("ministral", **WINDOW),
    "mla": lambda: _random("deepseek_v3", **MLA),
    "mtp": lambda: _with_mtp(_random("deepseek_v3", **MLA)),
    "w8a8": lambda: _in_w8a8(_random("deepseek_v3", **MLA), _MLA_INPUTS),
    "gdn": lambda: _random("qwen3_next", **GDN),
    "gdn-mtp": lambda: _with_qwen_mtp(_random("qwen3_next", **GDN)),
    "c8": lambda: _with_int8_cache(_random("qwen3", head_dim=64)),
    # With the real sizes of heads
    "qwen3-next": lambda: _random("qwen3_next", **GDN | QWEN3_NEXT),
    **{family: partial(_Checkpoint, config, {}) for family, config in WITHOUT_WEIGHTS.items()},
    "qwen3-int8": lambda: _with_int8_attention(
        "qwen3", ["model.layers.0", "model.layers.1"], {"self_attn": "QK_INT8_DYNAMIC_V_INT8"}
    ),
    "qwen4-int8": lambda: _with_int8_attention(
        "qwen4",
        [*(f"model.language_model.layers.{n}" for n in range(4)), "mtp.layers.0"],
        {"self_attn": "QK_INT8_DYNAMIC_V_INT8_PER_CHANNEL", "self_attn.indexer": "QK_INT8_DYNAMIC"},
    ),
    # Those of the ready fleets
    "qwen2": lambda: _random("qwen2"),
    "qwen3-moe": lambda: _in_w8a8(_random("qwen3_moe", head_dim=64, num_experts=4, **EXPERTS), "[qkv]_proj"),
    "deepseek": lambda: _in_w8a8(
        _with_mtp(_random("deepseek_v3", **MLA | {"first_k_dense_replace": 1})), _MLA_INPUTS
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
