"""`share_prefixes` in the real vllm-ascend: P borrows the last turn from D, and gives one engine's tokens."""

from functools import cache
from typing import Any, NamedTuple

import pytest

from ascend_kv.connector.prefixes import STEP
from tests.connector.test_sharing import BORROWED, lost_by_cause
from tests.connector.trio import COMPUTED, TO_PREFILL, Trio, new_salt, prompt_of

from .setups import MARGIN, TOKENS, Pair, Setup

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(900)]

NEW = 20
GAP = 3  # from the end of a prompt to the end of its block, which D fills
SHARING = {"share_prefixes": True, "min_borrow_tokens": 16}
P, D = (
    {"transfer": {"kv_role": role, "kv_connector_extra_config": SHARING}}
    for role in ("kv_producer", "kv_consumer")
)
UNCACHED_D = D | {"enable_prefix_caching": False}

SETUPS = [
    Setup("gdn", p=P, d=D),
    Setup("gdn", "recompute", label="uncached-d", p=P, d=UNCACHED_D),
    Setup("gdn", caching=False, ranks=(1, 2), p=P, d=D),
    Setup("gqa", ranks=(2, 1), p=P, d=D),
    Setup("mla", "recompute", label="uncached-d", p=P, d=UNCACHED_D),
    Setup("mtp", "recompute", p=P, d=D),
    Setup("mla", label="nz", p=P, d=D | {"additional_config": {"enable_kv_nz": True}}),
    Setup("window", p=P, d=D),
]
CASES = [*(("0.35", setup) for setup in SETUPS), ("0.30", SETUPS[1]), ("0.30", SETUPS[3])]


class Turn(NamedTuple):
    history: list[int]  # with the answer
    is_right: bool
    computed: int  # by P
    borrowed: int
    lost: dict[str, int]  # borrows, by cause


@pytest.fixture(scope="module", params=CASES, ids="{0[0]}-{0[1]}".format)
def pair(ascend, request):
    line, setup = request.param
    try:
        yield Pair(ascend(line), setup)
    finally:
        ascend(line).kill_children()


@cache
def clear_case(pair: Pair, *stem: int) -> tuple[list[int], list[int]]:
    return pair.single.clear_case(list(stem), TOKENS, MARGIN)


def answer_length(pair: Pair) -> int:
    """Short, since the emulator is slow. But a state, a window and a draft layer lend more a digest later."""
    return GAP + 3 + STEP * (pair.setup.family not in ("gqa", "mla"))


def take_turn(pair: Pair, stem: list[int], salt: str, answer: int = TOKENS, meanwhile: Any = None) -> Turn:
    """Only the answer's first tokens are compared, because a long one has near ties."""
    prompt, expected = clear_case(pair, *stem)
    before = pair.p.metrics()
    pair.p.pause(bool(meanwhile))
    name = pair.p.submit(prompt, TO_PREFILL | pair.d.lender(), salt, max_tokens=1)
    if meanwhile:
        pair.p.await_claims()
        meanwhile()
    tokens = pair.trio.decode(prompt, pair.p.collect(name)["params"], salt, max_tokens=answer).tokens
    assert len(tokens) == answer
    pair.trio.await_empty()
    counted = pair.p.metrics() - before
    lost = lost_by_cause(counted)
    return Turn(prompt + tokens, tokens[:TOKENS] == expected, counted[COMPUTED], counted[BORROWED], lost)


def first_turn(pair: Pair) -> tuple[list[int], str]:
    """The next prompt but for its last token, and its salt. The answer fills a block that P has not."""
    salt, prompt = new_salt(), prompt_of(2 * pair.block_size - GAP)
    tokens = pair.trio.decode(
        prompt, pair.trio.prefill(prompt, salt), salt, max_tokens=answer_length(pair)
    ).tokens
    return prompt + tokens + prompt_of(NEW - 1), salt


def test_later_turns_compute_only_what_is_new(pair):
    stem, salt = first_turn(pair)
    history, size, answer = stem[: 1 - NEW], pair.block_size, answer_length(pair)
    # The second turn ends just short of a block, and the third runs on into a later one.
    for new in -(len(history) + GAP) % size, size + NEW:
        stem = history + prompt_of(new - 1)
        turn = take_turn(pair, stem, salt, answer)
        assert (turn.is_right, turn.lost, turn.borrowed >= size) == (True, {}, True)
        assert turn.computed <= new + answer - GAP
        history = turn.history
    prompt, expected = clear_case(pair, *stem)
    again = pair.p.generate(prompt, salt=salt, max_tokens=TOKENS)
    assert (again["tokens"], again["cached"] >= 3 * size) == (expected, pair.setup.caching)


def test_an_answer_that_ends_at_a_stop_token(pair):
    """The next step is in flight by then, and moves a state on by that token."""
    stem, _ = first_turn(pair)
    history, salt = stem[: 1 - NEW], new_salt()
    prompt = history[: -answer_length(pair)]
    params = pair.trio.prefill(prompt, salt)
    decoded = pair.trio.decode(prompt, params, salt, max_tokens=99, stop_token_ids=history[-1:])
    assert (prompt + decoded.tokens, decoded.reason) == (history, "stop")
    turn = take_turn(pair, stem, salt)
    assert (turn.is_right, turn.borrowed > 0) == (True, True)
    if pair.setup.family == "gdn":
        assert turn.computed == NEW - 1  # D runs the last


