"""A decoder that transformers' own layers compute: what they cache, and what rules out pages."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from sidecar.kv_cache.layout import CacheSpec, Full, Recurrent, Window
from sidecar.models.layer_config import layer_config
from sidecar.models.meta_model import not_pageable, text_model
from sidecar.models.rope import usable_positions
from sidecar.models.spec import DecoderShape, shape_of
from sidecar.models.task import Task
from sidecar.models.transformers_layout import TransformersLayout
from sidecar.models.transformers_mixers import recurrent_caches

_ATTENDING = {
    "full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "hybrid",
}  # fmt: skip
_RECURRING = {"linear_attention", "conv", "hybrid"}
_LAYER_TYPES = _ATTENDING | _RECURRING | {"mlp", "moe"}
_POSITIONS_IF_UNSTATED = 2**17


@dataclass(frozen=True)
class TransformersSpec(DecoderShape):
    """A decoder's shape, with the parameters that transformers' own class for it has.

    Its `windows` are those of the layers that store keys and values. `caches` starts with them.
    """

    caches: tuple[CacheSpec, ...]
    layout: TransformersLayout

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [*self.caches]

    def cache_spec(self, layer: int) -> CacheSpec:
        return self.caches[layer]

    @property
    def kv_shapes(self) -> list[tuple[int, int]]:
        return sorted({each[:2] for each in self.caches if isinstance(each, Full | Window)})

    @property
    def ends_where_sparse(self) -> bool:
        """Whether the model itself goes on past `max_positions`, with only some of its keys."""
        whole = shape_without_attention(self.hf_config, self.task).max_positions
        return bool(self.caches) and self.max_positions < whole

    @property
    def takes_embeddings(self) -> bool:
        config = self.hf_config
        is_wrapper = config.get_text_config() is not config  # which may replace some ids
        has_more_embeddings = getattr(config, "hidden_size_per_layer_input", 0)
        return not (is_wrapper or has_more_embeddings or config.model_type == "falcon_h1")

    @property
    def activation_width(self) -> int:
        """A guess from the widest layer. The experts of a token count as one layer."""
        config = self.hf_config.get_text_config()
        matrices = (x for x in self.layout.parameters if x.shape[1:] and "embed" not in x.name)
        widths = [max(each.shape[-2:]) for each in matrices]
        widest = max(width for width in [*widths, 0] if width != self.vocab_size)
        choices = (getattr(config, name, 0) for name in ("num_experts_per_tok", "top_k_experts"))
        return 8 * self.hidden_size + 4 * widest * next(filter(None, choices), 1)


def transformers_spec(
    whole_config: Any, task: Task, layout: TransformersLayout
) -> TransformersSpec:
    """Raise `NotPageable` for layers whose mixing of tokens we cannot take over."""
    kinds = getattr(whole_config.get_text_config(), "layer_types", None) or ()
    if others := {*kinds} - _LAYER_TYPES:
        raise not_pageable(whole_config, f"the engine has no {min(others)} layers")
    try:
        layers = _storing_layers(whole_config, task)
    except AttributeError as problem:
        reason = f"it has no attention of the usual shape: {problem}"
        raise not_pageable(whole_config, reason) from None
    # In 16 bits, the trial pass could miss so small a shift.
    if skipped_positions(layout.meta_model):
        raise not_pageable(
            whole_config, "it counts positions from its pad id, and skips that token"
        )
    # `is_backend_compatible` says no for some that do.
    source = sys.modules[type(text_model(layout.meta_model)).__module__]
    if layers and not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        raise not_pageable(whole_config, "it does not support transformers' attention interface")
    caches = [each.cache_spec(0) for each in layers] + _recurrent_layers(layout.meta_model, kinds)
    shape = layers[0] if layers else shape_without_attention(whole_config, task)
    shape = replace(
        shape,
        windows=tuple(each.windows[0] for each in layers),
        max_positions=min([shape.max_positions, *_dense_lengths(whole_config, kinds)]),
    )
    return TransformersSpec(**vars(shape), caches=tuple(caches), layout=layout)


def shape_without_attention(whole_config: Any, task: Task) -> DecoderShape:
    config = whole_config.get_text_config()
    if getattr(config, "max_position_embeddings", 0) > 0:
        positions = usable_positions(config)
    else:
        stated = (getattr(config, name, 0) for name in ("max_target_positions", "max_seq_len"))
        positions = next(filter(None, stated), _POSITIONS_IF_UNSTATED)
    return DecoderShape(
        whole_config, task, config.vocab_size, config.hidden_size, 0, 0, 0, (), positions
    )


def skipped_positions(meta_model: Any) -> int:
    """RoBERTa and its like count positions from after the pad id."""
    tables = (x for name, x in meta_model.named_modules() if name.endswith(".position_embeddings"))
    pad = getattr(next(tables, None), "padding_idx", None)
    return 0 if pad is None else pad + 1


def _storing_layers(whole_config: Any, task: Task) -> list[DecoderShape]:
    """Each layer that stores keys and values, as if it were a model's only one."""
    text, layers = whole_config.get_text_config(), []
    kinds = getattr(text, "layer_types", None)
    for index in range(text.num_hidden_layers - getattr(text, "num_kv_shared_layers", 0)):
        if kinds and kinds[index] not in _ATTENDING:
            continue
        config = layer_config(text, index)
        shape = shape_of(whole_config, config, task, slides=True)
        # Latent attention has narrower values, which are padded.
        shape["head_dim"] = getattr(config, "qk_head_dim", None) or shape["head_dim"]
        if getattr(config, "multi_query", 0) and not getattr(config, "new_decoder_architecture", 0):
            shape["num_kv_heads"] = 1
        shape["windows"] = (shape["windows"][index],)
        layers.append(DecoderShape(**shape))
    return layers


def _recurrent_layers(meta_model: Any, kinds: Any) -> list[Recurrent]:
    if not (recurring := [kind for kind in kinds if kind in _RECURRING]):
        return []
    if len(caches := recurrent_caches(meta_model)) != len(recurring):
        reason = f"its {recurring[0]} layers keep a state that the engine does not know"
        raise not_pageable(meta_model.config, reason)
    return [each for layer in caches for each in layer]


def _dense_lengths(whole_config: Any, kinds: Any) -> list[int]:
    """Up to these lengths, attention that chooses among keys takes them all."""
    config, lengths = whole_config.get_text_config(), []
    if "chunked_attention" in kinds:  # Llama 4's, which later scales its queries too
        lengths += [config.attention_chunk_size, getattr(config, "floor_scale", 2**31) - 1]
    if "indexed_attention" in kinds:
        budget = getattr(config, "index_topk", None) or getattr(config, "indexer_budget", None)
        if not budget:
            raise not_pageable(whole_config, "its config does not say how many keys are indexed")
        lengths.append(budget)
    return lengths
