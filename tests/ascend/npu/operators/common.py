"""Arithmetic that several operators share."""

import torch


def rms_norm(x, weight, epsilon):
    """Also gives the reciprocal of the root mean square."""
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * scale * weight.float()).to(x.dtype), scale


def rotate(x, cos, sin):
    """Rotary embedding, with channel i paired to i + width / 2."""
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


def write_slots(cache, slots, rows):
    """`cache` is [page, token, ...]. A negative slot is padding."""
    real = slots >= 0
    slots, page_size = slots[real].long(), cache.shape[1]
    cache[slots // page_size, slots % page_size] = rows[: len(real)][real].reshape(-1, *cache.shape[2:])


def read_tokens(cache, pages, count, start=0):
    """`count` of one sequence's tokens, from a cache of [page, token, ...]."""
    places, page_size = torch.arange(start, start + count), cache.shape[1]
    return cache[pages[places // page_size].long(), places % page_size]


def attend(query, key, value, scale, *, causal, window=None):
    """Attention and log-sum-exp for the last tokens of one sequence, as [token, head, channel]."""
    key, value = (t.float().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = torch.einsum("qhc,khc->hqk", query.float(), key) * scale
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    if causal:
        scores.masked_fill_(distance < 0, -torch.inf)
    if window is not None:
        scores.masked_fill_(distance > window, -torch.inf)
    return torch.einsum("hqk,khc->qhc", scores.softmax(-1), value), scores.logsumexp(-1).T


def spans(ends):
    """The slice of each sequence, from their cumulative lengths."""
    ends = [int(end) for end in ends]
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
