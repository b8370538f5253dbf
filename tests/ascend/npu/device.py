"""The device "npu", in host memory, with the parts of `torch.npu` that an engine needs beyond a transfer."""

import contextlib
import importlib
import resource
import sys
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration

_MEMORY_BYTES = 64 << 30
_ATLAS_A2 = 220  # its SoC version


def install() -> None:
    _complete_torch_npu()
    _register_backend()
    _OnHost().__enter__()


class _OnHost(TorchFunctionMode):
    """Puts on the CPU whatever is asked for on an NPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        moves = False
        if func is torch.Tensor.to and len(args) > 1 and _is_npu(args[1]):
            args, moves = (args[0], "cpu", *args[2:]), True
        elif func is not torch.device and _is_npu(kwargs.get("device")):
            kwargs["device"], moves = "cpu", func is torch.Tensor.to
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        result = func(*args, **kwargs)
        # An upload is a copy, and engines go on writing to its source.
        return result.clone() if moves and result is args[0] else result


def _is_npu(device) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("npu"))


def _nothing(*args, **kwargs) -> None:
    pass


def _returning(value):
    return lambda *args, **kwargs: value


def _is_asked_by_state_kernel(tensor) -> bool:
    """One of vLLM's Triton kernels asserts that it is on a GPU. On an NPU, vllm-ascend goes around that."""
    return sys._getframe(1).f_globals["__name__"] == "vllm.v1.worker.mamba_utils"


def _free_and_total(device=None) -> tuple[int, int]:
    """An engine checks that loading its model has used memory."""
    return _MEMORY_BYTES - (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10), _MEMORY_BYTES


class _Graph:
    def __init__(self) -> None:
        raise NotImplementedError("graphs cannot be captured on a CPU; use --enforce-eager")


def _complete_torch_npu() -> None:
    npu = torch.npu
    properties = SimpleNamespace(
        name="Ascend910B", uuid="0", total_memory=_MEMORY_BYTES, cube_core_num=1, vector_core_num=1
    )
    shared_with_accelerator = {
        "current_stream": npu.current_stream,
        "empty_cache": _nothing,
        "max_memory_allocated": _returning(0),
        "memory_allocated": _returning(0),
        "memory_reserved": _returning(0),
        "memory_stats": _returning({"allocated_bytes.all.peak": 0}),
        "reset_peak_memory_stats": _nothing,
        "set_stream": _nothing,
        "synchronize": npu.synchronize,
    }
    vars(npu).update(
        shared_with_accelerator,
        ExternalEvent=npu.Event,
        NPUGraph=_Graph,
        _is_in_bad_fork=_returning(False),
        _lazy_init=_nothing,
        config=SimpleNamespace(),
        default_stream=npu.current_stream,
        device=_returning(contextlib.nullcontext()),
        get_amp_supported_dtype=_returning([torch.float16, torch.bfloat16]),
        get_device_properties=_returning(properties),
        get_soc_version=_returning(_ATLAS_A2),
        graph_pool_handle=_nothing,
        init=_nothing,
        is_current_stream_capturing=_returning(False),
        is_initialized=_returning(False),
        manual_seed=_nothing,
        manual_seed_all=_nothing,
        mem_get_info=_free_and_total,
        memory=importlib.import_module("torch_npu.npu.memory"),
        set_compile_mode=_nothing,
        set_option=_nothing,
    )
    vars(torch.accelerator).update(
        shared_with_accelerator, get_memory_info=npu.mem_get_info, empty_host_cache=_nothing
    )
    npu.Event.wait, npu.Stream.npu_stream = _nothing, 0
    torch.Tensor.record_stream, torch.Tensor.is_pinned = _nothing, _returning(True)
    torch.Tensor.is_xpu = property(_is_asked_by_state_kernel)
    torch.version.cann = "9.1.0"


def _register_backend() -> None:
    """Does what importing the real torch_npu does to torch."""
    torch.utils.rename_privateuse1_backend("npu")
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(backend_registration._DummyDeviceGuard())

    torch.library.impl("aten::mm.dtype", "CPU", lambda left, right, dtype: left.to(dtype) @ right.to(dtype))

    host_generator, register = torch.Generator, torch.library.Library.impl

    class Generator(host_generator):
        def __new__(cls, device=None):
            return host_generator()

    def register_for_host(library, name, kernel, dispatch_key="", **options):
        key = "CPU" if dispatch_key == "PrivateUse1" else dispatch_key
        return register(library, name, kernel, key, **options)

    torch.Generator, torch.library.Library.impl = Generator, register_for_host
