"""What our own decoder needs to know about a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.cache import LayerCache, StateCache
from sidecar.kv_cache.layout import CacheSpec, Full, Latent, Recurrent, Window, stored_shape
from sidecar.models.architectures import DECODER_FAMILIES, Traits
from sidecar.models.layout import (
    Layout,
    Parameter,
    linear,
    packed_experts,
    plain,
    transposed_experts,
)
from sidecar.models.rope import check_rope, usable_positions
from sidecar.models.task import Task
from sidecar.models.vision import VISION_FAMILIES, VisionSpec
from sidecar.models.wrappers import OTHER_NAMES, TEXT_ONLY_WRAPPERS, Names

HEAD = "lm_head.weight"
CLASSIFIER = "score.weight"
ROUTER_BIAS = "e_score_correction_bias"

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


@dataclass(frozen=True)
class DecoderShape:
    """The sizes of any decoder, which the KV pool and the attention backends need."""

    hf_config: Any
    task: Task
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees
    max_positions: int

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer caches. The pool's storage, budget and prefix hits follow from this."""
        return [*map(self.cache_spec, range(self.num_layers))]

    def cache_spec(self, layer: int) -> CacheSpec:
        heads, size = (self.num_kv_heads, self.head_dim), self.windows[layer]
        return Window(*heads, size) if size else Full(*heads)

    @property
    def recurrent_specs(self) -> list[Recurrent]:
        return [each for each in self.cache_specs if isinstance(each, Recurrent)]

    @property
    def kv_shapes(self) -> list[tuple[int, int]]:
        """Each count and size of KV heads that some layer has."""
        return [(self.num_kv_heads, self.head_dim)]

    @property
    def takes_embeddings(self) -> bool:
        """If not, its layers need the token ids themselves."""
        return True

    def cache(self, layer: int, kv: torch.Tensor) -> LayerCache:
        return LayerCache(kv, self.windows[layer])

    def blank_cache(
        self, layer: int, make: Callable[..., torch.Tensor], pages: int, page_size: int
    ) -> LayerCache | StateCache:
        """For a pass outside the pool. `make` is such as a tensor's `new_zeros`."""
        if isinstance(x := self.cache_spec(layer), Recurrent):
            return StateCache(make(1, *x.shape, dtype=torch.float32), make(1, x.rows, x.width))
        return self.cache(layer, make(stored_shape(x, pages, page_size)))

    def blank_caches(
        self, like: torch.Tensor, pages: int, page_size: int
    ) -> list[LayerCache | StateCache]:
        layers = range(len(self.cache_specs))
        return [self.blank_cache(layer, like.new_zeros, pages, page_size) for layer in layers]


