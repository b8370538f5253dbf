"""The settings with which an engine cannot use our connector. This imports no vLLM.

The connector applies these rules at start-up, and `deploy` and `doctor` apply them to a topology.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_UNSUPPORTED_FLAGS = {
    "enable_sleep_mode": "sleep frees the KV memory that peers have links to",
    "enable_return_routed_experts": "the experts do not travel with KV",
    "calculate_kv_scales": "each engine would find scales of its own",
}
_QWEN_GDN = "Qwen3Next", "Qwen3_5", "Qwen4"


class Setup(NamedTuple):
    """What the rules need to know of one engine."""

    flags: Mapping[str, Any]  # under the names of vLLM's EngineArgs, with JSON as mappings
    prefills: bool
    vllm_ascend: tuple[int, ...]  # its major and minor numbers; empty for plain vLLM
    has_context_parallelism: bool  # whether its release has the kind that we support
    tp: int = 1
    pcp: int = 1
    dcp: int = 1
    architectures: Sequence[str] = ()
    model: Mapping[str, Any] | None = None  # the language model's config, if it is known

    def option(self, flag: str, key: str) -> Any:
        """Returns one key of a flag's JSON, or None."""
        options = self.flags.get(flag)
        return options.get(key) if isinstance(options, Mapping) else None

    def is_family(self, *stems: str) -> bool:
        return any(name.startswith(stems) for name in self.architectures)


class Refusal(NamedTuple):
    """A setting that cannot work, and why."""

    setting: str  # a key of `Setup.flags`, or `model`, `pcp` or `dcp`
    message: str


def find(setup: Setup) -> Iterator[Refusal]:
    for flag, reason in _UNSUPPORTED_FLAGS.items():
        if setup.flags.get(flag):
            yield Refusal(flag, f"--{flag.replace('_', '-')} is not supported: {reason}")
    for size, kind, ranks in ("pcp", "prefill", setup.pcp), ("dcp", "decode", setup.dcp):
        if ranks > 1 and not setup.has_context_parallelism:
            needs = "context parallelism needs vllm-ascend 0.35"
            yield Refusal(size, f"{kind}_context_parallel_size is {ranks}, and {needs}")
    if not setup.vllm_ascend:
        return
    if setup.prefills and setup.option("additional_config", "enable_kv_nz"):
        yield Refusal(
            "additional_config",
            "an engine with enable_kv_nz cannot prefill, so its kv_role must be kv_consumer",
        )
    for setting, feature in _only_for_mooncake(setup):
        yield Refusal(setting, f"{feature} is not supported: vllm-ascend keeps it for Mooncake's connectors")


def _only_for_mooncake(setup: Setup) -> Iterator[tuple[str, str]]:
    """Yields each setting for which vllm-ascend looks at the connector's name, with its description."""
    divides_layers = setup.option("additional_config", "enable_kvpp") and setup.tp * setup.pcp > 1
    if divides_layers and setup.vllm_ascend >= (0, 30):
        yield "additional_config", "enable_kvpp"
    if setup.is_family("HYV4Flash"):
        yield "model", "HY4-Flash"
    if setup.option("speculative_config", "method") == "dfly":
        yield "speculative_config", "the dfly draft"
    # Beside a Memcache pool nothing else would refuse it, and D would decode without its V scales.
    if setup.flags.get("kv_cache_dtype") == "mxfp8" and setup.model and is_dense(setup.model):
        yield "kv_cache_dtype", "the mxfp8 cache of dense attention"
    if setup.flags.get("use_replayssm") and setup.is_family(*_QWEN_GDN):
        yield "use_replayssm", "--use-replayssm on a Qwen model"
    if setup.dcp > 1 and setup.is_family("DeepseekV41", "Qwen4"):
        yield "dcp", f"decode context parallelism for {setup.architectures[0]}"


def is_dense(model: Mapping[str, Any]) -> bool:
    """Whether its attention is neither latent, nor DeepSeek V4's compressed kind, nor Qwen4's sparse kind."""
    return not any(model.get(field) for field in ("kv_lora_rank", "compress_ratios", "indexer_n_heads"))
