"""What computes a training pass: the engine's kernels, or on the CPU, their references."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from sidecar.errors import ConfigError, require_extra
from sidecar.kernels import attention_plan, chip
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.matrix import Scheme, largest, quantize
from sidecar.kernels.ops import Ops, torch_ops
from sidecar.kernels.recurrence_plan import plan_chunks, plan_prefills
from sidecar.kernels.reference import attention as reference
from sidecar.kernels.reference import layers, tree_recurrence
from sidecar.models.blocks.latent_attention import LatentAttention
from sidecar.models.spec import ModelSpec
from sidecar.runner.transfer import upload
from sidecar.training.prefix_tree import PrefixTree

_Attend = Callable[[torch.Tensor, LayerCache], torch.Tensor]


class Backend(NamedTuple):
    """Functions with gradients, for one tree of tokens. Its caches have pages of one token."""

    ops: Ops
    attend: _Attend
    score: Callable[..., tuple[torch.Tensor, torch.Tensor | None]]  # logprobs and entropies
    quantize: Callable[[torch.Tensor, Scheme], tuple[torch.Tensor, torch.Tensor]]


def backend_for(
    tree: PrefixTree,
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    kv_dtype: torch.dtype | None,
) -> Backend:
    if device.type == "cuda":
        return triton_backend(tree, spec, dtype, device, kv_dtype)
    return reference_backend(tree, spec, kv_dtype)


def reference_backend(tree: PrefixTree, spec: ModelSpec, kv_dtype: torch.dtype | None) -> Backend:
    def rope_and_store(qkv: torch.Tensor, cache: LayerCache, *arguments: Any) -> torch.Tensor:
        return layers.rope_and_store(qkv, cache._replace(scales=None), *arguments)

    def attend(q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        if kv_dtype:
            cache = _rounded(cache, kv_dtype)
        outputs, queries = [], q.split([new for _, new in tree.branches])
        for own, (path, new) in zip(queries, tree.branches, strict=True):
            table = torch.as_tensor(path, device=q.device)[None]
            length = torch.as_tensor([len(path)], device=q.device)
            keys = reference.locate_keys(cache.kv, table, length, new, cache.window)
            outputs.append(reference.attend(own, cache, keys))
        return torch.cat(outputs)

    def score(
        logits: torch.Tensor, tokens: torch.Tensor, temperature: float, has_entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        logprobs = (logits.float() / temperature).log_softmax(1)
        entropies = -(logprobs.exp() * logprobs).sum(1) if has_entropy else None
        return logprobs.gather(1, tokens[:, None])[:, 0], entropies

    ops = torch_ops()._replace(rope_and_store=rope_and_store)
    if spec.recurrent_specs:
        ops = _over_tree(ops, tree_recurrence, _chunks(tree.parents, spec, torch.device("cpu")))
    return Backend(ops, attend, score, quantize)


def _rounded(cache: LayerCache, kv_dtype: torch.dtype) -> LayerCache:
    """To what 8 bits hold. The gradients pass straight through."""
    assert cache.scales is not None
    kv, scales, limit = cache.kv.detach(), cache.scales.view(2, 1, 1, 1, 1), largest(kv_dtype)
    held = (kv / scales).clamp(-limit, limit).to(kv_dtype).float() * scales
    return cache._replace(kv=held.to(kv.dtype) + (cache.kv - kv), scales=None)


def triton_backend(
    tree: PrefixTree,
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    kv_dtype: torch.dtype | None,
) -> Backend:
    require_extra("gpu", "triton")
    from sidecar.kernels.gradients import latent, recurrence
    from sidecar.kernels.gradients.ops import gradient_ops
    from sidecar.kernels.gradients.scoring import Score
    from sidecar.kernels.quantize import quantize_weight

    ops, has_gradients = gradient_ops(), torch.is_grad_enabled()
    ops = ops._replace(rope_and_store=partial(ops.rope_and_store, kv_dtype=kv_dtype))
    if spec.recurrent_specs:
        parents = tree.parents
        arrays, counts = plan_prefills(parents, tree.positions, spec.recurrent_specs[0].rows)
        prefills = recurrence.Prefills(counts, **upload(arrays, device))
        ops = _over_tree(ops, recurrence, prefills, _chunks(parents, spec, device))
    for sizes in spec.architecture.blocks(LatentAttention)[:1]:
        dim = max(sizes.plain_dim + sizes.rope_dim, sizes.value_dim)
        by_head = replace(spec, num_kv_heads=spec.num_heads, head_dim=dim)
        expanded = _tree_attention(tree, by_head, dtype, device, has_gradients)
        ops = ops._replace(latent_attention=partial(latent.latent_attention, expanded))
        over_latents = _tree_attention(tree, spec, dtype, device, False)
        return Backend(ops, over_latents, Score.apply, quantize_weight)
    settings = dtype, device, has_gradients, kv_dtype
    by_shape: dict[tuple[int, ...], _Attend] = {
        (heads, dim): _tree_attention(
            tree, replace(spec, num_kv_heads=heads, head_dim=dim), *settings
        )
        for heads, dim in spec.kv_shapes
    }

    def attend(q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        return by_shape[cache.kv.shape[2::2]](q, cache)

    return Backend(ops, attend, Score.apply, quantize_weight)


def _over_tree(ops: Ops, module: ModuleType, *plans: Any) -> Ops:
    names = "convolve", "delta_rule", "scan"
    return ops._replace(**{name: partial(getattr(module, name), *plans) for name in names})


def _tree_attention(
    tree: PrefixTree,
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    has_gradients: bool,
    kv_dtype: torch.dtype | None = None,
) -> _Attend:
    from sidecar.kernels.attention import Work
    from sidecar.kernels.gradients import attention
    from sidecar.runner.attention.triton_backend import BatchInvariantAttention

    if spec.head_dim not in range(16, 513, 2):
        raise ConfigError(f"the kernels take even head sizes from 16 to 512, not {spec.head_dim}")
    gpu, shape = chip.of(device), (spec.head_dim, dtype.itemsize)
    tiling, _ = BatchInvariantAttention(spec, dtype, kv_dtype or dtype, device).tilings(None)
    paths, new = zip(*tree.branches, strict=True)
    items = attention_plan.plan_branches(np.array(new), np.array([*map(len, paths)]), tiling)
    arrays = {"page_table": np.concatenate(paths), "positions": tree.positions, "items": items}
    work = Work(tiling, **upload(arrays, device))

    backward, plans = attention.backward_tiling(*shape, gpu), {}
    pieces = max(4 * gpu.multiprocessors // spec.num_kv_heads, 1)
    for window in {*spec.windows} if has_gradients else ():
        arrays = attention.plan_backward(tree.positions, tree.ends, window, backward, pieces)
        plans[window] = attention.TreeWork(backward, **upload(arrays, device))

    def attend(q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        return attention.tree_attention(q, cache, work, plans.get(cache.window), kv_dtype)

    return attend


def _chunks(parents: np.ndarray, spec: ModelSpec, device: torch.device) -> tree_recurrence.Chunks:
    arrays, sizes = plan_chunks(parents, spec.recurrent_specs[0].taps)
    return tree_recurrence.Chunks(sizes, **upload(arrays, device))
