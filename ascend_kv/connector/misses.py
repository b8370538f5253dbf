"""Decides what a decoder does with a prompt whose KV it cannot load: compute it, or fail the request."""

import logging
from typing import Any

from ascend_kv.errors import ConfigError
from ascend_kv.sharding.spec import EngineSpec
from ascend_kv.vllm_support import ascend
from ascend_kv.vllm_support.connector_config import OnMiss

log = logging.getLogger(__name__)


def can_prefill(on_miss: OnMiss, vllm_config: Any, engine: EngineSpec) -> bool:
    """Resolves `on_miss`, and logs why. It refuses the settings under which vLLM would compute regardless."""
    doubt = next(ascend.doubts_about_prefill(vllm_config, engine), None) if engine.on_ascend else None
    if on_miss == "compute" and doubt:
        log.warning("on_miss is compute, although %s", doubt)
        return True
    if on_miss != "auto":
        reason = f"on_miss is {on_miss}"
    elif engine.on_ascend:
        reason = doubt or "a decoder's prefill has been checked in this set-up of vllm-ascend"
    else:
        reason = "plain vLLM can always prefill"
    if on_miss != "fail" and not doubt:
        log.info("a request without usable KV is computed here (see on_miss), because %s", reason)
        return True
    log.info("a request without usable KV fails here (see on_miss), because %s", reason)
    if (policy := vllm_config.kv_transfer_config.kv_load_failure_policy) != "fail":
        raise ConfigError(
            f"this decoder must not compute prompts, because {reason}; but kv_load_failure_policy is "
            f"{policy}, so set it to fail. If you know that it can prefill, set on_miss to compute"
        )
    if engine.on_ascend and not ascend.hands_requests_back(vllm_config):
        log.warning(
            "a preempted request will fail here; set recompute_scheduler_enable to hand it back instead"
        )
    return False
