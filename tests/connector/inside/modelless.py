"""vLLM's real scheduler and connector glue around no model, for the versions that cannot generate here.

The caches are plain dense tensors. They start as random numbers, and nothing computes into them.
"""

import inspect
import os
import pickle
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.reader import get_metrics_snapshot
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from ascend_kv.connector import AscendKVConnector, params
from ascend_kv.connector.params import PromptInfo

from .metrics import by_name

_BLOCKS, _BLOCK_SIZE, _WINDOW, _MAX_TOKENS = 64, 16, 32, 1024
_STATE_SHAPES = (3, 24), (2, 4, 4)


class Modelless:
    def __init__(self, model: str, hybrid: bool, **transfer: Any) -> None:
        # The CPU platform would ask for kernels that only a model needs.
        type(current_platform).check_and_update_config = classmethod(lambda *_: None)
        self._config = config = EngineArgs(
            model,
            dtype="float32",
            block_size=_BLOCK_SIZE,
            skip_tokenizer_init=True,
            enforce_eager=True,
            async_scheduling=False,
            enable_prefix_caching=not hybrid,
            kv_transfer_config=KVTransferConfig(kv_connector="AscendKVConnector", **transfer),
        ).create_engine_config()
        config.device_config.device_type = "npu"
        config.cache_config.num_gpu_blocks = _BLOCKS
        self._caches = _caches(hybrid)
        self._cache_config = specs.KVCacheConfig(_BLOCKS, [], _groups(hybrid))
        self._cache_config.hash_block_size = _BLOCK_SIZE
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, Path(f"store-{os.getpid()}").absolute().as_uri(), 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            ensure_kv_transfer_initialized(config, self._cache_config)
            self._runner = ActiveKVConnector(config, self._caches)
        self._scheduler = Scheduler(
            config,
            self._cache_config,
            StructuredOutputManager(config),
            block_size=_MAX_TOKENS if hybrid else _BLOCK_SIZE,
            hash_block_size=_BLOCK_SIZE,
            **_accepted_by(Scheduler, log_stats=True, collect_stats=True),
        )
        self._prometheus = KVConnectorProm(config, ["engine"], {0: ["0"]})
        self._logging = KVConnectorLogging(config.kv_transfer_config)
        self._answers: dict[str, dict[str, Any]] = {}
        self._paused = False
        kv_cache_utils.init_none_hash(sha256)

    @property
    def busy(self) -> bool:
        return not self._paused and self._scheduler.has_requests()

    def submit(self, name: str, tokens: list[int], transfer_params: Any, pause: bool = False) -> None:
        self._paused = pause
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": transfer_params})
        caches_prefixes = self._config.cache_config.enable_prefix_caching
        hasher = kv_cache_utils.get_request_block_hasher(_BLOCK_SIZE, sha256) if caches_prefixes else None
        self._answers[name] = {"computed": 0}
        self._scheduler.add_request(Request(name, tokens, sampling, None, block_hasher=hasher))

    def await_claim(self, name: str) -> None:
        self._scheduler.connector._consumer._waiting[name].claim.result()

    def collect(self, name: str) -> dict[str, Any]:
        self._paused = False
        while "reason" not in self._answers[name]:
            self.step()
        self.step()
        return self._answers.pop(name)

    def step(self) -> None:
        scheduled = self._scheduler.schedule()
        scheduled.kv_connector_metadata = _sent(scheduled.kv_connector_metadata)
        names = list(scheduled.num_scheduled_tokens)
        for name, count in scheduled.num_scheduled_tokens.items():
            self._answers[name]["computed"] += count
            self._answers[name]["kv"] = self._contents(name)
        output = ModelRunnerOutput(
            req_ids=names,
            **_accepted_by(ModelRunnerOutput, req_id_to_index={name: at for at, name in enumerate(names)}),
            sampled_token_ids=[[5] for _ in names],
            kv_connector_output=_sent(self._runner.no_forward(scheduled).kv_connector_output),
        )
        for outputs in self._scheduler.update_from_output(scheduled, output).values():
            for each in outputs.outputs:
                self._answers[each.request_id] |= {
                    "reason": str(each.finish_reason),
                    "params": each.kv_transfer_params,
                }
            if stats := outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self._prometheus.observe(stats)
                self._logging.observe(stats)

    def used_blocks(self) -> int:
        return _BLOCKS - 1 - self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def metrics(self) -> Counter[str]:
        return by_name(get_metrics_snapshot())

    def log_lines(self) -> list[str]:
        lines: list[str] = []
        self._logging.log(lambda text, *values: lines.append(text % values))
        return lines

    def stray_hooks(self) -> set[str]:
        """Our public names that this version's base classes lack."""
        bases = AscendKVConnector.__bases__
        ours = (name for name in vars(AscendKVConnector) if not name.startswith("_"))
        return {name for name in ours if not any(hasattr(base, name) for base in bases)}

    def cache_access(self) -> str:
        return get_kv_transfer_group().kv_cache_access(self._config.kv_transfer_config).name

    def rebuild_with(self, section: str, **fields: Any) -> None:
        vars(getattr(self._config, section)).update(fields)
        AscendKVConnector(self._config, self._scheduler.connector.role, self._cache_config)

    def binding(self, lora: str = "", embedding: float = 0) -> bytes:
        request = Request(
            "request",
            None if embedding else [1, 2, 3],
            SamplingParams(),
            None,
            prompt_embeds=torch.full((3, 4), embedding, dtype=torch.bfloat16) if embedding else None,
            lora_request=LoRARequest(lora, 1, "path") if lora else None,
        )
        return params.prompt_digest(request, PromptInfo(3))

    def _contents(self, name: str) -> dict[str, list[Any]]:
        """What each layer holds at each place of the request's table."""
        tables = self._scheduler.kv_cache_manager.get_block_ids(name)
        return {
            layer: [block and [cache[block].tolist() for cache in caches] for block in table]
            for (layer, caches), table in zip(self._caches.items(), tables, strict=True)
        }


