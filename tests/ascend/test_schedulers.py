"""Recurrent state arrives under each vllm-ascend scheduler, whatever D's attention groups have cached."""

import pytest

from tests.connector.processes import RemoteError
from tests.connector.trio import new_salt

from .setups import PAGED_LINES, Pair, Setup

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

BOTH_ROLES = {"transfer": {"kv_role": "kv_both"}}


def by_class(path):
    """For those whose option demands data parallel ranks or pipeline stages, which their look-up ignores."""
    return {"scheduler_cls": f"vllm_ascend.core.{path}", "async_scheduling": "Async" in path}


def by_option(**options):
    return {"additional_config": options, "async_scheduling": False}


# test_tokens.py has the default scheduler, and the recompute scheduler with async scheduling.
# 0.23's SchedulerDynamicBatch cannot be built by its own vLLM.
FROM_0_30 = {
    "RecomputeScheduler": by_option(scheduler_config={"recompute_scheduler_enable": True}),
    "BalanceScheduler": by_option(scheduler_config={"enable_balance_scheduling": True}) | BOTH_ROLES,
    "DyntraLBScheduler": by_class("dyntra_lb_scheduler.DyntraLBScheduler"),
    "BatchJobAwareScheduler": by_class("batch_job_aware_scheduler.BatchJobAwareScheduler"),
    "ShortRequestFirstAsyncScheduler": by_class(
        "short_request_first_scheduler.ShortRequestFirstAsyncScheduler"
    ),
}
APPENDING = "DecoderAppendPrefillScheduler"
PROFILING = by_class("scheduler_profiling_chunk.ProfilingChunkScheduler")
BALANCED_0_23 = by_option(enable_balance_scheduling=True) | BOTH_ROLES
SCHEDULERS = [
    ("0.23", "RecomputeScheduler", by_option(recompute_scheduler_enable=True)),
    ("0.23", "BalanceScheduler", BALANCED_0_23 | {"enable_prefix_caching": False}),
    *((line, *each) for line in PAGED_LINES for each in FROM_0_30.items()),
    ("0.30", "ProfilingChunkScheduler", PROFILING),
    ("0.35", APPENDING, by_class(f"decoder_append_prefill_scheduler.{APPENDING}")),
]


@pytest.mark.parametrize(("line", "name", "options"), SCHEDULERS, ids=[f"{a}-{b}" for a, b, _ in SCHEDULERS])
def test_state_arrives_after_a_hit_on_all_but_the_last_token(nursery, name, options):
    pair, salt = Pair(nursery, Setup("gdn", d=options)), new_salt()
    assert pair.d.scheduler_name() == name
    for length in (2 * pair.block_size + 44, 2 * pair.block_size + 1, 2 * pair.block_size + 2):
        pair.hand_over(length, salt)
    prompt, expected = pair.case(pair.block_size + 1)
    decoded = pair.decode(prompt, None, salt)
    assert (decoded.tokens, decoded.reason) in [(expected, "length"), ([], "error")]


@pytest.mark.parametrize(
    ("option", "options"),
    [("enable_balance_scheduling", BALANCED_0_23), ("profiling_chunk", PROFILING | BOTH_ROLES)],
)
@pytest.mark.parametrize("line", ["0.23"])
def test_a_scheduler_that_would_never_load_is_refused(nursery, option, options):
    with pytest.raises(RemoteError, match=f"with {option}.*--no-enable-prefix-caching"):
        nursery.engines("gdn", options | {"enable_prefix_caching": True})
