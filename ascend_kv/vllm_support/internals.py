"""What we need from vLLM and have no hook for. All use of its private state is here."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial, wraps
from types import FrameType
from typing import Any

import vllm
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

from ascend_kv.base.net import Address
from ascend_kv.errors import ConfigError, PeerError
from ascend_kv.vllm_support.multi_connector import POOL_NAMES

_Outputs = dict[int, EngineCoreOutputs]
"""A step's EngineCoreOutputs, by client."""

_Hit = tuple[int | None, bool]
"""How many tokens a connector would load, and whether outside the engine's steps."""

_LookUp = Callable[[Any, int], _Hit]

_NO_BLOCKS_HASH = b"hidden"


class SchedulerAccess:
    """Fails and restarts single requests, and corrects prefix hits that lack their recurrent state."""

    def __init__(self, has_state: bool) -> None:
        """Finds the scheduler. Call it while that builds its connector, since no hook hands it over."""
        self._scheduler = _caller_with("update_from_output")
        if self._scheduler is None:
            raise ConfigError("AscendKVConnector was not built by a vLLM scheduler that it knows")
        self.vllm_config = self._scheduler.vllm_config  # inside MultiConnector, ours is an edited copy
        self._has_state = has_state
        self._failing: dict[str, Any] = {}
        self._hidden_hashes: dict[str, Any] = {}
        self._is_wrapped = False

    @property
    def is_running(self) -> bool:
        """Whether any request is being computed."""
        return bool(self._scheduler.running)

    @property
    def has_requests(self) -> bool:
        """Whether any request is unfinished. Any thread may ask."""
        return not all(request.is_finished() for request in list(self._scheduler.requests.values()))

    @property
    def is_paused(self) -> bool:
        return bool(self._scheduler.pause_state)

    def fail(self, request: Any) -> None:
        """Ends a waiting request with an error when the next step ends. Until then, answer None about it."""
        self._failing[request.request_id] = request
        if hasattr(request, "prefix_cache_hit_limit"):
            request.prefix_cache_hit_limit = None  # with a limit, vLLM would overrule that None
        if not self._is_wrapped:  # only what this method returns reaches the clients
            self._is_wrapped = True
            self._scheduler.update_from_output = partial(self._end_step, self._scheduler.update_from_output)

    def is_failing(self, request: Any) -> bool:
        return self._failing.get(request.request_id) is request

    def recompute(self, request: Any) -> None:
        """Restarts a request whose load failed. Call it from `update_connector_output`.

        It leaves the two marks that later versions leave for `failed_recving`. The scheduler then frees
        the request's blocks uncached.
        """
        request.num_computed_tokens = 0
        self._scheduler.failed_recving_kv_req_ids.add(request.request_id)

    @cached_property
    def hits_can_lack_state(self) -> bool:
        """Whether a prefix hit counts attention groups alone, and leaves recurrent state to the connector.

        No flag says so. It is true of vLLM 0.25, of vllm-ascend 0.23's recompute scheduler, and of the
        balance scheduler from 0.30, whose class is the default but idle unless it is enabled.
        """
        is_balanced = getattr(self._scheduler, "_balance_enabled", False)
        return self._has_state and any(
            "find_longest_cache_hit_per_group" in inspect.unwrap(vars(kind)["schedule"]).__code__.co_names
            for kind in type(self._scheduler).__mro__
            if "schedule" in vars(kind) and (is_balanced or kind.__name__ != "BalanceScheduler")
        )

    def hide_prefix(self, request: Any) -> None:
        """Makes the request's next look-up in the prefix cache find nothing."""
        hashes = self._hidden_hashes[request.request_id] = request.block_hashes
        request.block_hashes = [_NO_BLOCKS_HASH] * len(hashes)

    def restore_prefix(self, request: Any) -> None:
        """Undoes `hide_prefix`. Call it after each look-up, since new blocks are cached by these hashes."""
        request.block_hashes = self._hidden_hashes.pop(request.request_id, request.block_hashes)

    def _end_step(self, update_from_output: Callable[..., _Outputs], *args: Any, **kwargs: Any) -> _Outputs:
        outputs = update_from_output(*args, **kwargs)
        while self._failing:
            request_id, request = self._failing.popitem()
            if request.is_finished():  # its client has left
                continue
            self._scheduler.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
            ending = EngineCoreOutput(
                request_id=request_id,
                new_token_ids=[],
                finish_reason=request.get_finished_reason(),
                events=request.take_events(),
                trace_headers=request.trace_headers,
            )
            batch = outputs.setdefault(request.client_index, EngineCoreOutputs())
            batch.outputs = [*batch.outputs, ending]
        return outputs


