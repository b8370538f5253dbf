"""Finds what the connector would refuse once the engines had started, where the topology shows it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ascend_kv.base.versions import series
from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy.source import FieldError, Location
from ascend_kv.tools.deploy.topology import Topology
from ascend_kv.tools.deploy.values import typed
from ascend_kv.tools.model_config import ModelConfig
from ascend_kv.vllm_support import refusals
from ascend_kv.vllm_support.multi_connector import require_safe_neighbours

_FIRST_WITH_CONTEXT_PARALLELISM = 0, 35
_SHAPING_CACHES = (
    ("mamba_cache_dtype", ""),
    ("mamba_ssm_cache_dtype", ""),
    ("attention_config", "indexer_kv_dtype"),
)


def check(topology: Topology, models: dict[str, ModelConfig]) -> Iterator[FieldError]:
    """`models` has the model's config for each side whose config is known."""
    if topology.uses_pipe:
        return
    setups = {name: _setup(topology, name, models.get(name)) for name in topology.sides}
    for name, setup in setups.items():
        for setting, message in refusals.find(setup):
            is_release = setting in ("pcp", "dcp") and topology.on_npus and not setup.has_context_parallelism
            remedy = f"; the field vllm_ascend is {topology.release}" * is_release
            yield FieldError(_locate(topology, name, setting), message + remedy)
        yield from _check_divided_tokens(topology, name, setup)
    yield from _check_neighbours(topology)
    yield from _check_policy(topology)
    if any(map(_keeps_state, models.values())):
        yield from _check_drafts(topology, setups)


def doubts(topology: Topology) -> Iterator[FieldError]:
    """Finds differences between the sides that fail every load, unless their effect happens to be equal."""
    prefill, decode = (_setup(topology, name, None) for name in topology.sides)
    for flag, key in _SHAPING_CACHES:
        theirs, ours = (side.option(flag, key) if key else side.flags.get(flag) for side in (prefill, decode))
        if theirs != ours:
            at = _locate(topology, "prefill" if ours is None else "decode", flag)
            yield FieldError(at, f"{key or flag} differs between the sides, and a load needs equal caches")
    method = decode.option("speculative_config", "method")
    if method and "ngram" not in method and method != "suffix" and _draft_tokens(prefill) == 0:
        at = _locate(topology, "decode", "speculative_config")
        yield FieldError(at, "prefill has no draft model, and a load needs the KV of every layer of decode's")


def _setup(topology: Topology, name: str, model: ModelConfig | None) -> refusals.Setup:
    side, release = topology.sides[name], series(topology.release) if topology.on_npus else ()
    return refusals.Setup(
        _as_vllm_reads(topology.args | side.args),
        prefills=name == "prefill",
        vllm_ascend=release,
        has_context_parallelism=release >= _FIRST_WITH_CONTEXT_PARALLELISM,
        tp=side.tp,
        pcp=side.pcp,
        dcp=side.dcp,
        architectures=model.architectures if model else (),
        model=model.model_dump() if model else None,
    )


def _as_vllm_reads(args: dict[str, bool | list[str]]) -> dict[str, Any]:
    """Returns each flag's value by its name, however it is spelt: negated, as JSON, or with a dotted key."""
    flags: dict[str, Any] = {}
    for flag, words in args.items():
        name, key = _name(flag), flag.partition(".")[2]
        value = words != flag.startswith("no-") if isinstance(words, bool) else _decoded(words[0])
        if key:
            earlier = flags.get(name)
            value = (earlier if isinstance(earlier, dict) else {}) | {key: value}
        flags[name] = value
    return flags


def _name(flag: str) -> str:
    return flag.partition(".")[0].removeprefix("no-").replace("-", "_")


def _decoded(word: str) -> Any:
    with suppress(ValueError, RecursionError):
        return typed(json.loads(word))
    return word


def _locate(topology: Topology, name: str, setting: str) -> Location:
    for at, args in ((name, "args"), topology.sides[name].args), (("args",), topology.args):
        if flags := [flag for flag in args if _name(flag) == setting]:
            return *at, flags[-1]
    return ("model",) if setting == "model" else (name, setting)


def _check_divided_tokens(topology: Topology, name: str, setup: refusals.Setup) -> Iterator[FieldError]:
    if setup.prefills and setup.option("attention_config", "indexer_decode_cp"):
        yield FieldError(_locate(topology, name, "attention_config"), "indexer_decode_cp is for decode only")
    # A hybrid model's blocks may grow past the flag, but never shrink.
    interleave, block = (setup.flags.get(flag) for flag in ("cp_kv_cache_interleave_size", "block_size"))
    if setup.dcp > 1 and isinstance(interleave, int) and isinstance(block, int) and 1 < interleave < block:
        at = _locate(topology, name, "cp_kv_cache_interleave_size")
        yield FieldError(at, f"with dcp it must equal the block size, {block}")


def _check_neighbours(topology: Topology) -> Iterator[FieldError]:
    for at, connector in topology.located_connectors():
        try:
            require_safe_neighbours([connector.model_dump()])
        except ConfigError as error:
            yield FieldError((*at, "kv_connector_extra_config"), str(error))


def _check_policy(topology: Topology) -> Iterator[FieldError]:
    must_not_compute = topology.connector.get("on_miss", "").strip().lower() == "fail"
    if must_not_compute and topology.failure_policy_of("decode") == "recompute":
        at = ("decode",) if topology.decode.kv_load_failure_policy else ()
        message = "on_miss is fail, but with recompute a decoder computes the prompts that it cannot load"
        yield FieldError((*at, "kv_load_failure_policy"), message)


def _keeps_state(model: ModelConfig) -> bool:
    """Whether it has recurrent state, whose size depends on the number of draft tokens.

    The models whose circular caches grow with that number have such state too. The others' rings are fixed.
    """
    has_linear_layers = "linear_attention" in model.layer_types or model.linear_num_key_heads
    return bool(has_linear_layers or (model.model_extra or {}).get("linear_attn_config"))


def _check_drafts(topology: Topology, setups: dict[str, refusals.Setup]) -> Iterator[FieldError]:
    prefill, decode = map(_draft_tokens, setups.values())
    if None not in (prefill, decode) and prefill != decode:
        name = "decode" if any(_name(f) == "speculative_config" for f in topology.decode.args) else "prefill"
        yield FieldError(
            _locate(topology, name, "speculative_config"),
            f"num_speculative_tokens is {prefill} on prefill and {decode} on decode; "
            "it shapes this model's caches, so it must be equal",
        )


def _draft_tokens(setup: refusals.Setup) -> Any:
    """Returns None where the number comes from elsewhere, such as the draft model's config."""
    drafts = any(flag.startswith("spec") or flag == "config" for flag in setup.flags)
    return setup.option("speculative_config", "num_speculative_tokens") if drafts else 0
