"""Versions that cannot generate on a CPU: their real scheduler and base classes, around no model."""

import pytest

from tests.support import eventually

from .environments import CURRENT
from .processes import Nursery, RemoteError
from .trio import TO_PREFILL, prompt_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROMPT = prompt_of(100)
LATER_HOOKS = {
    "get_loaded_kv_cache_group_ids",
    "get_transfer_results",
    "kv_cache_access",
    "supports_sleep_mode",
    "supports_transfer_polling",
}


@pytest.fixture(scope="module", params=["0.27.1", "0.35.0"])
def nursery(request, tmp_path_factory):
    nursery = Nursery(request.param, tmp_path_factory.mktemp("contract"), preloaded=["modelless"])
    yield nursery
    nursery.close()


@pytest.fixture
def start(nursery, nurseries):
    def start(*transfers, hybrid=False):
        model = nurseries(CURRENT).model("llama")
        return nursery.build("modelless:Modelless", *(((model, hybrid), each) for each in transfers))

    yield start
    nursery.kill_children()


def pair(start, hybrid: bool, policy: str = "fail"):
    p, d = start(
        {"kv_role": "kv_producer"},
        {"kv_role": "kv_consumer", "kv_load_failure_policy": policy},
        hybrid=hybrid,
    )
    p.submit("shift", prompt_of(40), None)
    p.collect("shift")
    p.submit("request", PROMPT, TO_PREFILL)
    return p, d, p.collect("request")


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_hand_over(start, hybrid):
    p, d, prefilled = pair(start, hybrid)
    d.submit("request", PROMPT, prefilled["params"])
    decoded = d.collect("request")
    assert (prefilled["computed"], decoded["computed"]) == (99 if hybrid else 100, 1)
    if hybrid:  # a window of 32 has left the first four blocks
        prefilled["kv"]["window"][:4] = [0] * 4
    assert decoded["kv"] == prefilled["kv"]
    assert eventually(lambda: p.used_blocks() == d.used_blocks() == 0)
    assert d.metrics()["ascend_kv_loaded_bytes"] == (10 * 1024 + 416 if hybrid else 7 * 1024)
    assert "loads=1" in d.log_lines()[0]


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_failed_load(start, hybrid, policy):
    p, d, prefilled = pair(start, hybrid, policy)
    d.submit("request", PROMPT, prefilled["params"], pause=True)
    d.await_claim("request")
    p.kill()
    decoded = d.collect("request")
    assert (decoded["reason"], decoded["computed"]) == (
        ("length", 100) if policy == "recompute" else ("error", 0)
    )
    assert (d.used_blocks(), d.metrics()["ascend_kv_failures:peer"]) == (0, 1)


def test_every_hook_is_one_of_vllms(start, nursery):
    (engine,) = start({"kv_role": "kv_both"})
    if nursery.version == "0.35.0":
        assert (engine.stray_hooks(), engine.cache_access()) == (set(), "REGISTERS")
    else:
        assert engine.stray_hooks() == LATER_HOOKS


def test_context_parallelism_is_refused_on_plain_vllm(start):
    (engine,) = start({"kv_role": "kv_both"})
    with pytest.raises(RemoteError, match="decode_context_parallel_size is 2, and context parallelism needs"):
        engine.rebuild_with("parallel_config", decode_context_parallel_size=2)


def test_sleep_mode_is_refused(start):
    (engine,) = start({"kv_role": "kv_both"})
    with pytest.raises(RemoteError, match="--enable-sleep-mode is not supported"):
        engine.rebuild_with("model_config", enable_sleep_mode=True)


def test_the_digest_covers_the_adapters_name_and_embeddings(start):
    (engine,) = start({"kv_role": "kv_both"})
    variants = [{}, {"lora": "a"}, {"lora": "b"}, {"embedding": 1}, {"embedding": 2}]
    assert len({engine.binding(**variant) for variant in variants}) == len(variants)


def test_an_older_version_is_refused_by_name_and_still_starts(tmp_path):
    nursery = Nursery("0.11.0", tmp_path)
    try:
        (plugin,) = nursery.build("plugin:Plugin", ((), {}))
        with pytest.raises(RemoteError, match=r"ConfigError: .* needs vLLM 0.23 or later; vLLM 0.11.0 lacks"):
            plugin.load_connector()
    finally:
        nursery.close()
