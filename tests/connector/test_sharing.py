"""`share_prefixes` on real engines: P borrows the last turn from D, and gives one engine's tokens."""

import signal
from collections import Counter
from functools import partial
from typing import NamedTuple

import msgspec
import pytest

from ascend_kv.connector.params import PromptInfo
from tests.support import free_port

from .environments import CURRENT
from .test_provenance import save_adapter
from .trio import COMPUTED, TO_PREFILL, Trio, new_salt, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

BORROWED, LOST = "ascend_kv_borrowed_tokens", "ascend_kv_borrows_lost"
ANSWER, NEW, BLOCK = 200, 20, 32
NO_PREFIX_CACHE = {"enable_prefix_caching": False}


def sharing(role, **options):
    transfer = {"kv_role": role, "kv_load_failure_policy": "fail"}
    return {"transfer": transfer | {"kv_connector_extra_config": {"share_prefixes": True}}, **options}


def start(nursery, family="llama", p=None, d=None, **common):
    p, d = sharing("kv_producer", **p or {}), sharing("kv_consumer", **d or {})
    return Trio.start(nursery, family, p, d, **common)


class Turn(NamedTuple):
    history: list[int]  # with the answer
    counted: Counter[str]  # how P's metrics rose
    cached: int


def take_turn(trio, prompt, salt, lender=None, answer=12, meanwhile=None):
    """Requires the tokens of one engine that is given the same turns, and that no block stays held."""
    before = trio.p.metrics()
    trio.p.pause(bool(meanwhile))
    name = trio.p.submit(prompt, TO_PREFILL | (lender or {}), salt, max_tokens=1)
    if meanwhile:
        trio.p.await_claims()
        meanwhile()
    prefilled = trio.p.collect(name)
    tokens = trio.decode(prompt, prefilled["params"], salt, max_tokens=answer).tokens
    assert tokens == trio.single.generate(prompt, salt=salt, max_tokens=answer)["tokens"]
    trio.await_empty()
    return Turn(prompt + tokens, trio.p.metrics() - before, prefilled["cached"])


def first_turn(trio):
    salt = new_salt()
    return take_turn(trio, prompt_of(70), salt, answer=ANSWER).history + prompt_of(NEW), salt


def reuse_every_block(trio):
    for seed in range(2):
        trio.d.generate(prompt_of(900, seed), salt=new_salt(), max_tokens=1)


def lost_by_cause(counted):
    return {name.rpartition(":")[2]: count for name, count in counted.items() if name.startswith(LOST)}


def lost(turn):
    return lost_by_cause(turn.counted)


@pytest.fixture(scope="module")
def trio(nurseries):
    trio = start(nurseries(CURRENT), d=NO_PREFIX_CACHE | {"num_gpu_blocks_override": 40})
    yield trio
    trio.kill()


def test_later_turns_compute_only_what_is_new(trio):
    prompt, salt = first_turn(trio)
    for _ in range(2):
        turn = take_turn(trio, prompt, salt, trio.d.lender(), ANSWER)
        assert turn.counted[COMPUTED] <= NEW + BLOCK
        assert (turn.cached, turn.counted[BORROWED] > ANSWER - BLOCK) == (
            len(prompt) - turn.counted[COMPUTED],
            True,
        )
        prompt = turn.history + prompt_of(NEW, 1)


def test_an_edited_history_is_borrowed_up_to_the_edit(trio):
    prompt, salt = first_turn(trio)
    prompt[230] += 1
    assert take_turn(trio, prompt, salt, trio.d.lender()).cached == 224


def test_another_salt_borrows_nothing(trio):
    prompt, _ = first_turn(trio)
    for salt in new_salt(), None:
        turn = take_turn(trio, prompt, salt, trio.d.lender())
        assert (turn.cached, lost(turn)) == (0, {"absent": 1})


def test_less_than_the_threshold_is_computed(trio):
    salt = new_salt()
    history = take_turn(trio, prompt_of(200), salt, answer=60).history
    turn = take_turn(trio, history + prompt_of(150), salt, trio.d.lender())
    assert (turn.cached, turn.counted[BORROWED], lost(turn)) == (192, 0, {})


def test_a_borrow_that_is_overtaken_is_recomputed_and_caches_nothing(trio):
    prompt, salt = first_turn(trio)
    turn = take_turn(trio, prompt, salt, trio.d.lender(), meanwhile=partial(reuse_every_block, trio))
    assert (turn.cached, turn.counted[BORROWED], lost(turn)) == (64, 0, {"lease": 1})
    take_turn(trio, [*prompt, 5], salt)  # from P's own cache


