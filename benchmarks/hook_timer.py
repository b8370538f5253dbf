"""Times a KV connector's hooks inside a vLLM engine, for `benchmarks.engines`.

vLLM imports it as a worker extension. With one rank the scheduler shares the worker's process, so the
scheduler's hooks are timed too.
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

_STEP_HOOKS = (
    *("build_connector_meta", "update_connector_output", "take_events", "has_pending_push_work"),
    *("bind_connector_metadata", "has_connector_metadata", "clear_connector_metadata", "handle_preemptions"),
    *("start_load_kv", "wait_for_layer_load", "save_kv_layer", "wait_for_save", "get_transfer_results"),
    *("get_block_ids_with_load_errors", "build_connector_worker_meta"),
    *("get_kv_connector_stats", "get_kv_connector_kv_cache_events"),
)


class Extension:
    """An empty class for `--worker-extension-cls`. Importing this module installs the timer."""


class _HookTimer:
    """Wraps a connector class's hooks, and appends their timings to a file as JSON lines."""

    def __init__(self, timings: Path) -> None:
        self._timings = timings.open("a", buffering=1)
        self._held_since: dict[str, float] = {}
        self._steps_s = [0.0]

    def attach(self, connector: type) -> None:
        for hook in _STEP_HOOKS:
            setattr(connector, hook, self._timed(getattr(connector, hook)))
        watchers: dict[str, Callable[..., object]] = {
            "build_connector_meta": lambda *_: self._steps_s.append(0),
            "request_finished_all_groups": self._on_request_finished,
            "update_connector_output": self._on_connector_output,
        }
        for hook, watcher in watchers.items():
            setattr(connector, hook, _watched(getattr(connector, hook), watcher))

    def _timed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: object, **kwargs: object) -> Any:
            began = time.perf_counter()
            result = hook(*args, **kwargs)
            self._steps_s[-1] += time.perf_counter() - began
            return result

        return timed

    def _on_request_finished(self, request: Any, _: object) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            self._held_since[request.request_id] = time.perf_counter()
        elif not request.kv_transfer_params:
            self._record(steps_s=self._steps_s)
        self._steps_s = [0.0]

    def _on_connector_output(self, output: Any) -> None:
        """Records how long P held the blocks of each sent request. The scheduler frees them next."""
        for request_id in output.finished_sending or ():
            self._record(held_s=time.perf_counter() - self._held_since.pop(request_id))

    def _record(self, **fields: object) -> None:
        self._timings.write(json.dumps(fields) + "\n")


def _watched(hook: Callable[..., Any], watcher: Callable[..., object]) -> Callable[..., Any]:
    def watched(connector: object, *args: object) -> Any:
        watcher(*args)
        return hook(connector, *args)

    return watched


_HookTimer(Path(os.environ["HOOK_TIMER_FILE"])).attach(
    KVConnectorFactory.get_connector_class_by_name(os.environ["HOOK_TIMER_CONNECTOR"])
)
