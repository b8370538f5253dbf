"""Beside vllm-ascend's KV pool in a MultiConnector, in either order. Its storage is a stand-in."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.connector.processes import RemoteError
from tests.connector.trio import COMPUTED, LOADED, TO_PREFILL, new_salt

from .setups import REFUSED, Pair, Setup

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LINE = "0.35"
PULLED = "ascend_kv_loaded_bytes"


class Pooling(NamedTuple):
    family: str
    first: str  # in the list, on P and on D
    mode: str
    on_miss: str
    d_looks_up: bool = True
    scheduler: str = "default"
    datadist_mode: str | None = None
    share_prefixes: bool = False

    def __str__(self):
        return f"{self.family}-{self.first}_first-{self.mode}-{self.on_miss}"

    def options(self, role, folder, **pool):
        """The pool's keys are those of vllm-ascend's tutorials."""
        pool |= {"backend": "memcache", "lookup_rpc_port": role, "use_layerwise": self.mode == "layerwise"}
        ours = {"on_miss": self.on_miss, "datadist_mode": self.datadist_mode}
        ours |= {"share_prefixes": self.share_prefixes}
        connectors = [
            {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
            for name, extra in [("AscendKVConnector", ours), ("AscendStoreConnector", pool)]
        ]
        extra = {"connectors": connectors if self.first == "ours" else connectors[::-1]}
        multi = {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": extra}
        (config := folder / "mmc.conf").touch()
        variables = {"MMC_LOCAL_CONFIG_PATH": str(config), "VLLM_RPC_BASE_PATH": str(folder)}
        return {"transfer": multi, "env": variables}


POOLINGS = [
    Pooling("gqa", "ours", "whole", "fail", d_looks_up=False, datadist_mode="auto"),  # which asks for HND
    Pooling("gqa", "pool", "whole", "compute"),
    Pooling("mla", "pool", "layerwise", "fail"),
    Pooling("gdn", "ours", "layerwise", "compute"),
    Pooling("gdn", "pool", "whole", "fail", scheduler="recompute"),
    Pooling("gdn", "pool", "layerwise", "compute"),
]


@pytest.fixture(scope="module", params=POOLINGS, ids=str)
def pooling(request):
    return request.param


@pytest.fixture(scope="module")
def pair(ascend, pooling, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    p = pooling.options("kv_producer", folder)
    d = pooling.options("kv_consumer", folder, enable_lookup=pooling.d_looks_up)
    try:
        yield Pair(ascend(LINE), Setup(pooling.family, pooling.scheduler, p=p, d=d))
    finally:
        ascend(LINE).kill_children()


def fill_pool(pair, prompt, salt):
    """Leaves the prompt's KV in the pool, and in neither engine."""
    pair.p.release(pair.trio.prefill(prompt, salt))
    pair.trio.await_empty()
    pair.p.reset_prefix_cache()


@pytest.mark.parametrize("tail", [1, 2, 44])
def test_a_hit_on_p_reaches_d(pair, pooling, tail):
    salt, pooled = new_salt(), 2 * pair.block_size
    fill_pool(pair, pair.case(pooled + 20)[0], salt)
    before = pair.p.metrics()
    counted = pair.hand_over(pooled + tail, salt).counted  # which also finds P's lease released
    if (pooling.family, tail) != ("gdn", 1):  # P cuts that prompt to end with the pool's blocks
        assert (pair.p.metrics() - before)[LOADED] == pooled
    if (pooling.first, pooling.on_miss) == ("pool", "compute"):  # D's pool wins, with a whole or partial hit
        assert (counted[LOADED], counted[COMPUTED], counted[PULLED]) == (pooled, tail, 0)
    else:
        assert (counted[COMPUTED], counted[PULLED] > 0) == (1, True)


