"""Multimodal models whose text model is served alone. Their other tensors are left unread."""

from typing import Any, NamedTuple

from sidecar.models.layout import Renames


class Names(NamedTuple):
    """How a family's checkpoints and trainers may name its tensors, beside the engine's way."""

    unused: tuple[str, ...] = ()
    renames: Renames = ()


_LLAVA_LIKE = Names(
    ("vision_tower.", "multi_modal_projector."),
    (
        (r"^language_model\.lm_head", "lm_head"),
        (r"^language_model\.model", "model.language_model"),
    ),
)
# transformers loads a checkpoint of Qwen3.5 with its wrapper or without, and drops its draft head.
_QWEN_EXTRAS = ("visual.", "mtp.")
_QWEN_WRAPPER = Names(
    _QWEN_EXTRAS, ((r"^model\.(?=embed_tokens|layers|norm)", "model.language_model."),)
)
_QWEN_TEXT = Names(_QWEN_EXTRAS, ((r"^model\.language_model\.", "model."),))

_GEMMA4 = Names(
    ("vision_tower.", "audio_tower.", "vision_embedder.", "embed_vision.", "embed_audio.")
)

GEMMA4_WRAPPERS = {"gemma4": _GEMMA4, "gemma4_unified": _GEMMA4}
WITH_OR_WITHOUT_WRAPPER = [{each, f"{each}_text"} for each in ("qwen3_5", "qwen3_5_moe")]
TEXT_ONLY_WRAPPERS = GEMMA4_WRAPPERS | {
    "gemma3": _LLAVA_LIKE,
    "mistral3": _LLAVA_LIKE,
    "qwen3_5": _QWEN_WRAPPER,
    "qwen3_5_moe": _QWEN_WRAPPER,
}
OTHER_NAMES = TEXT_ONLY_WRAPPERS | {
    "llava_next": _LLAVA_LIKE._replace(unused=(*_LLAVA_LIKE.unused, "image_newline")),
    "qwen3_5_moe_text": _QWEN_TEXT,
    "qwen3_5_text": _QWEN_TEXT,
    "qwen3_next": Names(("mtp.",)),
}


def placeholder_ids(config: Any) -> list[int]:
    """The tokens that stand for images and the like, whether or not the engine takes those."""
    given = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    is_wrapper = config.get_text_config() is not config
    return [each for each in given if is_wrapper and each is not None]
