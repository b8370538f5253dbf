"""Reads the files that vLLM loaded a model or a LoRA adapter from."""

import logging
from pathlib import Path
from typing import Any

import huggingface_hub
from vllm import envs
from vllm.model_executor.model_loader import weight_utils
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ascend_kv.vllm_support import fingerprint, weight_samples
from ascend_kv.vllm_support.fingerprint import Fingerprint

log = logging.getLogger(__name__)

_OTHER_CONFIG_FILES = (
    "quant_model_description.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "params.json",  # Mistral's, which vLLM prefers to config.json
)
_MISTRAL = "consolidated*.safetensors"
_PATTERNS = {  # by load format; the first that matches a file counts
    "auto": (_MISTRAL, "*.safetensors", "*.bin", "*.pt"),
    "hf": ("*.safetensors", "*.bin", "*.pt"),
    "mistral": (_MISTRAL,),
    "npcache": ("*.bin", "*.pt"),
    "pt": ("*.pt",),
}


def fingerprint_of(vllm_config: Any) -> Fingerprint:
    """The fingerprint of an engine as it starts."""
    model, folder = vllm_config.model_config, _local_path(vllm_config)
    parts = fingerprint.of_settings(vllm_config, *_declared_config(model))
    parts[fingerprint.SERVED_NAME] = fingerprint.as_text(model.served_model_name)
    for name in _OTHER_CONFIG_FILES:
        if (folder / name).is_file():
            parts[name] = fingerprint.hashed((folder / name).read_bytes())
    if (samples := sample_weights(vllm_config)) is None:
        log.warning(
            "the weights are known by the served name alone, since %s has no whole checkpoint", folder
        )
        return parts
    return parts | {fingerprint.WEIGHTS: weight_samples.digest(samples)}


def sample_weights(vllm_config: Any) -> weight_samples.Samples | None:
    """Samples the weights that the engine started on. Returns None if no local file holds them whole."""
    load_format = str(vllm_config.load_config.load_format)
    if load_format == "dummy":
        return {}
    files = [] if "sharded" in load_format else _weight_files(_local_path(vllm_config), load_format)
    return weight_samples.of_files(files) if files else None


def _declared_config(model_config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config.json, and its overrides.

    The parsed config is only the last resort, because each version of transformers fills it in differently.
    """
    source = model_config.hf_config_path or model_config.model
    saved = get_hf_file_to_dict("config.json", source, model_config.revision)
    if saved is None or callable(model_config.hf_overrides):
        return model_config.hf_config.to_dict(), {}
    return saved, model_config.hf_overrides


def adapter_folder(lora_path: str) -> Path:
    from vllm.lora.utils import get_adapter_absolute_path  # it imports every LoRA layer

    return Path(get_adapter_absolute_path(lora_path))


def _local_path(vllm_config: Any) -> Path:
    model = vllm_config.model_config
    if (path := Path(model.model)).exists():
        return path
    where = {"revision": model.revision, "cache_dir": vllm_config.load_config.download_dir}
    try:
        if envs.VLLM_USE_MODELSCOPE:
            import modelscope

            return Path(modelscope.snapshot_download(model.model, local_files_only=True, **where))
        return Path(
            huggingface_hub.snapshot_download(
                model.model, local_files_only=True, ignore_patterns="*", **where
            )
        )
    except (OSError, ValueError):  # another loader has brought the weights
        return path


def _weight_files(path: Path, load_format: str) -> list[Path]:
    """Picks the files as vLLM's default loader does. A folder may hold other weights in another format."""
    if path.is_file():
        return [path]
    for pattern in _PATTERNS.get(load_format, _PATTERNS["hf"]):
        if found := [str(file) for file in path.glob(pattern)]:
            if pattern.endswith(".safetensors"):
                index = f"{'consolidated' if pattern == _MISTRAL else 'model'}.safetensors.index.json"
                found = weight_utils.filter_duplicate_safetensors_files(found, str(path), index)
            return sorted(map(Path, weight_utils.filter_files_not_needed_for_inference(found)))
    return []
