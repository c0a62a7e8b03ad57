"""The reference of `attention`: gather each row's keys, and let torch attend to them."""

from typing import NamedTuple

import torch
from torch.nn import functional

from sidecar.kernels.cache import LayerCache


class Gather(NamedTuple):
    """What rows with equally many queries read. It is the same for all layers of one window."""

    cells: torch.Tensor  # [row, kv_head, key], rows of the cache seen as [-1, dim]
    visible: torch.Tensor  # [row, 1, query, key]


def locate_keys(
    kv: torch.Tensor,
    page_table: torch.Tensor,
    kv_lens: torch.Tensor,
    query_len: int,
    window: int | None,
    last_keys: torch.Tensor | None = None,
) -> Gather:
    _, _, kv_heads, page_size, _ = kv.shape
    keys = torch.arange(int(kv_lens.max()), device=kv.device)
    positions = kv_lens[:, None] + torch.arange(-query_len, 0, device=kv.device)
    last = positions if last_keys is None else last_keys.view(positions.shape)
    visible = keys <= last[:, None, :, None]
    # An unwritten or freed slot may hold NaN, so the nearest key that the row sees stands in.
    written = keys.minimum(kv_lens[:, None] - 1)
    if window:
        visible &= keys > positions[:, None, :, None] - window
        written = written.maximum(positions[:, :1] - window + 1)
    pages = page_table.gather(1, written // page_size).long()[:, None]
    heads = torch.arange(kv_heads, device=kv.device)[:, None]
    return Gather((pages * kv_heads + heads) * page_size + (written % page_size)[:, None], visible)


def attend(q: torch.Tensor, cache: LayerCache, gather: Gather) -> torch.Tensor:
    """Attention for `q`, `[token, head, dim]`, whose tokens are grouped by row."""
    rows, kv_heads, _ = gather.cells.shape
    tokens, heads, dim = q.shape
    cells = cache.locate(gather.cells, kv_heads * cache.kv.shape[3])
    k = functional.embedding(cells, cache.kv[0].view(-1, dim))
    v = k if cache.latent_dim else functional.embedding(cells, cache.kv[1].view(-1, dim))
    if cache.scales is not None:
        k, v = ((each.float() * cache.scales[i]).to(q.dtype) for i, each in enumerate([k, v]))
    if tokens == rows:  # a KV head's query heads act as its queries, so its keys are read once
        out = _weigh(q.view(rows, kv_heads, -1, dim), k, v, gather.visible, cache)
    else:
        by_head = q.view(rows, -1, heads, dim).transpose(1, 2)
        out = _weigh(by_head, k, v, gather.visible, cache).transpose(1, 2)
    return out.reshape(tokens, heads, dim)[..., : cache.value_dim]


def attend_alone(q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
    """For one whole sequence, in a cache of one page."""
    table, length = torch.tensor([[0, len(q)]], device=q.device).split(1, dim=1)
    return attend(q, cache, locate_keys(cache.kv, table, length[0], len(q), cache.window))


def _weigh(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, cache: LayerCache
) -> torch.Tensor:
    if not cache.softcap and cache.sinks is None:
        return functional.scaled_dot_product_attention(
            q, k, v, visible, scale=cache.scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT).float() * cache.scaling
    if cache.softcap:
        scores = cache.softcap * torch.tanh(scores / cache.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if cache.sinks is not None:
        total = total.logaddexp(cache.sinks.float().view(q.shape[1], -1, 1))
    return (scores - total).exp().to(v.dtype) @ v
