"""The head's forward pass with gradients, as it runs when it drafts a chain from each position.

At each depth there is a row for each position. It reads the state that its row made one depth
before. It attends to the first depth's keys up to its position, and to its own row's later ones.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch.nn import functional

from sidecar.kernels.cache import LayerCache
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import torch_ops
from sidecar.models.decoder import Decoder
from sidecar.models.drafts.model import DraftModel
from sidecar.models.forward_batch import ForwardBatch
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.transfer import Inputs


def with_gradients(head: DraftHead, weights: Mapping[str, torch.Tensor]) -> DraftModel:
    """The head over `weights`, in torch's own ops."""
    ops, target = torch_ops()._replace(add_rms_norm=_add_rms_norm), head.lender
    if isinstance(target, Decoder):
        target = copy.copy(target)
        target.ops = ops
    matrices = {
        module: Matrix(weights[f"{module}.weight"], weights.get(f"{module}.bias"))
        for module in head.store.matrices()
    }
    return head.model.over(weights, matrices, ops, target)


def unroll(
    model: DraftModel, states: torch.Tensor, inputs: Inputs, depth: int
) -> Iterator[torch.Tensor]:
    """The head's states at each depth. `inputs` are `batch_arrays`, and `states` their slots'."""
    size, positions, examples = len(states), inputs["positions"], inputs["examples"]
    rows = torch.arange(size, device=states.device)
    distances = (positions[:, None] - positions).masked_fill_(examples[:, None] != examples, -1)
    caches = model.spec.blank_caches(states, depth * size, 1)
    for level in range(depth):
        ahead, attend = (rows + level).clamp_(max=size - 1), partial(_attend, distances, level)
        batch = ForwardBatch(positions[ahead], rows + level * size, caches, attend)
        states = model.forward(model.embed(inputs["next_tokens"][ahead], states), batch)
        yield states


def _attend(
    distances: torch.Tensor, level: int, q: torch.Tensor, cache: LayerCache
) -> torch.Tensor:
    is_seen = distances >= 0
    if cache.window:
        is_seen &= distances < cache.window - level
    own = torch.eye(len(q), dtype=torch.bool, device=q.device)
    mask = torch.cat([is_seen, *[own] * level], dim=1)
    kv = cache.kv[:, : mask.shape[1], :, 0]
    # With a mask, torch's fused kernel takes no grouped heads.
    k, v = kv.repeat_interleave(q.shape[1] // kv.shape[2], dim=2).transpose(1, 2).split(1)
    q = q.transpose(0, 1)[None]
    out = functional.scaled_dot_product_attention(q, k, v, mask, scale=cache.scaling)
    return out[0].transpose(0, 1)


def _add_rms_norm(
    parts: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    offset: float,
    before: None,
    storage: None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """In one kernel each way, where the reference has a dozen in fp32."""
    total, scale = residual + parts.squeeze(0), weight + offset if offset else weight
    narrow = total.to(weight.dtype, copy=True)  # a head without a last norm adds to it in place
    return functional.rms_norm(narrow, weight.shape, scale, eps), total
