"""Multi-head latent attention."""

import torch

from .common import attend, read_tokens, rms_norm, rotate, spans, write_slots
from .quantized import npu_dynamic_quant, npu_quant_matmul, npu_quantize

_NZ_WIDTH = 16


def npu_interleave_rope(x, cos, sin):
    return rotate(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


def npu_kv_rmsnorm_rope_cache(
    kv,
    gamma,
    cos,
    sin,
    slots,
    rope_cache,
    latent_cache,
    *,
    epsilon,
    cache_mode,
    c_kv_scale=None,
    is_output_kv=False,
):
    assert c_kv_scale is None
    latent = rms_norm(kv[..., : len(gamma)], gamma, epsilon)[0]
    rope = npu_interleave_rope(kv[..., len(gamma) :], cos, sin)
    is_nz = {"PA": False, "PA_NZ": True}[cache_mode]
    _write(rope_cache, slots, rope, is_nz)
    _write(latent_cache, slots, latent, is_nz)
    return rope_cache, latent_cache, rope, latent


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope,
    key_rope,
    num_query_heads,
    num_key_value_heads,
    input_layout,
    softmax_scale,
    block_table,
    block_size,
    actual_seq_kvlen,
    actual_seq_qlen=None,
    sparse_mode=0,
    atten_mask=None,  # a step's tokens are causal
):
    """A decode step, in which the one latent head is both key and value."""
    assert input_layout in ("BNSD_NBSD", "BSND_NBSD", "TND_NTD"), input_layout
    queries = torch.cat([t.reshape(len(t), num_query_heads, -1) for t in (query, query_rope)], -1)
    output = query.new_zeros(len(query), num_query_heads, query.shape[-1])
    # [page, head, channel / 16, token, 16] is NZ, and [page, head, token, channel] the plain order.
    caches = [t[:, 0].transpose(1, 2) if t.dim() == 5 else t[:, 0] for t in (key, key_rope)]
    assert (num_key_value_heads, caches[0].shape[1]) == (1, block_size)
    ends = range(1, len(query) + 1) if actual_seq_qlen is None else actual_seq_qlen
    for span, pages, count in zip(spans(ends), block_table, actual_seq_kvlen, strict=False):
        if count and len(queries[span]):
            latent, rope = (read_tokens(cache, pages, int(count)).flatten(1)[:, None] for cache in caches)
            keys = torch.cat([latent, rope], -1)
            output[span] = attend(queries[span], keys, latent, softmax_scale, causal=True)[0]
    by_head = output.transpose(0, 1).contiguous()
    return by_head if input_layout == "TND_NTD" else by_head[:, :, None], None


def npu_gather_pa_kv_cache(key_cache, value_cache, block_table, lengths, *, seq_offset, key, value):
    for span, pages, start in zip(spans(lengths.cumsum(0)), block_table, seq_offset.tolist(), strict=False):
        key[span] = read_tokens(key_cache, pages, span.stop - span.start, start)
        value[span] = read_tokens(value_cache, pages, span.stop - span.start, start)


def npu_paged_cache_load(key_cache, value_cache, block_table, lengths, *, seq_starts, key, value):
    npu_gather_pa_kv_cache(
        key_cache, value_cache, block_table, lengths, seq_offset=seq_starts, key=key, value=value
    )


def mla_preprocess(
    hidden,
    down_weight,
    down_scale,
    query_gamma,
    query_beta,
    up_weight,
    up_scale,
    latent_gamma,
    cos,
    sin,
    key_weight,
    latent_cache,
    rope_cache,
    slots,
    *,
    cache_mode,
    q_out0,
    q_out1,
    **quantization,
):
    """MLAPO: all of a W8A8 decode step that comes before attention."""

    def project(x, weight, scale, index):
        x = npu_quantize(x, *(quantization[f"quant_{name}{index}"] for name in ("scale", "offset")))
        plain = weight[0].transpose(0, 1).flatten(1).T  # from NZ
        return npu_quant_matmul(x, plain, scale, bias=quantization[f"bias{index}"], output_dtype=cos.dtype)

    widths = len(latent_gamma), cos.shape[-1], len(query_gamma)
    latent, rope, query = project(hidden, down_weight, down_scale, 0).split(widths, -1)
    is_nz = {"krope_ctkv": False, "nzcache": True}[cache_mode]
    _write(latent_cache, slots, rms_norm(latent, latent_gamma, 1e-6)[0], is_nz)
    _write(rope_cache, slots, rotate(rope, cos, sin), is_nz)

    query = project(rms_norm(query, query_gamma, 1e-6)[0] + query_beta, up_weight, up_scale, 1)
    heads, width, _ = key_weight.shape
    query = query.view(len(hidden), heads, -1)
    q_out0.copy_(torch.einsum("thc,hcl->thl", query[..., :width].float(), key_weight.float()))
    q_out1.copy_(rotate(query[..., width:], cos[:, None], sin[:, None]))


def mla_prolog(
    *,
    token_x,
    weight_dq,
    weight_uq_qr,
    weight_uk,
    weight_dkv_kr,
    rmsnorm_gamma_cq,
    rmsnorm_gamma_ckv,
    rope_cos,
    rope_sin,
    kv_cache,
    kr_cache,
    cache_index,
    cache_mode,
    **quantization,
):
    """MLAPO from 0.30, which gives each token a scale of its own."""
    assert (quantization["weight_quant_mode"], quantization["kv_cache_quant_mode"]) == (2, 0)

    def project(x, scales, weight, name):
        scale = quantization[f"dequant_scale_w_{name}"][0]
        return npu_quant_matmul(x, weight, scale, pertoken_scale=scales, output_dtype=rope_cos.dtype)

    hidden = token_x, quantization["dequant_scale_x"][:, 0]
    caches = {"epsilon": 1e-6, "cache_mode": {"PA_BSND": "PA", "PA_NZ": "PA_NZ"}[cache_mode]}
    kv = project(*hidden, weight_dkv_kr, "dkv_kr")
    npu_kv_rmsnorm_rope_cache(
        kv, rmsnorm_gamma_ckv, rope_cos, rope_sin, cache_index, kr_cache, kv_cache, **caches
    )

    query = rms_norm(project(*hidden, weight_dq, "dq"), rmsnorm_gamma_cq, 1e-6)[0]
    heads, width, _ = weight_uk.shape
    query = project(*npu_dynamic_quant(query), weight_uq_qr, "uq_qr").view(len(token_x), heads, -1)
    absorbed = torch.einsum("thc,hcl->thl", query[..., :width].float(), weight_uk.float()).to(query.dtype)
    rope = npu_interleave_rope(query[..., width:], rope_cos[:, None], rope_sin[:, None])
    return absorbed.contiguous(), rope, None, None, None


def _write(cache, slots, rows, is_nz):
    if is_nz:
        cache = cache.view(len(cache), -1, cache.shape[1], _NZ_WIDTH).transpose(1, 2)
    write_slots(cache, slots, rows)