def _accepted_by(kind: type, **arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in inspect.signature(kind).parameters}


def _sent(message: Any) -> Any:
    """Between processes, as a scheduler and its workers are."""
    return pickle.loads(pickle.dumps(message))


def _caches(hybrid: bool) -> dict[str, list[torch.Tensor]]:
    torch.seed()
    attention = [(_BLOCK_SIZE, 2, 4)] * 2
    shapes = {"full": attention} | ({"window": attention, "state": _STATE_SHAPES} if hybrid else {})
    return {layer: [torch.rand(_BLOCKS, *shape) for shape in each] for layer, each in shapes.items()}


def _groups(hybrid: bool) -> list[Any]:
    attention = {"block_size": _BLOCK_SIZE, "num_kv_heads": 2, "head_size": 4, "dtype": torch.float32}
    state = specs.MambaSpec(_MAX_TOKENS, _STATE_SHAPES, (torch.float32,) * 2)
    if hasattr(specs, "KVCacheGroupSpec"):
        groups = [
            specs.KVCacheGroupSpec(["full"], specs.FullAttentionSpec(**attention)),
            specs.KVCacheGroupSpec(["window"], specs.SlidingWindowSpec(**attention, sliding_window=_WINDOW)),
            specs.KVCacheGroupSpec(["state"], state),
        ]
    else:
        layers = [
            ("full", specs.AttentionSpec(**attention), managers.FullAttentionManager, ()),
            ("window", specs.AttentionSpec(**attention), managers.SlidingWindowManager, (_WINDOW,)),
            ("state", state, managers.MambaManager, ()),
        ]
        groups = [
            specs.KVCacheGroup({name: spec}, specs.ManagerConfig(kind, kind.Params(*given)), spec.block_size)
            for name, spec, kind, given in layers
        ]
    return groups if hybrid else groups[:1]