class Neighbours:
    """The connectors beside ours in a MultiConnector, if any. It limits the hits that they report."""

    def __init__(self, ours: Any) -> None:
        """Finds the MultiConnector. Call it while that builds ours, and so holds only the earlier ones."""
        self._ours = ours
        self._parents = set(_callers_with("_get_connector_classes_and_configs"))
        self._earlier = self._built()
        self.configs: list[dict[str, Any]] = [
            entry
            for parent in self._parents
            for entry in parent._kv_transfer_config.kv_connector_extra_config["connectors"]
        ]

    def outrank(self, will_load: Callable[[str], bool], *, earlier_too: bool) -> None:
        """Makes the later connectors, or all, miss on each request that we will load."""

        def ask(look_up: _LookUp, is_pool: bool, request: Any, computed: int) -> _Hit:
            if not will_load(request.request_id):
                return look_up(request, computed)
            # Others may rely on being asked. A layerwise pool would load its hit, although it was not chosen.
            if not is_pool:
                look_up(request, computed)
            return 0, False

        for each in self._built() - (set() if earlier_too else self._earlier):
            each.get_num_new_matched_tokens = partial(ask, each.get_num_new_matched_tokens, _is_pool(each))

    def hide_last_token(self, hash_block_size: int) -> None:
        """Keeps the KV pool from a hit that includes a request's last token.

        It would report one token fewer but load them all, so a recurrent state would take that token twice.
        """

        def ask(look_up: _LookUp, request: Any, computed: int) -> _Hit:
            hashes, kept = request.block_hashes, (request.num_tokens - 1) // hash_block_size
            request.block_hashes = hashes[:kept] + [bytes(len(each)) for each in hashes[kept:]]
            try:
                return look_up(request, computed)
            finally:
                request.block_hashes = hashes

        for pool in filter(_is_pool, self._built()):
            pool.get_num_new_matched_tokens = partial(ask, pool.get_num_new_matched_tokens)

    def _built(self) -> set[Any]:
        listed = {connector for parent in self._parents for connector in parent._connectors}
        return listed - self._parents - {self._ours}


def _is_pool(connector: Any) -> bool:
    return type(connector).__name__ in POOL_NAMES


def shorten_token_history(request: Any, vllm_config: Any, kv_cache_config: Any) -> None:
    """Brings a request's private records in line with a prompt that was cut."""
    del request._all_token_ids[request.num_prompt_tokens :]
    if mask := getattr(request, "prompt_is_token_ids", None):
        request.prompt_is_token_ids = mask[: request.num_prompt_tokens]
    if hasattr(request, "truncate_block_hashes"):
        request.truncate_block_hashes(kv_cache_config.hash_block_size, vllm_config.num_hash_lookahead_tokens)
    else:
        del request.block_hashes[-1:]
        request.update_block_hashes()


def salt_block_hashes(request: Any, salt: str) -> None:
    """Keeps a new request from the cached blocks of those that had another `salt`, or none."""
    own_salt, request.cache_salt = request.cache_salt, repr((request.cache_salt, salt))
    request.block_hashes.clear()
    request.update_block_hashes()
    request.cache_salt = own_salt


def watch_loras(
    loading: Callable[[Any], AbstractContextManager[None]], removed: Callable[[int], None]
) -> None:
    """Reports the engine's loads and removals of adapters. Call it while the engine builds its scheduler."""
    if (core := _caller_with("add_lora")) is None:
        return
    add_lora, remove_lora = core.add_lora, core.remove_lora

    # vLLM reads these signatures, to decode the arguments of a call.
    @wraps(add_lora)
    def add(lora_request: Any) -> Any:
        with loading(lora_request):
            return add_lora(lora_request)

    @wraps(remove_lora)
    def remove(lora_id: int) -> Any:
        removed(lora_id)
        return remove_lora(lora_id)

    core.add_lora, core.remove_lora = add, remove


