"""Checks and tokenizes the arguments of `generate`, before the core sees any of them."""

import operator
import threading
import uuid
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from sidecar.errors import RequestError
from sidecar.frontend.attachments import Attachments, has_images
from sidecar.frontend.prompts import (
    PromptReader,
    check_name_lengths,
    integer,
    is_list,
    is_nested,
    per_prompt,
)
from sidecar.frontend.sessions import Branch, Sessions
from sidecar.media.reader import Attached
from sidecar.protocol.generate import EngineRequest, Generate, LogprobOptions
from sidecar.protocol.images import PromptImages
from sidecar.protocol.sampling_params import (
    SamplingParams,
    check_custom_params,
    parse_sampling_params,
)
from sidecar.text.seeds import noise_key, noise_source, seeds_of_copies

MAX_TOP_LOGPROBS = 4096
MAX_NAMED_TOKENS_PER_CALL = 2**24


class Accepted(NamedTuple):
    """A call of `generate` that has passed all checks."""

    requests: list[EngineRequest]  # one for each sample
    is_batch: bool  # whether the caller expects a list of replies
    branches: dict[str, Branch]  # for the rids that are turns of a session


class _Prompts(NamedTuple):
    rows: list[array]
    embeds: Sequence[np.ndarray | None]
    branches: Sequence[Branch | None]


