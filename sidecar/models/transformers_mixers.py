"""Serves the calls in which transformers' layers mix tokens: attention, convolutions and scans."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from sidecar.config import PAGE_SIZE
from sidecar.kernels.cache import DeltaWeights, LayerCache, ScanWeights, StateCache
from sidecar.kernels.ops import Ops
from sidecar.kv_cache.layout import Recurrent, delta_cache
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.meta_model import not_pageable
from sidecar.models.replay import is_replayable, replay_cache
from sidecar.models.spec import DecoderShape

_INTERFACE = "sidecar"
_UNDERSTOOD = {
    "dropout", "scaling", "softcap", "sliding_window", "position_ids", "use_cache", "is_causal",
    "output_attentions", "output_router_logits", "output_hidden_states", "return_dict", "s_aux",
}  # fmt: skip


def recurrent_caches(model: Any) -> list[list[Recurrent]]:
    """For each module that we stand in for: what it keeps, in the order of its calls."""
    modules = [*filter(_stand_in_for, model.modules())]
    rows = PAGE_SIZE - 1 + max((_convolution_of(x).kernel_size[0] for x in modules), default=1)

    def caches(x: Any) -> Iterator[Recurrent]:
        stand_in, channels = _stand_in_for(x), _convolution_of(x).in_channels
        if stand_in is _replayed:
            yield replay_cache(x, rows)
        elif stand_in is _gated_delta:
            yield delta_cache(x.num_k_heads, x.num_v_heads, x.head_k_dim, x.head_v_dim, rows)
        else:
            yield Recurrent((), rows, channels)
        if stand_in is _mamba2:
            state = x.num_heads, x.ssm_state_size, x.head_dim
            yield Recurrent(state, rows, channels + x.num_heads)

    return [[*caches(each)] for each in modules]


def replayed_layers(model: Any) -> list[Any]:
    return [each for each in model.modules() if _stand_in_for(each) is _replayed]


def redirect(model: Any) -> None:
    """From now on, this model's layers call the `Mixers` of their forward pass."""
    from transformers import AttentionInterface

    AttentionInterface.register(_INTERFACE, _attend)
    for config in (model.config, model.config.get_text_config()):
        config._attn_implementation = _INTERFACE
    for module in model.modules():
        if forward := _stand_in_for(module):  # these have no interface
            module.forward = partial(forward, module)
        elif getattr(module, "indexer", None):
            module.indexer.forward = _index_nothing


class Mixers:
    """One forward pass's. Within its `with` block, each call takes the next cache of its kind."""

    def __init__(
        self,
        spec: DecoderShape,
        ops: Ops,
        replay: Callable[..., torch.Tensor],
        batch: ForwardBatch,
        like: torch.Tensor,
    ) -> None:
        self._replay = replay
        self._spec, self._ops, self._batch, self._no_rope = spec, ops, batch, like.new_empty(1, 0)
        self._kvs = (each for each in batch.caches if isinstance(each, LayerCache))
        self._states = (each for each in batch.caches if isinstance(each, StateCache))
        self._stored: list[tuple[weakref.ref[torch.Tensor], LayerCache]] = []

    def __enter__(self) -> None:
        self._restore = _current.set(self)

    def __exit__(self, kind: Any, *_: Any) -> None:
        _current.reset(self._restore)
        if kind is None and (next(self._kvs, None) or next(self._states, None)):
            raise not_pageable(self._spec.hf_config, "some of its layers do not call attention")

    def attend(self, *qkv: torch.Tensor, **options: Any) -> torch.Tensor:
        config, batch = self._spec.hf_config, self._batch
        if unknown := {key for key in options if options[key] is not None} - _UNDERSTOOD:
            raise not_pageable(config, f"its attention takes {min(unknown)}")
        # A layer that is given an earlier one's keys reads that one's cache.
        shared = next((cache for keys, cache in self._stored if keys() is qkv[1]), None)
        cache = shared or next(self._kvs, None)
        q, k, v = (each[0].transpose(0, 1).to(self._no_rope.dtype) for each in qkv)
        heads, dim = cache.kv.shape[2::2] if cache else (0, 0)
        expected = (self._spec.num_heads, dim), (heads, dim)
        if not cache or (q.shape[1:], k.shape[1:]) != expected or v.shape[2] > dim:
            shapes = [tuple(each.shape[1:]) for each in (q, k, v)]
            raise not_pageable(
                config, f"its attention has other layers or heads ({shapes}) than its config"
            )
        cache = cache._replace(
            score_scale=options.get("scaling"),
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )
        if not shared:
            self._stored.append((weakref.ref(qkv[1]), cache))
            joined = torch.cat([q, k, functional.pad(v, (0, dim - v.shape[2]))], dim=1).flatten(1)
            q = self._ops.rope_and_store(
                joined[None], cache, batch.positions, batch.slots, self._no_rope
            )
        return batch.attend(q.contiguous(), cache)[None, :, :, : v.shape[2]]

    def convolve(self, x: torch.Tensor, layer: Any) -> torch.Tensor:
        x, cache = self._next_state(x)
        return self._ops.convolve(x, layer.weight, layer.bias, cache.rings, self._batch.state_rows)

    def scan(self, x: torch.Tensor, weights: ScanWeights) -> torch.Tensor:
        return self._recur(self._ops.scan, x, weights)

    def delta_rule(self, x: torch.Tensor, weights: DeltaWeights, kept_beside: int) -> torch.Tensor:
        """The ring keeps `kept_beside` more values for each token than `x` has."""
        x, cache = self._next_state(x, kept_beside)
        return self._ops.delta_rule(x, weights, cache, self._batch.state_rows)

    def replay(self, x: torch.Tensor, layer: Any) -> torch.Tensor:
        return self._recur(self._replay, x, layer)

    def _recur(
        self, op: Callable[..., torch.Tensor], x: torch.Tensor, weights: Any
    ) -> torch.Tensor:
        x, cache = self._next_state(x)
        return op(x, weights, cache, self._batch.state_rows)

    def _next_state(self, x: torch.Tensor, kept_beside: int = 0) -> tuple[torch.Tensor, StateCache]:
        cache = next(self._states, None)
        if not cache or cache.rings.shape[2] != x.shape[1] + kept_beside:
            raise not_pageable(
                self._spec.hf_config, "it calls other convolutions than its modules have"
            )
        return x.to(cache.rings.dtype).contiguous(), cache


