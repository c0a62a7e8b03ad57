"""Runs transformers' own layers of a decoder, with our paged attention in their interface."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from sidecar.errors import ConfigError
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.ops import Ops, torch_ops
from sidecar.kernels.reference.attention import attend_alone
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.meta_model import assign_weights, build_on_meta
from sidecar.models.transformers_spec import TransformersSpec, refusal

_INTERFACE = "sidecar"
# Some layers drop the keyword arguments that could have carried this.
_attention: ContextVar[Callable[..., torch.Tensor]] = ContextVar("sidecar_attention")
_UNDERSTOOD = {
    "dropout", "scaling", "softcap", "sliding_window", "position_ids", "use_cache", "is_causal",
    "output_attentions", "output_router_logits", "output_hidden_states", "return_dict",
}  # fmt: skip
_WAITING_OPS = {"item", "is_nonzero", "lift_fresh", "one_hot", "histc", "_grouped_mm"}
_PROBE_TOKENS, _PROBE_WINDOW = 12, 5


class TransformersDecoder:
    """Stands in for `Decoder`, and checks at start that it computes what transformers does."""

    def __init__(
        self, spec: TransformersSpec, weights: Mapping[str, torch.Tensor], ops: Ops
    ) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_INTERFACE, _through_interface)
        self.spec, self.weights = spec, weights
        self.ops = torch_ops()  # until the trial pass is over
        self._like = next(iter(weights.values()))
        self._no_rope = self._like.new_empty(1, 0)
        try:
            self.can_be_captured = self._probe()
        except ConfigError:
            raise
        except Exception as problem:
            raise refusal(spec.hf_config, f"a trial pass raised {problem!r:.300}") from problem
        self._use(self._build(spec.hf_config))
        self.ops = ops

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self._module.get_input_embeddings()(token_ids)

    def forward(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        caches = iter(batch.caches)
        restore = _attention.set(partial(self._attend, batch, caches))
        try:
            positions = batch.positions.long()[None]
            out = self._run_backbone(inputs_embeds=x[None], position_ids=positions, use_cache=False)
        finally:
            _attention.reset(restore)
        if next(caches, None) is not None:
            raise refusal(self.spec.hf_config, "some of its layers do not call attention")
        return out[0][0]

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """The model's own forward pass, whose backbone only hands on what it is given."""
        logits = self._module(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.to(hidden.dtype) if out is None else out.copy_(logits)

    def _build(self, config: Any) -> Any:
        module = assign_weights(build_on_meta(config, self.spec.task.kind), self.weights)
        module.config._attn_implementation = "eager"
        return module

    def _use(self, module: Any) -> None:
        module.config._attn_implementation = _INTERFACE
        self._module, backbone = module, getattr(module.base_model, "decoder", module.base_model)
        self._run_backbone, backbone.forward = backbone.forward, _Handed.on

    def _attend(
        self, batch: ForwardBatch, caches: Iterator[Any], *qkv: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        spec, cache = self.spec, next(caches, None)
        if unknown := {key for key in options if options[key] is not None} - _UNDERSTOOD:
            raise refusal(spec.hf_config, f"its attention takes {min(unknown)}")
        shapes = [(each.shape[1], each.shape[3]) for each in qkv]
        expected = [(spec.num_heads, spec.head_dim), (spec.num_kv_heads, spec.head_dim)]
        if cache is None or shapes[:2] != expected or shapes[2][1] > spec.head_dim:
            raise refusal(
                spec.hf_config,
                f"its attention has other layers or heads ({shapes}) than its config",
            )
        q, k, v = (each[0].transpose(0, 1).to(self._like.dtype) for each in qkv)
        joined = torch.cat([q, k, functional.pad(v, (0, spec.head_dim - v.shape[2]))], dim=1)
        cache = cache._replace(score_scale=options.get("scaling"), softcap=options.get("softcap"))
        q = self.ops.rope_and_store(
            joined.flatten(1)[None], cache, batch.positions, batch.slots, self._no_rope
        )
        return batch.attend(q, cache)[None, :, :, : v.shape[2]]

    @torch.inference_mode()
    def _probe(self) -> bool:
        """Give it a sequence back to front. Only attention may mix tokens, and only by position.

        Return whether the pass could be captured in a CUDA graph.
        """
        spec, config, device = self.spec, copy.deepcopy(self.spec.hf_config), self._like.device
        if any(spec.windows):
            config.sliding_window = _PROBE_WINDOW
        module = self._build(config)
        positions = torch.arange(_PROBE_TOKENS, device=device)
        ids = (positions * 7 + 3) % spec.vocab_size
        generates = spec.task.kind == "generate"
        expected = (module if generates else module.base_model)(ids[None], use_cache=False)[0][0]
        self._use(module)

        backwards = positions.flip(0)
        kv = self._like.new_zeros(2, 1, spec.num_kv_heads, _PROBE_TOKENS, spec.head_dim)
        caches = [LayerCache(kv, window and _PROBE_WINDOW) for window in spec.windows]
        watch = _WatchForWaits()

        def attend(q: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            waits = watch.waits
            out, watch.waits = attend_alone(q.flip(0), cache).flip(0), waits
            return out

        with watch:
            batch = ForwardBatch(backwards, backwards, caches, attend)
            actual = self.forward(self.embed(ids[backwards]), batch)
            actual = self.logits(actual) if generates else actual
        # The median, as rounding may send a token to another expert.
        errors = (actual.flip(0) - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        if not errors.median() < (1e-3 if self._like.dtype == torch.float32 else 0.08):
            reason = "it mixes tokens outside attention, or places them by other than position_ids"
            raise refusal(config, reason)
        return not watch.waits


def _through_interface(
    module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("its attention is not causal")
    return _attention.get()(q, k, v, attention_mask=attention_mask, **options), None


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
