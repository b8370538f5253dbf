"""vllm-omni's real connector modules, without vLLM and the models that its `__init__` would load."""

import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from tests.connector.environments import omni

_CONNECTORS = "vllm_omni.distributed.omni_connectors"
_STUBBED_PACKAGES = "vllm_omni", "vllm_omni.distributed", _CONNECTORS, "vllm_omni.entrypoints"


@dataclass
class CompletionOutput:
    """A stand-in for vLLM's class of the same name."""

    __module__ = "vllm.outputs"

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


_STAND_INS: dict[str, dict[str, Any]] = {
    "vllm.outputs": {"CompletionOutput": CompletionOutput, "RequestOutput": type("RequestOutput", (), {})},
    "vllm.v1.request": {"Request": object},
    "vllm_omni.config.yaml_util": {"to_dict": dict},
    "vllm_omni.metrics": {"OrchestratorAggregator": object},
    "vllm_omni.platforms": {"current_omni_platform": None},
}


def load(name: str) -> Any:
    """Imports a module of Omni's connector package. It changes `sys.modules`, so use a child process."""
    if "vllm_omni" not in sys.modules:
        folders = {
            package: {"__path__": [str(omni() / package.replace(".", "/"))]} for package in _STUBBED_PACKAGES
        }
        for module, members in (folders | _STAND_INS).items():
            sys.modules[module] = ModuleType(module)
            vars(sys.modules[module]).update(members)
    return import_module(f"{_CONNECTORS}.{name}")


def create(name: str, extra: dict[str, Any]) -> Any:
    """Creates a connector with Omni's factory, after loading our entry point twice as Omni may."""
    factory = load("factory").OmniConnectorFactory
    for _ in range(2):
        entry_points(group="vllm_omni.general_plugins")["ascend_kv"].load()()
    return factory.create_connector(load("utils.config").ConnectorSpec(name, extra))
