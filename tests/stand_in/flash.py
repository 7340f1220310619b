"""A plain reference for the kernel under torch's `varlen_attn`, which refuses what the real one refuses."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def _check(query, key, value, query_starts, key_starts, most_queries, most_keys, dtypes):
    assert query.dtype in dtypes and query.dtype == key.dtype == value.dtype, "FlashAttention takes half precision."
    assert query.ndim == key.ndim == 3 and key.shape == value.shape and query.shape[2] == key.shape[2]
    assert query.shape[1] % key.shape[1] == 0 and query.shape[2] % 8 == 0 and query.shape[2] <= 256
    assert all(states.stride(-1) == 1 for states in (query, key, value))
    assert query_starts.shape == key_starts.shape == (len(query_starts),)
    for starts, states, most in ((query_starts, query, most_queries), (key_starts, key, most_keys)):
        assert starts.dtype == torch.int32 and starts.is_contiguous()
        assert starts[0] == 0 and starts[-1] == len(states) and (starts.diff() >= 0).all()
        assert starts.diff()[query_starts.diff() > 0].max() <= most


def _sequences(query, key, query_starts, key_starts, is_causal, scale, left, right):
    """For each: its queries' and its keys' slices, and its weights [heads, queries, keys]. The ends are aligned."""
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        if a < b:
            ahead = torch.arange(d - c) - torch.arange(d - c - (b - a), d - c)[:, None]
            right = 0 if is_causal else right
            hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
            scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * scale
            yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _widened(query, key, value):
    groups = query.shape[1] // key.shape[1]
    return query.float(), *(states.float().repeat_interleave(groups, 1) for states in (key, value))


def _options(query, is_causal, scale=None, window_size_left=-1, window_size_right=-1, **others):
    assert all(value is None for value in others.values())
    return is_causal, scale or query.shape[2] ** -0.5, window_size_left, window_size_right


@contextmanager
def flash_kernel(dtypes=(torch.float16, torch.bfloat16)):
    @torch.autocast("cpu", enabled=False)
    def forward(query, key, value, query_starts, key_starts, most_queries, most_keys, dropout, is_causal, _, **more):
        _check(query, key, value, query_starts, key_starts, most_queries, most_keys, dtypes)
        output, options = torch.empty_like(query), _options(query, is_causal, **more)
        query, key, value = _widened(query, key, value)
        for queries, keys, weights in _sequences(query, key, query_starts, key_starts, *options):
            output[queries] = torch.einsum("hqk,khd->qhd", weights, value[keys])
        return output, torch.zeros(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))

    @torch.autocast("cpu", enabled=False)
    def backward(grad, query, key, value, _, __, query_starts, key_starts, *rest, **more):
        results, options = [torch.empty_like(s) for s in (query, key, value)], _options(query, rest[3], **more)
        query, key, value = _widened(query, key, value)
        by_query, by_key, by_value = (torch.zeros(states.shape) for states in (query, key, value))
        for queries, keys, weights in _sequences(query, key, query_starts, key_starts, *options):
            by_weight = torch.einsum("qhd,khd->hqk", grad[queries].float(), value[keys])
            by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True)) * options[1]
            by_query[queries] = torch.einsum("hqk,khd->qhd", by_score, key[keys])
            by_key[keys] = torch.einsum("hqk,qhd->khd", by_score, query[queries])
            by_value[keys] = torch.einsum("hqk,qhd->khd", weights, grad[queries].float())
        wide = by_query, by_key, by_value
        return tuple(r.copy_(w.unflatten(1, (r.shape[1], -1)).sum(2)) for r, w in zip(results, wide, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