# Some layers drop the keyword arguments that could have carried this.
_current: ContextVar[Mixers] = ContextVar("sidecar_mixers")


def _attend(
    module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("its attention is not causal")
    if (indices := options.get("indices")) is not None and not indices.shape[-1]:
        attention_mask = options["indices"] = None  # both come from `_index_nothing`
    return _current.get().attend(q, k, v, attention_mask=attention_mask, **options), None


def _index_nothing(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """An indexer would choose every key, as the spec keeps the context within its budget."""
    return hidden_states.new_empty(*hidden_states.shape[:2], 0, dtype=torch.int32)


def _stand_in_for(module: Any) -> Callable[..., torch.Tensor] | None:
    """By the names of its parts, which checkpoints fix. The trial pass checks the result."""
    if all(hasattr(module, name) for name in ("in_proj", "conv1d", "dt_bias", "D", "n_groups")):
        return _mamba2
    if hasattr(module, "in_proj_qkv") and getattr(module, "activation", None) == "silu":
        return _gated_delta
    if re.match(r"Lfm\w+ShortConv", type(module).__name__):
        return _gated_convolution
    return _replayed if is_replayable(module) else None


def _convolution_of(module: Any) -> Any:
    return next(each for each in module.children() if isinstance(each, torch.nn.Conv1d))


def _gated_convolution(layer: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    before, after, x = layer.in_proj(hidden_states[0]).chunk(3, dim=1)
    return layer.out_proj(after * _current.get().convolve(before * x, layer.conv))[None]


def _replayed(layer: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return _current.get().replay(hidden_states[0], layer)[None]


def _gated_delta(layer: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    x = hidden_states[0]
    inputs = torch.cat([layer.in_proj_qkv(x), layer.in_proj_b(x), layer.in_proj_a(x)], dim=1)
    weights = DeltaWeights(layer.conv1d.weight, layer.A_log.float(), layer.dt_bias.float())
    keys_and_updates = layer.num_k_heads * layer.head_k_dim + layer.num_v_heads * layer.head_v_dim
    out = _current.get().delta_rule(inputs, weights, keys_and_updates).flatten(0, 1)
    return layer.out_proj(layer.norm(out, layer.in_proj_z(x).view_as(out)).view(1, len(x), -1))


def _mamba2(layer: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    from transformers.activations import ACT2FN

    x, mixers = hidden_states[0], _current.get()
    if hasattr(layer, "mup_vector"):  # Falcon-H1
        x = layer.in_proj(x * layer.ssm_in_multiplier) * layer.mup_vector.flatten()
    else:
        x = layer.in_proj(x)
    gate, x, steps = x.split([layer.intermediate_size, layer.conv_dim, layer.num_heads], dim=1)
    x = ACT2FN[layer.activation](mixers.convolve(x, layer.conv1d))
    weights = ScanWeights(layer.A_log, layer.dt_bias, layer.D, *map(float, layer.time_step_limit))
    out, gate = mixers.scan(torch.cat([x, steps], dim=1), weights).flatten(1)[None], gate[None]
    has_norm = getattr(layer, "mamba_rms_norm", True)
    out = layer.norm(out, gate) if has_norm else out * functional.silu(gate)
    return layer.out_proj(out.to(hidden_states.dtype))
