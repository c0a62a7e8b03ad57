"""What our own decoder needs to know about a checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch

from sidecar.errors import ConfigError
from sidecar.kernels.cache import LayerCache, StateCache
from sidecar.kv_cache.layout import CacheSpec, Full, Recurrent, Window, stored_shape
from sidecar.models.architecture import Architecture, is_attention
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.data_parallel import ForOwnTokens
from sidecar.models.blocks.experts import Experts
from sidecar.models.families.table import DECODER_FAMILIES
from sidecar.models.gemma_vision import GEMMA_VISION
from sidecar.models.layer_config import layer_config, varying_fields
from sidecar.models.layout import BY_TOKENS, Layout, Parameter, plain
from sidecar.models.renames import transformers_renames
from sidecar.models.rope import check_rope, usable_positions
from sidecar.models.task import Task
from sidecar.models.vision import VISION_FAMILIES, VisionSpec
from sidecar.models.wrappers import (
    GEMMA4_WRAPPERS,
    OTHER_NAMES,
    TEXT_ONLY_WRAPPERS,
    Names,
    placeholder_ids,
)

HEAD = "lm_head.weight"
CLASSIFIER = "score.weight"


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
    def cache_layers(self) -> list[int]:
        """For each of `cache_specs` up to the last with keys and values: the layer that has it."""
        return [*range(self.num_layers)]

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
        return LayerCache(kv, x.size if isinstance(x := self.cache_spec(layer), Window) else None)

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
    """A decoder that runs on our own layers. Its head counts are those of its first attention."""

    architecture: Architecture
    vision: VisionSpec | None

    @cached_property
    def text_config(self) -> Any:
        return self.hf_config.get_text_config()

    @property
    def root(self) -> str:
        return "model" if self.text_config is self.hf_config else "model.language_model"

    @property
    def embedding(self) -> str:
        return f"{self.root}.{self.architecture.embedding}.weight"

    @property
    def final_norm(self) -> str:
        return f"{self.root}.{self.architecture.final_norm}"

    @cached_property
    def has_fp32_head(self) -> bool:
        return hasattr(self.hf_config, "enable_fp32_lm_head")

    @property
    def rope_dims(self) -> list[int]:
        return [x.attention.rope_dim if x.attention else 0 for x in self.architecture.layers]

    @property
    def experts(self) -> Experts | None:
        """Those of any layer that has some, as all are alike."""
        return next(iter(self.architecture.blocks(Experts)), None)

    @property
    def takes_embeddings(self) -> bool:
        return self.architecture.takes_embeddings

    @cached_property
    def activation_width(self) -> int:
        """An upper bound on the values that a token has alive at once."""
        layers, deep = self.architecture.layers, self.vision.deep_layers if self.vision else 0
        widest = max(sum(each.block.activation_width for each in x.sublayers) for x in layers)
        return (6 + deep) * self.hidden_size + widest

    @cached_property
    def _caches(self) -> list[tuple[int, CacheSpec]]:
        layers = enumerate(self.architecture.layers)
        return [(index, each) for index, layer in layers for each in layer.cache_specs]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [each for _, each in self._caches]

    @property
    def cache_layers(self) -> list[int]:
        return [layer for layer, _ in self._caches]

    def cache_spec(self, layer: int) -> CacheSpec:
        return self._caches[layer][1]

    @cached_property
    def layer_caches(self) -> list[list[int]]:
        """For each layer, where the caches that it reads are among `cache_specs`."""
        places: list[list[int]] = [[] for _ in range(self.num_layers)]
        for place, layer in enumerate(self.cache_layers):
            places[layer].append(place)
        sources = self.architecture.kv_sources
        return [places[sources.get(index, index)] for index in range(self.num_layers)]

    @property
    def kv_shapes(self) -> list[tuple[int, int]]:
        attentions = filter(None, (each.attention for each in self.architecture.layers))
        return sorted({(each.kv_heads, each.head_dim) for each in attentions})

    def embedded_ids(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Gemma 4 reads a sampled placeholder, which has no image, as padding."""
        is_padded = self.hf_config.model_type in GEMMA4_WRAPPERS
        for each in placeholder_ids(self.hf_config) if is_padded else ():
            token_ids = token_ids.masked_fill(token_ids == each, self.text_config.pad_token_id)
        return token_ids

    def split(self, ranks: int, attention_groups: int = 1) -> Self:
        """With the head counts of one tensor-parallel rank. Its `layout` is then of no use."""

        def split(block: Block) -> Block:
            if attention_groups > 1 and any(map(is_attention, block.leaves())):
                return ForOwnTokens(block.split(ranks // attention_groups), attention_groups)
            return block.split(ranks)

        own = self.architecture.mapped(split)
        return replace(self, architecture=own, **_attention_shape(own))

    @property
    def attention_weights(self) -> set[str]:
        layers = enumerate(self.architecture.layers)
        found = (
            x.attention.parameters(f"{self.root}.layers.{i}") for i, x in layers if x.attention
        )
        return {each.name for parameters in found for each in parameters}

    @cached_property
    def layout(self) -> Layout:
        architecture, hidden = self.architecture, self.hidden_size
        table, is_fp32 = partial(plain, cut=BY_TOKENS), self.has_fp32_head
        is_tied = self.hf_config.tie_word_embeddings
        parameters = [table(self.embedding, self.vocab_size, hidden, is_fp32=is_fp32 and is_tied)]
        if inputs := architecture.per_layer_inputs:
            parameters += inputs.shared_parameters(self.root)
        parameters += [*self._layer_parameters(), plain(f"{self.final_norm}.weight", hidden)]
        unused, renames = OTHER_NAMES.get(self.hf_config.model_type, Names())
        renames += architecture.renames
        unused += tuple(f"{self.root}.{x}".removeprefix("model.") for x in architecture.unused)
        # Last, so that the text model is rounded alike with it and without.
        tower = self.vision.parameters() if self.vision else []
        renames += self.vision.renames if self.vision else ()
        renames += transformers_renames(self.hf_config.model_type)
        names = renames, architecture.fused_modules
        if self.task.kind == "classify":
            parameters.append(plain(CLASSIFIER, len(self.task.labels), hidden))
        if self.task.kind != "generate":
            return Layout(parameters, {}, "model", (HEAD, *unused), *names)
        if is_tied:
            return Layout(parameters + tower, {HEAD: self.embedding}, "model", unused, *names)
        parameters.append(table(HEAD, self.vocab_size, hidden, is_fp32=is_fp32))
        return Layout(parameters + tower, {}, "model", unused, *names)

    def _layer_parameters(self) -> Iterator[Parameter]:
        for index, layer in enumerate(self.architecture.layers):
            yield from layer.parameters(f"{self.root}.layers.{index}", self.hidden_size)


def is_native(config: Any) -> bool:
    is_wrapper = config.model_type in (*VISION_FAMILIES, *TEXT_ONLY_WRAPPERS)
    text = config.text_config if is_wrapper else config
    allowed = {"head_dim", "num_key_value_heads"} if "gemma4" in text.model_type else set()
    return text.model_type in DECODER_FAMILIES and varying_fields(text) <= allowed


def takes_images(config: Any) -> bool:
    """A tower that some trainers lack is loaded only on request."""
    is_wanted = config.model_type not in TEXT_ONLY_WRAPPERS or hasattr(config, "enable_multimodal")
    return config.model_type in VISION_FAMILIES and is_wanted and bool(config.vision_config)


def ignores_logit_softcap(config: Any) -> bool:
    """Whether its text model states one. In transformers, only Gemma 4's wrapper applies that."""
    text = config.get_text_config()
    is_dropped = text is not config and config.model_type not in GEMMA4_WRAPPERS
    return is_dropped and is_native(config) and bool(getattr(text, "final_logit_softcapping", 0))


def decoder_spec(
    whole_config: Any, task: Task, architecture: Architecture | None = None
) -> ModelSpec:
    """Refuse by name whatever the decoder would not compute as transformers does."""
    config = whole_config.get_text_config()
    architecture = architecture or DECODER_FAMILIES[config.model_type](config)
    if ignores_logit_softcap(whole_config):
        architecture = replace(architecture, logit_softcap=None)
    check_rope(config, architecture.turns_part)
    embeds_text = whole_config.model_type == "llava_next" and task.kind != "generate"
    has_vision = takes_images(whole_config) and not embeds_text
    if has_vision and task.kind != "generate":
        raise ConfigError(f"a {whole_config.model_type} model generates, and does not {task.kind}")
    tower = GEMMA_VISION.get(whole_config.model_type, VisionSpec)
    shape = shape_of(whole_config, layer_config(config, 0), task, slides=False)
    return ModelSpec(
        **shape | _attention_shape(architecture),
        architecture=architecture,
        vision=tower(whole_config) if has_vision else None,
    )


def _attention_shape(architecture: Architecture) -> dict[str, Any]:
    attentions = [each.attention for each in architecture.layers]
    if not (first := next(filter(None, attentions), None)):
        raise ConfigError(
            'layer_types must have a full_attention layer; pass model_impl="transformers"'
        )
    return {
        "num_heads": first.heads,
        "num_kv_heads": first.kv_heads,
        "head_dim": first.head_dim,
        "windows": tuple(getattr(each, "window", None) for each in attentions),
    }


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
