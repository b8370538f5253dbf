"""The NPU's operators, in plain torch. Each function of these modules is the operator of its name.

They compute in float32, and take only the arguments that they honour, so an unforeseen call raises.
"""

import inspect

from . import attention, basic, delta_net, experts, latent, quantized, runtime, triton

ALL = {
    name: function
    for module in (attention, basic, delta_net, experts, latent, quantized, runtime, triton)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
}


def call(name: str, *args, **kwargs):
    if name not in ALL:
        given = [*map(_describe, args), *(f"{key}={_describe(value)}" for key, value in kwargs.items())]
        raise NotImplementedError(f"the NPU operator {name}({', '.join(given)}) has no stand-in")
    return ALL[name](*args, **kwargs)


def _describe(value) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
