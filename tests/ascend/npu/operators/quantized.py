"""W8A8: int8 weights and activations."""

import torch


def npu_quantize(x, scales, zero_points, dtype=torch.qint8, axis=-1, div_mode=True):
    scaled = x.float() / scales.float() if div_mode else x.float() * scales.float()
    return (scaled + zero_points.float()).round().clamp(-128, 127).to(torch.int8)


def npu_quant_matmul(x, weight, scale, *, bias=None, pertoken_scale=None, output_dtype):
    product = x.float() @ weight.float()
    if bias is not None:
        product += bias
    if pertoken_scale is not None:
        product *= pertoken_scale[:, None]
    return (product * scale.float()).to(output_dtype)


def npu_dynamic_quant(x, dst_type=torch.int8):
    """With a scale for each token."""
    assert dst_type in (None, torch.int8)
    scales = x.float().abs().amax(-1).clamp(min=1e-12) / 127
    return (x / scales[..., None]).round().to(torch.int8), scales
