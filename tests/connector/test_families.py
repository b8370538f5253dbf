"""Each kind of model and each parallel layout, on real engines."""

from typing import Any, NamedTuple

import pytest

from .environments import CURRENT
from .trio import CACHED, COMPUTED, LOADED, Trio, new_salt, prompt_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TP2 = {"tensor_parallel_size": 2}
NO_PREFIX_CACHE = {"enable_prefix_caching": False}


class Case(NamedTuple):
    family: str
    kinds: tuple[str, ...] = ("FullAttention",)  # of its cache groups
    options: dict[str, Any] | None = None
    version: str = CURRENT
    appended: bool = False  # where one engine's prefill and decode kernels already disagree


HYBRID, WINDOWED = ("FullAttention", "Mamba"), ("FullAttention", "SlidingWindow")
CASES = {
    "llama": Case("llama"),
    "tp-1-to-2": Case("llama", options={"d": TP2}),
    "tp-2-to-1": Case("llama", options={"p": TP2}),
    "two-pipeline-stages": Case("llama", options={"p": {"pipeline_parallel_size": 2}}),
    "chunked-prefill": Case("llama", options={"p": {"max_num_batched_tokens": 48}}),
    "sliding-window": Case("window", WINDOWED),
    "mamba2": Case("mamba2", HYBRID, NO_PREFIX_CACHE),
    "mamba2-tp-2-to-1": Case("mamba2", HYBRID, NO_PREFIX_CACHE | {"p": TP2}),
    "gdn": Case("gdn", HYBRID, {"dtype": "bfloat16"}, appended=True),
    "mla": Case("mla", options={"block_size": 16}, appended=True),
    "llama-0.23": Case("llama", version="0.23.0"),
    "sliding-window-0.23": Case("window", WINDOWED, version="0.23.0"),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def trio(nurseries, case):
    trio = Trio.start(nurseries(case.version), case.family, **case.options or {})
    yield trio
    trio.kill()


def question(trio: Trio, case: Case, length: int) -> tuple[list[int], list[int], list[int]]:
    """P's prompt, D's prompt, and what one engine goes on to say."""
    prompt = prompt_of(length)
    if not case.appended:
        return prompt, prompt, trio.alone(prompt)
    # D loads the whole prompt and starts from the first answer token, as one engine's decode does.
    first, *rest = trio.alone(prompt, max_tokens=13)
    longer = [*prompt, first]
    return longer if "Mamba" in case.kinds else prompt, longer, rest


# At 95 and 127 tokens, a window of 64 has just moved off a block that the last token still needs.
@pytest.mark.parametrize("length", [2, 31, 32, 33, 64, 65, 95, 127, 230, 700])
def test_output_equals_one_engines_and_the_prefill_is_skipped(trio, case, length):
    for_p, for_d, expected = question(trio, case, length)
    salt = new_salt()
    decoded = trio.decode(for_d, trio.prefill(for_p, salt), salt)
    assert decoded.tokens == expected
    assert (decoded.counted[LOADED], decoded.counted[COMPUTED]) == (len(for_d) - 1, 1)
    trio.await_empty()


def test_a_longer_prompt_after_a_prefix_hit(trio, case):
    """One engine is given the same history, because a hit changes how a prefill is rounded."""
    whole, salt = prompt_of(900), new_salt()
    # D caches a state only at the end of a block, and a window only if it holds all of it there.
    block = trio.single.block_size()  # with a state, it depends on the CPU
    first_length = (600 // block * block or 600) if "Mamba" in case.kinds else 600
    for prompt in (whole[:first_length], whole):
        first, *rest = trio.single.generate(prompt, salt=salt)["tokens"]
        for_d = [*prompt, first] if case.appended else prompt
        for_p = for_d if "Mamba" in case.kinds else prompt
        decoded = trio.decode(for_d, trio.prefill(for_p, salt), salt, max_tokens=12 - case.appended)
        assert decoded.tokens == (rest if case.appended else [first, *rest])
        assert decoded.counted[COMPUTED] == 1
    # On CPU, these two have no prefix cache.
    assert bool(decoded.counted[CACHED]) == (case.family not in ("mamba2", "mla"))
    trio.await_empty()


def test_a_prompt_of_one_token_needs_no_load(trio):
    decoded = trio.hand_over([7])
    assert decoded.tokens == trio.alone([7])
    assert not decoded.counted["ascend_kv_loaded_bytes"]


def test_damaged_kv_changes_the_output(trio, case):
    for_p, for_d, expected = question(trio, case, 230)
    for kind in case.kinds:
        salt = new_salt()
        params = trio.prefill(for_p, salt)
        trio.p.damage(kind)
        assert trio.decode(for_d, params, salt).tokens != expected, kind
        trio.await_empty()
