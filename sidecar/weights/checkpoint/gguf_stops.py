"""The tokens of a GGUF file that end a sample: those on which llama.cpp stops.

A file has a key for only a few. llama.cpp knows the others by their text.
"""

from typing import Any

_END_TEXTS = {
    "</s>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|call|>",
    "<|calls|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>", "<|eot_id|>",
    "<|flush|>", "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[EOS]",
    "[EOT]", "[e~[", "_<EOT>",
}  # fmt: skip
# Each key that names an end, and the texts that stand in for it in a file without that key.
_KEYS = {
    "eos": (), "eot": (), "eom": (),
    "fim_pad": ("<PAD>", "<fim-pad>", "<fim_pad>", "<|fim_pad|>", "[PAD]"),
    "fim_rep": ("<REPO>", "<fim-repo>", "<reponame>", "<|fim_repo|>", "<|repo_name|>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip
# In a vocabulary with all of the first tokens, the last one is ordinary.
_EXCEPTIONS = (
    ({"<|return|>", "<|call|>"}, "<|end|>"),
    ({"<|return|>", "<|calls|>"}, "<|end|>"),
    ({"<|flush|>", "<|call|>"}, "<|end|>"),
    ({"<|flush|>", "<|calls|>"}, "<|end|>"),
    ({"<|tool_response>"}, "</s>"),
)
_SENTENCEPIECE_EOS = 2


def stop_ids(metadata: dict[str, Any]) -> list[int]:
    ids_by_text = {text: i for i, text in enumerate(metadata.get("tokenizer.ggml.tokens", ()))}
    stated = {key: metadata.get(f"tokenizer.ggml.{key}_token_id") for key in _KEYS}
    if stated["eos"] is None and metadata.get("tokenizer.ggml.model") == "llama":
        stated["eos"] = _SENTENCEPIECE_EOS
    texts = _END_TEXTS.union(*(_KEYS[key] for key in _KEYS if stated[key] is None))
    ids = {*stated.values(), *map(ids_by_text.get, texts)}
    ids -= {ids_by_text.get(text) for others, text in _EXCEPTIONS if others <= ids_by_text.keys()}
    return sorted(each for each in ids if each is not None)
