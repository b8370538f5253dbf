"""Checks each side's parallel sizes against the model's config, as vLLM would at start-up."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ascend_kv.errors import ConfigError
from ascend_kv.tools import model_config
from ascend_kv.tools.deploy.source import FieldError, Source
from ascend_kv.tools.deploy.topology import Side, Topology
from ascend_kv.tools.model_config import ModelConfig
from ascend_kv.vllm_support.refusals import is_dense

_CHANGE_THE_CONFIG = "hf-overrides", "hf-config-path", "revision", "config"


def read_configs(topology: Topology, source: Source) -> dict[str, ModelConfig]:
    """Returns the model's config by side.

    A side has none where the config is not on this machine, or a flag makes vLLM use another.
    """
    if not (path := _find_config(topology.model)):
        return {}
    try:
        model = model_config.read(path, with_transformers=True)
    except ConfigError as error:
        source.warn(FieldError(("model",), f"the parallel sizes are not checked: {error}"))
        return {}
    return {
        name: model
        for name, side in topology.sides.items()
        if not any(flag.partition(".")[0] in _CHANGE_THE_CONFIG for flag in topology.args | side.args)
    }


def check(topology: Topology, models: dict[str, ModelConfig]) -> Iterator[FieldError]:
    for name, model in models.items():
        yield from _check_side(name, topology.sides[name], model)


def _find_config(model: str) -> Path | None:
    with suppress(OSError, ValueError):
        if (path := Path(model, "config.json")).exists():
            return path
        if find_spec("huggingface_hub") and not model.startswith("/"):
            cached = import_module("huggingface_hub").try_to_load_from_cache(model, "config.json")
            return Path(cached) if isinstance(cached, str) else None
    return None


def _check_side(name: str, side: Side, model: ModelConfig) -> Iterator[FieldError]:
    if not _fits(model, side.tp):
        heads = f"{model.num_attention_heads} attention heads and {model.kv_heads} KV heads"
        heads += f", and {model.linear_num_key_heads} in its linear layers" * bool(model.linear_num_key_heads)
        sizes = ", ".join(str(tp) for tp in range(1, 17) if _fits(model, tp))
        yield FieldError(
            (name, "tp"), f"{side.tp} ranks cannot share the model's {heads}; choose from {sizes}"
        )
    if side.dcp > 1 and is_dense(model.model_dump()):
        yield FieldError((name, "dcp"), "vllm-ascend divides tokens among ranks only for models with MLA")
    if side.pp > model.num_hidden_layers:
        yield FieldError((name, "pp"), f"the model has only {model.num_hidden_layers} layers")


def _fits(model: ModelConfig, tp: int) -> bool:
    """Whether the heads divide among the ranks. With more ranks than KV heads, equally many share each."""
    divided = model.num_attention_heads, model.linear_num_key_heads or tp, model.linear_num_value_heads or tp
    return not any(heads % tp for heads in divided) and not max(model.kv_heads, tp) % min(model.kv_heads, tp)
