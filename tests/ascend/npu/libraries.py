"""The vendor's compiled libraries. Any name can be imported from them, and only an operator can be called."""

import importlib
import inspect
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from . import memcache, operators

_PACKAGES = (
    "acl",
    "cann_ops_nn",
    "cann_ops_transformer",
    "fla_npu",
    "mooncake",
    "npugraph_ex",
    "torch_npu",
    "torchair",
    "triton.language.extra.cann",
    "vllm_ascend.vllm_ascend_C",
    "vllm_ascend.meta_registration",  # shapes for the compiler, of operators that only that library defines
    # vllm-ascend patches these as it starts, and they need torchvision.
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
    # GLM-5.3 and MiniMax's draft import these even without a vision tower.
    "transformers.models.glm4v.image_processing_glm4v",
    "transformers.models.glm4v.video_processing_glm4v",
    "vllm_ascend.models.glm5next.processor",
    "vllm.transformers_utils.processors.minimax_m3",
)


class Library(ModuleType):
    """A module, or a name in one. Calling it runs the operator of that name, or raises if there is none."""

    def __getattr__(self, name: str):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name.lstrip("_")[0].isupper() and name != "_C"
        value = _Placeholder(name, (), {}) if is_class else Library(f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value

    def __call__(self, *args, **kwargs):
        name = self.__name__.removesuffix(".default").rpartition(".")[2]
        return operators.call(name, *args, **kwargs)


class _Placeholder(type):
    """A class that can be named, derived from and used as an enum."""

    def __getattr__(cls, name: str):
        if name.startswith("_"):
            raise AttributeError(name)
        return Library(f"{cls.__name__}.{name}")


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in _PACKAGES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Library(spec.name)

    def exec_module(self, module):
        pass


def install() -> None:
    sys.meta_path.insert(0, _Importer())
    sys.modules["memcache_hybrid"] = memcache
    torch_npu = sys.modules["torch_npu"]  # the emulator's
    torch_npu.__class__ = Library
    vars(torch_npu).update(
        __version__=torch.__version__, hifloat8=290, float8_e8m0fnu=293, float4_e2m1fn_x2=296
    )
    hccl = importlib.import_module("torch_npu._C._distributed_c10d").ProcessGroupHCCL
    hccl.Options = lambda: SimpleNamespace(hccl_config={})
    # vllm-ascend divides MiniMax's indexer cache among ranks only if these two take `return_choice`.
    transformer = importlib.import_module("cann_ops_transformer.ops")
    for scorer in (transformer.msa_index_score, transformer.msa_index_score_v2):
        scorer.__signature__ = inspect.signature(lambda return_choice: None)
    # vllm-ascend tells torch that these two have side effects, so torch must know them.
    printers = {}
    for name in ("device_print", "device_print_tensor"):
        torch.library.define(f"_C_ascend::{name}", "() -> ()")
        printers[name] = getattr(torch.ops._C_ascend, name)
    for namespace in ("_C_ascend", "atb", "cann_ops_transformer", "npu"):
        setattr(torch.ops, namespace, Library(namespace))
        getattr(torch.ops, namespace)._dir = []  # torch looks there as it exits
    vars(torch.ops._C_ascend).update(printers)
    torch.ops._C.rotary_embedding = Library("_C.rotary_embedding")  # 0.9.1 shares vLLM's namespace
