"""A decoder that transformers' own layers compute: its parameters, and what rules it out."""

import functools
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch

from sidecar.kv_cache.layout import CacheSpec, Full, Recurrent, Window
from sidecar.models.layer_config import layer_config
from sidecar.models.layout import (
    NUMBERED_EXPERTS,
    Layout,
    Parameter,
    Renames,
    packed_experts,
    plain,
)
from sidecar.models.meta_model import build_on_meta, drop_towers, refusal, text_model
from sidecar.models.spec import CLASSIFIER, HEAD, DecoderShape, shape_of
from sidecar.models.task import Task
from sidecar.models.transformers_mixers import recurrent_caches

_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention", "hybrid"}
_RECURRING = {"linear_attention", "conv", "hybrid"}
_LAYER_TYPES = _ATTENDING | _RECURRING | {"mlp", "moe"}


@dataclass(frozen=True)
class TransformersSpec(DecoderShape):
    """A decoder's shape, with the parameters that transformers' own class for it has.

    Its `windows` are those of the layers that store keys and values. `caches` starts with them.
    """

    caches: tuple[CacheSpec, ...]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [*self.caches]

    def cache_spec(self, layer: int) -> CacheSpec:
        return self.caches[layer]

    @property
    def kv_shapes(self) -> list[tuple[int, int]]:
        return sorted({each[:2] for each in self.caches if isinstance(each, Full | Window)})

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

    @functools.cached_property
    def layout(self) -> Layout:
        meta_model = build_on_meta(self.hf_config, self.task.kind)
        backbone = meta_model.base_model_prefix
        towers = [name.removeprefix(f"{backbone}.") for name in drop_towers(meta_model)]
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
        unused = (*towers, *_unread(meta_model), *[HEAD] * (self.task.kind != "generate"))
        return Layout(parameters, aliases, backbone, unused, _renames(meta_model))


def transformers_spec(whole_config: Any, task: Task) -> TransformersSpec:
    if whole_config.is_encoder_decoder:
        raise refusal(whole_config, "it has an encoder beside its decoder")
    config = whole_config.get_text_config()
    if others := {*(getattr(config, "layer_types", None) or ())} - _LAYER_TYPES:
        raise refusal(whole_config, f"the engine has no {min(others)} layers")
    try:
        layers = _storing_layers(whole_config, task)
    except AttributeError as problem:
        raise refusal(whole_config, f"it has no attention of the usual shape: {problem}") from None
    recurrent = _recurrent_layers(whole_config, task)
    if not layers:
        raise refusal(whole_config, "none of its layers has attention")
    shape: dict[str, Any] = layers[0] | {"windows": tuple(each["window"] for each in layers)}
    del shape["window"]
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        # Llama 4's. Up to here it is full attention, and its queries are not scaled.
        limits = config.attention_chunk_size, getattr(config, "floor_scale", 2**31) - 1
        shape["max_positions"] = min(shape["max_positions"], *limits)
    spec = TransformersSpec(**shape, caches=(*map(_kv_cache, layers), *recurrent))
    _ = spec.layout  # refuses what no update could carry
    return spec


def _storing_layers(whole_config: Any, task: Task) -> list[dict[str, Any]]:
    """The shape of each layer that stores keys and values, with its `window`."""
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
        layers.append(shape | {"window": shape["windows"][index]})
    return layers


def _kv_cache(layer: dict[str, Any]) -> CacheSpec:
    heads = layer["num_kv_heads"], layer["head_dim"]
    return Window(*heads, layer["window"]) if layer["window"] else Full(*heads)


def _recurrent_layers(config: Any, task: Task) -> list[Recurrent]:
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if not (recurring := [kind for kind in kinds if kind in _RECURRING]):
        return []
    drop_towers(meta_model := build_on_meta(config, task.kind))
    if len(caches := recurrent_caches(meta_model)) != len(recurring):
        raise refusal(config, f"its {recurring[0]} layers are neither Mamba-2 nor convolutions")
    return [each for layer in caches for each in layer]


def _unread(meta_model: Any) -> list[str]:
    """Gemma 4's checkpoints have keys and values for the layers that share another's."""
    decoder = text_model(meta_model)
    path = next(name for name, each in meta_model.named_modules() if each is decoder)
    names = getattr(decoder, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [f"{path}.{name}".removeprefix(f"{meta_model.base_model_prefix}.") for name in names]


def _check_modules(meta_model: Any, task: Task, parameters: dict[str, Any]) -> None:
    config = meta_model.config
    # `is_backend_compatible` says no for some that do.
    source = sys.modules[type(text_model(meta_model)).__module__]
    if not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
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
    if f"{block}.up_proj" in shapes and block.endswith(".experts") and len(shapes[name]) == 3:
        kind, (count, *shape) = name.rpartition(".")[2], shapes[name]  # these are not fused
        parts = {f"{block}.{i}.{kind}.weight": (*shape,) for i in range(count)}
        return Parameter(name, parts, is_projection=True, num_experts=count)
    match shapes.get(f"{block}.gate_up_proj"), shapes.get(f"{block}.down_proj"):
        case (count, doubled, hidden), down if down == (count, hidden, doubled // 2):
            packed = packed_experts(block, count, hidden, doubled // 2)
            return next((each for each in packed if each.name == name), None)
    return None


def _renames(meta_model: Any) -> Renames:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    configs = meta_model.config, meta_model.config.get_text_config()
    keys = dict.fromkeys([type(meta_model).__name__, *(each.model_type for each in configs)])
    steps = [step for key in keys for step in get_checkpoint_conversion_mapping(key) or ()]
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    pairs = [(step.source_patterns[0], step.target_patterns[0]) for step in renamings]
    return *pairs, (r"^model\.language_model\.model\.", "model.language_model."), *NUMBERED_EXPERTS