def test_damaged_lent_kv_changes_the_answer(pair):
    def is_wrong(stem: list[int], salt: str) -> bool:
        prompt, expected = clear_case(pair, *stem)
        answer = pair.p.generate(prompt, pair.d.lender(), salt, max_tokens=TOKENS)
        assert answer["cached"] >= 2 * pair.block_size
        return answer["tokens"] != expected

    kinds = {"gdn": ["Mamba", "Attention"], "window": ["Sliding", "Attention"]}
    for kind in kinds.get(pair.setup.family, [""]):
        stem, salt = first_turn(pair)
        pair.p.reset_prefix_cache()  # so that it borrows every block
        pair.d.damage_lent(kind)
        # The hybrid's one attention layer does not sway every answer.
        assert any(is_wrong(stem[: len(stem) - cut], salt) for cut in range(NEW // 2)), kind


def test_an_edited_history_is_borrowed_at_most_up_to_the_edit(pair):
    """Both edits are in the answer: one just after the end of a block, and one just before."""
    stem, salt = first_turn(pair)
    for edit in 2 * pair.block_size + 1, 2 * pair.block_size - 1:
        stem[edit] += 1
        turn = take_turn(pair, stem, salt)
        assert turn.is_right
        assert turn.computed >= len(stem) - edit
        # A draft layer needs more tokens to match, and by default vLLM caches no window of an answer.
        if pair.setup.family not in ("mtp", "window") and pair.setup.options()[1]["enable_prefix_caching"]:
            assert turn.borrowed == pair.block_size * (edit > 2 * pair.block_size)


def test_another_salt_borrows_nothing(pair):
    stem, _ = first_turn(pair)
    turn = take_turn(pair, stem, new_salt())
    assert (turn.is_right, turn.borrowed, turn.lost) == (True, 0, {"absent": 1})


def test_a_borrow_that_is_overtaken_is_recomputed_and_caches_nothing(pair):
    stem, salt = first_turn(pair)
    turn = take_turn(pair, stem, salt, meanwhile=pair.d.reuse_free_blocks)
    assert (turn.is_right, turn.borrowed, turn.lost) == (True, 0, {"lease": 1})
    prompt, expected = clear_case(pair, *stem)
    assert pair.p.generate(prompt, salt=salt, max_tokens=TOKENS)["tokens"] == expected


def test_a_killed_lender_is_done_without(pair):
    """It comes last, because it kills D."""
    stem, salt = first_turn(pair)
    prompt, expected = clear_case(pair, *stem)
    pair.p.pause()
    name = pair.p.submit(prompt, pair.d.lender(), salt, max_tokens=TOKENS)
    pair.p.await_claims()
    pair.d.kill()
    assert pair.p.collect(name)["tokens"] == expected
    assert pair.p.used_blocks() == 0


def drafting(accepted: float) -> dict[str, Any]:
    """A random draft layer is never right, so its drafts are accepted by lot."""
    lot = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": accepted}
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2, **lot}}


@pytest.mark.parametrize("line", ["0.35"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_state_that_drafts_have_passed_through(nursery, is_async):
    common = drafting(2) | {"async_scheduling": is_async, "enable_prefix_caching": True}
    p, d, single = trio = Trio(*nursery.engines("gdn-mtp", P | common, D | common, {}))
    size = d.block_size()
    for gap in 1, 2, 3:
        salt, prompt = new_salt(), prompt_of(size - gap)
        decoded = trio.decode(prompt, trio.prefill(prompt, salt), salt, max_tokens=gap + STEP + 2)
        assert (
            0
            < decoded.counted["spec_decode_num_accepted_tokens"]
            < decoded.counted["spec_decode_num_draft_tokens"]
        )
        later, expected = single.clear_case(prompt + decoded.tokens, 1, MARGIN)
        answer = p.generate(later, d.lender(), salt, max_tokens=1, logprobs=0)
        ((logprob, _),) = single.score(later, expected)
        assert (answer["cached"], answer["tokens"]) == (size, expected)
        assert answer["logprob"] == pytest.approx(logprob, abs=MARGIN / 2)


@pytest.mark.parametrize("line", ["0.35"])
def test_a_request_that_was_handed_back_borrows_what_is_left_of_it(nursery):
    tiny = {"num_gpu_blocks_override": 5, "max_model_len": 512, "enable_prefix_caching": False}
    pair, salt = Pair(nursery, Setup("gqa", "recompute", p=P, d=D | tiny)), new_salt()
    prompts = [prompt_of(2 * pair.block_size - GAP, seed) for seed in range(2)]
    pair.d.pause()
    names = [pair.d.submit(each, pair.trio.prefill(each, salt), salt, max_tokens=12) for each in prompts]
    pair.d.await_claims()
    histories = [each + pair.d.collect(name)["tokens"] for each, name in zip(prompts, names, strict=True)]
    assert "back to P" in nursery.log.read_text()
    pair.trio.await_empty()
    pair.p.reset_prefix_cache()
    turn = take_turn(pair, min(histories, key=len), salt)
    assert (turn.is_right, turn.borrowed) == (True, pair.block_size)
