"""Loads the tokenizer that a GGUF file holds."""

from pathlib import Path
from typing import Any

from sidecar.errors import require_extra

_CONTROL, _USER_DEFINED = 3, 4  # types of tokens
# These vocabularies take a word that they hold as one token, and start a text with BOS.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")


def load_gguf_tokenizer(file: Path) -> Any:
    """Some versions of transformers take BOS for EOS or split added tokens, so we set those."""
    require_extra("gguf", "gguf")
    from transformers import AddedToken, PreTrainedTokenizerFast
    from transformers.integrations.gguf import read_gguf_metadata

    metadata, _ = read_gguf_metadata(str(file), ("tokenizer.ggml.tokens",))
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    for key in ("add_bos_token", "add_eos_token", "add_space_prefix"):
        if not isinstance(stated.get(key, True), bool):
            raise ValueError(f"its tokenizer.ggml.{key} is {stated[key]!r:.40}, which is no bool")
    _check_splitting(stated)
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=file.name)
    tokens = stated["tokens"]
    for role, key in {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}.items():
        index = stated.get(f"{key}_token_id")
        setattr(tokenizer, f"{role}_token", None if index is None else tokens[index])
    added = [
        AddedToken(token, normalized=False, special=kind == _CONTROL)
        for token, kind in zip(tokens, stated.get("token_type", ()), strict=False)
        if kind in (_CONTROL, _USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    is_like_llama3 = stated.get("pre") in _LIKE_LLAMA3
    tokenizer.backend_tokenizer.model.ignore_merges = is_like_llama3
    tokenizer.add_bos_token = stated.get(
        "add_bos_token", is_like_llama3 or stated["model"] == "llama"
    )
    tokenizer.add_eos_token = stated.get("add_eos_token", False)
    ids = tokenizer.convert_tokens_to_ids([each.content for each in added])
    if moved := [each.content for each, i in zip(added, ids, strict=True) if i >= len(tokens)]:
        raise ValueError(f"transformers gives its token {moved[0]!r} another id")
    return tokenizer


def _check_splitting(stated: dict[str, Any]) -> None:
    """Where transformers lacks the file's way of splitting text, it takes another."""
    from transformers.integrations.gguf import gguf_tokenizer_mapping

    is_qwen = stated["general.architecture"].startswith("qwen")
    if hasattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS"):
        known = ["gpt-2", *gguf_tokenizer_mapping.GGUF_PRE_TOKENIZER_SPLITS]
    else:  # older versions go by the architecture
        known = ["qwen2", "deepseek-r1-qwen"] if is_qwen else ["gpt-2"]
    if (kind := stated.get("model")) == "gpt2":
        if stated.get("pre") not in known:
            raise ValueError(f"this transformers lacks tokenizer.ggml.pre={stated.get('pre')!r}")
    elif kind != "llama":
        raise ValueError(f"it has tokenizer.ggml.model={kind!r}")
    elif not stated.get("add_space_prefix", True):
        raise ValueError("transformers ignores its tokenizer.ggml.add_space_prefix=False")
