"""AscendPipeConnector between the V0 engines of vllm-ascend 0.9.1, on the emulated pool."""

import pytest

from tests.connector.trio import prompt_of

from .releases import PIPE_LINE
from .setups import MARGIN, TOKENS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.parametrize("line", [PIPE_LINE])]


def side(role):
    devices = {"prefill_device_ips": ["198.51.100.10"], "decode_device_ips": ["198.51.100.20"]}
    fields = {"kv_buffer_device": "npu", "kv_buffer_size": 1e8, "kv_port": 7201}
    return {"transfer": {"kv_role": role, "kv_connector_extra_config": devices, **fields}}


@pytest.mark.parametrize("family", ["qwen2", "gqa"])
def test_one_engine_gives_the_tokens_of_transformers(nursery, family):
    (engine,) = nursery.engines(family, {})
    (reference,) = nursery.build("models:Transformers", ((nursery.model(family),), {}))
    prompt, tokens = engine.clear_case(prompt_of(200), 6, MARGIN)
    assert tokens == reference.generate(prompt, 6)


@pytest.mark.parametrize("family", ["qwen2", "gqa"])
def test_a_pair_gives_one_engines_tokens(nursery, family):
    p, d, single = nursery.engines(family, side("kv_producer"), side("kv_consumer"), {})
    cases = {str(n): single.clear_case(prompt_of(n - 1), TOKENS, MARGIN) for n in (1, 127, 128, 129, 300)}
    p.generate_batch({name: prompt for name, (prompt, _) in cases.items()}, max_tokens=1)
    for names in (["300"], ["129", "1", "128", "127"]):  # neither in P's batches nor in its order
        decoded = d.generate_batch({name: cases[name][0] for name in names}, max_tokens=TOKENS)
        assert [decoded[name]["tokens"] for name in names] == [cases[name][1] for name in names]


def test_the_decoder_uses_what_was_sent(nursery):
    """The control: a producer with other weights changes the answer."""
    other_weights = side("kv_producer") | {"load_format": "dummy"}
    p, d, single = nursery.engines("qwen2", other_weights, side("kv_consumer"), {})
    prompt, expected = single.clear_case(prompt_of(200), TOKENS, MARGIN)
    p.generate(prompt, max_tokens=1)
    assert d.generate(prompt, max_tokens=TOKENS)["tokens"] != expected
