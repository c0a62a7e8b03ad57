"""Checks and tokenizes the arguments of `generate`, before the core sees any of them."""

import hashlib
import threading
import uuid
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sidecar.errors import RequestError
from sidecar.messages import LogprobOptions, Submission
from sidecar.notices import warn
from sidecar.prompts import PromptReader, check_call_size, integer, is_list, is_nested, per_prompt
from sidecar.sampling_params import SamplingParams, parse_sampling_params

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
    def __init__(self, reader: PromptReader, eos_ids: frozenset[int], random_seed: int) -> None:
        self._reader = reader
        self._eos_ids = eos_ids
        self._random_seed = random_seed
        self._num_samples = 0
        self._lock = threading.Lock()

    def accept(self, given: GenerateArguments) -> tuple[list[Submission], bool]:
        """One submission for each sample, and whether the caller expects a list of replies."""
        prompts, is_batch = self._prompts(given.prompt, given.input_ids)
        count = len(prompts)
        all_params = self._all_params(given.sampling_params, count)
        total = sum(params.n for params in all_params)
        check_call_size(total)
        prompts = [
            self._reader.fit(prompt, self._reader.context_length - (params.max_new_tokens != 0))
            for prompt, params in zip(prompts, all_params, strict=True)
        ]
        all_logprobs = self._all_logprob_options(given, prompts)
        all_rids = _sample_rids(given.rid, all_params, is_batch)
        _warn_of_identical_samples(prompts, all_params)

        with self._lock:
            serial, self._num_samples = self._num_samples, self._num_samples + total
        submissions: list[Submission] = []
        for prompt, params, logprobs, rids in zip(
            prompts, all_params, all_logprobs, all_rids, strict=True
        ):
            for sample, (rid, *parents) in enumerate(rids):
                if params.sampling_seed is None:
                    key = _noise_key("engine", self._random_seed, serial + len(submissions))
                else:
                    key = _noise_key("request", params.sampling_seed, sample)
                submissions.append(
                    Submission(rid, prompt, params, key, logprobs, given.stream, tuple(parents))
                )
        return submissions, is_batch or total > 1

    def _prompts(self, text: Any, input_ids: Any) -> tuple[list[array], bool]:
        if (text is None) == (input_ids is None):
            raise RequestError("pass either prompt or input_ids")
        if text is None:
            return self._reader.rows("input_ids", input_ids)
        return self._reader.texts("prompt", text)

    def _all_params(self, given: Any, count: int) -> list[SamplingParams]:
        entries = per_prompt("sampling_params", given, count)
        parsed: dict[int, SamplingParams] = {}
        for entry in entries:
            if id(entry) not in parsed:
                parsed[id(entry)] = parse_sampling_params(
                    entry, self._reader.vocab_size, self._eos_ids
                )
                if parsed[id(entry)].stop and not self._reader.has_tokenizer:
                    raise RequestError("stop strings need a tokenizer; pass stop_token_ids")
        return [parsed[id(entry)] for entry in entries]

    def _all_logprob_options(
        self, given: GenerateArguments, prompts: list[array]
    ) -> list[LogprobOptions | None]:
        count, named = len(prompts), given.token_ids_logprob
        columns = zip(
            prompts,
            per_prompt("return_logprob", given.return_logprob, count),
            per_prompt("logprob_start_len", given.logprob_start_len, count),
            per_prompt("top_logprobs_num", given.top_logprobs_num, count),
            per_prompt("token_ids_logprob", named if is_nested(named) else [named] * count, count),
            strict=True,
        )
        return [self._logprob_options(*column) for column in columns]

    def _logprob_options(
        self, prompt: array, is_wanted: Any, start: Any, top_k: Any, named: Any
    ) -> LogprobOptions | None:
        start = integer("logprob_start_len", -1 if start is None else start, -1, len(prompt))
        most = min(self._reader.vocab_size, MAX_TOP_LOGPROBS)
        options = LogprobOptions(
            None if start < 0 else start,
            integer("top_logprobs_num", 0 if top_k is None else top_k, 0, most),
            () if named is None else tuple(self._reader.token_ids("token_ids_logprob", named)),
        )
        return options if is_wanted or options != LogprobOptions() else None


def _sample_rids(
    given: Any, all_params: list[SamplingParams], is_batch: bool
) -> list[list[list[str]]]:
    """Each sample's rid, and those that it was made from, by appending numbers."""
    rids = per_prompt("rid", uuid.uuid4().hex if given is None else given, len(all_params))
    if not all(isinstance(rid, str) and rid for rid in rids):
        raise RequestError("rid must be a non-empty string, or a list of them")
    is_shared = is_batch and not is_list(given)
    lines = [[f"{rid}_{index}", rid] if is_shared else [rid] for index, rid in enumerate(rids)]
    named = [
        [line] if params.n == 1 else [[f"{line[0]}_{sample}", *line] for sample in range(params.n)]
        for line, params in zip(lines, all_params, strict=True)
    ]
    rid, uses = Counter(line[0] for samples in named for line in samples).most_common(1)[0]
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
