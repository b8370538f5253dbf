"""Which settings enter the fingerprint. tests/connector/test_provenance.py has the real engines."""

from types import SimpleNamespace

import pytest

from ascend_kv.vllm_support import fingerprint
from ascend_kv.vllm_support.fingerprint import SERVED_NAME, WEIGHTS

SAVED = {"rope_theta": 10000.0, "max_position_embeddings": 4096, "text_config": {"eps": 1e-5, "layers": 2}}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}
LONG = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 1024}


def of(saved=None, overrides=None, max_model_len=1024, quantization=None, window=None):
    model = SimpleNamespace(
        multimodal_config=None,
        quantization=quantization,
        max_model_len=max_model_len,
        get_sliding_window=lambda: window,
    )
    config = SimpleNamespace(model_config=model, cache_config=SimpleNamespace(kv_cache_dtype_skip_layers=[]))
    return fingerprint.of_settings(config, SAVED | (saved or {}), overrides or {})


@pytest.mark.parametrize(
    "change",
    [
        {"max_model_len": 2048},
        {"overrides": {"max_position_embeddings": 8192}},
        {"overrides": {"rope_theta": 10000, "text_config": {"layers": 2}}},
        {"saved": {"_name_or_path": "/b", "transformers_version": "9", "eos_token_id": 7, "attn_dropout": 1}},
    ],
)
def test_what_leaves_kv_alone_does_not_enter(change):
    assert of(**change) == of()


@pytest.mark.parametrize(
    ("saved", "change", "named"),
    [
        ({}, {"overrides": {"rope_theta": 5e5}}, "rope_theta (500000 on the peer and 10000 here)"),
        ({}, {"overrides": {"text_config": {"eps": 0.1}}}, "text_config.eps (0.1 on"),
        ({}, {"overrides": {"is_causal": False}}, "is_causal (false on the peer and unset here)"),
        ({}, {"quantization": "fp8"}, "--quantization"),
        ({}, {"window": 64}, "the sliding window"),
        (DYNAMIC, {"overrides": {"max_position_embeddings": 8192}}, "max_position_embeddings"),
        (LONG, {"max_model_len": 1025}, "LongRoPE"),
    ],
)
def test_what_changes_kv_is_named(saved, change, named):
    (difference,) = fingerprint.differences(of(saved, **change), of(saved))
    assert difference.startswith(named)


def test_the_served_name_counts_only_without_the_weights():
    a, b = {SERVED_NAME: "a", WEIGHTS: "1"}, {SERVED_NAME: "b", WEIGHTS: "1"}
    assert (fingerprint.differences(a, b), fingerprint.digest(a)) == ([], fingerprint.digest(b))
    assert not fingerprint.differences(a, {SERVED_NAME: "a"})
    assert fingerprint.differences(b, {SERVED_NAME: "a"}) == [f"{SERVED_NAME} (b on the peer and a here)"]
