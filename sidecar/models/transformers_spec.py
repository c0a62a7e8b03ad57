"""A decoder that transformers' own layers compute: its parameters, and what rules it out."""

import functools
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch

from sidecar.errors import ConfigError
from sidecar.models.layout import (
    NUMBERED_EXPERTS,
    Layout,
    Parameter,
    Renames,
    packed_experts,
    plain,
)
from sidecar.models.meta_model import build_on_meta
from sidecar.models.spec import CLASSIFIER, HEAD, DecoderShape, shape_of
from sidecar.models.task import Task

_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class TransformersSpec(DecoderShape):
    """A decoder's shape, with the parameters that transformers' own class for it has."""

    @property
    def activation_width(self) -> int:
        """A guess from the widest layer. The experts of a token count as one layer."""
        config = self.hf_config
        widths = [max(each.shape[-2:]) for each in self.layout.parameters if each.shape[1:]]
        widest = max(width for width in [*widths, 0] if width != self.vocab_size)
        return 8 * self.hidden_size + 4 * widest * (getattr(config, "num_experts_per_tok", 0) or 1)

    @functools.cached_property
    def layout(self) -> Layout:
        meta_model = build_on_meta(self.hf_config, self.task.kind)
        first_names = {id(each): name for name, each in meta_model.named_parameters()}
        every = meta_model.named_parameters(remove_duplicate=False)
        owners = {name: first_names[id(each)] for name, each in every}
        shapes = {name: tuple(each.shape) for name, each in meta_model.named_parameters()}
        _check_modules(meta_model, self.task, owners)
        parameters = [
            _as_experts(name, shapes)
            or plain(name, *shapes[name])._replace(is_fp32=_stays_in_fp32(name, meta_model))
            for name in shapes
        ]
        parameters += [
            plain(name, *each.shape)._replace(is_fp32=each.dtype == torch.float32)
            for name, each in meta_model.state_dict().items()
            if name not in owners  # a buffer that checkpoints have, such as a router's bias
        ]
        aliases = {name: owner for name, owner in owners.items() if name != owner}
        if len(set(aliases.values())) < len(aliases):
            raise refusal(self.hf_config, "it ties more than two names to one tensor")
        unused = () if self.task.kind == "generate" else (HEAD,)
        return Layout(
            parameters, aliases, meta_model.base_model_prefix, unused, _renames(meta_model)
        )


def transformers_spec(config: Any, task: Task) -> TransformersSpec:
    if config.is_encoder_decoder:
        raise refusal(config, "it has an encoder beside its decoder")
    if (text := config.get_text_config()) is not config:
        raise refusal(config, f"its text model, a {text.model_type}, is within a wrapper")
    if others := {*(getattr(config, "layer_types", None) or ())} - _LAYER_TYPES:
        raise refusal(config, f"its {min(others)} layers are neither full nor sliding attention")
    try:
        shape = shape_of(config, task, slides=True)
    except AttributeError as problem:
        raise refusal(config, f"it has no attention of the usual shape: {problem}") from None
    # Latent attention has narrower values, which are padded.
    shape["head_dim"] = getattr(config, "qk_head_dim", None) or shape["head_dim"]
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", 0):
        shape["num_kv_heads"] = 1
    spec = TransformersSpec(**shape)
    _ = spec.layout  # refuses what no update could carry
    return spec


def refusal(config: Any, reason: str) -> ConfigError:
    return ConfigError(f"model type {config.model_type!r} cannot run on paged KV: {reason}")


def _check_modules(meta_model: Any, task: Task, parameters: dict[str, Any]) -> None:
    config = meta_model.config
    # `is_backend_compatible` says no for some that do.
    if not hasattr(sys.modules[type(meta_model).__module__], "ALL_ATTENTION_FUNCTIONS"):
        raise refusal(config, "it does not support transformers' attention interface")
    for name, tensor in meta_model.state_dict().items():
        if not (tensor.is_floating_point() and tensor.ndim):
            raise refusal(config, f"{name} is no array of floats, so no update would carry it")
    head = {name for name in parameters if not name.startswith(f"{meta_model.base_model_prefix}.")}
    if task.kind == "classify" and head != {CLASSIFIER}:
        raise refusal(config, f"its classifier is more than {CLASSIFIER}")


def _stays_in_fp32(name: str, meta_model: Any) -> bool:
    """As `from_pretrained` keeps some routers: rounded, they would choose other experts."""
    patterns = getattr(meta_model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _as_experts(name: str, shapes: dict[str, tuple[int, ...]]) -> Parameter | None:
    """Checkpoints have a tensor for each expert."""
    block = name.rpartition(".")[0]
    match shapes.get(f"{block}.gate_up_proj"), shapes.get(f"{block}.down_proj"):
        case (count, doubled, hidden), down if down == (count, hidden, doubled // 2):
            packed = packed_experts(block, count, hidden, doubled // 2)
            return next((each for each in packed if each.name == name), None)
    return None


def _renames(meta_model: Any) -> Renames:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    keys = (type(meta_model).__name__, meta_model.config.model_type)
    steps = [step for key in keys for step in get_checkpoint_conversion_mapping(key) or ()]
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    pairs = [(step.source_patterns[0], step.target_patterns[0]) for step in renamings]
    return *pairs, *NUMBERED_EXPERTS
