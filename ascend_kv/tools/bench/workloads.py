"""The workloads of a benchmark: five fixed patterns, and the KV cache shapes of real models."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from ascend_kv.base import config
from ascend_kv.base.config import Config, Count
from ascend_kv.errors import ConfigError

KIB, MIB = 1 << 10, 1 << 20
TOKENS_PER_BLOCK = 128  # vllm-ascend's default


@dataclass(frozen=True)
class Workload:
    """The sizes of a set of caches, and the number of their blocks that one request pulls."""

    name: str
    block_bytes: tuple[int, ...]  # for each cache tensor
    blocks: int
    pulled: int
    strided: bool = False  # pulls only even blocks, so that no two copies can be merged
    tokens_per_block: int = 1
    heads: int = 1  # of each token; tensor-parallel ranks divide them

    @property
    def size(self) -> int:
        return sum(self.block_bytes) * self.pulled

    def heads_of(self, rank: int, tp: int) -> range:
        """Returns a rank's KV heads, as vLLM shards them. With more ranks than heads, ranks share one."""
        if max(self.heads, tp) % min(self.heads, tp):
            raise ConfigError(f"{self.heads} KV heads cannot be shared among {tp} tensor-parallel ranks")
        first = rank * self.heads // tp
        return range(first, first + max(self.heads // tp, 1))

    def with_heads(self, heads: int) -> "Workload":
        sizes = tuple(size // self.heads * heads for size in self.block_bytes)
        return replace(self, block_bytes=sizes, heads=heads)


def _pattern(name: str, caches: int, block_bytes: int, blocks: int, pulled: int) -> Workload:
    """Returns a workload with eight heads of 128 two-byte channels, as most grouped-query models have."""
    tokens = block_bytes // (8 * 256)
    return Workload(name, (block_bytes,) * caches, blocks, pulled, tokens_per_block=tokens, heads=8)


PATTERNS = {
    "W1": _pattern("W1", 64, 32 * KIB, blocks=256, pulled=128),
    "W2": _pattern("W2", 64, 256 * KIB, blocks=32, pulled=16),
    "W3": _pattern("W3", 64, 4 * KIB, blocks=2048, pulled=256),
    "W4": _pattern("W4", 1, 128 * MIB, blocks=1, pulled=1),
    "W5": _pattern("W5", 1, 4 * KIB, blocks=1, pulled=1),
}


def segments(size: int) -> Workload:
    """Returns a 128 MiB workload in segments of exactly `size` bytes, as the vendor measures its links."""
    pulled = 128 * MIB // size
    return Workload(f"{size // KIB} KiB segments", (size,), blocks=2 * pulled, pulled=pulled, strided=True)


class Geometry(Config):
    """The fields of a model's config.json that size its KV cache."""

    layers: Count = Field(validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    heads: Count = Field(validation_alias=AliasChoices("num_attention_heads", "n_head"))
    hidden_size: Count = Field(validation_alias=AliasChoices("hidden_size", "n_embd"))
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    kv_lora_rank: Count | None = None
    qk_rope_head_dim: Count = 64
    dtype: str = Field("bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))

    def workload(self, name: str, tokens: int, tp: int) -> Workload:
        """Returns one rank's share of one request, in vllm-ascend's layout of two tensors a layer."""
        if self.kv_lora_rank:
            heads, widths = 1, (self.kv_lora_rank, self.qk_rope_head_dim)
        else:
            width = self.head_dim or self.hidden_size // self.heads
            heads, widths = self.num_key_value_heads or self.heads, (width, width)
        item_bytes = 4 if self.dtype == "float32" else 2
        if any(not width or width * item_bytes % 4 for width in widths):
            raise ConfigError(f"heads of {widths[0]} and {widths[1]} channels are not whole 32-bit words")
        layer = tuple(TOKENS_PER_BLOCK * heads * width * item_bytes for width in widths)
        pulled = -(-tokens // TOKENS_PER_BLOCK)
        whole = Workload(
            name, layer * self.layers, 2 * pulled, pulled, tokens_per_block=TOKENS_PER_BLOCK, heads=heads
        )
        return whole.with_heads(len(whole.heads_of(0, tp)))


def _model(layers: int, heads: int, hidden_size: int, **others: int) -> dict[str, int]:
    return {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden_size, **others}


MODELS = {  # each with its usual tensor-parallel size
    "qwen2.5-0.5b": (_model(24, 14, 896, num_key_value_heads=2), 1),
    "llama-3-8b": (_model(32, 32, 4096, num_key_value_heads=8), 1),
    "qwen3-235b": (_model(94, 64, 4096, num_key_value_heads=4, head_dim=128), 8),
    "deepseek-v3": (_model(61, 128, 7168, kv_lora_rank=512, qk_rope_head_dim=64), 1),
}


def find(name: str, tokens: int, tp: int | None = None) -> Workload:
    """Returns the workload of a pattern's name, a model's name, or a model's config.json or folder."""
    if name.upper() in PATTERNS:
        return PATTERNS[name.upper()]
    if name.lower() in MODELS:
        fields, usual_tp = MODELS[name.lower()]
        return config.parse(Geometry, fields).workload(name.lower(), tokens, tp or usual_tp)
    path = Path(name) / "config.json" if Path(name).is_dir() else Path(name)
    if not path.is_file():
        raise ConfigError(
            f"{name!r} is not one of {', '.join([*PATTERNS, *MODELS])}, nor a model's config.json"
        )
    try:
        return config.parse(Geometry, _text_model(path)).workload(name, tokens, tp or 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _text_model(path: Path) -> Mapping[str, Any]:
    fields = json.loads(path.read_bytes())
    if not isinstance(fields, dict):
        raise ValueError("expected a JSON object")
    return {**fields, **(fields.get("text_config") or {})}
