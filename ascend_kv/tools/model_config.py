"""Reads the fields of a model's config.json that shape its KV cache and limit its parallel sizes."""

import json
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from ascend_kv.base import config
from ascend_kv.base.config import Config, Count
from ascend_kv.errors import ConfigError

_MAX_BYTES = 16 << 20
_TEXT_SECTIONS = "text_config", "llm_config", "language_config"


def _or_named(*names: str, **default: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **default)


class ModelConfig(Config):
    """A language model's config, under transformers' names. `model_extra` has the other fields."""

    model_config = ConfigDict(extra="allow")

    num_hidden_layers: Count = _or_named("num_hidden_layers", "num_layers", "n_layer", le=10_000)
    num_attention_heads: Count = _or_named("num_attention_heads", "n_head")
    hidden_size: Count = _or_named("hidden_size", "n_embd")
    dtype: str = _or_named("dtype", "torch_dtype", default="bfloat16")
    architectures: tuple[str, ...] = ()  # of the whole model, which may wrap the language model
    layer_types: tuple[str, ...] = ()
    # vLLM's own list, for the models that transformers does not know.
    num_key_value_heads: Count | None = _or_named(
        "n_head_kv",
        "num_kv_heads",
        "num_key_value_heads",
        "multi_query_group_num",
        "num_attention_groups",
        default=None,
    )
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: int | None = _or_named("head_dim", "kv_channels", default=None, ge=0)
    v_head_dim: Count | None = None
    sliding_window: int | None = Field(None, ge=0)
    use_sliding_window: bool = True
    kv_lora_rank: Count | None = None
    qk_rope_head_dim: int = Field(64, ge=0)
    index_head_dim: Count | None = None
    linear_num_key_heads: Count | None = None
    linear_num_value_heads: Count | None = None
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    mamba_ssm_dtype: str | None = None
    is_resolved: bool = False  # whether transformers has filled in what the file leaves to the model's code

    @property
    def kv_heads(self) -> int:
        if self.kv_lora_rank or (self.multi_query and not self.new_decoder_architecture):
            return 1
        return self.num_key_value_heads or self.num_attention_heads


def read(path: Path, *, with_transformers: bool = False) -> ModelConfig:
    """Reads a config.json, or the one in a folder. It runs none of the model's own code.

    `with_transformers` takes that package's reading, if it is installed and knows the model.
    """
    try:
        path = path / "config.json" if path.is_dir() else path
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it has over {_MAX_BYTES >> 20} MiB, so it is no config.json")
        fields = json.loads(path.read_bytes(), object_hook=_with_infinities)
        if not isinstance(fields, dict):
            raise ValueError("expected a JSON object")
        text: dict[str, Any] = next(
            (fields[name] for name in _TEXT_SECTIONS if isinstance(fields.get(name), dict)), {}
        )
        resolved = _resolve(fields) if with_transformers and find_spec("transformers") else None
        whole = {"architectures": fields.get("architectures")}
        return config.parse(ModelConfig, (resolved or fields | text) | whole)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', error)}") from None


def _with_infinities(fields: dict[str, Any]) -> Any:
    """Decodes the numbers that JSON lacks, as transformers writes them."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _resolve(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    known = import_module("transformers").CONFIG_MAPPING
    if (kind := str(fields.get("model_type"))) not in known:
        return None
    try:
        whole = known[kind].from_dict(dict(fields))
        text = whole.get_text_config(decoder=True)
        # Some are properties, or other names for a field, and `to_dict` has neither.
        named = {name: getattr(text, name, None) for name in ModelConfig.model_fields}
    except Exception as error:  # each model's class raises what it likes
        raise ValueError(f"transformers cannot read it: {error}") from error
    named["dtype"] = str(named["dtype"] or fields.get("dtype") or fields.get("torch_dtype") or "")
    found = text.to_dict() | {name: value for name, value in named.items() if value is not None}
    return {**found, "is_resolved": True}
