"""Puts the stand-ins into `sys.modules`, wherever the real module is missing."""

import importlib
import os
import sys
import threading
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import cann as versions
from . import shadow

_lock = threading.Lock()
_installed = False


def install(cann: str | None = None) -> None:
    """Supply whichever of `llm_datadist`, `torch_npu` and `torchair` cannot be imported.

    `cann` is the release to imitate: "8.2", "8.5", "9.0" or, by default, "9.1". The first call fixes it for
    the process. Later calls do nothing, unless they name another release, which is an error.
    """
    global _installed
    if cann is not None and cann not in versions.RELEASES:
        raise ValueError(f"cannot emulate CANN {cann!r}; choose from {list(versions.RELEASES)}")
    with _lock:
        wanted = versions.RELEASES[cann] if cann else versions.release
        if _installed:
            if wanted is not versions.release:
                raise ValueError(
                    f"this process emulates CANN {versions.release.name}; {cann} needs a new one"
                )
            return
        versions.release = wanted
        # The order matters: a real torch_npu makes its own torchair importable.
        if _is_missing("torch_npu"):
            _supply_torch_npu()
        if _is_missing("torchair"):
            _supply_torchair()
        if _is_missing("llm_datadist"):
            _supply_llm_datadist()
        _installed = True


def _is_missing(name: str) -> bool:
    try:
        importlib.import_module(name)
    except (ImportError, OSError):  # a wheel without CANN's libraries fails with either
        return True
    return False


def _supply_torch_npu() -> None:
    import torch

    from . import npu, ops

    operators = "scatter_update_", "npu_scatter_nd_update_", "npu_fusion_attention"
    _publish("torch_npu", {name: getattr(ops, name) for name in operators})
    module = _publish("torch_npu.npu", {name: getattr(npu, name) for name in npu.__all__})
    vars(torch)["npu"] = sys.modules["torch.npu"] = module
    for name, member in ops.TENSOR_MEMBERS.items():
        setattr(torch.Tensor, name, member)
    shadow.sees_synchronisations = True


def _supply_torchair() -> None:
    from . import ops

    _publish("torchair", {})
    _publish("torchair.llm_datadist", {"create_npu_tensors": ops.create_npu_tensors})


def _supply_llm_datadist() -> None:
    from . import api

    os.environ.setdefault("AUTO_USE_UC_MEMORY", "0")
    for name, members in api.MODULES.items():
        _publish(name, members)
    if _is_missing("llm_datadist_v1"):
        _publish("llm_datadist_v1", api.V1_MEMBERS)


def _publish(name: str, members: Mapping[str, object]) -> ModuleType:
    module = ModuleType(name, "A stand-in from ascend_kv.emulator.")
    module.__spec__ = ModuleSpec(name, loader=None, origin="ascend_kv.emulator", is_package=True)
    vars(module).update(members, __all__=list(members), __path__=[], __package__=name)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module