@pytest.mark.parametrize("blocks", [2, 2.5])
def test_without_a_ticket_d_uses_the_pool_only_if_it_may_compute(pair, pooling, blocks):
    salt, (prompt, expected) = new_salt(), pair.case(int(blocks * pair.block_size))
    fill_pool(pair, [*prompt, 5, 5], salt)
    decoded = pair.decode(prompt, None, salt)
    if pooling.on_miss == "fail":
        assert (decoded.tokens, decoded.reason, decoded.counted[REFUSED]) == ([], "error", 1)
    elif (pooling.family, blocks) == ("gdn", 2):  # the pool's state has taken the last token already
        assert (decoded.tokens, decoded.counted[LOADED] % pair.block_size) == (expected, 0)
    else:
        pooled = min(2 * pair.block_size, len(prompt) - 1)
        assert (decoded.tokens, decoded.counted[LOADED]) == (expected, pooled)
    pair.trio.await_empty()


def test_a_hit_on_all_of_a_cut_prompt_leaves_the_state_as_computed(pair, pooling):
    """Compares the state itself, since a tiny model's answer may not show a token that it took twice."""
    if pooling.family != "gdn":
        pytest.skip("it needs recurrent state")

    def leased_state():
        params = pair.trio.prefill(prompt, salt)
        last_blocks = {name: table[-1:] for name, table in pair.p.held_blocks("Mamba").items()}
        (by_layer,) = pair.p.in_workers("read_blocks", last_blocks)
        pair.p.release(params)
        pair.trio.await_empty()
        pair.p.reset_prefix_cache()
        return np.stack([convolution.view(np.float16) for convolution, _ in by_layer.values()])

    salt, (prompt, _) = new_salt(), pair.case(2 * pair.block_size + 1)
    computed = leased_state()
    np.testing.assert_allclose(leased_state(), computed, atol=0.02 * abs(computed).max())


def test_blocks_that_both_connectors_hold_are_freed(pair, pooling):
    if (pooling.family, pooling.mode) != ("gdn", "whole"):
        pytest.skip("the pool holds blocks only to store a whole state")
    salt, (prompt, expected) = new_salt(), pair.case(2 * pair.block_size + 1)
    pair.p.pause()
    name = pair.p.submit(prompt, TO_PREFILL, salt, max_tokens=1)
    pair.p.step_until("FINISHED_LENGTH_CAPPED")
    assert pair.p.is_saving()
    assert pair.decode(prompt, pair.p.collect(name)["params"], salt).tokens == expected
    pair.trio.await_empty()


def test_a_pool_whose_layers_share_buffers_is_refused(ascend, tmp_path):
    pooling = Pooling("gqa", "pool", "layerwise", "auto")
    options = pooling.options("kv_producer", tmp_path, layerwise_num_shared_buffers=1)
    try:
        with pytest.raises(RemoteError, match="layers take turns"):
            ascend(LINE).engines(pooling.family, options)
    finally:
        ascend(LINE).kill_children()


def test_a_borrow_outranks_a_later_pool_and_a_useless_loan_does_not(ascend, tmp_path):
    """A layerwise pool that was asked would load its hit too, into no blocks, and fail the request."""
    pooling = Pooling("gdn", "ours", "layerwise", "compute", share_prefixes=True)
    p, d = (pooling.options(role, tmp_path) for role in ("kv_producer", "kv_consumer"))
    try:
        pair, salt = Pair(ascend(LINE), Setup("gdn", p=p, d=d)), new_salt()
        prompt, expected = pair.case(2 * pair.block_size + 60)
        for borrowed in 0, 2 * pair.block_size:
            fill_pool(pair, prompt, salt)
            if borrowed:
                pair.decode(prompt, None, salt)
            before = pair.p.metrics()
            answer = pair.p.generate(prompt, pair.d.lender(), salt, max_tokens=len(expected))
            counted = pair.p.metrics() - before
            assert (answer["tokens"], counted[LOADED]) == (expected, 2 * pair.block_size)
            assert counted["ascend_kv_borrowed_tokens"] == borrowed
    finally:
        ascend(LINE).kill_children()
