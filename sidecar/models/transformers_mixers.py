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
from sidecar.kernels.cache import LayerCache, ScanWeights, StateCache
from sidecar.kernels.ops import Ops
from sidecar.kv_cache.layout import Recurrent
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.meta_model import refusal
from sidecar.models.spec import DecoderShape

_INTERFACE = "sidecar"
_UNDERSTOOD = {
    "dropout", "scaling", "softcap", "sliding_window", "position_ids", "use_cache", "is_causal",
    "output_attentions", "output_router_logits", "output_hidden_states", "return_dict", "s_aux",
}  # fmt: skip


def recurrent_caches(model: Any) -> list[list[Recurrent]]:
    """For each module that we stand in for: what its convolution keeps, and then its scan."""
    modules = [*filter(_stand_in_for, model.modules())]
    rows = PAGE_SIZE - 1 + max((_convolution_of(x).kernel_size[0] for x in modules), default=1)

    def caches(x: Any) -> Iterator[Recurrent]:
        yield Recurrent((), rows, _convolution_of(x).in_channels)
        if _stand_in_for(x) is _mamba2:
            state = x.num_heads, x.ssm_state_size, x.head_dim
            yield Recurrent(state, rows, x.conv_dim + x.num_heads)

    return [[*caches(each)] for each in modules]


def redirect(model: Any) -> None:
    """From now on, this model's layers call the `Mixers` of their forward pass."""
    from transformers import AttentionInterface

    AttentionInterface.register(_INTERFACE, _attend)
    for config in (model.config, model.config.get_text_config()):
        config._attn_implementation = _INTERFACE
    for module in model.modules():
        if forward := _stand_in_for(module):  # these have no interface
            module.forward = partial(forward, module)


class Mixers:
    """One forward pass's. Within its `with` block, each call takes the next cache of its kind."""

    def __init__(
        self, spec: DecoderShape, ops: Ops, batch: ForwardBatch, like: torch.Tensor
    ) -> None:
        self._spec, self._ops, self._batch, self._no_rope = spec, ops, batch, like.new_empty(1, 0)
        self._kvs = (each for each in batch.caches if isinstance(each, LayerCache))
        self._states = (each for each in batch.caches if isinstance(each, StateCache))
        self._stored: list[tuple[weakref.ref[torch.Tensor], LayerCache]] = []

    def __enter__(self) -> None:
        self._restore = _current.set(self)

    def __exit__(self, kind: Any, *_: Any) -> None:
        _current.reset(self._restore)
        if kind is None and (next(self._kvs, None) or next(self._states, None)):
            raise refusal(self._spec.hf_config, "some of its layers do not call attention")

    def attend(self, *qkv: torch.Tensor, **options: Any) -> torch.Tensor:
        config, batch = self._spec.hf_config, self._batch
        if unknown := {key for key in options if options[key] is not None} - _UNDERSTOOD:
            raise refusal(config, f"its attention takes {min(unknown)}")
        # A layer that is given an earlier one's keys reads that one's cache.
        shared = next((cache for keys, cache in self._stored if keys() is qkv[1]), None)
        cache = shared or next(self._kvs, None)
        q, k, v = (each[0].transpose(0, 1).to(self._no_rope.dtype) for each in qkv)
        heads, dim = cache.kv.shape[2::2] if cache else (0, 0)
        expected = (self._spec.num_heads, dim), (heads, dim)
        if not cache or (q.shape[1:], k.shape[1:]) != expected or v.shape[2] > dim:
            shapes = [tuple(each.shape[1:]) for each in (q, k, v)]
            raise refusal(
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
        out = self._ops.convolve(x, layer.weight, layer.bias, cache.rings, self._batch.state_rows)
        self._batch.remember(x, cache)
        return out

    def scan(self, x: torch.Tensor, weights: ScanWeights) -> torch.Tensor:
        x, cache = self._next_state(x)
        out = self._ops.scan(x, weights, cache, self._batch.state_rows)
        self._batch.remember(x, cache)
        return out

    def _next_state(self, x: torch.Tensor) -> tuple[torch.Tensor, StateCache]:
        cache = next(self._states, None)
        if not cache or cache.rings.shape[2] != x.shape[1]:
            raise refusal(self._spec.hf_config, "it calls other convolutions than its modules have")
        return x.to(cache.rings.dtype).contiguous(), cache


# Some layers drop the keyword arguments that could have carried this.
_current: ContextVar[Mixers] = ContextVar("sidecar_mixers")


def _attend(
    module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("its attention is not causal")
    return _current.get().attend(q, k, v, attention_mask=attention_mask, **options), None


def _stand_in_for(module: Any) -> Callable[..., torch.Tensor] | None:
    """By the names of its parts, which checkpoints fix. The trial pass checks the result."""
    if all(hasattr(module, name) for name in ("in_proj", "conv1d", "dt_bias", "D", "n_groups")):
        return _mamba2
    return _gated_convolution if re.match(r"Lfm\w+ShortConv", type(module).__name__) else None


def _convolution_of(module: Any) -> Any:
    return next(each for each in module.children() if isinstance(each, torch.nn.Conv1d))


def _gated_convolution(layer: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    before, after, x = layer.in_proj(hidden_states[0]).chunk(3, dim=1)
    return layer.out_proj(after * _current.get().convolve(before * x, layer.conv))[None]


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
