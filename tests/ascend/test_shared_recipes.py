"""`share_prefixes` in the tutorials' recipes, with no forward pass. P must get D's bytes for the answer."""

import math
import re

import pytest

from tests.connector.test_sharing import BORROWED, lost_by_cause
from tests.connector.trio import TO_PREFILL, new_salt, prompt_of

from .recipes import RECIPES
from .test_recipes import start, verdicts
from .test_sharing import GAP, D, P

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.parametrize("line", ["0.35"])]

ANSWER, NEW = 22, 20
ROOMY = {"max_model_len": 4608, "max_num_batched_tokens": 4608}  # for blocks of 2,176 tokens
CACHING = {"enable_prefix_caching": True}
RETAINING = CACHING | {"prefix_cache_retention_interval": 128}
# What the warnings ask for, of recipes that have drafts beside state or rings
FLAGS = {
    **dict.fromkeys(["qwen3.8", "qwen4", "qwen4-int8"], CACHING),
    **dict.fromkeys(["deepseek-v4.1", "step5", "step5-one-head"], RETAINING),
}


@pytest.mark.parametrize(
    ("flags", "warnings"), [({}, ["nothing"]), (CACHING, ["no answer"]), (RETAINING, [])]
)
def test_a_decoder_says_what_it_cannot_lend(nursery, flags, warnings):
    before = len(nursery.log.read_text())
    start(nursery, RECIPES["deepseek-v4.1"], "tp1:tp1", (P, D | flags))
    assert re.findall("this engine can lend (.*?):", nursery.log.read_text()[before:]) == warnings


@pytest.mark.parametrize(
    ("name", "pair"),
    [(name, pair) for name, recipe in RECIPES.items() for pair in (recipe.pairs[0], recipe.pairs[-1])],
)
def test_the_answer_arrives_in_its_slots(nursery, name, pair):
    options = FLAGS.get(name, {}) | (ROOMY if name == "qwen3.5" else {})
    p, d = start(nursery, RECIPES[name], pair, (P | options, D | options))
    p.generate(prompt_of(200), max_tokens=1)  # so that the two sides' block ids differ
    sizes = p.block_size(), d.block_size()
    # It ends just short of a block of D's, and after one of P's, which P keeps.
    end = math.ceil((sizes[0] + ANSWER) / sizes[1]) * sizes[1]
    salt, prompt = new_salt(), prompt_of(end - GAP)
    params = p.generate_stamps(prompt, TO_PREFILL, salt, max_tokens=1)["params"]
    later = prompt + d.generate_stamps(prompt, params, salt, max_tokens=ANSWER)["tokens"] + prompt_of(NEW)

    p.pause()
    request = p.submit(later, TO_PREFILL | d.lender(), salt, max_tokens=1)
    p.await_claims()
    p.step_until("WAITING_FOR_REMOTE_KVS")
    tables, layers, tokens = p.held_tables(), set(p.held_blocks()), p.computed_tokens()
    layers -= p.rebuilt_layers(at_block_end=tokens == end)
    assert p.collect(request)["cached"] == tokens >= end
    counted = p.metrics()
    assert (counted[BORROWED] > 0, lost_by_cause(+counted)) == (True, {})

    found = verdicts(p, tables, tokens, salt)
    needed = {cache: is_right for cache, is_right in found.items() if cache[1].rpartition("[")[0] in layers}
    assert [cache for cache, is_right in needed.items() if not is_right] == []
    assert {cache.rpartition("[")[0] for _, cache in needed} == layers
    assert not any(verdicts(p, tables, tokens, "another").values())
