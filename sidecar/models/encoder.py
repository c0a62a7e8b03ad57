"""BERT and its relatives: transformers' own modules, computing with the engine's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from sidecar.models.layout import Layout, plain
from sidecar.models.meta_model import assign_weights, build_on_meta
from sidecar.models.pooling import pool
from sidecar.models.renames import transformers_renames
from sidecar.models.task import Task

_LIKE_ROBERTA = ("mpnet", "roberta", "xlm-roberta")  # they count positions from after the pad id
ENCODER_FAMILIES = ("bert", "deberta-v2", "distilbert", "electra", "modernbert", *_LIKE_ROBERTA)
_PRETRAINING_HEADS = (
    "pooler.", "cls.", "lm_head.", "vocab_", "lm_predictions.", "mask_predictions.",
    "discriminator_predictions.", "generator_", "head.", "decoder.",
)  # fmt: skip


@dataclass(frozen=True)
class EncoderSpec:
    """An encoder's config and task, and the sizes that follow from them."""

    hf_config: Any
    task: Task

    @property
    def vocab_size(self) -> int:
        return self.hf_config.vocab_size

    @property
    def max_positions(self) -> int:
        config = self.hf_config
        skipped = config.pad_token_id + 1 if config.model_type in _LIKE_ROBERTA else 0
        return config.max_position_embeddings - skipped

    @property
    def activation_width(self) -> int:
        """Values alive for a token, doubled for padding. Some families build all scores."""
        config = self.hf_config
        scores = config.num_attention_heads * min(self.max_positions, 1024)
        return 2 * (16 * config.hidden_size + 2 * scores)

    @cached_property
    def layout(self) -> Layout:
        model = self.meta_model()
        parameters = [plain(name, *each.shape) for name, each in model.named_parameters()]
        renames = transformers_renames(type(model).__name__, self.hf_config.model_type)
        return Layout(parameters, {}, model.base_model_prefix, _PRETRAINING_HEADS, renames)

    def meta_model(self) -> Any:
        module = build_on_meta(self.hf_config, self.task.kind)
        if self.task.kind == "embed" and hasattr(module, "pooler"):
            module.pooler = None
        return module


class Encoder:
    """Runs an encoder on a padded batch, for logits or embeddings."""

    def __init__(self, spec: EncoderSpec, weights: Mapping[str, torch.Tensor]) -> None:
        self.spec = spec
        self._module = assign_weights(spec.meta_model(), weights)
        self._has_segments = getattr(spec.hf_config, "type_vocab_size", 0) > 1

    def scores(
        self, token_ids: torch.Tensor, segments: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        """Logits or an embedding for each row of `token_ids`, which is padded on the right."""
        positions = torch.arange(token_ids.shape[1], device=token_ids.device).expand_as(token_ids)
        is_token = positions < lengths[:, None]
        extra = {"token_type_ids": segments} if self._has_segments else {}
        output = self._module(token_ids, attention_mask=is_token.long(), return_dict=True, **extra)
        if self.spec.task.kind == "classify":
            return output.logits.float()
        return pool(
            output.last_hidden_state[is_token], positions[is_token], lengths, self.spec.task
        )
