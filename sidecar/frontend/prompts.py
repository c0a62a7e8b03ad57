"""Turns a caller's text, conversations or ids into checked token ids, with their images."""

import operator
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sidecar.config import EngineConfig
from sidecar.errors import RequestError, blaming
from sidecar.media.processing import Processors
from sidecar.media.reader import Attached, ImageReader
from sidecar.models.spec import DecoderShape
from sidecar.models.vision import VISION_FAMILIES
from sidecar.notices import warn
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.sampling_params import check_token_range
from sidecar.text.length_check import overflow_end
from sidecar.text.tokenizer import Encoded, Text, Tokenizer
from sidecar.weights.checkpoint.model_files import ModelFiles

MAX_SAMPLES_PER_CALL = 2**20
MAX_TOKENS_PER_CALL = 2**28  # each sample has a copy of its prompt
MAX_NAME_LENGTH = 1024  # each sample has a copy of its rid and its other names
MAX_CHARACTERS_PER_TOKEN = 256
_CHARACTERS_AT_ONCE = 2**19  # the tokenizer takes up to 200 bytes for each


class PromptReader:
    """Reads prompts in each form that a call may give them, within the limits on their size."""

    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        context_length: int,
        max_samples: int,
        allows_paths: bool,
    ) -> None:
        self._files, self._truncates = files, config.allow_auto_truncate
        self._max_samples, self._allows_paths = max_samples, allows_paths
        self.context_length = context_length
        text_config, tokenizer = files.spec.hf_config.get_text_config(), files.tokenizer
        self.vocab_size: int = text_config.vocab_size
        self._num_prompt_ids = files.vision.num_token_ids if files.vision else self.vocab_size
        self._hidden_size: int = getattr(text_config, "hidden_size", 0)
        has_segments = getattr(text_config, "type_vocab_size", 0) > 1
        self._pair_separator = tokenizer.sep_id if tokenizer and has_segments else None
        path = os.path.expanduser(config.model_path)
        self._processors = Processors(files.vision, path, config.revision) if files.vision else None

    def rows(self, name: str, given: Any) -> tuple[list[array], bool]:
        """One sequence of ids or a batch of them, and whether it was a batch."""
        is_batch = is_nested(given)
        rows = self._rows(name, list(given) if is_batch else [given], is_batch)
        if self._pair_separator and any(self._pair_separator in row[:-1] for row in rows):
            raise RequestError(f"{name} holds a pair, and ids carry no token types; pass its texts")
        return rows, is_batch

    def token_ids(self, name: str, values: Any, size: int | None = None) -> array:
        if not is_list(values):
            raise RequestError(f"{name} must be a list of token ids, not {type(values).__name__}")
        try:
            ids = array("i", values.tolist() if hasattr(values, "tolist") else values)
        except (TypeError, OverflowError) as problem:
            raise RequestError(f"{name} must be a list of token ids: {problem}") from None
        if ids:
            view = np.frombuffer(ids, np.int32)
            check_token_range(name, int(view.min()), int(view.max()), size or self.vocab_size)
        return ids

    def texts(self, name: str, texts: list[str], adds_special_tokens: bool) -> list[array]:
        encoded = self._encode(texts, None, adds_special_tokens)
        return self._rows(name, [each.ids for each in encoded], is_batch=True)

    def continuations(
        self, name: str, parts: list[Any], pasts: list[tuple[array, str] | None], is_batch: bool
    ) -> list[array]:
        """Each prompt's ids: its past, if it has one, and its new part, which then gets no BOS.

        A past is a session's ids, and the white space that their text ended with.
        """
        if name == "prompt":
            if not all(isinstance(each, str) for each in parts):
                raise RequestError(
                    "prompt must be a string or a non-empty list of strings. Token ids go in "
                    "input_ids, and a conversation through get_tokenizer().apply_chat_template()."
                )
            pairs = [*zip(parts, pasts, strict=True)]
            firsts = iter(self._encode([text for text, past in pairs if not past]))
            parts = [self._after(*past, text) if past else next(firsts).ids for text, past in pairs]
        rows = [
            past[0] + self.token_ids(name, ids) if past else ids
            for ids, past in zip(parts, pasts, strict=True)
        ]
        return self._rows(name, rows, is_batch)

    def whole_texts(self, name: str, texts: list[Text]) -> tuple[list[array], list[array]]:
        """Ids and token types. A cut text keeps the special tokens that a scoring head reads."""
        encoded = self._encode(texts)
        if too_long := [i for i, each in enumerate(encoded) if len(each.ids) > self.context_length]:
            self._announce_cut(len(encoded[too_long[0]].ids), self.context_length)
            cut = self._encode([texts[index] for index in too_long], self.context_length)
            for index, each in zip(too_long, cut, strict=True):
                encoded[index] = each
        rows = self._rows(name, [each.ids for each in encoded], is_batch=True)
        return rows, [array("i", each.segments) for each in encoded]

    def conversations(self, name: str, chats: Sequence[Any]) -> list[array]:
        try:
            texts = [self._tokenizer.render(chat) for chat in chats]
        except Exception as problem:
            raise RequestError(f"cannot apply the chat template to {name}: {problem}") from problem
        return self.texts(name, texts, adds_special_tokens=False)  # the template has them

    def attach(
        self, prompts: list[array], images: Any, videos: Any, is_batch: bool, room: int = 0
    ) -> list[Attached]:
        """Each prompt with its placeholders expanded, which must leave `room` for an answer."""
        if self._processors:
            reader = ImageReader(
                self._processors,
                self._files.tokenizer,
                self._allows_paths,
                self.context_length - room,
            )
            return reader.attach(prompts, images, videos, is_batch)
        if has_images(images) or has_images(videos):
            family = self._files.spec.hf_config.model_type
            cure = " without enable_multimodal=True" * (family in VISION_FAMILIES)
            raise RequestError(
                f"the engine takes no image_data or video_data for {family}{cure}", "image_data"
            )
        return [(prompt, None) for prompt in prompts]

    def check_scored(self, requests: Sequence[EngineRequest]) -> None:
        """Refuse to score a token that the model reads and never predicts."""
        for each in requests if self._num_prompt_ids > self.vocab_size else ():
            if (start := each.computed_logprobs.prompt_start) is None:
                continue
            places = np.flatnonzero(np.frombuffer(each.prompt, np.int32) >= self.vocab_size)
            if len(places) and places[-1] > start:
                raise RequestError(
                    f"the model gives no logprob to the image token at position {places[-1]}; "
                    "score only the tokens after it"
                )

    def fit(self, prompt: array, room: int) -> array:
        if len(prompt) <= room:
            return prompt
        self._announce_cut(len(prompt), room)
        return prompt[:room]

    def check_call_size(self, num_samples: int, num_tokens: int = 0) -> None:
        if num_samples > self._max_samples:
            raise RequestError(
                f"{num_samples} samples in one call; the limit is {self._max_samples}", "n"
            )
        if num_tokens > MAX_TOKENS_PER_CALL:
            raise RequestError(
                f"the prompts of one call have {num_tokens} tokens or more, counted once for each "
                f"sample; the limit is {MAX_TOKENS_PER_CALL}"
            )

    def embeddings(self, given: Any) -> np.ndarray:
        if isinstance(spec := self._files.spec, DecoderShape) and not spec.takes_embeddings:
            raise RequestError(f"{spec.hf_config.model_type} needs token ids, not input_embeds")
        expected = (
            f"input_embeds must have a row of {self._hidden_size} finite numbers for each token"
        )
        try:
            values = given.detach().float().cpu().numpy() if hasattr(given, "detach") else given
            with np.errstate(over="ignore"):
                matrix = np.asarray(values).astype(np.float32, order="C", casting="same_kind")
        except (TypeError, ValueError, RuntimeError):
            raise RequestError(expected) from None
        if matrix.shape[1:] != (self._hidden_size,) or not len(matrix):
            raise RequestError(f"{expected}, and has the shape {list(matrix.shape)}")
        if not np.isfinite(matrix).all():
            raise RequestError(expected)
        return matrix

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._files.tokenizer is None:
            raise RequestError("the engine has no tokenizer (skip_tokenizer_init); pass input_ids")
        return self._files.tokenizer

    def _after(self, history: array, gap: str, text: str) -> list[int]:
        return self._tokenizer.encode_after(history, self._bounded(text), gap)

    def _announce_cut(self, length: int, room: int) -> None:
        problem = (
            f"a prompt has at least {length} tokens, which leaves no room in the context length "
            f"of {self.context_length}"
        )
        if not self._truncates:
            raise RequestError(f"{problem}; shorten it, or set allow_auto_truncate", "prompt")
        warn(f"{problem}; it is cut to its first {room}")

    def _rows(self, name: str, rows: list[Any], is_batch: bool) -> list[array]:
        self.check_call_size(len(rows))
        parsed: dict[int, array] = {}  # a group's members are often one list
        for index, row in enumerate(rows):
            if id(row) not in parsed:
                with blaming(name, index if is_batch else None):
                    parsed[id(row)] = self.token_ids(name, row, self._num_prompt_ids)
                    if not parsed[id(row)]:
                        raise RequestError(f"{name} has no tokens")
        return [parsed[id(row)] for row in rows]

    def _encode(
        self, texts: Sequence[Text], max_length: int | None = None, adds_special_tokens: bool = True
    ) -> list[Encoded]:
        self.check_call_size(len(texts))
        distinct, encoded = list(dict.fromkeys(texts)), list[Encoded]()
        bounded = (
            self._bounded(each) if isinstance(each, str) else tuple(map(self._bounded, each))
            for each in distinct
        )
        for part in _in_parts(bounded):
            encoded += (new := self._tokenizer.encode(part, max_length, adds_special_tokens))
            longest = max(len(each.ids) for each in new)
            if longest > self.context_length and not self._truncates:
                self._announce_cut(longest, self.context_length)
        by_text = dict(zip(distinct, encoded, strict=True))
        return [by_text[text] for text in texts]

    def _bounded(self, text: str) -> str:
        """Of a huge text, no more is tokenized than shows that it is too long."""
        room = self.context_length
        if len(text) > MAX_CHARACTERS_PER_TOKEN * room and not self._truncates:
            raise RequestError(
                f"a prompt has {len(text)} characters, far more than the context length of "
                f"{room} tokens can hold",
                "prompt",
            )
        text = text[: MAX_CHARACTERS_PER_TOKEN * room]
        try:
            text.encode()
        except UnicodeEncodeError as problem:
            raise RequestError(f"a prompt is not valid Unicode: {problem}", "prompt") from None
        end = overflow_end(
            text, room, lambda part: self._tokenizer.encode([part], None, False)[0].ids
        )
        if end and not self._truncates:
            self._announce_cut(room + 1, room)
        return text[:end]


