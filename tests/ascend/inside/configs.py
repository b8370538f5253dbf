"""The configs of tiny models. Those without weights have the real sizes of heads, states and indexers."""

from typing import Any

Config = dict[str, Any]

COMMON = {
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
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
MLA = EXPERTS | {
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
GDN = EXPERTS | {
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
}
QWEN3_NEXT = {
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
WINDOW = {"head_dim": 64, "sliding_window": 160, "layer_types": ["sliding_attention", "full_attention"]}
_V4_DSPARK = {
    "num_nextn_predict_layers": 1,
    "dspark_num_mtp_layers": 1,
    "dspark_block_size": 5,
    "dspark_markov_rank": 64,
    "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [2, 3],
}
_DEEPSEEK_V41 = EXPERTS | _DEEPSEEK_V4 | _V4_DSPARK
del _DEEPSEEK_V41["architectures"], _DEEPSEEK_V41["model_type"]  # its wrapper has them
_DEEPSEEK_V41 |= {
    "compress_ratios": [0, 2, 1, 1, 0],
    "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 3],
    "candidate_source_layer_id": 2,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "index_n_heads": 32,
    "engram_layer_ids": [],
    "image_token_id": 1022,
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 4,
}
_GLM_52 = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "indexer_types": ["full", "shared", "full", "shared"],
    "index_topk_pattern": "FSFS",
    "num_nextn_predict_layers": 1,
}
_KDA = {"num_heads": 8, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
_GLM5_NEXT = _SPARSE | {
    "model_type": "glm5_next_text",
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "layer_types": ["linear_attention", "deepseek_sparse_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "linear_attn_config": _KDA,
    "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 256,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_kpool": 4,
    "indexer_rope_interleave": True,
    "mhc": True,
    "mla_use_nope": True,
    "index_topk": 2048,
    "num_nextn_predict_layers": 1,
}
_KIMI_LINEAR = {
    "model_type": "kimi_linear",
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_experts": 4,
    "num_experts_per_token": 4,
    "first_k_dense_replace": 1,
    "attn_res_block_size": 2,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    # Layers count from 1. There are two of each kind, so that two pipeline stages have both.
    "num_hidden_layers": 4,
    "linear_attn_config": _KDA
    | {"use_full_rank_gate": True, "kda_layers": [1, 3], "full_attn_layers": [2, 4]},
}
_KIMI_DSA = {
    "dsa_layers": [2, 4],
    "index_num_heads": 32,
    "index_head_dim": 128,
    "index_k_norm_type": "layernorm",
}
_KIMI_DSPARK = {
    "architectures": ["K3DSparkModel"],
    "model_type": "k3_dspark",
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "target_hidden_size": COMMON["hidden_size"],
    "target_num_hidden_layers": 4,
    "target_layer_ids": [2],
    "num_target_layers": 1,
    "markov_rank": 32,
    "mask_token_id": 2,
}
_MINIMAX = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m3_vl_text",  # whose defaults are the real sizes of heads and of the indexer
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "dense_intermediate_size": 128,
    "mlp_layer_types": ["dense", "dense"],
}
_DSPARK = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
_QWEN3_DSPARK = _DSPARK | {
    "architectures": ["Qwen3DSparkModel"],
    "model_type": "qwen3",
    "markov_rank": 16,
    "mask_token_id": 2,
    "target_layer_ids": [0],
}
_MINIMAX_DSPARK = _DSPARK | {
    "architectures": ["DSparkMiniMaxDraftModel"],
    "model_type": "minimax_m3_vl_text",
    "mlp_layer_types": ["dense"],
    "layer_types": ["sliding_attention"],
    "sliding_window": 512,
    "use_gemma_norm": True,
    "dspark_ffn_hidden_size": 128,
    "dspark_markov_rank": 16,
    "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [0],
}
_STEP5 = {
    "architectures": ["Step5ForCausalLM"],
    "model_type": "step5",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
    "num_attention_heads": 16,
    "head_dim": 192,
    "sliding_window": 512,
    "use_head_wise_attn_gate": True,
    "moe_layer_list": [],
}
_QWEN3_5 = (GDN | QWEN3_NEXT) | {
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN3_5_397B = {"num_attention_heads": 32, "linear_num_value_heads": 64}
_QWEN3_8 = {"num_attention_heads": 24, "linear_num_value_heads": 48}
_QWEN4 = _QWEN3_5 | {
    "num_hidden_layers": 4,  # each of two pipeline stages needs both kinds of layer
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 4096,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def _plain(**fields: Any) -> Config:
    return COMMON | {"hidden_act": "silu", "rms_norm_eps": 1e-6} | fields


def _wrapped(architecture: str, kind: str, text: Config) -> Config:
    """vllm-ascend knows some families by their multimodal wrapper. Start them with `language_model_only`."""
    return {"architectures": [architecture], "model_type": kind, "text_config": _plain(**text)}


def _qwen(architecture: str, kind: str, text: Config) -> Config:
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = _wrapped(f"{architecture}ForConditionalGeneration", kind, text)
    return config | {"vision_config": vision | {"out_hidden_size": COMMON["hidden_size"]}}


def _step5(kv_heads: int) -> Config:
    """It starts only where each rank has one KV head."""
    indexer = {"num_provider_groups": kv_heads, "sparse_indexer_num_heads": 4 * kv_heads}
    heads = {"num_attention_groups": kv_heads, "num_key_value_heads": kv_heads}
    return _plain(**_STEP5 | heads, sparse_config=indexer)


WITHOUT_WEIGHTS = {
    "v3.2": _plain(**MLA | _DEEPSEEK_V32),
    "v4": _plain(**EXPERTS | _DEEPSEEK_V4),
    "v4-dspark": _plain(**EXPERTS | _DEEPSEEK_V4 | _V4_DSPARK),
    "v4.1": _wrapped("DeepseekV41ForCausalLM", "deepseek_v41", _DEEPSEEK_V41),
    "glm5.2": _plain(**MLA | _DEEPSEEK_V32 | _GLM_52),
    "glm5.3": _wrapped("Glm5NextForConditionalGeneration", "glm5_next", MLA | _GLM5_NEXT),
    "k3": _wrapped("KimiK3ForConditionalGeneration", "kimi_k3", MLA | _KIMI_LINEAR),
    "k3.1": _wrapped(
        "KimiK31ForConditionalGeneration", "kimi_k31", MLA | _KIMI_LINEAR | {"dsa_config": _KIMI_DSA}
    ),
    "k3-draft": _plain(**MLA | _KIMI_DSPARK),
    "minimax-m3": _plain(**_MINIMAX, layer_types=["full_attention", "minimax_m3_sparse"]),
    "minimax-m3-draft": _plain(**_QWEN3_DSPARK),
    "minimax-m3.1": _plain(**_MINIMAX, layer_types=["minimax_m3_sparse"] * 2),
    "minimax-m3.1-draft": _plain(**_MINIMAX_DSPARK),
    "qwen3": _plain(architectures=["Qwen3ForCausalLM"], model_type="qwen3", head_dim=128),
    "qwen3.5": _qwen("Qwen3_5Moe", "qwen3_5_moe", _QWEN3_5 | _QWEN3_5_397B),
    "qwen3.6": _qwen("Qwen3_5Moe", "qwen3_5_moe", _QWEN3_5),
    "qwen3.8": _qwen("Qwen3_5", "qwen3_5", _QWEN3_5 | _QWEN3_8 | {"num_key_value_heads": 4}),
    "qwen3.8-flash": _qwen("Qwen4Exp", "qwen4_exp", _QWEN4 | _QWEN3_8),
    "qwen4": _qwen("Qwen4Moe", "qwen4_moe", _QWEN4),
    "step5": _step5(kv_heads=2),
    "step5-one-head": _step5(kv_heads=1),
}