def test_a_store_that_has_yet_to_hear_of_the_reuse_confirms_nothing(trio):
    """A lender's workers hear of a revocation after its blocks may have changed. Here nobody does."""
    prompt, salt = first_turn(trio)
    for engine in trio.p, trio.d:
        engine.ignore_endings(True)
    turn = take_turn(trio, prompt, salt, trio.d.lender(), meanwhile=partial(reuse_every_block, trio))
    for engine in trio.p, trio.d:
        engine.ignore_endings(False)
    assert (turn.cached, lost(turn)) == (64, {"lease": 1})


def test_a_read_that_fails_is_recomputed_under_the_policy_fail(trio):
    prompt, salt = first_turn(trio)
    trio.p.spoil_next_read(0)
    turn = take_turn(trio, prompt, salt, trio.d.lender())
    assert (turn.cached, turn.counted[BORROWED], sum(lost(turn).values())) == (64, 0, 1)


def test_a_reset_cache_lends_nothing(trio):
    prompt, salt = first_turn(trio)
    trio.d.preempt_all()
    assert lost(take_turn(trio, prompt, salt, trio.d.lender())) == {"absent": 1}


@pytest.mark.parametrize("name", ["nobody", "nonsense"])
def test_a_wrong_lender_costs_nothing_but_the_borrow(trio, name):
    lender = f"127.0.0.1:{free_port()}" if name == "nobody" else ["?"]
    assert sum(lost(take_turn(trio, prompt_of(300), new_salt(), {"lender": lender})).values()) == 1


def test_a_frozen_lender_is_given_up(trio):
    (prompt, salt), lender = first_turn(trio), trio.d.lender()
    trio.d.signal(signal.SIGSTOP)
    try:
        assert (
            trio.p.generate(prompt, lender, salt)["tokens"]
            == trio.single.generate(prompt, salt=salt)["tokens"]
        )
    finally:
        trio.d.signal(signal.SIGCONT)


def test_a_prefiller_lends_too(trio):
    prompt, salt = prompt_of(400), new_salt()
    trio.p.generate(prompt, salt=salt, max_tokens=1)
    answer = trio.d.generate(prompt, trio.p.lender(), salt)
    assert (answer["tokens"], answer["cached"]) == (trio.alone(prompt), 384)


def test_kv_of_media_that_the_lender_was_not_sent_is_not_lent(trio):
    """A router may send D the tokens alone. They are then all that D could name that KV by."""
    prompt, salt = prompt_of(400), new_salt()
    of_an_image = msgspec.to_builtins(PromptInfo(len(prompt), media="0" * 32))
    trio.d.generate(prompt, of_an_image, salt, max_tokens=1)
    assert trio.p.generate(prompt, trio.d.lender(), salt)["cached"] == 0


def test_of_several_lenders_the_longest_is_taken(trio):
    (prompt, salt), nobody = first_turn(trio), f"127.0.0.1:{free_port()}"
    names = [trio.p.lender()["lender"], nobody, trio.d.lender()["lender"]]
    turn = take_turn(trio, prompt, salt, {"lender": names})
    assert (turn.cached, lost(turn)) == (256, {})


def test_requests_with_one_prefix_borrow_it_once(trio):
    (prompt, salt), before = first_turn(trio), trio.p.metrics()
    trio.p.pause()
    names = [trio.p.submit([*prompt, last], trio.d.lender(), salt) for last in range(5, 9)]
    trio.p.await_claims()
    answers = [trio.p.collect(name)["tokens"] for name in names]
    assert answers == [trio.alone([*prompt, last]) for last in range(5, 9)]
    assert (trio.p.metrics() - before)[BORROWED] == 192


def test_an_aborted_answer_is_lent_and_an_aborted_borrow_harms_nothing(trio):
    prompt, salt = prompt_of(300), new_salt()
    trio.d.pause()
    name = trio.d.submit(prompt, salt=salt, max_tokens=500)
    trio.d.step_times(30)
    trio.d.abort(name)
    trio.d.pause(False)
    later = prompt + trio.alone(prompt, max_tokens=100)

    trio.p.pause()
    name = trio.p.submit(later, trio.d.lender(), salt)
    trio.p.await_claims()
    trio.p.step_until("WAITING_FOR_REMOTE_KVS")
    trio.p.abort(name)
    assert take_turn(trio, later, salt, trio.d.lender()).cached == 320


def test_weights_that_change_with_no_flush_end_the_lending(trio):
    """D has no prefix cache, so another backend's trainer has no reason to flush it."""
    prompt, salt = first_turn(trio)
    trio.d.reload_weights()
    assert lost(take_turn(trio, prompt, salt, trio.d.lender())) == {"absent": 1}


