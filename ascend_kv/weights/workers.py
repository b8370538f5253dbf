"""An engine's workers as a group: each one's ranks, and how they fail together."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed
from vllm import distributed

from ascend_kv.errors import KVError

log = logging.getLogger(__name__)


def ranks(parallel_config: Any) -> dict[str, int]:
    """Returns this worker's ranks under Awex's names. Without expert parallelism, ep_rank is 0."""
    return {
        "tp_rank": distributed.get_tp_group().rank_in_group,
        "pp_rank": distributed.get_pp_group().rank_in_group,
        "dp_rank": parallel_config.data_parallel_index,
        "ep_rank": distributed.get_ep_group().rank_in_group if parallel_config.enable_expert_parallel else 0,
    }


@contextmanager
def fail_together(clean_up: Callable[[], None]) -> Iterator[None]:
    """Shares a failure among all workers: each cleans up, and only the last rank raises.

    vLLM stops collecting its workers' replies at the first error. The uncollected ones would be mistaken for
    the replies to its next call, and to every call after that.
    """
    failure = ""
    try:
        yield
    except Exception as error:
        log.exception("this worker's part of a weight update failed")
        failure = str(error) if isinstance(error, KVError) else repr(error)
    groups = distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_pp_group()
    for group in groups:
        failure = _first_failure(group, failure)
    if failure:
        clean_up()
        if all(group.is_last_rank for group in groups):
            raise KVError(failure)


def _first_failure(group: Any, failure: str) -> str:
    failures = [failure] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(failures, failure, group=group.cpu_group)
    return next(filter(None, failures), "")
