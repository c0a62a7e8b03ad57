"""The last resort: transformers' model as it is, with its own cache, one sequence at a time."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch

from sidecar.errors import ConfigError
from sidecar.models.mllama_vision import MllamaVision
from sidecar.models.task import Task
from sidecar.models.transformers_layout import TransformersLayout
from sidecar.models.transformers_spec import (
    TransformersSpec,
    shape_without_attention,
    skipped_positions,
)
from sidecar.models.vision import VisionSpec
from sidecar.protocol.images import PromptImages

# Under these, models take their cache and give it back.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class UnpagedSpec(TransformersSpec):
    """A decoder that keeps nothing in our pages, so that they only count its tokens."""

    why_not_paged: str | None  # None if the caller chose this
    vision: VisionSpec | None = None

    @property
    def takes_embeddings(self) -> bool:
        return False

    @property
    def activation_width(self) -> int:
        return super().activation_width + self.vocab_size // 2  # a prompt's logits come at once


def unpaged_spec(
    config: Any, task: Task, layout: TransformersLayout, why_not_paged: str | None
) -> UnpagedSpec:
    if task.kind != "generate":
        raise ConfigError('model_impl="unpaged" needs a model that generates')
    shape = shape_without_attention(config, task)
    positions = shape.max_positions - skipped_positions(layout.meta_model)
    shape = replace(shape, max_positions=min([positions, *_causal_lengths(config)]))
    if vision := MllamaVision(config) if cross_attends(config) else None:
        layout = replace(layout, parameters=layout.parameters + vision.parameters())
    return UnpagedSpec(
        **vars(shape), caches=(), layout=layout, why_not_paged=why_not_paged, vision=vision
    )


def cross_attends(config: Any) -> bool:
    """Whether it is to take images, which our pages have no place for."""
    return config.model_type == "mllama" and hasattr(config, "enable_multimodal")


def _causal_lengths(config: Any) -> list[int]:
    """Past these, a pass's length decides which keys a token sees. No short trial shows that."""
    if config.model_type == "big_bird" and config.attention_type == "block_sparse":
        return [(5 + 2 * config.num_random_blocks) * config.block_size]
    return [config.keep_window_size] if config.model_type == "doge" else []


@dataclass
class Sequence:
    """The tokens that a model has computed for one request, and its cache of them, if any."""

    token_ids: torch.Tensor
    cache: Any = None


class UnpagedDecoder:
    """Extends sequences. Without `has_cache`, it computes each whole again for every token."""

    def __init__(self, module: Any, has_cache: bool) -> None:
        self._module, self._arguments = module, inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), "")
        self.has_cache = has_cache and bool(self._cache_name)

    def begin(
        self, token_ids: torch.Tensor, images: PromptImages | None, known: dict[bytes, torch.Tensor]
    ) -> Sequence:
        """An empty sequence for a prompt. `known` has the features of images, by digest."""
        return Sequence(token_ids[:0])

    def extend(
        self, sequence: Sequence, token_ids: torch.Tensor, num_logits: int, **inputs: Any
    ) -> torch.Tensor:
        """Add a whole prompt or one token. Return the logits of the last `num_logits` tokens."""
        sequence.token_ids = whole = torch.cat([sequence.token_ids, token_ids])
        options: dict[str, Any] = {"use_cache": self.has_cache, "return_dict": True}
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = num_logits
        if sequence.cache is None:  # without a mask, some take the pad id for padding
            token_ids, options["attention_mask"] = whole, torch.ones_like(whole)[None]
        else:
            options[self._cache_name] = sequence.cache
        output = self._module(input_ids=token_ids[None], **options, **inputs)
        if self.has_cache:
            sequence.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        return output.logits[0, -num_logits:]
