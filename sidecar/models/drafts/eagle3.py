"""Reads the config of an EAGLE-3 head, as its authors, SpecForge or `speculators` save it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import torch

from sidecar.errors import ConfigError
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.context import Context
from sidecar.models.drafts.spec import Eagle3Spec, require_same
from sidecar.models.families.llama_like import llama_like
from sidecar.models.hf_config import parse_config
from sidecar.models.json_types import check_types
from sidecar.models.layout import Parameter, plain
from sidecar.models.spec import DecoderShape, ModelSpec, decoder_spec

_Size = Annotated[int, msgspec.Meta(ge=1)]
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class _EagleConfig(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # the layers whose outputs it reads
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False


class _Fields(msgspec.Struct):
    """What a config says of the head, beside its layer."""

    speculators_model_type: str | None = None
    transformer_layer_config: dict[str, Any] | None = None
    eagle_config: _EagleConfig | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # the layers whose inputs it reads
    draft_vocab_size: _Size | None = None
    truncated_vocab_size: _Size | None = None
    target_hidden_size: _Size | None = None
    bias: bool | None = None
    norm_before_residual: bool | None = None
    norm_before_fc: bool | None = None
    fc_norm: bool | None = None
    use_aux_norm: bool | None = None
    norm_output: bool | None = None


@dataclass(frozen=True)
class PairAttention(Attention):
    """It reads the normed embedding, which is the layer's own input, and then the normed stream."""

    norms_residual: bool = False

    def parameters(self, layer: str) -> list[Parameter]:
        wide = Attention.parameters(replace(self, hidden=2 * self.hidden), layer)
        _, *others = super().parameters(layer)
        return [plain(f"{layer}.input_layernorm.weight", self.hidden), wide[0], *others]

    def forward(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        assert context.own_input is not None
        if self.norms_residual:
            context.stream.total = x.to(torch.float32, copy=True)
        return super().forward(torch.cat([context.own_input, x], dim=1), context)


def is_eagle3(config_json: dict[str, Any]) -> bool:
    named = [config_json.get(key) for key in ("architectures", "speculators_model_type")]
    return "draft_vocab_size" in config_json or "eagle3" in str(named).lower()


def eagle3_spec(
    config_json: dict[str, Any], names: Collection[str] | None, target: DecoderShape
) -> Eagle3Spec:
    """`names` are the checkpoint's, if there is one. No config says which tables it has."""

    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in names or ())

    stated = check_types(config_json, _Fields, "the draft model's config.json")
    inner = stated.eagle_config or _EagleConfig()
    if not isinstance(target, ModelSpec):
        raise ConfigError(
            f"EAGLE3 needs our own layers, and this {target.hf_config.model_type} runs on "
            "transformers'"
        )
    if not inner.use_aux_hidden_state:
        raise ConfigError("an EAGLE-3 head with use_aux_hidden_state=false is not supported")
    layer_json = stated.transformer_layer_config or config_json
    has_head_norms = has("q_norm.weight") if names else layer_json.get("model_type") == "qwen3"
    norms_residual = stated.norm_before_residual
    if norms_residual is None:  # as vLLM reads the two layouts
        norms_residual = bool(stated.speculators_model_type)
    spec = _decoder(layer_json, target, has_head_norms, norms_residual)
    width = stated.target_hidden_size or spec.hidden_size
    require_same(target, hidden_size=width, vocab_size=spec.vocab_size)
    is_narrower = width != spec.hidden_size  # so the target's two tables do not fit
    num_outputs = stated.draft_vocab_size or stated.truncated_vocab_size or spec.vocab_size
    if num_outputs > spec.vocab_size:
        raise ConfigError(f"draft_vocab_size {num_outputs} exceeds vocab_size {spec.vocab_size}")
    has_outputs = is_narrower or num_outputs < spec.vocab_size or has("lm_head.weight")
    return Eagle3Spec.of(
        spec,
        taps=_taps(stated, inner, target.num_layers),
        target_width=width,
        has_fusion_bias=has("fc.bias") if names else bool(stated.bias),
        norms_taps_together=bool(stated.norm_before_fc or inner.norm_before_fc),
        norms_each_tap=bool(stated.fc_norm or stated.use_aux_norm),
        norms_output=bool(stated.norm_output),
        has_embedding=is_narrower or has("embed_tokens.weight"),
        num_outputs=num_outputs if has_outputs else None,
    )


def _decoder(
    layer_json: dict[str, Any], target: DecoderShape, has_head_norms: bool, norms_residual: bool
) -> ModelSpec:
    """The layer is Llama's or Qwen3's, even where the config has the target's model type."""
    family = "qwen3" if layer_json.get("model_type") == "qwen3" else "llama"
    config = parse_config(layer_json | {"model_type": family})
    if config.num_hidden_layers != 1:
        raise ConfigError(
            f"the draft model has {config.num_hidden_layers} layers, and an EAGLE-3 head has one"
        )
    slides = layer_json.get("layer_types") == ["sliding_attention"]
    window = layer_json.get("sliding_window") if slides else None
    attention = PairAttention.of(
        config, config.attention_bias, qk_norm=has_head_norms, window=window,
        norms_residual=norms_residual,
    )  # fmt: skip
    norms = "hidden_norm", "post_attention_layernorm"
    architecture = llama_like(config, attention, norms=norms, turns_part=True)
    return decoder_spec(config, target.task, architecture)


def _taps(stated: _Fields, inner: _EagleConfig, num_layers: int) -> tuple[int, ...]:
    if outputs := inner.eagle_aux_hidden_state_layer_ids:
        taps = sorted(each + 1 for each in outputs)
    else:
        usual = [2, num_layers // 2, num_layers - 3]
        taps = sorted(stated.eagle_aux_hidden_state_layer_ids or usual)
    if len({*taps}) < len(taps) or taps[0] < 0 or taps[-1] > num_layers:
        raise ConfigError(
            f"the draft model reads the inputs of layers {taps}, which are not different ones of "
            f"the model's {num_layers}; see its {_LAYER_IDS}"
        )
    return (*taps,)
