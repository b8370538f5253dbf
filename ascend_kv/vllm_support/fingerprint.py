"""An engine's fingerprint: its weights, and every setting that changes the KV of a prompt.

docs/vllm.md says what it covers. Its names and values travel between releases, so keep them as they are.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

Fingerprint = dict[str, str]

WEIGHTS = "the weights"
SERVED_NAME = "the served model name"
"""It stands in for the weights where one side could not sample its own."""

_MAX_TEXT = 120
_LEAVES_KV_ALONE = re.compile(
    r"(.*\.)?(_.*|transformers_version|(torch_)?dtype|use_cache|auto_map|initializer_range|.*dropout.*"
    r"|(bos|eos|pad)_token_id)"
)
_CONTEXT_LIMIT = re.compile(r"(.*\.)?(max_position_embeddings|model_max_length|max_seq(uence)?_len(gth)?)")
_ROPE_SCALED_BY_LIMIT = re.compile(r'"(dynamic|longrope|su|yarn)"')
_LONGROPE = re.compile(r'"(longrope|su)"')


def of_settings(vllm_config: Any, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> Fingerprint:
    """The settings' part of the fingerprint. `saved` is the model's config.json."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    media = model.multimodal_config
    config = dict(_flattened(saved)) | dict(_flattened(overrides))
    rope = json.dumps([value for key, value in config.items() if "rope" in key], default=str)
    fingerprint = {
        key: as_text(value)
        for key, value in config.items()
        if not _LEAVES_KV_ALONE.fullmatch(key)
        and (_ROPE_SCALED_BY_LIMIT.search(rope) or not _CONTEXT_LIMIT.fullmatch(key))
    }
    is_quantised = any(key.endswith("quantization_config") and value for key, value in config.items())
    flags = {
        "--quantization": not is_quantised and model.quantization,  # else vLLM names a kernel
        "--quantization-config": getattr(model, "quantization_config", None),
        "video pruning": getattr(media, "video_pruning_rate", None)
        and [media.video_pruning_rate, getattr(media, "video_pruning_method", "evs")],
        "the sliding window": model.get_sliding_window(),
        "--kv-cache-dtype-skip-layers": sorted(cache.kv_cache_dtype_skip_layers),
        "LongRoPE's long factors, which --max-model-len selects": bool(_LONGROPE.search(rope))
        and model.max_model_len > _trained_length(config),
    }
    return fingerprint | {name: as_text(value) for name, value in flags.items() if value}


def differences(theirs: Fingerprint, ours: Fingerprint) -> list[str]:
    """Says how two fingerprints differ, a part at a time."""
    ignored = SERVED_NAME if WEIGHTS in theirs and WEIGHTS in ours else WEIGHTS
    return [
        f"{name} ({theirs.get(name, 'unset')} on the peer and {ours.get(name, 'unset')} here)"
        for name in sorted((theirs.keys() | ours.keys()) - {ignored})
        if theirs.get(name) != ours.get(name)
    ]


def digest(fingerprint: Fingerprint) -> str:
    """What operators know a whole fingerprint by."""
    ignored = SERVED_NAME if WEIGHTS in fingerprint else None
    return hashed(json.dumps(sorted(part for part in fingerprint.items() if part[0] != ignored)).encode())


def as_text(value: object) -> str:
    """A value as JSON in one spelling, so that 1e4 equals 10000. A long one is hashed."""
    plain = json.loads(json.dumps(value, default=repr), parse_float=_whole_if_possible)
    text = json.dumps(plain, sort_keys=True)
    return text if len(text) <= _MAX_TEXT else hashed(text.encode())


def hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Opens the configs of sub-models, into which vLLM merges an override. It replaces any other value."""
    for key, value in config.items():
        if isinstance(value, Mapping) and key.endswith("_config") and key != "quantization_config":
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _trained_length(config: Mapping[str, Any]) -> int:
    name = "original_max_position_embeddings"
    nested = (value.get(name) for value in config.values() if isinstance(value, Mapping))
    direct = (value for key, value in config.items() if key.endswith(name))
    return int(next(filter(None, (*direct, *nested)), 0))


def _whole_if_possible(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number
