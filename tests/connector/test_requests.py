"""The life of a request between two healthy engines: prefix hits, misses and early ends."""

import json
import signal

import pytest

import ascend_kv
from tests.support import eventually

from .environments import CURRENT
from .trio import BLOCK_BYTES, CACHED, COMPUTED, LOADED, TO_PREFILL, Trio, new_salt, prompt_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROMPT = prompt_of(230)


@pytest.fixture(scope="module", params=[CURRENT, "0.23.0"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def trio(nurseries, version):
    trio = Trio.start(nurseries(version), "llama")
    yield trio
    trio.kill()


def test_a_partial_hit_moves_only_the_rest_and_leaves_cached_blocks_alone(trio):
    salt = new_salt()
    trio.hand_over(PROMPT[:100], salt)
    params = trio.prefill(PROMPT, salt)
    trio.p.damage("FullAttention", first=3)
    decoded = trio.decode(PROMPT, params, salt)
    assert decoded.tokens == trio.alone(PROMPT)
    assert [decoded.counted[source] for source in (CACHED, LOADED, COMPUTED)] == [96, 133, 1]
    assert decoded.counted["ascend_kv_loaded_bytes"] == 5 * BLOCK_BYTES
    assert [decoded.counted[f"ascend_kv_load_seconds:{stage}"] for stage in ("queue", "link", "copy")] == [
        1
    ] * 3
    trio.await_empty()


def test_a_full_hit_moves_nothing_and_releases(trio):
    prompt, salt = PROMPT[:97], new_salt()
    trio.hand_over(prompt, salt)
    decoded = trio.hand_over(prompt, salt)
    assert decoded.tokens == trio.alone(prompt)
    assert [decoded.counted[name] for name in (CACHED, COMPUTED, "ascend_kv_loaded_bytes")] == [96, 1, 0]


def test_concurrent_requests_do_not_mix(trio):
    prompts, salt = [prompt_of(90, seed) for seed in range(12)], new_salt()
    before = trio.d.metrics()
    tickets = [trio.prefill(prompt, salt) for prompt in prompts]
    assert trio.p.metrics()["ascend_kv_leases"] == 12
    names = [trio.d.submit(prompt, params, salt) for prompt, params in zip(prompts, tickets, strict=True)]
    assert [trio.d.collect(name)["tokens"] for name in names] == list(map(trio.alone, prompts))
    assert (trio.d.metrics() - before)[LOADED] == 12 * 89
    trio.await_empty()
    assert trio.p.metrics()["ascend_kv_leases"] == 0


def test_the_ticket_is_small_and_passes_unknown_parameters_through(trio):
    asked = TO_PREFILL | {"routing_hint": [1, 2]}
    short, long = (trio.p.generate(prompt_of(n), asked, max_tokens=1)["params"] for n in (100, 999))
    assert len(json.dumps(long)) - len(json.dumps(short)) in (0, 1)  # the request's number may gain a digit
    assert {"remote_request_id", "remote_engine_id", "remote_host", "remote_port"} <= long.keys()
    assert long["routing_hint"] == [1, 2]
    # As a router in Go leaves it, and with a parameter that vLLM adds.
    relayed = {key: float(value) if type(value) is int else value for key, value in short.items()}
    assert trio.decode(prompt_of(100), relayed | {"mrope_position_delta": 3}, None).counted[LOADED] == 99
    assert trio.decode(prompt_of(999), long, None).counted[LOADED] == 998
    trio.await_empty()


@pytest.mark.parametrize(
    ("cause", "params"),
    [
        ("absent", None),
        ("absent", {"do_remote_prefill": True, "remote_host": None}),
        ("ticket", {"do_remote_prefill": True, "boot": ["junk"]}),
    ],
)
def test_no_usable_ticket_is_a_miss(trio, cause, params):
    decoded = trio.decode(PROMPT, params, new_salt())
    assert decoded.tokens == trio.alone(PROMPT)
    assert (decoded.counted[COMPUTED], decoded.counted[f"ascend_kv_misses:{cause}"]) == (230, 1)


def test_a_skipped_prefill_is_no_miss(trio):
    decoded = trio.decode(PROMPT, {"skip_prefill": True}, new_salt())
    assert (decoded.tokens, decoded.counted[COMPUTED]) == (trio.alone(PROMPT), 230)
    assert not [name for name in decoded.counted if name.startswith("ascend_kv_misses")]


@pytest.mark.parametrize("change", ["first token", "last token", "shorter", "salt", "token count"])
def test_a_ticket_for_another_prompt_is_a_miss(trio, change):
    salt = new_salt()
    params = trio.prefill(PROMPT, salt) | ({"remote_num_tokens": 64} if change == "token count" else {})
    others = {"first token": [1, *PROMPT[1:]], "last token": [*PROMPT[:-1], 1], "shorter": PROMPT[:-1]}
    prompt = others.get(change, PROMPT)
    decoded = trio.decode(prompt, params, new_salt() if change == "salt" else salt)
    assert decoded.tokens == trio.alone(prompt)
    assert (decoded.counted[COMPUTED], decoded.counted["ascend_kv_misses:ticket"]) == (len(prompt), 1)
    trio.await_empty()


def test_a_spent_ticket_is_a_miss(trio, version):
    salt = new_salt()
    params = trio.prefill(PROMPT, salt)
    if version == CURRENT:
        ascend_kv.release(params)
    else:  # its engines are in another network namespace
        trio.decode(PROMPT, params, new_salt())
    trio.await_empty()
    decoded = trio.decode(PROMPT, params, salt)
    assert decoded.tokens == trio.alone(PROMPT)
    assert (decoded.counted[COMPUTED], decoded.counted["ascend_kv_misses:lease"]) == (230, 1)


def test_prompt_log_probabilities_are_computed_locally(trio):
    salt = new_salt()
    decoded = trio.decode(PROMPT, trio.prefill(PROMPT, salt), salt, prompt_logprobs=1)
    assert (decoded.tokens, decoded.counted[COMPUTED]) == (trio.alone(PROMPT), 230)
    trio.await_empty()


def test_an_abort_in_the_queue_releases(trio):
    trio.d.abort(trio.claimed(PROMPT, new_salt()))
    assert eventually(lambda: trio.p.used_blocks() == 0)
    trio.d.pause(False)
    trio.await_empty()


def test_an_abort_during_the_load_holds_the_blocks_until_it_ends(trio):
    name = trio.claimed(PROMPT, new_salt())
    trio.p.signal(signal.SIGSTOP)
    trio.d.step_until("WAITING_FOR_REMOTE_KVS")
    trio.d.abort(name)
    # Meanwhile D serves others.
    assert trio.decode(prompt_of(40), None, new_salt()).tokens == trio.alone(prompt_of(40))
    assert trio.d.used_blocks() == 8
    trio.p.signal(signal.SIGCONT)
    trio.await_empty()


def test_a_preempted_request_is_recomputed_and_does_not_hold_the_producer(trio):
    before = trio.d.metrics()
    name = trio.claimed(PROMPT, new_salt())
    trio.d.step_until("RUNNING")
    trio.d.preempt_all()
    assert eventually(lambda: trio.p.used_blocks() == 0)
    decoded = trio.finish(name, before)
    assert (decoded.tokens, decoded.counted["num_preemptions"]) == (trio.alone(PROMPT), 1)
    trio.await_empty()
