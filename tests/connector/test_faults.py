"""Loads that fail after their claim, and configurations beyond the smallest."""

import pytest

from tests.support import eventually

from .environments import CURRENT
from .processes import RemoteError
from .trio import BLOCK_BYTES, CACHED, COMPUTED, LOADED, PRODUCER, Trio, new_salt, prompt_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROMPT = prompt_of(230)


@pytest.fixture
def nursery(nurseries, request):
    nursery = nurseries(getattr(request, "param", CURRENT))
    yield nursery
    nursery.kill_children()


def role(name: str, **fields):
    return {"transfer": {"kv_role": name, **fields}}


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("family", ["llama", "window"])
@pytest.mark.parametrize("nursery", [CURRENT, "0.23.0"], indirect=True)
def test_killing_the_producer_after_the_claim(nursery, family, policy):
    trio = Trio.start(nursery, family, d=role("kv_consumer", kv_load_failure_policy=policy))
    expected, salt = trio.alone(PROMPT), new_salt()
    trio.hand_over(PROMPT[:70], salt)  # so that the failed load follows a prefix hit
    stale = trio.prefill(prompt_of(50), salt)
    before = trio.d.metrics()
    name = trio.claimed(PROMPT, salt)
    trio.p.kill()

    decoded = trio.finish(name, before)
    if policy == "recompute":
        assert (decoded.tokens, decoded.reason) == (expected, "length")
    else:
        assert (decoded.tokens, decoded.reason) == ([], "error")
    assert decoded.counted["ascend_kv_failures:peer"] == 1
    assert trio.decode(PROMPT, None, salt).tokens == expected  # nothing bad was cached

    trio = trio._replace(p=nursery.engines(family, PRODUCER)[0])
    missed = trio.decode(prompt_of(50), stale, salt)
    assert (missed.tokens, missed.counted["ascend_kv_misses:peer"]) == (trio.alone(prompt_of(50)), 1)
    again = trio.hand_over(PROMPT)
    assert (again.tokens, again.counted[LOADED]) == (expected, 229)


@pytest.mark.parametrize("nursery", [CURRENT, "0.23.0"], indirect=True)
def test_one_failed_rank_fails_the_whole_load(nursery):
    decoder = role("kv_consumer", kv_load_failure_policy="recompute") | {"tensor_parallel_size": 2}
    trio, salt = Trio.start(nursery, "window", d=decoder), new_salt()
    trio.d.spoil_next_read(rank=1)
    decoded = trio.hand_over(PROMPT, salt)
    assert (decoded.tokens, decoded.counted["ascend_kv_failures:peer"]) == (trio.alone(PROMPT), 1)
    again = trio.decode(PROMPT, None, salt)
    assert (again.tokens, again.counted[CACHED]) == (decoded.tokens, 224)
    healthy = trio.hand_over(PROMPT)
    assert (healthy.tokens, healthy.counted[COMPUTED]) == (decoded.tokens, 1)


def test_another_dtype_fails_the_request_and_names_the_field(nursery):
    trio = Trio.start(nursery, "llama", p={"dtype": "bfloat16"})
    decoded = trio.hand_over(PROMPT)
    assert (decoded.reason, decoded.counted["ascend_kv_failures:layout"]) == ("error", 1)
    assert "the dtype differs: 'bfloat16' on the peer and 'float32' here" in nursery.log.read_text()


def test_an_idle_producer_frees_an_unclaimed_lease(nursery):
    (producer,) = nursery.engines(
        "llama", role("kv_producer", kv_connector_extra_config={"first_lease_s": "1"})
    )
    Trio(producer, producer, producer).prefill(PROMPT, new_salt())
    assert eventually(lambda: producer.used_blocks() == 0)
    assert producer.metrics()["ascend_kv_expired_leases"] == 1


def test_both_roles_with_a_secret_and_a_port_range(nursery):
    extra = {"secret": "shared", "port_range": "21000-21099"}
    both = role("kv_both", kv_connector_module_path="ascend_kv.connector", kv_connector_extra_config=extra)
    trio = Trio.start(nursery, "llama", p=both, d=both)
    for way in (trio, Trio(trio.d, trio.p, trio.single)):
        salt = new_salt()
        params = way.prefill(PROMPT, salt)
        assert 21000 <= params["remote_port"] <= 21099
        decoded = way.decode(PROMPT, params, salt)
        assert (decoded.tokens, decoded.counted[LOADED]) == (trio.alone(PROMPT), 229)
    trio.await_empty()