class InputProcessor:
    """Makes an `EngineRequest` of each sample that a call of `generate` asks for."""

    def __init__(
        self,
        reader: PromptReader,
        attachments: Attachments,
        sessions: Sessions,
        eos_ids: frozenset[int],
        random_seed: int,
    ) -> None:
        self._sessions, self._attachments = sessions, attachments
        self._reader = reader
        self._eos_ids = eos_ids
        self._unseeded_source = b"engine %x" % random_seed
        self._num_samples = 0
        self._lock = threading.Lock()

    def process(self, given: Generate) -> Accepted:
        name, entries, is_batch = _prompt_entries(given)
        count = len(entries)
        self._reader.check_call_size(count)
        all_params = self._all_params(given.sampling_params, count)
        total = sum(params.n for params in all_params)
        self._reader.check_call_size(total)
        all_rids = _sample_rids(given.rid, all_params, is_batch)
        read = self._read(name, entries, is_batch, given.session_params, all_rids)
        attached = self._attach(given, read.rows, is_batch, all_params)
        prompts = [
            self._reader.fit(prompt, self._reader.context_length - (params.max_new_tokens != 0))
            for (prompt, _), params in zip(attached, all_params, strict=True)
        ]
        sizes = [params.n for params in all_params]
        self._reader.check_call_size(total, sum(map(operator.mul, sizes, map(len, prompts))))
        adapters = self._attachments.adapters(given.lora_path, count)
        routes_starts = self._attachments.routes_starts(
            given.return_routed_experts, given.routed_experts_start_len, prompts
        )
        all_logprobs = self._all_logprob_options(given, prompts, sizes)
        processors = _processors(given.custom_logit_processor, all_params)
        if name == "input_embeds" and any(
            each and each.prompt_start is not None for each in all_logprobs
        ):
            raise RequestError(
                "input_embeds have no token ids to score; leave logprob_start_len out"
            )
        sources = _noise_sources(
            all_params,
            is_list(given.sampling_params),
            lambda index: _contents(prompts[index], read.embeds[index], attached[index][1]),
            [*zip(adapters, map(_identity, processors), strict=True)],
        )
        # A seed may be too large to send. Prompts that share their parameters go on doing so.
        distinct = {id(each): each for each in all_params}
        unseeded = {key: replace(each, sampling_seed=None) for key, each in distinct.items()}

        with self._lock:
            serial, self._num_samples = self._num_samples, self._num_samples + total
        accepted = Accepted([], is_batch or total > 1, {})
        for index, (prompt, source) in enumerate(zip(prompts, sources, strict=True)):
            embeds = None if (matrix := read.embeds[index]) is None else _cut(matrix, len(prompt))
            params = unseeded[id(all_params[index])]
            for sample, (rid, *parents) in enumerate(all_rids[index]):
                if source is None:
                    key = noise_key(self._unseeded_source, serial + len(accepted.requests))
                else:
                    key = noise_key(source, sample)
                accepted.requests.append(
                    EngineRequest(
                        rid, prompt, params, key,
                        all_logprobs[index], bool(given.stream), tuple(parents),
                        embeds=embeds, processor=processors[index], adapter=adapters[index],
                        images=attached[index][1], routes_start=routes_starts[index],
                    )
                )  # fmt: skip
                if branch := read.branches[index]:
                    accepted.branches[rid] = branch
        return accepted

    def _attach(
        self,
        given: Generate,
        rows: list[array],
        is_batch: bool,
        all_params: list[SamplingParams],
    ) -> list[Attached]:
        images = (given.image_data, given.video_data)
        for name in ("input_embeds", "session_params"):
            if getattr(given, name) is not None and any(map(has_images, images)):
                raise RequestError(f"image_data and video_data do not go with {name}")
        room = any(params.max_new_tokens != 0 for params in all_params)
        return self._attachments.attach(rows, *images, is_batch, room)

    def _read(
        self,
        name: str,
        entries: Any,
        is_batch: bool,
        sessions: Any,
        all_rids: list[list[list[str]]],
    ) -> _Prompts:
        reader, nothing = self._reader, [None] * len(entries)
        value = entries if is_batch else entries[0]
        if name == "input_embeds":
            if sessions is not None:
                raise RequestError("session_params keep token ids, which input_embeds lack")
            matrices = reader.embeddings(name, entries)
            return _Prompts([array("i", [0]) * len(each) for each in matrices], matrices, nothing)
        if sessions is None:
            rows, _ = reader.rows(name, value) if name == "input_ids" else reader.texts(name, value)
            return _Prompts(rows, nothing, nothing)
        branches, num_tokens = list[Branch | None](), 0
        names = [[line[0] for line in rids] for rids in all_rids]
        given = per_prompt("session_params", sessions, len(entries))
        for branch, rids in zip(self._sessions.branches(given, names, entries), names, strict=True):
            branches.append(branch)
            num_tokens += len(rids) * len(branch.history) if branch else 0
            reader.check_call_size(len(entries), num_tokens)
        pasts = [(each.history, each.gap) if each else (array("i"), "") for each in branches]
        rows = reader.continuations(name, entries, name != "input_ids", pasts)
        return _Prompts(rows, nothing, branches)

    def _all_params(self, given: Any, count: int) -> list[SamplingParams]:
        entries = per_prompt("sampling_params", given, count)
        parsed: dict[int, SamplingParams] = {}
        for entry in entries:
            if id(entry) not in parsed:
                parsed[id(entry)] = parse_sampling_params(
                    entry, self._reader.vocab_size, self._eos_ids
                )
                if parsed[id(entry)].stop and not self._reader.has_tokenizer:
                    raise RequestError("stop strings need a tokenizer; pass stop_token_ids", "stop")
        return [parsed[id(entry)] for entry in entries]

    def _all_logprob_options(
        self, given: Generate, prompts: list[array], sizes: list[int]
    ) -> list[LogprobOptions | None]:
        count = len(prompts)
        columns = zip(
            prompts,
            per_prompt("return_logprob", given.return_logprob, count),
            per_prompt("logprob_start_len", given.logprob_start_len, count),
            per_prompt("top_logprobs_num", given.top_logprobs_num, count),
            self._named_tokens(given.token_ids_logprob, sizes),
            strict=True,
        )
        return [self._logprob_options(*column) for column in columns]

    def _named_tokens(self, given: Any, sizes: list[int]) -> list[tuple[int, ...]]:
        def read(ids: Any) -> tuple[int, ...]:
            return () if ids is None else tuple(self._reader.token_ids(name, ids))

        name, count = "token_ids_logprob", len(sizes)
        is_each = is_nested(given)
        named = [*map(read, per_prompt(name, given, count))] if is_each else [read(given)] * count
        check_named_tokens(name, sum(map(operator.mul, sizes, map(len, named))))
        return named

    def _logprob_options(
        self, prompt: array, is_wanted: Any, start: Any, top_k: Any, named: tuple[int, ...]
    ) -> LogprobOptions | None:
        start = integer("logprob_start_len", -1 if start is None else start, -1, len(prompt))
        most = min(self._reader.vocab_size, MAX_TOP_LOGPROBS)
        options = LogprobOptions(
            None if start < 0 else start,
            integer("top_logprobs_num", 0 if top_k is None else top_k, 0, most),
            named,
        )
        return options if is_wanted or options != LogprobOptions() else None


def check_named_tokens(name: str, count: int) -> None:
    if count > MAX_NAMED_TOKENS_PER_CALL:
        raise RequestError(
            f"{name} has {count} ids, counted once for each sample; the limit is "
            f"{MAX_NAMED_TOKENS_PER_CALL}"
        )


