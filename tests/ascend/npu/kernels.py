"""Runs Triton kernels in Triton's interpreter, with the liberties that Ascend's Triton allows."""

import math
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from . import operators


def install() -> None:
    _add_backend()
    _allow_any_block_size()
    _mend_interpreter()
    triton.autotune = lambda configs, *args, **kwargs: lambda kernel: _Untuned(kernel, configs)
    sys.meta_path.insert(0, _LauncherReplacer())


def _add_backend() -> None:
    driver = SimpleNamespace(
        is_active=lambda: True,
        get_current_target=lambda: SimpleNamespace(backend="npu"),
        utils=SimpleNamespace(get_device_properties=lambda _: {"num_aicore": 1, "num_vectorcore": 1}),
    )
    triton.runtime.driver.set_active(driver)
    triton.backends.backends.clear()
    triton.backends.backends["ascend"] = SimpleNamespace(driver=driver, compiler=None)


def _allow_any_block_size() -> None:
    def arange(semantic, start, end, *, ret_ty=None):
        return operators.triton.block(np.arange(start, end, dtype=np.int32), tl.int32)

    tl.core.validate_block_shape = triton._utils.validate_block_shape = math.prod
    tl.semantic.TritonSemantic.arange = arange


def _mend_interpreter() -> None:
    """It gives a comparison the type of its operands, and computes with a bfloat16's bits as an integer."""

    def binary_op(builder, left, right, function):
        result = function(_numbers(left), _numbers(right))
        return _handle(result, tl.int1 if result.dtype == np.bool_ else left.dtype.scalar)

    interpreter.InterpreterBuilder.binary_op = binary_op
    interpreter.InterpreterBuilder.get_bf16 = lambda builder, value: _handle(np.array([value]), tl.bfloat16)


def _numbers(handle) -> np.ndarray:
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _handle(numbers: np.ndarray, dtype):
    if dtype == tl.bfloat16:
        return interpreter.TensorHandle(torch.tensor(numbers).bfloat16().view(torch.uint16).numpy(), dtype)
    return interpreter.TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)


class _Untuned(triton.runtime.KernelInterface):
    """A kernel with the first of its configurations."""

    def __init__(self, kernel, configs) -> None:
        self.fn, self.arg_names = kernel, getattr(kernel, "arg_names", [])
        self._constants = configs[0].kwargs if configs else {}

    def run(self, *args, **kwargs):
        return self.fn.run(*args, **self._constants, **kwargs)


class _LauncherReplacer(MetaPathFinder):
    """Where an operator has the name of a function that launches kernels, it takes that function's place.

    The interpreter would need minutes for a model's arithmetic.
    """

    def find_spec(self, name, path=None, target=None):
        spec = name.startswith("vllm_ascend.ops.triton.") and PathFinder.find_spec(name, path)
        if not (spec and spec.loader):
            return None
        load = spec.loader.exec_module

        def load_and_replace(module):
            load(module)
            vars(module).update({key: operators.ALL[key] for key in vars(module).keys() & operators.ALL})

        spec.loader.exec_module = load_and_replace
        return spec
