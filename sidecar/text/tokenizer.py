"""The engine's own instance of the model's tokenizer, which any thread may call."""

import copy
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sidecar.errors import ConfigError
from sidecar.text.continuation import Continuation
from sidecar.text.detokenizer import Decode
from sidecar.text.gguf_tokenizer import load_gguf_tokenizer

Text = str | tuple[str, ...]  # a pair is for a cross-encoder


class Encoded(NamedTuple):
    """One text, or one pair of texts, as tokens."""

    ids: list[int]
    segments: list[int]  # the token types, if the model takes any


class Tokenizer:
    """Encodes and decodes with transformers' tokenizer, from a folder, the Hub or a GGUF file."""

    def __init__(self, path: str, revision: str | None, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        try:
            if os.path.isfile(path):
                self._tokenizer = load_gguf_tokenizer(Path(path))
            else:
                options = {"revision": revision, "trust_remote_code": trust_remote_code}
                self._tokenizer = AutoTokenizer.from_pretrained(path, **options)
            self._tokenizer.name_or_path = path
            # Given a config and no tokenizer files, transformers makes an empty tokenizer.
            if len(self._tokenizer) <= len(self._tokenizer.added_tokens_decoder):
                raise ValueError("it has no vocabulary")
        except Exception as problem:
            raise ConfigError(
                f"cannot load a tokenizer from {path!r}: {problem}. "
                "Pass tokenizer_path, or skip_tokenizer_init=True to work with token ids."
            ) from problem
        self.eos_id: int | None = self._tokenizer.eos_token_id
        self.bos_id: int | None = self._tokenizer.bos_token_id
        self.pad_id: int | None = self._tokenizer.pad_token_id
        self.cls_id: int | None = self._tokenizer.cls_token_id
        self.sep_id: int | None = self._tokenizer.sep_token_id
        self._lock = threading.Lock()  # a call sets the tokenizer's truncation, and then encodes
        added = self._tokenizer.added_tokens_decoder
        self._special = {token: each.content for token, each in added.items() if each.special}
        self.added_ids = {each.content: token for token, each in added.items()}
        self.special_ids = self._special.keys()
        self._backend = getattr(self._tokenizer, "backend_tokenizer", None)
        self._size = len(self._tokenizer)

    def lowercase_texts(self) -> None:
        """As sentence-transformers' `do_lower_case` does, which leaves special tokens whole."""
        from tokenizers import normalizers

        if self._backend is None:
            raise ConfigError("do_lower_case needs a tokenizer of the tokenizers library")
        steps = [normalizers.Lowercase(), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([x for x in steps if x is not None])

    @cached_property
    def for_callers(self) -> Any:
        """A copy for others to use, as padding a batch changes a tokenizer while we decode."""
        with self._lock:
            return copy.deepcopy(self._tokenizer)

    def as_files(self) -> dict[str, bytes]:
        """What transformers would save, by each file's path within the folder."""
        with tempfile.TemporaryDirectory() as folder:
            self.for_callers.save_pretrained(folder)
            files = filter(Path.is_file, Path(folder).rglob("*"))
            return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}

    def encode(
        self, texts: list[Text], max_length: int | None, adds_special_tokens: bool
    ) -> list[Encoded]:
        with self._lock:
            batch = self._tokenizer(
                texts, add_special_tokens=adds_special_tokens, truncation=max_length is not None,
                max_length=max_length, return_attention_mask=False, verbose=False,
            )  # fmt: skip
        segments = batch.get("token_type_ids") or [[]] * len(texts)
        return [Encoded(*pair) for pair in zip(batch["input_ids"], segments, strict=True)]

    def encode_after(self, before: Sequence[int], text: str, gap: str) -> list[int]:
        with self._lock:
            return self._continuation.encode(before, text, gap)

    @cached_property
    def _continuation(self) -> Continuation:
        return Continuation(self._tokenizer)

    def is_text(self, token: int) -> bool:
        return 0 <= token < self._size and token not in self._special

    def render(self, conversation: Sequence[Any]) -> str:
        return self._tokenizer.apply_chat_template(list(conversation), tokenize=False)

    def spelled_by(self, stops: Sequence[str]) -> Callable[[int], bool]:
        """Tells whether a token is a special one that a stop string spells out."""
        is_spelled = cache(lambda token: any(self._special[token] in stop for stop in stops))
        return lambda token: token in self._special and is_spelled(token)

    def decoder_for_stops(
        self, stops: Sequence[str], skip_special: bool, space_special: bool = False
    ) -> Decode:
        """A special token that the text skips counts only if a stop string spells it out."""
        is_spelled = self.spelled_by(stops)

        def decode(ids: list[int]) -> str:
            if skip_special:
                ids = [token for token in ids if token not in self._special or is_spelled(token)]
            return self.decode(ids, skip_special=False, space_special=space_special)

        return decode

    def decode(self, ids: Sequence[int], skip_special: bool, space_special: bool) -> str:
        """A model may have more ids than its tokenizer. Those decode to nothing."""
        if self._backend is not None:
            return self._backend.decode(ids, skip_special_tokens=skip_special)
        return self._tokenizer.decode(
            [token for token in ids if token < self._size],
            skip_special_tokens=skip_special,
            spaces_between_special_tokens=space_special,
            clean_up_tokenization_spaces=False,
        )


def load_from_files(files: dict[str, bytes]) -> Any:
    """The transformers tokenizer that `as_files` saved. Code among the files is never run."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            if not (file := Path(folder, name).resolve()).is_relative_to(Path(folder).resolve()):
                raise ConfigError(f"a tokenizer's file has the name {name!r:.80}")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
