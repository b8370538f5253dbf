"""In each set-up, D gives a single engine's tokens or a clean error."""

import pytest

from tests.connector.trio import CACHED, COMPUTED, new_salt

from .setups import REFUSED, SETUPS, TOKENS, Pair

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

IN_CI = {
    ("0.23", "gdn-recompute-caching-2to1"),
    ("0.23", "w8a8-recompute-2to1"),
    ("0.30", "gqa-recompute-2to1"),
    ("0.35", "w8a8-default-caching-1to2"),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (line, setup), id=f"{line}-{setup}", marks=[] if (line, str(setup)) in IN_CI else pytest.mark.slow
        )
        for setup in SETUPS
        for line in setup.lines
    ],
)
def pair(ascend, request):
    line, setup = request.param
    try:
        yield Pair(ascend(line), setup)
    finally:
        ascend(line).kill_children()


def test_prompts_around_a_block_boundary_after_a_prefix_hit(pair):
    assert ("Recompute" in pair.d.scheduler_name()) == (pair.setup.scheduler == "recompute")
    salt, size = new_salt(), 3 * pair.block_size
    first = pair.hand_over(size + 44, salt)
    assert all(pair.d.in_workers("count_pulls"))
    later = [pair.hand_over(length, salt) for length in (size - 1, size, size + 1, size + 45)]
    assert [decoded.counted[COMPUTED] for decoded in (first, *later)] == [1] * 5
    if pair.setup.family != "gdn":  # a state is cached only where a prefill's chunk ends
        assert any(decoded.counted[CACHED] for decoded in later) == pair.setup.caching


@pytest.mark.parametrize("length", [1, 2])
def test_the_shortest_prompts(pair, length):
    pair.hand_over(length, new_salt())


def test_damaged_kv_changes_the_answer(pair):
    prompt, expected = pair.case(3 * pair.block_size + 44)
    for kind in {"gdn": ["Mamba", "Attention"], "window": ["Sliding", "Attention"]}.get(
        pair.setup.family, [""]
    ):
        salt = new_salt()
        params = pair.trio.prefill(prompt, salt)
        pair.p.damage(kind)
        decoded = pair.decode(prompt, params, salt)
        assert len(decoded.tokens) == TOKENS
        assert decoded.tokens != expected, kind
        pair.trio.await_empty()


@pytest.mark.parametrize("fault", ["absent ticket", "released ticket", "failed pull", "prompt_logprobs"])
def test_a_fault_costs_at_most_its_own_request(pair, fault):
    salt, length = new_salt(), 3 * pair.block_size + 44
    pair.hand_over(2 * pair.block_size + 44, salt)  # so that the fault follows a prefix hit
    prompt, expected = pair.case(length)
    sampling = {"prompt_logprobs": 0} if fault == "prompt_logprobs" else {}
    params = None if fault == "absent ticket" else pair.trio.prefill(prompt, salt, **sampling)
    if fault == "released ticket":
        pair.p.release(params)
    elif fault == "failed pull":
        pair.d.in_workers("fail_next_pull", pair.setup.ranks[1] - 1)

    failures = pair.d.metrics()["ascend_kv_failures:device"]
    decoded = pair.decode(prompt, params, salt, **sampling)
    if fault == "failed pull":
        assert (decoded.tokens, decoded.reason) == ([], "error")
    elif pair.prefills:
        assert (decoded.tokens, decoded.counted[REFUSED]) == (expected, 0)
    else:
        assert (decoded.tokens, decoded.reason, decoded.counted[REFUSED]) == ([], "error", 1)
    pair.trio.await_empty()
    pair.hand_over(length, salt)  # which also shows that nothing wrong was cached
    assert pair.d.metrics()["ascend_kv_failures:device"] - failures == (fault == "failed pull")


def test_only_with_auto_do_head_slices_cross_unpacked(pair, request):
    if pair.setup.family != "gqa" or pair.setup.ranks != (2, 1) or pair.setup.label == "hnd":
        pytest.skip("it needs two ranks' heads in one")
    (before,) = pair.d.in_workers("count_uploads")
    pair.hand_over(3 * pair.block_size + 44, new_salt())
    is_direct = pair.setup.label == "auto" and "0.35" in request.node.name
    assert (pair.d.in_workers("count_uploads") == [before]) == is_direct