def _prompt_entries(given: Generate) -> tuple[str, Any, bool]:
    """The argument that holds the prompts, an entry for each, and whether they came as a batch."""
    forms = {
        "prompt": given.prompt,
        "input_ids": given.input_ids,
        "input_embeds": given.input_embeds,
    }
    names = [name for name, value in forms.items() if value is not None]
    if len(names) != 1:
        raise RequestError("pass either prompt or input_ids, or else input_embeds")
    value = forms[name := names[0]]
    if name == "prompt":
        is_batch = is_list(value) and len(value) > 0
    else:
        is_batch = is_nested(value) and (name == "input_ids" or is_nested(value[0]))
    return name, list(value) if is_batch else [value], is_batch


def _cut(matrix: np.ndarray, num_rows: int) -> np.ndarray:
    """A whole matrix stays the same object, by which copies of a prompt find their group."""
    return matrix if len(matrix) == num_rows else matrix[:num_rows]


def _processors(given: Any, all_params: list[SamplingParams]) -> list[Any]:
    processors = per_prompt("custom_logit_processor", given, len(all_params))
    check_name_lengths("custom_logit_processor", processors)
    for processor, params in zip(processors, all_params, strict=True):
        if not (processor is None or isinstance(processor, str) or callable(processor)):
            raise RequestError("custom_logit_processor must be a callable, or a registered name")
        check_custom_params(params, processor is not None)
    return processors


def _sample_rids(
    given: Any, all_params: list[SamplingParams], is_batch: bool
) -> list[list[list[str]]]:
    """Each sample's rid, and those that it was made from, by appending numbers."""
    rids = per_prompt("rid", uuid.uuid4().hex if given is None else given, len(all_params))
    if not all(isinstance(rid, str) and rid for rid in rids):
        raise RequestError("rid must be a non-empty string, or a list of them", "rid")
    check_name_lengths("rid", rids)
    is_shared = is_batch and not is_list(given)
    lines = [[f"{rid}_{index}", rid] if is_shared else [rid] for index, rid in enumerate(rids)]
    named = [
        [line] if params.n == 1 else [[f"{line[0]}_{sample}", *line] for sample in range(params.n)]
        for line, params in zip(lines, all_params, strict=True)
    ]
    rid, uses = Counter(line[0] for samples in named for line in samples).most_common(1)[0]
    if uses > 1:
        raise RequestError(f"rid {rid!r} is given to {uses} requests", "rid")
    return named


def _contents(prompt: array, embeds: np.ndarray | None, images: PromptImages | None) -> bytes:
    """A digest of all that the model reads."""
    digests = [each.digest for _, each in images.placed] if images else []
    return noise_source(0, prompt if embeds is None else embeds, *digests)


def _identity(processor: Any) -> Hashable:
    return processor if isinstance(processor, str) else id(processor)


def _noise_sources(
    all_params: list[SamplingParams],
    is_each_given: bool,
    contents: Callable[[int], bytes],
    variants: list[tuple[str | None, Hashable]],
) -> list[bytes | None]:
    """For each prompt that has a seed. `variants` holds each one's adapter and processor."""
    seeds = {
        index: params.sampling_seed
        for index, params in enumerate(all_params)
        if params.sampling_seed is not None
    }
    digests = {index: contents(index) for index in seeds}
    kinds = {index: (digests[index], variants[index]) for index in seeds}
    if seeds and not is_each_given:
        seeds = dict(enumerate(seeds_of_copies(seeds[0], kinds.values())))
    firsts: dict[Hashable, int] = {}
    for index, seed in seeds.items():
        first, params = firsts.setdefault((seed, kinds[index]), index), all_params[index]
        draws = params.temperature and params.max_new_tokens != 0
        if first != index and draws and _are_alike(params, all_params[first]):
            raise RequestError(
                f"prompts {first} and {index} are the same and have the same sampling_seed, so "
                "they would draw the same samples; give each its own, use n, or pass one dict "
                "of sampling_params for the whole batch"
            )
    return [
        noise_source(seeds[index], digests[index]) if index in seeds else None
        for index in range(len(all_params))
    ]


def _are_alike(one: SamplingParams, other: SamplingParams) -> bool:
    """`custom_params` may hold tensors, which cannot be compared."""
    return one is other or (not (one.custom_params or other.custom_params) and one == other)
