"""Reads the config of an EAGLE head."""

from dataclasses import replace
from typing import Any

from sidecar.errors import ConfigError
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.drafts.spec import EagleSpec, require_same
from sidecar.models.families.table import DECODER_FAMILIES
from sidecar.models.hf_config import parse_config
from sidecar.models.spec import DecoderShape, decoder_spec


def eagle_spec(config_json: dict[str, Any], target: DecoderShape) -> EagleSpec:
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
    require_same(target, hidden_size=spec.hidden_size, vocab_size=spec.vocab_size)
    if config_json.get("qkv_bias"):
        return EagleSpec.of(spec, architecture=spec.architecture.mapped(_with_bias))
    return EagleSpec.of(spec)


def _with_bias(block: Block) -> Block:
    return replace(block, qkv_bias=True) if isinstance(block, Attention) else block
