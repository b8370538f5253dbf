"""Stands in for an NPU and its software, so that unedited vllm-ascend runs on a CPU.

It builds on `ascend_kv.emulator`, so the connector sees NPU tensors and moves them by emulated LLMDataDist.

    device        `torch.npu`, and the device "npu" as another name for the CPU
    collectives   gloo in the place of HCCL
    libraries     the vendor's modules, which here hold nothing but operators
    kernels       Triton kernels, in Triton's own interpreter
    operators/    the arithmetic, in plain torch. Add a missing operator there
"""

import torch._dynamo  # noqa: F401 (it must load before torch hears of a new device)

from ascend_kv import emulator

from . import collectives, device, kernels, libraries


def install() -> None:
    """Call it before anything imports vLLM."""
    emulator.install()
    emulator.configure(check_side_streams=False)  # the engine has side streams of its own
    libraries.install()
    device.install()
    collectives.install()
    kernels.install()