def _in_parts(texts: Iterable[Text]) -> Iterator[list[Text]]:
    part: list[Text] = []
    size = 0
    for text in texts:
        part.append(text)
        size += len(text) if isinstance(text, str) else sum(map(len, text))
        if size >= _CHARACTERS_AT_ONCE:
            yield part
            part, size = [], 0
    if part:
        yield part


def is_list(value: Any) -> bool:
    if isinstance(value, str | bytes | bytearray | Mapping):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def is_nested(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and (is_list(value[0]) or value[0] is None)


def has_images(given: Any) -> bool:
    """A batch may say None, or an empty list, for each prompt."""
    if isinstance(given, list | tuple):
        return any(each is not None and not (is_list(each) and not len(each)) for each in given)
    return given is not None


def per_prompt(name: str, value: Any, count: int) -> list[Any]:
    if not is_list(value):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return list(value)


def map_distinct(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    """Entries that are one object share one result."""
    distinct = {id(each): each for each in values}
    results = {key: function(each) for key, each in distinct.items()}
    return [results[id(each)] for each in values]


def check_name_lengths(name: str, values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, str) and len(value) > MAX_NAME_LENGTH:
            raise RequestError(
                f"{name} has {len(value)} characters; the limit is {MAX_NAME_LENGTH}", name
            )


def adapter_names(given: Any, count: int) -> list[str | None]:
    """Each prompt's `lora_path`. Whether it is loaded, only the core knows."""
    names = per_prompt("lora_path", given, count)
    if not all(name is None or (isinstance(name, str) and name) for name in names):
        raise RequestError("lora_path must be the name of a loaded adapter, or None", "lora_path")
    check_name_lengths("lora_path", names)
    return names


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise RequestError(f"{name} must be an integer, not {value!r:.40}", name) from None
    if not lowest <= number <= highest:
        raise RequestError(f"{name} must be from {lowest} to {highest}, not {number}", name)
    return number
