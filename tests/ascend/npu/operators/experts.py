"""Mixtures of experts."""

import torch

from .basic import npu_swiglu
from .common import spans
from .quantized import npu_dynamic_quant, npu_quant_matmul

_COUNTS = 1  # a value of group_list_type; 0 stands for their running sum


def moe_gating_top_k(
    logits,
    *,
    k,
    k_group,
    group_count,
    group_select_mode,
    renorm,
    norm_type,
    routed_scaling_factor,
    eps,
    bias_opt,
    out_flag,
):
    assert k_group == group_count == 1
    scores = logits.float().sigmoid() if norm_type else logits.float().softmax(-1)
    experts = (scores if bias_opt is None else scores + bias_opt).topk(k).indices
    weights = scores.gather(1, experts)
    if renorm or norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(logits.dtype), experts.int(), scores


def npu_moe_gating_top_k(logits, *, bias, **options):
    return moe_gating_top_k(logits, bias_opt=bias, **options)


def npu_moe_init_routing_v2(
    x,
    experts,
    *,
    scale,
    active_num,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    active_expert_range,
    quant_mode,
):
    """Sorts the tokens by expert. Those of other ranks' experts come last, and have the row -1."""
    first, end = active_expert_range
    is_ours = (first <= experts.flatten()) & (experts.flatten() < end)
    local = torch.where(is_ours, experts.flatten() - first, end - first)
    order = local.argsort(stable=True)
    tokens = order // experts.shape[1]
    x, scale = npu_dynamic_quant(x) if quant_mode == 1 else (x, scale)
    counts = local[is_ours].bincount(minlength=end - first)
    return (
        x[tokens],
        torch.where(is_ours, order.argsort(), -1),
        counts,
        scale if scale is None else scale[tokens],
    )


def npu_moe_init_routing_custom(*args, **kwargs):
    return npu_moe_init_routing_v2(*args, **kwargs)


def npu_grouped_matmul(
    x,
    weight,
    *,
    group_list,
    group_list_type,
    split_item,
    group_type,
    bias=None,
    scale=None,
    per_token_scale=None,
    output_dtype=None,
):
    assert (bias, group_type) == (None, 0)
    (x,), (weights,) = x, weight
    product = torch.zeros(len(x), weights.shape[-1])
    for expert, span in enumerate(spans(group_list.cumsum(0) if group_list_type == _COUNTS else group_list)):
        product[span] = x[span].float() @ weights[expert].float() * (scale[0][expert] if scale else 1)
    if per_token_scale:
        product *= per_token_scale[0][:, None]
    return [product.to(output_dtype or x.dtype)]


def grouped_matmul_swiglu_quant_weight_nz(x, weight, weight_scale, x_scale, group_list, bias, swiglu_limit):
    assert not swiglu_limit
    scales = {"scale": [weight_scale], "per_token_scale": [x_scale], "output_dtype": torch.float32}
    groups = {"group_list": group_list, "group_list_type": 0, "split_item": 2, "group_type": 0}
    (product,) = npu_grouped_matmul([x], [weight], bias=bias, **groups, **scales)
    return *npu_dynamic_quant(npu_swiglu(product)), None


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    outputs = permuted_tokens[sorted_indices.long()].float().unflatten(0, probs.shape)
    # For another rank's expert the weight is 0 and the row arbitrary. A padding token's row may hold NaN.
    return (outputs * probs[..., None]).where(probs[..., None] != 0, 0).sum(1).to(permuted_tokens.dtype)


def dispatch_ffn_combine(
    *, x, weight1, weight2, scale1, scale2, expert_idx, probs, swiglu_limit, out, **routing
):
    """Fused MC2: sends each token to its experts' ranks, and sums what comes back."""
    from vllm.distributed import get_ep_group  # vLLM must not load before the stand-ins are installed

    assert not swiglu_limit
    ranks = get_ep_group()
    batches = [None] * ranks.world_size
    torch.distributed.all_gather_object(batches, (x, expert_idx, probs), ranks.cpu_group)
    tokens, experts, weights = map(torch.cat, zip(*batches, strict=True))

    def project(inputs, weight, scale):
        quantized, token_scales = npu_dynamic_quant(inputs)
        scale = scale.int().view(torch.float32)  # its bits come in an int64
        return npu_quant_matmul(
            quantized, weight, scale, pertoken_scale=token_scales, output_dtype=torch.float32
        )

    (ups,), (downs,) = weight1, weight2
    up_scales, down_scales = (scales[0].view(len(ups), -1) for scales in (scale1, scale2))
    total = torch.zeros(tokens.shape)
    for local, expert in enumerate(
        range(ranks.rank_in_group * len(ups), (ranks.rank_in_group + 1) * len(ups))
    ):
        output = project(
            npu_swiglu(project(tokens, ups[local], up_scales[local])), downs[local], down_scales[local]
        )
        total += output * (weights * (experts == expert)).sum(1, keepdim=True)
    torch.distributed.all_reduce(total, group=ranks.cpu_group)
    out.copy_(total.split([len(batch[0]) for batch in batches])[ranks.rank_in_group])