def test_a_streamed_input_is_not_lent(trio):
    prompt, salt = prompt_of(300), new_salt()
    trio.d.abort_after_streaming(prompt, salt)
    assert lost(take_turn(trio, [*prompt, 5], salt, trio.d.lender())) == {"absent": 1}


def test_a_killed_lender_is_done_without(trio):
    """It comes last, because it kills D."""
    prompt, salt = first_turn(trio)
    trio.p.pause()
    name = trio.p.submit(prompt, trio.d.lender(), salt)
    trio.p.await_claims()
    trio.d.kill()
    assert trio.p.collect(name)["tokens"] == trio.single.generate(prompt, salt=salt)["tokens"]


def in_multi(role):
    ours = {"kv_connector": "AscendKVConnector", **sharing(role)["transfer"]}
    bystander = {
        "kv_connector": "Bystander",
        "kv_connector_module_path": f"{__package__}.inside.connectors",
        "kv_role": role,
    }
    extra = {"connectors": [bystander, ours]}
    return {
        "transfer": {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": extra}
    }


TP2 = {"tensor_parallel_size": 2}
LAYOUTS = {
    "unequal-tp": {"d": TP2},
    "pipeline": {"d": {"pipeline_parallel_size": 2}},
    "window": {"family": "window"},
    "window-uncached": {"family": "window", "d": NO_PREFIX_CACHE},
    "mamba2": {"family": "mamba2", **NO_PREFIX_CACHE},
    "multi-connector": {
        "p": in_multi("kv_producer"),
        "d": in_multi("kv_consumer") | {"pipeline_parallel_size": 2},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts(nurseries, closing, layout):
    trio = start(nurseries(CURRENT), **LAYOUTS[layout])
    closing.callback(trio.kill)
    prompt, salt = first_turn(trio)
    turn = take_turn(trio, prompt, salt, trio.d.lender(), ANSWER)
    assert (turn.counted[COMPUTED] <= NEW + BLOCK, lost(turn)) == (True, {})
    edited = turn.history + prompt_of(NEW)
    edited[-NEW - 2] += 1
    take_turn(trio, edited, salt, trio.d.lender())


@pytest.mark.slow
def test_a_vllm_without_the_hook_refuses_the_setting(nurseries):
    with pytest.raises(Exception, match="share_prefixes needs vLLM"):
        nurseries("0.23.0").engines("llama", sharing("kv_producer"))


@pytest.mark.slow
def test_a_model_whose_kv_is_not_causal_is_refused(nurseries):
    with pytest.raises(Exception, match="its KV depends on where a prompt ends"):
        nurseries(CURRENT).engines("llama", sharing("kv_producer", hf_overrides={"rswa_window": 64}))


@pytest.mark.slow
def test_with_a_retention_interval_a_window_is_borrowed_up_to_an_edit(nurseries, closing):
    trio = start(nurseries(CURRENT), "window", d={"prefix_cache_retention_interval": BLOCK})
    closing.callback(trio.kill)
    prompt, salt = first_turn(trio)
    prompt[260] += 1
    assert take_turn(trio, prompt, salt, trio.d.lender()).cached == 256


@pytest.mark.slow
def test_an_adapter_is_part_of_the_match(nurseries, closing, tmp_path):
    trio = start(nurseries(CURRENT), enable_lora=True, max_lora_rank=8)
    closing.callback(trio.kill)
    for name, seeds in {"same": (1, 1), "differs": (2, 3)}.items():
        for engine, seed in zip(trio, (*seeds, seeds[0]), strict=True):
            engine.load_lora(name, save_adapter(tmp_path / new_salt(), seed))
    for length, (lent_with, asked_with, cached) in enumerate(
        [("same", "same", 288), ("same", "", 0), ("", "same", 0), ("differs", "differs", 0)], 300
    ):
        prompt = prompt_of(length)
        trio.d.generate(prompt, lora=lent_with, max_tokens=1)
        answer = trio.p.generate(prompt, trio.d.lender(), lora=asked_with)
        assert (answer["tokens"], answer["cached"]) == (trio.alone(prompt, lora=asked_with), cached)


@pytest.mark.slow
def test_an_image_is_part_of_the_match(nurseries, closing):
    trio = start(nurseries(CURRENT), "blip", skip_tokenizer_init=False)
    closing.callback(trio.kill)
    for length, (image, uuid, is_lent) in enumerate(
        [(1, None, True), (2, None, False), (2, "a", False)], 300
    ):
        prompt = prompt_of(length)
        trio.d.generate(prompt, image=1, uuid=uuid, max_tokens=1)
        answer = trio.p.generate(prompt, trio.d.lender(), image=image, uuid=uuid)
        assert (answer["tokens"], answer["cached"] > 200) == (trio.alone(prompt, image=image), is_lent)