@dataclass(frozen=True)
class ModelSpec(DecoderShape):
    """A decoder that runs on our own layers: its traits, and the parameters that it has."""

    traits: Traits
    activation: str
    vision: VisionSpec | None

    @cached_property
    def text_config(self) -> Any:
        return self.hf_config.get_text_config()

    @property
    def root(self) -> str:
        return "model" if self.text_config is self.hf_config else "model.language_model"

    @property
    def embedding(self) -> str:
        return f"{self.root}.embed_tokens.weight"

    @property
    def rope_dim(self) -> int:
        return self.traits.latent.rope_dim if self.traits.latent else self.head_dim

    @property
    def activation_width(self) -> int:
        """An upper bound on the values that a token has alive at once."""
        mlp = 3 * getattr(self.text_config, "intermediate_size", 0)
        if experts := self.traits.experts:
            routed = experts.choices * (2 * experts.width + self.hidden_size) + 3 * experts.count
            mlp = max(mlp, routed + 3 * experts.shared_width)
        mixing = (5 + 4 * self.traits.gates_attention) * self.num_heads * self.head_dim
        if recurrence := self.traits.recurrence:
            mixing = max(mixing, 4 * sum(recurrence.widths))
        deep = self.vision.deep_layers if self.vision else 0
        return (6 + deep) * self.hidden_size + mlp + mixing

    def cache_spec(self, layer: int) -> CacheSpec:
        if (recurrence := self.traits.recurrence) and layer in recurrence.layers:
            return recurrence.cache_spec
        if latent := self.traits.latent:
            return Latent(latent.rank + latent.rope_dim)
        return super().cache_spec(layer)

    def cache(self, layer: int, kv: torch.Tensor) -> LayerCache:
        traits = self.traits
        scoring, rank = (
            (traits.score_scale, traits.score_softcap),
            traits.latent and traits.latent.rank,
        )
        return LayerCache(kv, self.windows[layer], *scoring, latent_dim=rank or 0)

    def is_sparse(self, layer: int) -> bool:
        return self.traits.experts is not None and layer in self.traits.experts.layers

    @cached_property
    def layout(self) -> Layout:
        parameters = [plain(self.embedding, self.vocab_size, self.hidden_size)]
        for index in range(self.num_layers):
            parameters += self._layer_parameters(index)
        parameters.append(plain(f"{self.root}.norm.weight", self.hidden_size))
        unused, renames = OTHER_NAMES.get(self.hf_config.model_type, Names())
        renames += self.traits.renames
        unused += (f"layers.{self.num_layers}.",) * self.traits.has_draft_layer
        # Last, so that the text model is rounded alike with it and without.
        tower = self.vision.parameters() if self.vision else []
        renames += self.vision.renames if self.vision else ()
        if self.task.kind == "classify":
            parameters.append(plain(CLASSIFIER, len(self.task.labels), self.hidden_size))
        if self.task.kind != "generate":
            return Layout(parameters, {}, "model", (HEAD, *unused), renames)
        if self.hf_config.tie_word_embeddings:
            return Layout(parameters + tower, {HEAD: self.embedding}, "model", unused, renames)
        parameters.append(plain(HEAD, self.vocab_size, self.hidden_size))
        return Layout(parameters + tower, {}, "model", unused, renames)

    def _layer_parameters(self, index: int) -> list[Parameter]:
        hidden, traits, layer = self.hidden_size, self.traits, f"{self.root}.layers.{index}"
        if traits.recurrence and index in traits.recurrence.layers:
            mixer = traits.recurrence.parameters(f"{layer}.linear_attn", hidden)
        elif traits.latent:
            mixer = traits.latent.parameters(f"{layer}.self_attn", hidden, self.num_heads)
        else:
            mixer = self._attention(f"{layer}.self_attn")
        norms = ["post_attention", *["pre_feedforward", "post_feedforward"] * traits.norms_outputs]
        return [
            plain(f"{layer}.input_layernorm.weight", hidden),
            *mixer,
            *(plain(f"{layer}.{norm}_layernorm.weight", hidden) for norm in norms),
            *self._feed_forward(f"{layer}.mlp", self.is_sparse(index)),
        ]

    def _attention(self, block: str) -> list[Parameter]:
        hidden, traits = self.hidden_size, self.traits
        q, kv = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        widths = {"q_proj": q << traits.gates_attention, "k_proj": kv, "v_proj": kv}
        head_norms = ["q_norm", "k_norm"] if traits.qk_norm else []
        return [
            *linear(block, "qkv_proj", hidden, traits.qkv_bias, **widths),
            *(plain(f"{block}.{norm}.weight", self.head_dim) for norm in head_norms),
            *[plain(f"{block}.sinks", self.num_heads)] * traits.has_sinks,
            *linear(block, "o_proj", q, traits.output_bias, o_proj=hidden),
        ]

    def _feed_forward(self, block: str, is_sparse: bool) -> list[Parameter]:
        hidden, experts = self.hidden_size, self.traits.experts
        if not (experts and is_sparse):
            return self._mlp(block, self.text_config.intermediate_size)
        router = plain(f"{block}.{experts.router}.weight", experts.count, hidden)
        if experts.clamp:
            return [
                router,
                plain(f"{block}.{experts.router}.bias", experts.count),
                *transposed_experts(f"{block}.experts", experts.count, hidden, experts.width),
            ]
        parameters = [
            router._replace(is_fp32=experts.routes_in_fp32),
            *packed_experts(f"{block}.experts", experts.count, hidden, experts.width),
        ]
        if experts.routing.is_sigmoid:
            bias = plain(f"{block}.{experts.router}.{ROUTER_BIAS}", experts.count)
            parameters.append(bias._replace(is_fp32=True))
        if experts.shared_width:
            parameters += self._mlp(f"{block}.{experts.shared}", experts.shared_width)
        if experts.gates_shared:
            parameters.append(plain(f"{block}.shared_expert_gate.weight", 1, hidden))
        return parameters

    def _mlp(self, block: str, width: int) -> list[Parameter]:
        hidden, has_bias = self.hidden_size, self.traits.mlp_bias
        return [
            *linear(block, "gate_up_proj", hidden, has_bias, gate_proj=width, up_proj=width),
            *linear(block, "down_proj", width, has_bias, down_proj=hidden),
        ]


def is_native(config: Any) -> bool:
    is_wrapper = config.model_type in (*VISION_FAMILIES, *TEXT_ONLY_WRAPPERS)
    text = config.text_config if is_wrapper else config
    return text.model_type in DECODER_FAMILIES and not varies_by_layer(text)


def takes_images(config: Any) -> bool:
    """A tower that some trainers lack is loaded only on request."""
    is_wanted = config.model_type not in TEXT_ONLY_WRAPPERS or hasattr(config, "enable_multimodal")
    return config.model_type in VISION_FAMILIES and is_wanted


def varies_by_layer(config: Any) -> bool:
    return bool(getattr(config, "per_layer_attributes", None))


def decoder_spec(whole_config: Any, task: Task) -> ModelSpec:
    """Refuse by name whatever the decoder would not compute as transformers does."""
    config = whole_config.get_text_config()
    traits = DECODER_FAMILIES[config.model_type](config)
    if config is not whole_config:  # the head is then the wrapper's, which has no cap
        traits = replace(traits, logit_softcap=None)
    activation = config.hidden_activation if traits.norms_outputs else config.hidden_act
    if activation not in _ACTIVATIONS:
        raise ConfigError(
            f'activation {activation!r} is not supported; model_impl="transformers" runs '
            "transformers' own layers instead"
        )
    check_rope(config, traits.turns_part)
    if traits.experts:
        traits.experts.check()
    has_vision = takes_images(whole_config)
    if has_vision and task.kind != "generate":
        raise ConfigError(f"a {whole_config.model_type} model generates, and does not {task.kind}")
    shape = shape_of(whole_config, config, task, traits.slides)
    if traits.latent:
        shape |= traits.latent.kernel_shape(shape["num_heads"])
    return ModelSpec(
        **shape,
        traits=traits,
        activation=_ACTIVATIONS[activation],
        vision=VisionSpec(whole_config) if has_vision else None,
    )


def shape_of(whole_config: Any, config: Any, task: Task, slides: bool) -> dict[str, Any]:
    """The fields of a `DecoderShape`, from the `config` of the text model or one of its layers."""
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        raise ConfigError("a decoder with is_causal=false is not supported")
    heads = config.num_attention_heads
    window = getattr(config, "sliding_window", None) if slides else None
    kinds = config.layer_types if hasattr(type(config), "layer_types") else None
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    return {
        "hf_config": whole_config,
        "task": task,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_heads": heads,
        "num_kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "windows": tuple(window if kind == "sliding_attention" else None for kind in kinds),
        "max_positions": usable_positions(config),
    }
