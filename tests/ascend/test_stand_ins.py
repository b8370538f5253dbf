"""The tier itself: before it judges a hand-over, one engine must agree with transformers."""

import pytest

from tests.connector.processes import RemoteError
from tests.connector.trio import prompt_of

from .setups import LINES, MARGIN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.parametrize("line", LINES)]


@pytest.mark.parametrize("family", ["gqa", "window", "mla", "gdn"])
def test_one_engine_gives_the_tokens_of_transformers(nursery, family):
    (engine,) = nursery.engines(family, {})
    (reference,) = nursery.build("models:Transformers", ((nursery.model(family),), {}))
    for length in (1, 130, 700):  # the last is prefilled in two chunks
        prompt, tokens = engine.clear_case(prompt_of(length - 1), 6, MARGIN)
        assert tokens == reference.generate(prompt, 6)


def test_a_missing_operator_raises(nursery):
    with pytest.raises(RemoteError, match=r"the NPU operator \w+\(.*\) has no stand-in"):
        nursery.engines("v3.2", {"load_format": "dummy", "dtype": "bfloat16"})[0].generate(prompt_of(50))
