"""Tiny models with random weights, large enough that their output depends on every KV block."""

import tokenizers
import torch
import transformers

_COMMON = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
_FAMILIES = {
    "llama": ("llama", {}),
    "window": (
        "gemma3_text",
        {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "mamba2": (
        "falcon_h1",
        {
            "mamba_d_ssm": 256,
            "mamba_n_heads": 8,
            "mamba_d_head": 32,
            "mamba_d_state": 16,
            "mamba_n_groups": 2,
            "mamba_chunk_size": 64,
        },
    ),
    "gdn": (
        "qwen3_next",
        {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        },
    ),
    "mla": (
        "deepseek_v2",
        {
            "num_key_value_heads": 8,
            "kv_lora_rank": 512,
            "q_lora_rank": None,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "first_k_dense_replace": 4,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
}


class Model:
    def __init__(self, family: str, folder: str) -> None:
        torch.manual_seed(0)
        if family == "blip":
            _save_blip(folder)
            return
        kind, fields = _FAMILIES[family]
        config = transformers.AutoConfig.for_model(kind, **_COMMON | fields)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _save_blip(folder: str) -> None:
    """A vision model whose processor needs no torchvision. An image becomes 16 tokens before the prompt."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    sizes["initializer_range"] = 0.5
    config = transformers.Blip2Config(
        vision_config={"image_size": 32, "patch_size": 8, **sizes},
        qformer_config=sizes,
        text_config={"model_type": "llama", "architectures": ["LlamaForCausalLM"], **_COMMON},
        num_query_tokens=16,
        image_token_index=1000,
        initializer_range=0.5,
    )
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(folder)
    words = {"<image>" if token == 1000 else f"w{token}": token for token in range(1024)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    )
    transformers.Blip2Processor(transformers.BlipImageProcessor(size=32), tokenizer).save_pretrained(folder)
