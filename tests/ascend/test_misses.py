"""`on_miss`: what it guards against, what overrides it, and what is refused at start-up."""

import pytest

from tests.connector.processes import RemoteError
from tests.connector.trio import CONSUMER, new_salt, prompt_of
from tests.support import eventually

from .setups import LINES, REFUSED, TOKENS, Pair, Setup

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NZ = {"additional_config": {"enable_kv_nz": True}}
W8A8 = {"dtype": "bfloat16", "quantization": "ascend"}
OURS = {"kv_connector": "AscendKVConnector", "kv_role": "kv_consumer"}
BYSTANDER = OURS | {
    "kv_connector": "Bystander",
    "kv_connector_module_path": "tests.connector.inside.connectors",
}


def consumer(on_miss=None, **fields):
    return {
        "transfer": {"kv_role": "kv_consumer", "kv_connector_extra_config": {"on_miss": on_miss}, **fields}
    }


def multi(*connectors, **fields):
    listed = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": list(connectors)}}
    return {"transfer": {"kv_role": "kv_consumer", **listed, **fields}}


@pytest.mark.parametrize(
    ("line", "setup"),
    [
        *((line, Setup("mla", label="nz", d=NZ | consumer("compute"))) for line in LINES),
        ("0.23", Setup("mtp", "recompute", d=consumer("compute"))),
    ],
    ids=str,
)
def test_a_decoder_that_is_made_to_prefill_gives_wrong_tokens(nursery, setup):
    pair = Pair(nursery, setup)
    prompt, expected = pair.case(300)
    decoded = pair.decode(prompt, None, new_salt())
    assert len(decoded.tokens) == TOKENS
    assert decoded.tokens != expected
    assert "on_miss is compute, although" in nursery.log.read_text()


@pytest.mark.parametrize("line", LINES)
def test_a_w8a8_decoder_that_is_made_to_prefill_dies(nursery):
    (d,) = nursery.engines("w8a8", W8A8 | consumer("compute"))
    with pytest.raises(RemoteError, match="NoneType"):  # the weight that it has freed
        d.generate(prompt_of(300))


@pytest.mark.parametrize("family", ["gqa", "gdn"])
@pytest.mark.parametrize("line", LINES)
def test_on_miss_fail_refuses_all_but_a_last_token(nursery, family):
    pair = Pair(nursery, Setup(family, d=consumer("Fail")))
    salt, (prompt, _), (other, _) = new_salt(), pair.case(300), pair.case(200)
    assert "fails here (see on_miss), because on_miss is fail" in nursery.log.read_text()
    foreign = pair.trio.prefill(other, salt)
    for params in (None, foreign, foreign | {"id": "junk"}):
        decoded = pair.decode(prompt, params, salt)
        assert (decoded.tokens, decoded.reason, decoded.counted[REFUSED]) == ([], "error", 1)
    pair.trio.await_empty()

    # Beside a request that goes on, and one whose client leaves before it hears
    pair.d.pause()
    good = pair.d.submit(prompt, pair.trio.prefill(prompt, salt), salt, max_tokens=TOKENS)
    bad, left = (pair.d.submit(other, None, new_salt(), prompt_logprobs=0) for _ in range(2))
    pair.d.abort(left)
    assert (pair.d.collect(bad)["reason"], pair.d.collect(good)["tokens"]) == ("error", pair.case(300)[1])
    pair.trio.await_empty()


@pytest.mark.parametrize("line", LINES)
def test_a_preempted_request_is_not_computed_again(nursery):
    pair, salt = Pair(nursery, Setup("w8a8", d={"async_scheduling": False})), new_salt()
    prompt, _ = pair.case(300)
    pair.d.pause()
    name = pair.d.submit(prompt, pair.trio.prefill(prompt, salt), salt, max_tokens=50)
    pair.d.step_until("RUNNING")
    pair.d.preempt_all()
    assert pair.d.collect(name)["reason"] == "error"
    assert "fails: it was preempted" in nursery.log.read_text()
    pair.hand_over(300, salt)


@pytest.mark.parametrize("line", LINES)
def test_first_in_a_multi_connector(nursery):
    pair, salt = Pair(nursery, Setup("w8a8", d=multi(OURS, BYSTANDER))), new_salt()
    assert pair.decode(pair.case(300)[0], None, salt).reason == "error"
    pair.hand_over(300, salt)


@pytest.mark.parametrize("line", LINES)
def test_a_decoder_that_can_prefill_follows_the_policy(nursery):
    pair, salt = Pair(nursery, Setup("window", d=consumer(kv_load_failure_policy="recompute"))), new_salt()
    pair.d.in_workers("fail_next_pull", 0)
    pair.hand_over(300, salt)
    assert eventually(lambda: pair.d.metrics()["ascend_kv_failures:device"] == 1)


REFUSALS = {
    "policy": (
        "w8a8",
        W8A8 | consumer(kv_load_failure_policy="recompute"),
        "quantised MLA.*policy is recompute",
    ),
    "outer policy": ("w8a8", W8A8 | multi(OURS, kv_load_failure_policy="recompute"), "policy is recompute"),
    "c8": ("c8", {"quantization": "ascend"} | CONSUMER, "int8 KV cache"),
    "nz": ("mla", NZ | {"transfer": {"kv_role": "kv_both"}}, "enable_kv_nz cannot prefill"),
    "experts": (
        "gdn",
        {"enable_return_routed_experts": True} | consumer("compute"),
        "--enable-return-routed-experts",
    ),
    "typo": ("gqa", consumer("recompute"), "bad value 'recompute' for on_miss"),
}


@pytest.mark.parametrize("case", REFUSALS)
@pytest.mark.parametrize("line", LINES)
def test_what_cannot_work_is_refused_at_start_up(nursery, case):
    family, options, message = REFUSALS[case]
    with pytest.raises(RemoteError, match=f"Error.*\\n?.*{message}"):
        nursery.engines(family, options)
