"""The set-ups that are tested, and a prefill and a decode engine in one of them."""

from dataclasses import dataclass, field
from typing import Any

from tests.connector.trio import CONSUMER, PRODUCER, Trio, new_salt, prompt_of

from .nursery import Nursery
from .releases import RELEASES

LINES = tuple(RELEASES)
PAGED_LINES = LINES[1:]
TOKENS = 4
REFUSED = "ascend_kv_refused_prefills"
RECOMPUTE = {"recompute_scheduler_enable": True}
HND = {"env": {"VLLM_KV_CACHE_LAYOUT": "HND"}}
AUTO_P, AUTO_D = (
    {"transfer": role["transfer"] | {"kv_connector_extra_config": {"datadist_mode": "auto"}}}
    for role in (PRODUCER, CONSUMER)
)

_BY_FAMILY = {
    "mtp": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
    "w8a8": {"dtype": "bfloat16", "quantization": "ascend"},
}
# Several times the differences in log-probability that rounding causes between two engines.
W8A8_MARGIN = 0.25
MARGIN = 0.08


@dataclass(frozen=True)
class Setup:
    family: str
    scheduler: str = "default"  # of D
    caching: bool = True
    ranks: tuple[int, int] = (1, 1)  # of P and of D
    label: str = ""
    lines: tuple[str, ...] = LINES
    prefills_on: tuple[str, ...] = LINES  # where `on_miss: auto` must compute, and so be right
    p: dict[str, Any] = field(default_factory=dict)
    d: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        caching = "caching" if self.caching else ""
        parts = self.family, self.label, self.scheduler, caching, "{}to{}".format(*self.ranks)
        return "-".join(filter(None, parts))

    def options(self) -> list[dict[str, Any]]:
        """For P, for D and for a single engine."""
        single = _BY_FAMILY.get(self.family, {}) | {"enable_prefix_caching": self.caching}
        p, d = (single | {"tensor_parallel_size": ranks} for ranks in self.ranks)
        extra = (RECOMPUTE if self.scheduler == "recompute" else {}) | self.d.get("additional_config", {})
        return [p | PRODUCER | self.p, d | CONSUMER | self.d | {"additional_config": extra}, single]


# Each family meets both values of each setting, and each pair of values occurs in some family.
SETUPS = [
    Setup("gqa", "default", True, (1, 2)),
    Setup("gqa", "recompute", False, (2, 1)),
    Setup("window", "recompute", True, (2, 1)),
    Setup("window", "default", False, (1, 2)),
    Setup("mla", "default", True, (2, 1)),
    Setup("mla", "recompute", False, (1, 2)),
    Setup("mtp", "recompute", True, (1, 2), prefills_on=PAGED_LINES),
    Setup("mtp", "default", False, (2, 1)),
    Setup("w8a8", "recompute", False, (2, 1), prefills_on=()),
    Setup("w8a8", "default", True, (1, 2), prefills_on=()),
    Setup("gdn", "recompute", True, (2, 1)),
    Setup("gdn", "default", False, (1, 2)),
    Setup("gdn", "default", True),
    Setup("mla", label="nz", d={"additional_config": {"enable_kv_nz": True}}, prefills_on=()),
    Setup("gqa", ranks=(2, 1), label="hnd", lines=PAGED_LINES, p=HND, d=HND),
    Setup("window", ranks=(1, 2), label="hnd", lines=PAGED_LINES, p=HND, d=HND),
    Setup("gqa", ranks=(2, 1), label="auto", p=AUTO_P, d=AUTO_D),  # from 0.35, this asks for HND
    Setup("gdn", ranks=(1, 2), label="auto", lines=PAGED_LINES, p=AUTO_P, d=AUTO_D),
    Setup("gqa", label="nhd-to-hnd", d=HND),  # 0.23 ignores the variable, and so must we
]


class Pair:
    """P and D in a set-up, with the prompts and answers of a single engine to hold them to."""

    def __init__(self, nursery: Nursery, setup: Setup) -> None:
        self.trio = Trio(*nursery.engines(setup.family, *setup.options()))
        self.p, self.d, self.single = self.trio
        self.setup, self.log = setup, nursery.log
        self.prefills = nursery.version in setup.prefills_on
        self.block_size = self.d.block_size()
        self._cases: dict[int, tuple[list[int], list[int]]] = {}
        # Fresh engines hand out the same block ids, which would hide a wrong mapping.
        self.p.generate(prompt_of(200), salt=new_salt(), max_tokens=1)

    def case(self, length: int) -> tuple[list[int], list[int]]:
        """A prompt and its answer. But for its last token, each prompt is a prefix of all longer ones."""
        if length not in self._cases:
            margin = W8A8_MARGIN if self.setup.family == "w8a8" else MARGIN
            self._cases[length] = self.single.clear_case(prompt_of(1000)[: length - 1], TOKENS, margin)
        return self._cases[length]

    def decode(self, prompt: list[int], params: Any, salt: str, **sampling: Any):
        return self.trio.decode(prompt, params, salt, max_tokens=TOKENS, **sampling)

    def hand_over(self, length: int, salt: str):
        """Requires a single engine's tokens, and that both engines' blocks are freed."""
        prompt, expected = self.case(length)
        decoded = self.decode(prompt, self.trio.prefill(prompt, salt), salt)
        assert (decoded.tokens, decoded.reason) == (expected, "length"), length
        self.trio.await_empty()
        return decoded
