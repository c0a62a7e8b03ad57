"""Checks and tokenizes the arguments of `generate`, before the core sees any of them."""

import hashlib
import operator
import threading
import uuid
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sidecar.errors import RequestError
from sidecar.messages import LogprobOptions, Submission
from sidecar.notices import warn
from sidecar.sampling_params import SamplingParams, check_token_range, parse_sampling_params
from sidecar.text.tokenizer import Tokenizer

MAX_SAMPLES_PER_CALL = 2**20
MAX_CHARACTERS_PER_TOKEN = 256  # so a huge text is refused before it is tokenized
MAX_TOP_LOGPROBS = 4096


@dataclass(frozen=True)
class GenerateArguments:
    """As the caller gave them. All but `stream` may be a list with an entry for each prompt."""

    prompt: Any = None
    sampling_params: Any = None
    input_ids: Any = None
    return_logprob: Any = False
    logprob_start_len: Any = None
    top_logprobs_num: Any = None
    token_ids_logprob: Any = None
    rid: Any = None
    stream: bool = False


class Intake:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        eos_ids: frozenset[int],
        context_length: int,
        truncates: bool,
        random_seed: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._context_length = context_length
        self._truncates = truncates
        self._random_seed = random_seed
        self._num_samples = 0
        self._lock = threading.Lock()

    def accept(self, given: GenerateArguments) -> tuple[list[Submission], bool]:
        """One submission for each sample, and whether the caller expects a list of replies."""
        prompts, is_batch = self._prompts(given.prompt, given.input_ids)
        count = len(prompts)
        all_params = self._all_params(given.sampling_params, count)
        total = sum(params.n for params in all_params)
        if total > MAX_SAMPLES_PER_CALL:
            raise RequestError(f"{total} samples in one call; the limit is {MAX_SAMPLES_PER_CALL}")
        prompts = [self._fit(*pair) for pair in zip(prompts, all_params, strict=True)]
        all_logprobs = self._all_logprob_options(given, prompts)
        all_rids = _sample_rids(given.rid, all_params, is_batch)
        _warn_of_identical_samples(prompts, all_params)

        with self._lock:
            serial, self._num_samples = self._num_samples, self._num_samples + total
        submissions: list[Submission] = []
        for prompt, params, logprobs, rids in zip(
            prompts, all_params, all_logprobs, all_rids, strict=True
        ):
            for sample, rid in enumerate(rids):
                if params.sampling_seed is None:
                    key = _noise_key("engine", self._random_seed, serial + len(submissions))
                else:
                    key = _noise_key("request", params.sampling_seed, sample)
                submissions.append(Submission(rid, prompt, params, key, logprobs, given.stream))
        return submissions, is_batch or total > 1

    def _prompts(self, text: Any, input_ids: Any) -> tuple[list[array], bool]:
        if (text is None) == (input_ids is None):
            raise RequestError("pass either prompt or input_ids")
        if text is None:
            name, is_batch = "input_ids", _is_nested(input_ids)
            rows = list(input_ids) if is_batch else [input_ids]
        else:
            name, is_batch = "prompt", not isinstance(text, str)
            rows = self._tokenize(text if is_batch else [text])
        parsed: dict[int, array] = {}  # a group's members are often one list
        for index, row in enumerate(rows):
            if id(row) not in parsed:
                label = f"{name}[{index}]" if is_batch else name
                parsed[id(row)] = self._token_ids(label, row)
                if not parsed[id(row)]:
                    raise RequestError(f"{label} has no tokens")
        return [parsed[id(row)] for row in rows], is_batch

    def _tokenize(self, texts: Any) -> list[list[int]]:
        if self._tokenizer is None:
            raise RequestError("the engine has no tokenizer (skip_tokenizer_init); pass input_ids")
        if not (_is_list(texts) and len(texts) and all(isinstance(each, str) for each in texts)):
            raise RequestError(
                "prompt must be a string or a non-empty list of strings. Token ids go in "
                "input_ids, and a conversation through get_tokenizer().apply_chat_template()."
            )
        limit = MAX_CHARACTERS_PER_TOKEN * self._context_length
        distinct = list(dict.fromkeys(texts))
        for text in distinct:
            if len(text) > limit and not self._truncates:
                raise RequestError(
                    f"a prompt has {len(text)} characters, far more than the context length of "
                    f"{self._context_length} tokens can hold"
                )
            try:
                text.encode()
            except UnicodeEncodeError as problem:
                raise RequestError(f"a prompt is not valid Unicode: {problem}") from None
        encoded = self._tokenizer.encode([text[:limit] for text in distinct])
        by_text = dict(zip(distinct, encoded, strict=True))
        return [by_text[text] for text in texts]

    def _token_ids(self, name: str, values: Any) -> array:
        if not _is_list(values):
            raise RequestError(f"{name} must be a list of token ids, not {type(values).__name__}")
        try:
            ids = array("i", values.tolist() if hasattr(values, "tolist") else values)
        except (TypeError, OverflowError) as problem:
            raise RequestError(f"{name} must be a list of token ids: {problem}") from None
        if ids:
            view = np.frombuffer(ids, np.int32)
            check_token_range(name, int(view.min()), int(view.max()), self._vocab_size)
        return ids

    def _fit(self, prompt: array, params: SamplingParams) -> array:
        room = self._context_length - (params.max_new_tokens != 0)
        if len(prompt) <= room:
            return prompt
        problem = (
            f"a prompt has {len(prompt)} tokens, which leaves no room in the context length of "
            f"{self._context_length}"
        )
        if not self._truncates:
            raise RequestError(f"{problem}; shorten it, or set allow_auto_truncate")
        warn(f"{problem}; it is cut to its first {room}")
        return prompt[:room]

    def _all_params(self, given: Any, count: int) -> list[SamplingParams]:
        entries = _per_prompt("sampling_params", given, count)
        parsed: dict[int, SamplingParams] = {}
        for entry in entries:
            if id(entry) not in parsed:
                parsed[id(entry)] = parse_sampling_params(entry, self._vocab_size, self._eos_ids)
                if parsed[id(entry)].stop and self._tokenizer is None:
                    raise RequestError("stop strings need a tokenizer; pass stop_token_ids")
        return [parsed[id(entry)] for entry in entries]

    def _all_logprob_options(
        self, given: GenerateArguments, prompts: list[array]
    ) -> list[LogprobOptions | None]:
        count, named = len(prompts), given.token_ids_logprob
        columns = zip(
            prompts,
            _per_prompt("return_logprob", given.return_logprob, count),
            _per_prompt("logprob_start_len", given.logprob_start_len, count),
            _per_prompt("top_logprobs_num", given.top_logprobs_num, count),
            _per_prompt(
                "token_ids_logprob", named if _is_nested(named) else [named] * count, count
            ),
            strict=True,
        )
        return [self._logprob_options(*column) for column in columns]

    def _logprob_options(
        self, prompt: array, is_wanted: Any, start: Any, top_k: Any, named: Any
    ) -> LogprobOptions | None:
        start = _integer("logprob_start_len", start, -1, len(prompt))
        options = LogprobOptions(
            None if start < 0 else start,
            _integer("top_logprobs_num", top_k, 0, min(self._vocab_size, MAX_TOP_LOGPROBS)),
            () if named is None else tuple(self._token_ids("token_ids_logprob", named)),
        )
        return options if is_wanted or options != LogprobOptions() else None


