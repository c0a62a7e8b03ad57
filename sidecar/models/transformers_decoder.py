"""Runs transformers' own layers of a decoder, over our paged caches."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sidecar.errors import ConfigError
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.ops import Ops, torch_ops
from sidecar.kernels.reference.attention import attend_alone
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.meta_model import (
    assign_weights,
    build_on_meta,
    drop_towers,
    refusal,
    text_model,
)
from sidecar.models.transformers_mixers import Mixers, redirect
from sidecar.models.transformers_spec import TransformersSpec

_WAITING_OPS = {"item", "is_nonzero", "lift_fresh", "one_hot", "histc", "_grouped_mm"}
_PROBE_TOKENS, _PROBE_WINDOW = 12, 5


class TransformersDecoder:
    """Stands in for `Decoder`, and checks at start that it computes what transformers does."""

    def __init__(
        self, spec: TransformersSpec, weights: Mapping[str, torch.Tensor], ops: Ops
    ) -> None:
        self.spec, self.weights = spec, weights
        self._like = next(iter(weights.values()))
        self._takes_embeddings = spec.takes_embeddings
        try:
            self.can_be_captured = self._probe()
        except ConfigError:
            raise
        except Exception as problem:
            raise refusal(spec.hf_config, f"a trial pass raised {problem!r:.300}") from problem
        self._use(self._build(spec.hf_config))
        self.ops = ops

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        """The ids themselves, if the layers need those."""
        if not self._takes_embeddings:
            return token_ids.long()
        return self._module.get_input_embeddings()(token_ids)

    def forward(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        inputs = {"inputs_embeds" if self._takes_embeddings else "input_ids": x[None]}
        with Mixers(self.spec, self.ops, batch, self._like):
            positions = batch.positions.long()[None]
            return self._run_backbone(**inputs, position_ids=positions, use_cache=False)[0][0]

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """The model's own forward pass, whose backbone only hands on what it is given."""
        logits = self._module(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.to(hidden.dtype) if out is None else out.copy_(logits)

    def _build(self, config: Any) -> Any:
        drop_towers(module := build_on_meta(config, self.spec.task.kind))
        for each in (module.config, module.config.get_text_config()):
            each._attn_implementation = "eager"
        return assign_weights(module, self.weights)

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
        module = self._build(config)
        positions = torch.arange(_PROBE_TOKENS, device=device)
        ids = (positions * 7 + 3) % spec.vocab_size
        generates = spec.task.kind == "generate"
        expected = (module if generates else module.base_model)(ids[None], use_cache=False)[0][0]
        self._use(module)

        backwards, watch, ops = positions.flip(0), _WatchForWaits(), torch_ops()
        caches = [
            each._replace(window=each.window and _PROBE_WINDOW)
            if isinstance(each, LayerCache)
            else each
            for each in spec.blank_caches(self._like, 1, _PROBE_TOKENS)
        ]

        def in_order(mix: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            def call(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
                waits = watch.waits  # a reference may wait, and its kernel does not
                out, watch.waits = mix(x.flip(0), *arguments).flip(0), waits
                return out

            return call

        self.ops = ops._replace(convolve=in_order(ops.convolve), scan=in_order(ops.scan))
        batch = ForwardBatch.of_one_sequence(backwards, backwards, caches, in_order(attend_alone))
        with watch:
            actual = self.forward(self.embed(ids[backwards]), batch)
            actual = self.logits(actual) if generates else actual
        # The median, as rounding may send a token to another expert.
        errors = (actual.flip(0) - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        if not errors.median() < (1e-3 if self._like.dtype == torch.float32 else 0.08):
            reason = "it mixes tokens outside attention, or places them by other than position_ids"
            raise refusal(config, reason)
        return not watch.waits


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
