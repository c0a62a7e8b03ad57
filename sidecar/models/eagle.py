"""EAGLE's draft head: from a hidden state and the token after it, to the next hidden state.

It is a decoder without its first norm and its last, behind one projection. It has the target's
embedding and head.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from sidecar.errors import ConfigError
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.families.table import DECODER_FAMILIES
from sidecar.models.hf_config import parse_config
from sidecar.models.layout import Layout, linear
from sidecar.models.renames import transformers_renames
from sidecar.models.spec import DecoderShape, ModelSpec, decoder_spec

FUSION, FUSION_BIAS = "model.fc", "model.fc.bias"  # some heads have no bias


@dataclass(frozen=True)
class EagleSpec(ModelSpec):
    """The shape and the parameters of a draft head."""

    @property
    def embedding(self) -> str:
        return f"{FUSION}.weight"

    @cached_property
    def layout(self) -> Layout:
        parameters = linear("model", "fc", 2 * self.hidden_size, True, fc=self.hidden_size)
        _, *layers = self._layer_parameters()
        renames = transformers_renames(self.hf_config.model_type) + self.architecture.renames
        return Layout([*parameters, *layers], {}, "model", ("embed_tokens.", "lm_head."), renames)


def eagle_spec(config_json: dict[str, Any], target: DecoderShape) -> EagleSpec:
    if "draft_vocab_size" in config_json or "Eagle3" in str(config_json.get("architectures")):
        raise ConfigError("the draft model is an EAGLE-3 head, and only EAGLE's are supported")
    # EAGLE's head for Mixtral has Mixtral's model type, and the dense layer of the class it names.
    is_dense = "LlamaFor" in str(config_json.get("architectures"))
    if is_dense and config_json.get("model_type") == "mixtral":
        config_json = config_json | {"model_type": "llama"}
    config = parse_config(config_json)
    if config.model_type not in DECODER_FAMILIES:
        raise ConfigError(f"a draft head cannot have layers of {config.model_type}")
    spec = decoder_spec(config, target.task)
    if spec.recurrent_specs or not spec.takes_embeddings:
        raise ConfigError("a draft head cannot have recurrent layers or per-layer inputs")
    for name in ("hidden_size", "vocab_size"):
        if getattr(spec, name) != getattr(target, name):
            raise ConfigError(
                f"the draft model's {name} is {getattr(spec, name)}, and the model's is "
                f"{getattr(target, name)}"
            )
    own = {each.name: getattr(spec, each.name) for each in fields(spec)}
    if config_json.get("qkv_bias"):
        own["architecture"] = spec.architecture.mapped(_with_bias)
    return EagleSpec(**own)


def _with_bias(block: Block) -> Block:
    return replace(block, qkv_bias=True) if isinstance(block, Attention) else block
