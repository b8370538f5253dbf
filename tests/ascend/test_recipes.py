"""The tutorials' recipes, with no forward pass. A prompt's bytes must arrive where D would read it."""

import pytest

from tests.connector.trio import CONSUMER, PRODUCER, TO_PREFILL, prompt_of

from .recipes import RECIPES, sizes_in
from .test_bytes import WITHOUT_MODEL

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900), pytest.mark.parametrize("line", ["0.35"])]

ROOMY = {"kv_cache_memory_bytes": 256 << 20, "max_model_len": 4096, "max_num_batched_tokens": 4096}
IN_CI = {("glm5.2", "tp2-dcp2:tp1"), ("qwen4", "tp1:tp2")}


def start(nursery, recipe, pair, roles=(PRODUCER, CONSUMER)):
    sides = []
    for role, own, sizes in zip(roles, (recipe.p, recipe.d), pair.split(":"), strict=True):
        options = WITHOUT_MODEL | ROOMY | recipe.both | own | role | sizes_in(sizes)
        if recipe.draft:
            options["speculative_config"] = options["speculative_config"] | {
                "model": nursery.model(recipe.draft)
            }
        sides.append(options)
    return nursery.engines(recipe.family, *sides)


def verdicts(engine, tables, tokens, name_of_prompt):
    """Whether each cache is right on each rank."""
    by_rank = engine.in_workers("compare_stamps", tables, tokens, name_of_prompt)
    return {
        (rank, name): is_right for rank, caches in enumerate(by_rank) for name, is_right in caches.items()
    }


@pytest.mark.parametrize(
    ("name", "pair"),
    [
        pytest.param(name, pair, marks=[pytest.mark.slow] * ((name, pair) not in IN_CI))
        for name, recipe in RECIPES.items()
        for pair in recipe.pairs
    ],
)
def test_every_token_arrives_in_its_slot(nursery, name, pair):
    p, d = start(nursery, RECIPES[name], pair)
    p.generate(prompt_of(200), max_tokens=1)  # so that the two sides' block ids differ
    ends = {min(engine.block_size(), 3072) for engine in (p, d)}
    for tokens in sorted({3, 1300, *(end + step for end in ends for step in (-1, 0, 1))}):
        prompt = prompt_of(tokens + 1)  # D computes the last
        params = p.generate(prompt, TO_PREFILL, max_tokens=1)["params"]
        p.in_workers("stamp", p.held_tables(), tokens, tokens)

        d.pause()
        request = d.submit(prompt, params, max_tokens=1)
        d.step_until("WAITING_FOR_REMOTE_KVS")
        tables, layers = d.held_tables(), set(d.held_blocks())
        assert d.collect(request)["reason"] == "length"

        found = verdicts(d, tables, tokens, tokens)
        assert [cache for cache, is_right in found.items() if not is_right] == [], tokens
        assert {cache.rpartition("[")[0] for _, cache in found} == layers
    assert not any(verdicts(d, tables, tokens, "another").values())