def watch_weight_updates(before: Callable[[], None]) -> None:
    """Reports each call to the workers that is about weights, whichever backend or trainer makes it.

    Call it while the engine builds its scheduler.
    """
    if (core := _caller_with("collective_rpc")) is None:
        return
    collective_rpc = core.collective_rpc

    @wraps(collective_rpc)
    def call(method: Any, *args: Any, **kwargs: Any) -> Any:
        if "weight" in getattr(method, "__name__", str(method)):
            before()
        return collective_rpc(method, *args, **kwargs)

    core.collective_rpc = call


class EngineCoreAccess:
    """What an engine knows of its data parallel peers."""

    def __init__(self) -> None:
        """Finds the engine. Call it while that builds its scheduler. One in its client's process has none."""
        self._core = _caller_with("addresses")

    @property
    def steps_with_others(self) -> bool:
        return hasattr(self._core, "dp_store")

    @property
    def api_server(self) -> Address | None:
        """Where the engine gets its requests from, if that is over TCP."""
        scheme, _, address = self._inputs.partition("://")
        return Address.parse(address) if scheme == "tcp" else None

    @property
    def api_server_id(self) -> str:
        """The same for all ranks behind one API server, and for no other engine."""
        return hashlib.sha256(self._inputs.encode()).hexdigest()[:32]

    @property
    def _inputs(self) -> str:
        return str(self._core.addresses.inputs[0]) if self._core else ""

    def add_to_shared_count(self, key: str, amount: int) -> int:
        """Adds to a count in the first rank's TCPStore, and returns the sum. Any thread may call it."""
        try:
            return int(self._core.dp_store.add(key, amount))
        except RuntimeError as error:
            raise PeerError(f"the first data parallel rank does not answer: {error}") from None


class WeightWorker:
    """The vLLM worker that is building a weight engine. No hook hands it over, but it is our caller."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._worker = _caller_with("weight_transfer_engine")
        if self._worker is None:
            raise ConfigError(f"the weight backend cannot find its worker in vLLM {vllm.__version__}")
        self.vllm_config = self._worker.vllm_config

    def answer_for_ranks(self, ranks: Callable[[], dict[str, int]]) -> None:
        """Makes `ranks` callable through vLLM's `collective_rpc`."""
        self._worker.ascend_kv_ranks = ranks

    def abandon_update(self) -> None:
        """Drops an update that was left open. vLLM would refuse the next, or mix it with this one."""
        from vllm.model_executor.model_loader.reload import layerwise

        # Before 0.32 an engine has no target but the worker's model.
        model, model_config = self._engine.model, getattr(self._engine, "model_config", None)
        waiting = [info for info in map(layerwise.get_layerwise_info, model.modules()) if info.can_load()]
        for info in waiting:
            info.load_numel, info.loaded_weights = 0, []
        if waiting:
            layerwise.finalize_layerwise_reload(model, model_config or self.vllm_config.model_config)
        if hasattr(self._engine, "reset_weight_update_target"):
            self._engine.reset_weight_update_target()
        self._worker._weight_update_active = False


async def ranks(engine_client: Any) -> list[dict[str, int]]:
    """The ranks of every worker behind an API server. `collective_rpc` asks only the first engine's."""
    ask_all = engine_client.engine_core.call_utility_all_async
    return [worker for engine in await ask_all("collective_rpc", "ascend_kv_ranks") for worker in engine]


def is_scheduling() -> bool:
    """Whether the scheduler is building a step, as when vllm-ascend hands a request back."""
    return any(frame.f_code.co_name == "schedule" for frame in _frames())


def _caller_with(attribute: str) -> Any:
    """The nearest object up the call stack that has this attribute, or None."""
    return next(_callers_with(attribute), None)


def _callers_with(attribute: str) -> Iterator[Any]:
    return (caller for frame in _frames() if hasattr(caller := frame.f_locals.get("self"), attribute))


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
