"""Latent attention, with the gradients of plain attention over each head's keys and values."""

from collections.abc import Callable

import torch
from torch.nn import functional

from sidecar.kernels import latent as kernels
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.gradients.formula import ByFormula

_Attend = Callable[[torch.Tensor, LayerCache], torch.Tensor]


def latent_attention(
    attend_by_head: _Attend,
    attend: _Attend,
    plain: torch.Tensor,
    turned: torch.Tensor,
    up: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    """For a cache with pages of one token. Only `attend_by_head` needs gradients."""
    settings = cache._replace(kv=cache.kv.new_empty(0))  # so that the graph alone holds the cache

    def kernel(
        plain: torch.Tensor, turned: torch.Tensor, up: torch.Tensor, kv: torch.Tensor
    ) -> torch.Tensor:
        return kernels.latent_attention(attend, plain, turned, up, settings._replace(kv=kv))

    def formula(
        plain: torch.Tensor, turned: torch.Tensor, up: torch.Tensor, kv: torch.Tensor
    ) -> torch.Tensor:
        (heads, width, rank), dim, stored = up.shape, plain.shape[2], kv[0, :, 0]
        k, v = torch.einsum("tr,hdr->thd", stored[:, 0, :rank], up).split([dim, width - dim], 2)
        q, k = (
            torch.cat([plain, turned], 2),
            torch.cat([k, stored[..., rank:].expand(-1, heads, -1)], 2),
        )
        size = max(q.shape[2], v.shape[2])
        q, k, v = (functional.pad(each, (0, size - each.shape[2])) for each in (q, k, v))
        by_head = settings._replace(kv=torch.stack([k, v])[:, :, :, None], latent_dim=0)
        return attend_by_head(q, by_head)[..., : width - dim]

    return ByFormula.apply(kernel, formula, plain, turned, up, cache.kv)
