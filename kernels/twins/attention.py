"""The twin of `attention`: gather each row's keys, and let torch attend to them."""

from typing import NamedTuple

import torch
from torch.nn import functional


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
) -> Gather:
    _, _, kv_heads, page_size, _ = kv.shape
    keys = torch.arange(int(kv_lens.max()), device=kv.device)
    # Short rows are padded with their own last key, since an unwritten slot may hold NaN.
    written = keys.minimum(kv_lens[:, None] - 1)
    pages = page_table.gather(1, written // page_size).long()[:, None]
    heads = torch.arange(kv_heads, device=kv.device)[:, None]
    cells = (pages * kv_heads + heads) * page_size + (written % page_size)[:, None]
    positions = kv_lens[:, None] + torch.arange(-query_len, 0, device=kv.device)
    visible = keys <= positions[:, None, :, None]
    if window:
        visible &= keys > positions[:, None, :, None] - window
    return Gather(cells, visible)


def attend(q: torch.Tensor, kv: torch.Tensor, gather: Gather) -> torch.Tensor:
    """Attention for `q`, `[token, head, dim]`, whose tokens are grouped by row."""
    rows, kv_heads, _ = gather.cells.shape
    tokens, heads, dim = q.shape
    k, v = (functional.embedding(gather.cells, half.view(-1, dim)) for half in kv)
    if tokens == rows:  # a KV head's query heads act as its queries, so its keys are read once
        grouped = q.view(rows, kv_heads, -1, dim)
        out = functional.scaled_dot_product_attention(grouped, k, v, gather.visible)
    else:
        by_head = q.view(rows, -1, heads, dim).transpose(1, 2)
        out = functional.scaled_dot_product_attention(
            by_head, k, v, gather.visible, enable_gqa=True
        ).transpose(1, 2)
    return out.reshape(tokens, heads, dim)