def _is_list(value: Any) -> bool:
    if isinstance(value, str | bytes | bytearray | Mapping):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _is_nested(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and (_is_list(value[0]) or value[0] is None)


def _per_prompt(name: str, value: Any, count: int) -> list[Any]:
    if not _is_list(value):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries for {count} prompts")
    return list(value)


def _integer(name: str, value: Any, lowest: int, highest: int) -> int:
    """`None` gives `lowest`, which for these arguments means off."""
    try:
        number = lowest if value is None else operator.index(value)
    except TypeError:
        raise RequestError(f"{name} must be an integer, not {value!r:.40}") from None
    if not lowest <= number <= highest:
        raise RequestError(f"{name} must be from {lowest} to {highest}, not {number}")
    return number


def _sample_rids(given: Any, all_params: list[SamplingParams], is_batch: bool) -> list[list[str]]:
    """A rid that stands for several prompts or samples gets their numbers appended."""
    rids = _per_prompt("rid", uuid.uuid4().hex if given is None else given, len(all_params))
    if not all(isinstance(rid, str) and rid for rid in rids):
        raise RequestError("rid must be a non-empty string, or a list of them")
    if is_batch and not _is_list(given):
        rids = [f"{rid}_{index}" for index, rid in enumerate(rids)]
    named = [
        [rid] if params.n == 1 else [f"{rid}_{sample}" for sample in range(params.n)]
        for rid, params in zip(rids, all_params, strict=True)
    ]
    rid, uses = Counter(rid for samples in named for rid in samples).most_common(1)[0]
    if uses > 1:
        raise RequestError(f"rid {rid!r} is given to {uses} requests")
    return named


def _noise_key(source: str, seed: int, sample: int) -> int:
    digest = hashlib.blake2b(f"{source} {seed:x} {sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _warn_of_identical_samples(prompts: list[array], all_params: list[SamplingParams]) -> None:
    seeded = [
        (prompt.tobytes(), params.sampling_seed)
        for prompt, params in zip(prompts, all_params, strict=True)
        if params.sampling_seed is not None and params.temperature > 0
    ]
    if len(set(seeded)) < len(seeded):
        warn(
            "copies of one prompt have the same sampling_seed, so they draw the same samples; "
            "use n, different seeds, or only the engine's random_seed"
        )
