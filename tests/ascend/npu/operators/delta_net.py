"""Gated DeltaNet (GDN): a short convolution, then a recurrence. Each keeps a state."""

import itertools

import torch
from torch.nn.functional import silu, softplus

from .common import rms_norm, spans

_PREFILL = 0  # a value of run_mode


def causal_conv1d_fn(
    x,
    weight,
    bias,
    *,
    conv_states,
    query_start_loc,
    cache_indices,
    has_initial_state,
    activation,
    pad_slot_id,
    null_block_id,
    head_num=0,
):
    """A prefill."""
    slots = [None if slot in (pad_slot_id, null_block_id) else slot for slot in _first_slots(cache_indices)]
    output = _convolve(x, weight, bias, conv_states, query_start_loc, slots, activation, has_initial_state)
    return output.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num else output


def causal_conv1d_update(
    x,
    state,
    weight,
    *,
    bias,
    activation,
    conv_state_indices,
    query_start_loc,
    max_query_len,
    null_block_id,
    out,
    num_accepted_tokens=None,
):
    """A decode step."""
    slots = [None if slot in (-1, null_block_id) else slot for slot in _first_slots(conv_state_indices)]
    return out.copy_(
        _convolve(x, weight, bias, state, query_start_loc, slots, activation, accepted=num_accepted_tokens)
    )


def npu_causal_conv1d_custom(
    output,
    x,
    weight,
    *,
    conv_state,
    bias_opt,
    query_start_loc_opt,
    cache_indices_opt,
    initial_state_mode_opt,
    num_accepted_tokens_opt,
    activation_mode,
    pad_slot_id,
    run_mode,
):
    """Either of the two above."""
    slots = [None if slot == pad_slot_id else slot for slot in _first_slots(cache_indices_opt)]
    resumes = initial_state_mode_opt if run_mode == _PREFILL else None
    arguments = conv_state, query_start_loc_opt, slots, activation_mode, resumes, num_accepted_tokens_opt
    return output.copy_(_convolve(x, weight, bias_opt, *arguments))


def _first_slots(indices):
    return indices.view(len(indices), -1)[:, 0].tolist()


def _convolve(x, weight, bias, state, starts, slots, activation, resumes=None, accepted=None):
    """The state is a sequence's last inputs. With drafts it has theirs too, in case they are accepted."""
    output, history = torch.zeros_like(x), len(weight) - 1
    for index, (span, slot) in enumerate(zip(spans(starts[1:]), slots, strict=False)):
        if slot is None or not len(x[span]):
            continue
        start = 0 if accepted is None else int(accepted[index]) - 1
        inputs = torch.cat([state[slot, start : start + history], x[span]])
        if resumes is not None and not resumes[index]:
            inputs[:history] = 0
        mixed = (inputs.float().unfold(0, len(weight), 1) * weight.float().T).sum(-1)
        mixed = mixed if bias is None else mixed + bias
        output[span] = silu(mixed) if activation else mixed
        kept = inputs[-history:] if accepted is None else inputs[1:]
        state[slot, : len(kept)] = kept
    return output


def recurrent_gated_delta_rule(
    query,
    key,
    value,
    state,
    *,
    g,
    beta,
    scale,
    actual_seq_lengths,
    ssm_state_indices,
    num_accepted_tokens=None,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    A_log=None,  # noqa: N803
    dt_bias=None,
):
    """A decode step. It keeps the state after each token, since any of them may be the last accepted."""
    assert use_qk_l2norm_in_kernel == use_gate_in_kernel == use_beta_sigmoid_in_kernel
    if use_gate_in_kernel:
        query, key = l2norm_fwd(query), l2norm_fwd(key)
        (g,), (beta,) = npu_fused_gdn_gating(A_log, g, beta, dt_bias)
    output = torch.zeros_like(value)
    for index, (start, end) in enumerate(itertools.pairwise(actual_seq_lengths.cumsum(0).tolist())):
        if start == end:
            continue
        slots = ssm_state_indices[index] if ssm_state_indices.dim() == 2 else ssm_state_indices[start:]
        now = state[slots[0 if num_accepted_tokens is None else num_accepted_tokens[index] - 1]]
        for t, slot in zip(range(start, end), slots, strict=False):
            output[t], now = _step(now, query[t], key[t], value[t], g[t], beta[t], scale)
            state[slot] = now
    return output