@pytest.mark.parametrize("nursery", [CURRENT, "0.23.0"], indirect=True)
def test_inside_multi_connector(nursery):
    def multi(name: str):
        bystander = {
            "kv_connector": "Bystander",
            "kv_connector_module_path": f"{__package__}.inside.connectors",
        }
        children = [child | {"kv_role": name} for child in (bystander, {"kv_connector": "AscendKVConnector"})]
        extra = {"connectors": children}
        return role(
            name,
            kv_connector="MultiConnector",
            kv_connector_extra_config=extra,
            kv_load_failure_policy="recompute",
        )

    trio = Trio.start(nursery, "window", p=multi("kv_producer"), d=multi("kv_consumer"))
    decoded = trio.hand_over(PROMPT)
    assert (decoded.tokens, decoded.counted[COMPUTED]) == (trio.alone(PROMPT), 1)
    assert decoded.counted["ascend_kv_load_seconds:copy"] == 1

    before = trio.d.metrics()
    name = trio.claimed(PROMPT, new_salt())
    trio.p.kill()
    failed = trio.finish(name, before)
    assert (failed.tokens, failed.counted["ascend_kv_failures:peer"]) == (decoded.tokens, 1)


@pytest.mark.parametrize("nursery", [CURRENT, "0.23.0"], indirect=True)
def test_a_decoder_that_must_not_prefill_overrules_an_earlier_connectors_hit(nursery):
    boaster = {"kv_connector": "Boaster", "kv_connector_module_path": f"{__package__}.inside.connectors"}
    ours = {"kv_connector": "AscendKVConnector", "kv_connector_extra_config": {"on_miss": "fail"}}
    extra = {"connectors": [child | {"kv_role": "kv_consumer"} for child in (boaster, ours)]}
    multi = role("kv_consumer", kv_connector="MultiConnector", kv_connector_extra_config=extra)
    trio = Trio.start(nursery, "llama", d=multi)
    decoded = trio.hand_over(PROMPT)
    assert (decoded.tokens, decoded.counted[COMPUTED]) == (trio.alone(PROMPT), 1)
    assert trio.decode(PROMPT, None, new_salt())[:2] == ([], "error")


def test_a_draft_models_layers_travel_too(nursery):
    draft = {"method": "draft_model", "model": nursery.model("llama"), "num_speculative_tokens": 2}
    trio = Trio.start(nursery, "llama", speculative_config=draft)
    for length in (63, 64, 65):  # where the lookahead takes a block on one side only
        decoded = trio.hand_over(prompt_of(length))
        assert decoded.tokens == trio.alone(prompt_of(length))
        assert decoded.counted["ascend_kv_loaded_bytes"] == 2 * 2 * BLOCK_BYTES


@pytest.mark.parametrize("nursery", [CURRENT, "0.23.0"], indirect=True)
def test_on_miss_fail_ends_the_request_and_no_other(nursery):
    trio = Trio.start(nursery, "window", d=role("kv_consumer", kv_connector_extra_config={"on_miss": "fail"}))
    missed = trio.decode(PROMPT, None, new_salt())
    assert (missed.tokens, missed.reason, missed.counted["ascend_kv_refused_prefills"]) == ([], "error", 1)
    assert trio.hand_over(PROMPT).tokens == trio.alone(PROMPT)


@pytest.mark.parametrize("name", ["kv_consumer", "kv_both"])
def test_a_decoder_that_cannot_prefill_refuses_to_skip_one(nursery, name):
    (d,) = nursery.engines("llama", role(name, kv_connector_extra_config={"on_miss": "fail"}))
    answer = d.generate(PROMPT, {"skip_prefill": True})
    assert (answer["tokens"], answer["reason"]) == ([], "error")
    assert (d.metrics()["ascend_kv_refused_prefills"], d.metrics()["ascend_kv_misses:absent"]) == (1, 0)


def test_a_bad_setting_stops_the_start(nursery):
    with pytest.raises(RemoteError, match="bad value 'rdma' for transport"):
        nursery.engines("llama", role("kv_producer", kv_connector_extra_config={"transport": "rdma"}))
