"""Norms, activations, rotary embedding and matrix products."""

import torch
from torch.nn.functional import silu

from .common import rms_norm, rotate


def npu_format_cast(x, acl_format, **options):
    """A weight's format is invisible to torch."""
    return x


def _npu_matmul_add_fp32(x, weight, total):
    total += x.float().T @ weight.float()


def npu_rms_norm(x, gamma, epsilon=1e-6):
    return rms_norm(x, gamma, epsilon)


def npu_gemma_rms_norm(x, gamma, epsilon=1e-6):
    return rms_norm(x, gamma.float() + 1, epsilon)


def npu_add_rms_norm(x, residual, gamma, epsilon=1e-6):
    total = x + residual
    return *rms_norm(total, gamma, epsilon), total


def npu_add_rms_norm_bias(x, residual, gamma, bias, epsilon=1e-6):
    normed, scale, total = npu_add_rms_norm(x, residual, gamma, epsilon)
    return normed if bias is None else normed + bias, scale, total


def npu_swiglu(x, dim=-1):
    gate, up = x.float().chunk(2, dim)
    return (silu(gate) * up).to(x.dtype)


def npu_rotary_mul(x, cos, sin):
    return rotate(x, cos, sin)


def rope_forward_triton(q, k, *, cos_sin_cache, positions, rope_dim, is_neox_style, out_dtype=None):
    assert is_neox_style
    assert out_dtype in (None, q.dtype)
    cos, sin = (half.repeat(1, 2)[:, None] for half in cos_sin_cache[positions].chunk(2, -1))
    return tuple(torch.cat([rotate(x[..., :rope_dim], cos, sin), x[..., rope_dim:]], -1) for x in (q, k))


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style):
    by_head = (x.unflatten(1, (-1, head_size)) for x in (query, key))
    angles = {"cos_sin_cache": cos_sin_cache, "positions": positions, "rope_dim": cos_sin_cache.shape[1]}
    return rope_forward_triton(*by_head, **angles, is_neox_style=is_neox_style)


def _npu_rotary_embedding(positions, query, key, *angles):
    for x, rotated in zip((query, key), rotary_embedding(positions, query, key, *angles), strict=True):
        x.copy_(rotated.flatten(1))


def npu_transpose_batchmatmul(left, right, *, perm_x1=(0, 1, 2), perm_x2=(0, 1, 2), perm_y=(0, 1, 2)):
    product = left.permute(perm_x1).float() @ right.permute(perm_x2).float()
    return product.permute(perm_y).to(left.dtype).contiguous()


def npu_top_k_top_p(logits, k=None, p=None):
    ordered, order = logits.sort(descending=True)
    if k is not None:
        ordered = ordered.masked_fill(torch.arange(logits.shape[-1]) >= k[:, None], -torch.inf)
    if p is not None:
        chances = ordered.softmax(-1)
        ordered = ordered.masked_fill(chances.cumsum(-1) - chances >= p[:, None], -torch.inf)
    return logits.scatter(-1, order, ordered)