def npu_recurrent_gated_delta_rule(*args, ssm_state_indices, **kwargs):
    return recurrent_gated_delta_rule(*args, ssm_state_indices=ssm_state_indices.flatten(), **kwargs)


def gather_ssm_states(states, slots, has_initial_state):
    gathered = states[slots.long()]
    clear_ssm_states(gathered, has_initial_state)
    return gathered


def scatter_ssm_states_(states, slots, source):
    states[slots.long()] = source


def chunk_gated_delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, use_qk_l2norm_in_kernel, **metadata):
    """A prefill. Its states are transposed."""
    if use_qk_l2norm_in_kernel:
        q, k = l2norm_fwd(q), l2norm_fwd(k)
    output, final_state = torch.zeros_like(v), initial_state.clone()
    for index, span in enumerate(spans(cu_seqlens[1:])):
        now = initial_state[index].mT
        for t in range(span.start, span.stop):
            output[0, t], now = _step(now, *(x[0, t] for x in (q, k, v, g, beta)), k.shape[-1] ** -0.5)
        final_state[index] = now.mT
    return output, final_state


def chunk_gated_delta_rule_fwd(q, k, v, g, beta, *, initial_state, layout, state_v_first, **options):
    assert not any(map(options.get, ["use_exp2", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"]))
    if layout == "BNSD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    state = initial_state.mT if state_v_first else initial_state
    output, state = chunk_gated_delta_rule(q, k, v, g, beta, state, **options)
    return output.contiguous(), state.mT if state_v_first else state


def _step(state, query, key, value, decay, beta, scale):
    """One token's output, and the next state, which is [head, value channel, key channel]."""
    query, key = (t.float().repeat_interleave(len(value) // len(t), 0)[..., None] for t in (query, key))
    state = state.float() * decay.float().exp()[:, None, None]
    surprise = (value.float()[..., None] - state @ key) * beta.float()[:, None, None]
    state = state + surprise * key.mT
    return (state @ query)[..., 0] * scale, state


def l2norm_fwd(x, eps=1e-6):
    return (x.float() * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def npu_fused_gdn_gating(a_log, a, b, dt_bias, beta=1.0, threshold=20.0):
    decay = -a_log.float().exp() * softplus(a.float() + dt_bias.float(), beta, threshold)
    return decay[None], b.sigmoid()[None]


def fused_gdn_gating_patch(*args, output_raw_beta=False):
    assert not output_raw_beta
    return npu_fused_gdn_gating(*args)


def clear_ssm_states(states, has_initial_state):
    states[~has_initial_state.bool()] = 0


def layer_norm_fwd_npu(
    x, weight, bias, eps, *, z, group_size, norm_before_gate, is_rms_norm, activation="silu", out=None
):
    assert (bias, group_size, norm_before_gate, is_rms_norm) == (None, None, True, True)
    assert activation in ("silu", "swish")
    normed, scale = rms_norm(x, weight, eps)
    return torch.mul(normed, silu(z).reshape_as(x), out=out), None, scale


def fused_qkvzba_split_reshape_cat(qkvz, ba, key_heads, value_heads, key_width, value_width):
    """Both inputs are grouped by key head."""
    values = value_heads // key_heads * value_width
    *qkv, z = qkvz.unflatten(1, (key_heads, -1)).split([key_width, key_width, values, values], -1)
    b, a = ba.unflatten(1, (key_heads, -1)).chunk(2, -1)
    mixed = torch.cat([part.flatten(1) for part in qkv], -1)
    return mixed, z.reshape(len(z), value_heads, value_width), b.flatten(1), a.flatten(1)
