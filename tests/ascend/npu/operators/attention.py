"""Paged attention, and the writing of its caches."""

import torch

from .common import attend, read_tokens, spans, write_slots

_CAUSAL, _WINDOW = 3, 4  # values of sparse_mode


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    write_slots(key_cache, slot_indices, key)
    write_slots(value_cache, slot_indices, value)


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode, scatter_mode=None):
    assert cache_mode == "Norm", cache_mode
    if scatter_mode == "NHSD":
        key_cache, value_cache = key_cache.transpose(1, 2), value_cache.transpose(1, 2)
    _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    num_heads,
    num_key_value_heads,
    scale,
    input_layout,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table=None,
    block_size=0,
    query_rope=None,
    key_rope=None,
    sparse_mode=0,
    pre_tokens=None,
    next_tokens=None,
    atten_mask=None,  # sparse_mode implies it
    antiquant_mode=0,
    antiquant_scale=None,
    softmax_lse_flag=False,
):
    assert (input_layout, antiquant_scale) == ("TND", None)
    if query_rope is not None:
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    if block_table is None:
        sequences = [(key[span], value[span]) for span in spans(actual_seq_lengths_kv)]
    else:
        # A cache comes as [page, token, head x channel], or as [page, head, token, channel].
        key, value = (
            t.unflatten(-1, (num_key_value_heads, -1)) if t.dim() == 3 else t.transpose(1, 2)
            for t in (key, value)
        )
        assert key.shape[1:3] == (block_size, num_key_value_heads), key.shape
        sequences = [
            (read_tokens(key, pages, int(count)), read_tokens(value, pages, int(count)))
            for pages, count in zip(block_table, actual_seq_lengths_kv, strict=False)
        ]
    masks = {
        "causal": sparse_mode in (_CAUSAL, _WINDOW),
        "window": pre_tokens if sparse_mode == _WINDOW else None,
    }
    output = query.new_zeros(len(query), num_heads, value.shape[-1])
    lse = torch.full((len(query), num_heads, 1), -torch.inf)
    for span, (keys, values) in zip(spans(actual_seq_lengths), sequences, strict=False):
        if len(query[span]) and len(keys):
            output[span], lse[span, :, 0] = attend(query[span], keys, values, scale, **masks)
    return output, lse


def npu_attention_update(lses, outputs, update_type):
    """Merges attention over several parts of a context."""
    lses = torch.stack(lses)
    return (lses.softmax(0)[..., None] * torch.stack(outputs)).sum(0), lses.logsumexp(0)


def _npu_flash_attention(*, query, key, value, mask, seq_len, scale_value, num_heads, num_kv_heads, out):
    """The V0 engine's prefill. Its mask is causal."""
    for span in spans(seq_len.cumsum(0)):
        out[span] = attend(query[span], key[span], value[span], scale_value, causal=True)[0]


def _npu_paged_attention(
    *, query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table, context_lens, out
):
    """The V0 engine's decode step."""
    for row, (pages, count) in enumerate(zip(block_table, context_lens.tolist(), strict=True)):
        keys, values = (read_tokens(cache, pages, count) for cache in (key_cache, value_cache))
        out[row] = attend(query[row, None], keys, values, scale_value, causal=False)[0][0]
