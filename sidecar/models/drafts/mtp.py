"""Multi-token prediction (MTP): the layer that a checkpoint has beside its model, or a new one."""

import re
from collections.abc import Iterable
from typing import Any

from sidecar.errors import ConfigError
from sidecar.models.drafts.spec import MtpSpec, require_same
from sidecar.models.hf_config import parse_config
from sidecar.models.spec import DecoderShape, decoder_spec

NEW_HEAD = "SidecarDraftHead"  # in its config's `architectures`

_QWEN, _DEEPSEEK = {"layer_types": ["full_attention"]}, {"first_k_dense_replace": 0}
# What makes a family's config that of its MTP layer.
_FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "qwen3_5_moe_text": _QWEN,
    "qwen3_5_text": _QWEN,
    "qwen3_next": _QWEN,
}
_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_FUSION = re.compile(r"((?:model\.)?mtp\.)fc\..+|((?:model\.)?layers\.\d+\.)eh_proj\..+")


def has_mtp_family(config: Any) -> bool:
    return config.get_text_config().model_type in _FAMILIES


def require_mtp_family(config: Any) -> None:
    if not has_mtp_family(config):
        raise ConfigError(
            f"the engine knows the MTP layers of {', '.join(_FAMILIES)}, and not of "
            f"{config.model_type}"
        )


def states_mtp(config_json: dict[str, Any]) -> bool:
    """Qwen3-Next has the layer, and its config does not say so."""
    text = config_json.get("text_config") or config_json
    counts = (text.get(key) for key in _COUNTS)
    family = text.get("model_type")
    return family == "qwen3_next" or (family in _FAMILIES and any(counts))


def mtp_prefix(names: Iterable[str]) -> str | None:
    """How the names of the first MTP layer start, among a checkpoint's."""
    prefixes = (found[1] or found[2] for name in names if (found := _FUSION.fullmatch(name)))
    return min(prefixes, key=lambda each: (len(each), each), default=None)


def mtp_spec(target: DecoderShape, prefix: str | None) -> MtpSpec:
    """The layer is like the target's own, so the target's config describes it."""
    require_mtp_family(text := target.hf_config.get_text_config())
    if getattr(text, "mtp_use_dedicated_embeddings", False):
        raise ConfigError("an MTP layer with mtp_use_dedicated_embeddings is not supported")
    config = parse_config(text.to_dict() | _FAMILIES[text.model_type] | {"num_hidden_layers": 1})
    number = re.search(r"\d+", prefix or "")
    stored_as = int(number[0]) if number else text.num_hidden_layers
    return MtpSpec.of(decoder_spec(config, target.task), stored_as=stored_as)


def is_new_head(config_json: dict[str, Any]) -> bool:
    return config_json.get("architectures") == [NEW_HEAD]


def new_head_config(target: DecoderShape) -> dict[str, Any]:
    """config.json of a head for any decoder: an MTP layer that is Qwen3's, and narrow."""
    hidden = target.hidden_size
    head_dim = max(each for each in (16, 32, 64, 128) if 8 * each <= max(hidden, 128))
    width = min(4 * hidden, max(hidden, 4096))
    return {
        "architectures": [NEW_HEAD],
        "model_type": "qwen3",
        "vocab_size": target.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": width + -width % 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": head_dim,
        # So it drafts at no greater distances than it is trained at, and at a steady cost.
        "use_sliding_window": True,
        "sliding_window": 1024,
        "max_window_layers": 0,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }


def new_head_spec(config_json: dict[str, Any], target: DecoderShape) -> MtpSpec:
    if (family := config_json.get("model_type")) != "qwen3":
        raise ConfigError(f"a {NEW_HEAD} has layers of qwen3, not of {family!r:.40}")
    spec = decoder_spec(parse_config(config_json), target.task)
    require_same(target, hidden_size=spec.hidden_size, vocab_size=spec.vocab_size)
    return MtpSpec.of(spec)
