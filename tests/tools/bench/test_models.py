"""The size of a request to a model, against the cache that transformers' own model fills."""

import json
import sys

import pytest
import torch

from ascend_kv.errors import ConfigError
from ascend_kv.tools.bench import models
from tests.cli.test_cli import cli

_TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "pad_token_id": 0,
}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
_WINDOW = {"head_dim": 16, "sliding_window": 129}  # whose other 128 tokens are one block
FAMILIES = {
    "llama": {},
    "falcon": {},
    "mistral": _WINDOW,
    "gemma2": _WINDOW,
    "gpt_oss": _WINDOW | _EXPERTS,
    "qwen2": {"sliding_window": 129, "use_sliding_window": False},
    "qwen3_next": _EXPERTS | _GDN | {"linear_value_head_dim": 8},
}
_DEEPSEEK = {"num_hidden_layers": 61, "num_attention_heads": 128, "hidden_size": 7168}
_GLM_4_9B = {
    "model_type": "chatglm",
    "num_layers": 40,
    "num_hidden_layers": 40,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "kv_channels": 128,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
}


def saved(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


def _elements(layer):
    """Counts what a layer's cache holds. transformers keeps one convolution input more than vLLM does."""
    held = [getattr(layer, name, None) for name in ("keys", "values")]
    for name, kept in ("recurrent_states", slice(None)), ("conv_states", slice(1, None)):
        states = getattr(layer, name, {})
        held += [state[..., kept] for state in (states.values() if isinstance(states, dict) else [states])]
    return sum(tensor.numel() for tensor in held if tensor is not None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_is_as_large_as_transformers_cache(tmp_path, family):
    transformers = pytest.importorskip("transformers", minversion="5.19")
    fields = {"model_type": family, "dtype": "float32", **_TINY, **FAMILIES[family]}
    if family == "falcon":
        del fields["num_key_value_heads"]
    config = transformers.AutoConfig.from_pretrained(saved(tmp_path, fields))
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config)
        output = model(torch.zeros(1, 512, dtype=torch.long), use_cache=True)
    (cache,) = [each for each in output.values() if isinstance(each, transformers.Cache)]
    assert models.find(str(tmp_path), tokens=512).size == 4 * sum(map(_elements, cache.layers))


@pytest.mark.parametrize(
    ("model", "bytes_per_token"),
    [
        ("Llama-3-8B", 128 << 10),
        ("qwen3-235b", 94 * 2 * 128 * 2),
        ("deepseek-v3", 61 * 576 * 2),
        (_GLM_4_9B, 40 * 2 * 2 * 128 * 2),
        (
            _DEEPSEEK | {"model_type": "deepseek_v32", "kv_lora_rank": 512, "index_head_dim": 128},
            61 * 704 * 2,
        ),
    ],
)
def test_published_sizes(tmp_path, model, bytes_per_token):
    name = model if isinstance(model, str) else saved(tmp_path, model)
    assert models.find(name, tokens=1024).size == 1024 * bytes_per_token


@pytest.mark.parametrize("has_transformers", [True, False])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "deepseek_v4", "compress_ratios": [4, 128] * 31, "head_dim": 512}, "compress"),
        ({"model_type": "jamba", "mamba_d_state": 16, "num_key_value_heads": 8}, "mamba"),
        ({"layer_types": ["conv"] * 61}, "conv layers"),
        ({"num_kv_shared_layers": 15}, "num_kv_shared_layers"),
        ({"layer_group_size": 5}, "layer_group_size"),
        ({"sliding_window": 128}, "cannot tell which layers"),
    ],
)
def test_what_is_not_modelled_is_named(tmp_path, monkeypatch, has_transformers, fields, cause):
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=cause):
        models.find(saved(tmp_path, _DEEPSEEK | fields), tokens=1024)


@pytest.mark.slow
def test_windows_and_states_are_pulled_and_verified(tmp_path):
    types = ["full_attention", "sliding_attention", "linear_attention", "linear_attention"]
    model = saved(tmp_path, _TINY | _WINDOW | _GDN | {"layer_types": types})
    flags = "--transport tcp --tokens 512 --tp 2 --pulls 2 --topology 1p2d --concurrency 2 --json"
    (result,) = cli("bench", model, *flags.split())["results"]
    state = 3 * (2 * 16 + 2 * 128) + 2 * 16 * 128
    assert result["bytes"] == 2 * ((512 + 128) * 2 * 16 + 2 * state)
