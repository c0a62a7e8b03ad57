"""Runs transformers' own layers of a decoder, over our paged caches."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sidecar.errors import ConfigError
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.ops import Ops, torch_ops
from sidecar.kernels.reference.attention import attend_alone
from sidecar.models.agreement import EXACT, agree, error
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.meta_model import build_with_weights, in_engines_dtype, not_pageable, text_model
from sidecar.models.replay import check_replay, replay
from sidecar.models.transformers_mixers import Mixers, redirect, replayed_layers
from sidecar.models.transformers_spec import TransformersSpec

_WAITING_OPS = {"item", "is_nonzero", "lift_fresh", "one_hot", "histc", "_grouped_mm"}
_PROBE_TOKENS, _PROBE_WINDOW = 12, 5


class TransformersDecoder:
    """Stands in for `Decoder`, and checks at start that it computes what transformers does."""

    def __init__(
        self, spec: TransformersSpec, weights: Mapping[str, torch.Tensor], ops: Ops
    ) -> None:
        self.spec, self.weights = spec, weights
        self._replay: Callable[..., torch.Tensor] = replay
        self._like = in_engines_dtype(weights)
        self._takes_embeddings = spec.takes_embeddings
        try:
            self.can_be_captured = self._probe()
        except ConfigError:
            raise
        except Exception as problem:
            raise not_pageable(spec.hf_config, f"a trial pass raised {problem!r:.300}") from problem
        self._use(build_with_weights(spec.hf_config, spec.task.kind, weights))
        self.ops, self._replay = ops, replay

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        """The ids themselves, if the layers need those."""
        return self.token_embeddings(token_ids) if self._takes_embeddings else token_ids.long()

    def token_embeddings(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self._module.get_input_embeddings()(token_ids)

    def forward(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        inputs = {"inputs_embeds" if self._takes_embeddings else "input_ids": x[None]}
        with Mixers(self.spec, self.ops, self._replay, batch, self._like):
            positions = batch.positions.long()[None]
            return self._run_backbone(**inputs, position_ids=positions, use_cache=False)[0][0]

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """The model's own forward pass, whose backbone only hands on what it is given."""
        logits = self._module(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.to(self._like.dtype) if out is None else out.copy_(logits)

    def _use(self, module: Any) -> None:
        redirect(module)
        for each in module.modules():
            # Llama 4 would scale by a token's place in the batch. Within our context it is by 1.
            if hasattr(each, "attn_temperature_tuning"):
                each.attn_temperature_tuning = False
        base = module.base_model
        backbone = text_model(module) if base is module else getattr(base, "decoder", base)
        self._module = module
        self._run_backbone, backbone.forward = backbone.forward, _Handed.on

    @torch.inference_mode()
    def _probe(self) -> bool:
        """Give it a sequence back to front. Only `Mixers` may mix tokens, and only by position.

        Return whether the pass could be captured in a CUDA graph.
        """
        spec, config, device = self.spec, copy.deepcopy(self.spec.hf_config), self._like.device
        if any(spec.windows):
            config.get_text_config().sliding_window = _PROBE_WINDOW
        module = build_with_weights(config, spec.task.kind, self.weights)
        positions = torch.arange(_PROBE_TOKENS, device=device)
        ids = (positions * 7 + 3) % spec.vocab_size
        generates = spec.task.kind == "generate"
        expected = (module if generates else module.base_model)(ids[None], use_cache=False)[0][0]
        replayed = {type(each): each for each in replayed_layers(module)}
        for layer in replayed.values():
            check_replay(layer, config, self._like)
        self._use(module)

        watch = _WatchForWaits()
        forwards, backwards = (self._trial(ids, x, watch) for x in (positions, positions.flip(0)))
        # The first pass shows what rounding does, which in 16 bits could hide a fault.
        is_alike = error(backwards, expected) < 2 * error(forwards, expected) + EXACT
        if not (is_alike and agree(backwards, expected, self._like.dtype)):
            reason = "it mixes tokens outside attention, or places them by other than position_ids"
            raise not_pageable(config, reason)
        return not (watch.waits or replayed)

    def _trial(
        self, ids: torch.Tensor, order: torch.Tensor, watch: "_WatchForWaits"
    ) -> torch.Tensor:
        """A pass over `ids[order]`, whose mixers alone know the order. It is its own inverse."""
        caches = [
            each._replace(window=each.window and _PROBE_WINDOW)
            if isinstance(each, LayerCache)
            else each
            for each in self.spec.blank_caches(self._like, 1, _PROBE_TOKENS)
        ]

        def in_order(mix: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            def call(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
                waits = watch.waits  # a reference may wait, and its kernel does not
                out, watch.waits = mix(x[order], *arguments)[order], waits
                return out

            return call

        ops, names = torch_ops(), ("convolve", "scan", "delta_rule")
        mixing: dict[str, Any] = {name: in_order(getattr(ops, name)) for name in names}
        self.ops, self._replay = ops._replace(**mixing), in_order(replay)
        batch = ForwardBatch.of_one_sequence(order, order, caches, in_order(attend_alone))
        with watch if order[0] else nullcontext():  # watching is slow, and one pass tells
            out = self.forward(self.embed(ids[order]), batch)
            out = self.logits(out) if self.spec.task.kind == "generate" else out
        return out[order]


class _Handed(tuple[torch.Tensor]):
    """A backbone's output that has its hidden states and nothing else."""

    @classmethod
    def on(cls, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> "_Handed":
        return cls([inputs_embeds])

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class _WatchForWaits(TorchDispatchMode):
    """Notes on this thread whether an operation needs the host to wait for the device."""

    waits = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        tensors = [*filter(torch.is_tensor, torch.utils._pytree.tree_leaves([args, out]))]
        if name.startswith("index"):
            self.waits |= any(each.dtype == torch.bool for each in tensors)
        else:
            self.waits |= torch.Tag.dynamic_output_shape in op.tags
        self.waits |= torch.Tag.data_dependent_output in op.tags
        self.waits |= name in _WAITING_OPS
        self.waits |= len({each.device for each in tensors if each.ndim}) > 1
        return out
