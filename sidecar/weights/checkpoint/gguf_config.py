"""Turns GGUF metadata into a config. What transformers' table leaves out is added or refused."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from sidecar.errors import ConfigError, name_some
from sidecar.models.hf_config import parse_config

ROPE_FACTORS = "rope_freqs.weight"

_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama
_DTYPES = {0: "float32", 1: "float16"}  # by general.file_type
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_REQUIRED = (
    "context_length", "block_count", "feed_forward_length", "embedding_length", "vocab_size",
    "attention.head_count", "attention.layer_norm_rms_epsilon",
)  # fmt: skip
# Keys that change nothing while they have one of these values.
_NEUTRAL = {
    "attention.causal": (True,), "attention.sliding_window": (0,), "pooling_type": (0,),
    "expert_count": (0,), "expert_used_count": (0,), "rope.scaling.type": ("none",),
    "rope.scaling.factor": (0, 1), "rope.scaling.finetuned": (False, True),
}  # fmt: skip
# The file has only the factors that come of these, which Llama 3.1 to 3.3 share.
_LLAMA3_ROPE = {
    "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}  # fmt: skip
_END_TEXTS = {
    "</s>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|call|>",
    "<|calls|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>", "<|eot_id|>",
    "<|flush|>", "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[EOS]",
    "[EOT]", "[e~[", "_<EOT>",
}  # fmt: skip
# Each key that names an end, and the texts that stand in for it in a file without that key.
_END_KEYS = {
    "eos": (), "eot": (), "eom": (),
    "fim_pad": ("<PAD>", "<fim-pad>", "<fim_pad>", "<|fim_pad|>", "[PAD]"),
    "fim_rep": ("<REPO>", "<fim-repo>", "<reponame>", "<|fim_repo|>", "<|repo_name|>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip
# In a vocabulary with all of the first tokens, the last one is ordinary.
_NO_ENDS = (
    ({"<|return|>", "<|call|>"}, "<|end|>"),
    ({"<|return|>", "<|calls|>"}, "<|end|>"),
    ({"<|flush|>", "<|call|>"}, "<|end|>"),
    ({"<|flush|>", "<|calls|>"}, "<|end|>"),
    ({"<|tool_response>"}, "</s>"),
)
_SENTENCEPIECE_EOS = 2


def config_from(metadata: dict[str, Any], tensor_names: Collection[str]) -> dict[str, Any]:
    from transformers.integrations import GGUF_CONFIG_MAPPING

    family = metadata["general.architecture"]
    if family not in _ARCHITECTURES:
        raise ConfigError(
            f"its architecture {family!r:.60} is not supported; use {', '.join(_ARCHITECTURES)}"
        )
    if metadata.get("split.count", 1) > 1:
        raise ConfigError("it is one part of a split model; join them with llama-gguf-split")
    stated = _stated(metadata, family)
    if missing := [f"{family}.{key}" for key in _REQUIRED if key not in stated]:
        raise ConfigError(f"it lacks {name_some(missing)}")

    config = {"head_dim": _take_head_size(stated), "rope_parameters": _take_scaling(stated)}
    renames: Any = GGUF_CONFIG_MAPPING[family]
    config |= {renames[key]: stated.pop(key) for key in list(stated) if renames.get(key)}
    if rest := [key for key, value in stated.items() if value not in _NEUTRAL.get(key, ())]:
        named = name_some(f"{family}.{key}={stated[key]!r:.40}" for key in rest)
        raise ConfigError(f"the engine would not compute as it says: {named}")

    return config | {
        "model_type": family,
        "dtype": _DTYPES.get(metadata.get("general.file_type", 0), "bfloat16"),
        "tie_word_embeddings": "output.weight" not in tensor_names,
        "attention_bias": "blk.0.attn_q.bias" in tensor_names,
        "mlp_bias": "blk.0.ffn_up.bias" in tensor_names,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": _stop_ids(metadata) or None,
    }


def with_rope_factors(config: dict[str, Any], factors: torch.Tensor) -> dict[str, Any]:
    """Llama 3's rope, if it divides each frequency by the file's factor."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled = config | {"rope_parameters": _LLAMA3_ROPE | {"factor": factors.max().item()}}
    parsed = parse_config(scaled)
    frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](parsed)
    exponents = torch.arange(0, parsed.head_dim, 2, dtype=torch.float32) / parsed.head_dim
    expected = config["rope_theta"] ** -exponents / frequencies
    is_same = expected.shape == factors.shape and torch.allclose(expected, factors, rtol=1e-5)
    if not is_same or config["rope_parameters"]["rope_type"] != "default":
        raise ConfigError(f"its {ROPE_FACTORS} scales the rope otherwise than Llama 3.1 does")
    return scaled


def _stated(metadata: dict[str, Any], family: str) -> dict[str, Any]:
    """The architecture's keys, with the format's defaults where a config class has others."""
    stated = {
        # In float32, 1e-6 is another number, and would not equal that of a trainer's config.
        key.partition(".")[2]: float(str(np.float32(value))) if isinstance(value, float) else value
        for key, value in metadata.items()
        if key.startswith(f"{family}.")
    }
    defaults = {
        "vocab_size": len(metadata.get("tokenizer.ggml.tokens", ())) or None,
        "attention.head_count_kv": stated.get("attention.head_count"),
        "rope.freq_base": 10_000.0,
    }
    return {key: value for key, value in defaults.items() if value is not None} | stated


def _take_head_size(stated: dict[str, Any]) -> int:
    usual = stated["embedding_length"] // stated["attention.head_count"]
    size = stated.get(_HEAD_SIZES[0]) or usual
    for key in _HEAD_SIZES:
        if (value := stated.pop(key, size)) != size:
            raise ConfigError(f"its {key} is {value}, and its heads have the size {size}")
    return size


def _take_scaling(stated: dict[str, Any]) -> dict[str, Any]:
    """Whether the engine has this kind of rope is checked as for any config."""
    kind = stated.get("rope.scaling.type")
    trained_length = stated.pop("rope.scaling.original_context_length", stated["context_length"])
    if kind not in ("linear", "yarn") or stated.get("rope.scaling.factor", 0) in (0, 1):
        return {"rope_type": "default"}
    rope = {
        "rope_type": stated.pop("rope.scaling.type"),
        "factor": stated.pop("rope.scaling.factor"),
    }
    return rope | {"original_max_position_embeddings": trained_length} if kind == "yarn" else rope


def _stop_ids(metadata: dict[str, Any]) -> list[int]:
    """The tokens on which llama.cpp stops. A file has keys for few; it knows the rest by text."""
    ids_by_text = {text: i for i, text in enumerate(metadata.get("tokenizer.ggml.tokens", ()))}
    stated = {key: metadata.get(f"tokenizer.ggml.{key}_token_id") for key in _END_KEYS}
    if stated["eos"] is None and metadata.get("tokenizer.ggml.model") == "llama":
        stated["eos"] = _SENTENCEPIECE_EOS
    texts = _END_TEXTS.union(*(_END_KEYS[key] for key in _END_KEYS if stated[key] is None))
    ids = {*stated.values(), *map(ids_by_text.get, texts)}
    ids -= {ids_by_text.get(text) for others, text in _NO_ENDS if others <= ids_by_text.keys()}
    return sorted(each for each in ids if each is not None)
