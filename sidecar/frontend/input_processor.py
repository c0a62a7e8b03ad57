"""Checks and tokenizes the arguments of `generate`, before the core sees any of them."""

import operator
import threading
import uuid
from array import array
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from msgspec.structs import replace

from sidecar.config import EngineConfig
from sidecar.errors import RequestError
from sidecar.frontend.prompts import (
    PromptReader,
    adapter_names,
    check_name_lengths,
    has_images,
    integer,
    is_list,
    is_nested,
    map_distinct,
    per_prompt,
)
from sidecar.frontend.sessions import Branch, Sessions
from sidecar.media.reader import Attached
from sidecar.protocol.generate import EngineRequest, Generate, LogprobOptions
from sidecar.protocol.sampling_params import (
    SamplingParams,
    check_custom_params,
    parse_sampling_params,
)
from sidecar.text.seeds import noise_key, noise_source, seeds_of_copies

MAX_TOP_LOGPROBS = 4096
MAX_NAMED_TOKENS_PER_CALL = 2**24
MAX_HIDDEN_NUMBERS_PER_CALL = 2**28
_PER_PROMPT = (
    "return_logprob", "logprob_start_len", "top_logprobs_num", "custom_logit_processor",
    "return_routed_experts", "routed_experts_start_len", "return_entropy",
    "return_text_in_logprobs", "return_hidden_states",
)  # fmt: skip


class InputProcessor:
    """Makes an `EngineRequest` of each sample that a call of `generate` asks for."""

    def __init__(
        self,
        config: EngineConfig,
        eos_ids: frozenset[int],
        reader: PromptReader,
        sessions: Sessions,
        hidden_size: int,
    ) -> None:
        self._config, self._eos_ids, self._hidden_size = config, eos_ids, hidden_size
        self._reader, self._sessions = reader, sessions
        self._unseeded_source = b"engine %x" % (config.random_seed or 0)
        self._num_samples = 0
        self._lock = threading.Lock()

    def process(self, given: Generate) -> tuple[list[EngineRequest], bool, dict[str, Branch]]:
        """The requests, whether their replies make a list, and by rid those that join a session."""
        reader, (name, entries, is_batch) = self._reader, _prompt_entries(given)
        reader.check_call_size(len(entries))
        all_params = self._all_params(given.sampling_params, len(entries))
        sizes = [params.n for params in all_params]
        reader.check_call_size(sum(sizes))
        all_rids = _sample_rids(given.rid, sizes, is_batch)
        branches = self._branches(given.session_params, all_rids, entries)
        if name == "input_embeds":
            entries = map_distinct(reader.embeddings, entries)
            rows = [array("i", [0]) * len(each) for each in entries]
        else:
            pasts = [each.past if each else None for each in branches]
            rows = reader.continuations(name, entries, pasts, is_batch)
        room = any(params.max_new_tokens != 0 for params in all_params)
        attached = reader.attach(rows, given.image_data, given.video_data, is_batch, room)
        calls = self._split(given, name, entries, sizes)
        prompts = [*map(self._request, calls, all_params, attached)]
        reader.check_call_size(sum(sizes), sum(len(x.prompt) * x.params.n for x in prompts))
        self._check_hidden_states(prompts)
        sources = _noise_sources(prompts, is_list(given.sampling_params))
        # A seed may be too large to send.
        unseeded = map_distinct(lambda each: replace(each, sampling_seed=None), all_params)

        with self._lock:
            serial, self._num_samples = self._num_samples, self._num_samples + sum(sizes)
        requests, joining = list[EngineRequest](), {}
        for index, (prompt, source) in enumerate(zip(prompts, sources, strict=True)):
            for sample, (rid, *parents) in enumerate(all_rids[index]):
                if source is None:
                    key = noise_key(self._unseeded_source, serial + len(requests))
                else:
                    key = noise_key(source, sample)
                own = {"rid": rid, "parent_rids": tuple(parents), "noise_key": key}
                requests.append(replace(prompt, params=unseeded[index], **own))
                if branch := branches[index]:
                    joining[rid] = branch
        return requests, is_batch or len(requests) > 1, joining

    def _all_params(self, given: Any, count: int) -> list[SamplingParams]:
        all_params = map_distinct(
            lambda each: parse_sampling_params(each, self._reader.vocab_size, self._eos_ids),
            per_prompt("sampling_params", given, count),
        )
        if self._config.skip_tokenizer_init and any(each.stop for each in all_params):
            raise RequestError("stop strings need a tokenizer; pass stop_token_ids", "stop")
        return all_params

    def _branches(
        self, given: Any, all_rids: list[list[list[str]]], parts: list[Any]
    ) -> list[Branch | None]:
        """Each holds a copy of its history, so the call's size is checked as they come."""
        branches, num_tokens = list[Branch | None](), 0
        names = [[line[0] for line in rids] for rids in all_rids]
        given = per_prompt("session_params", given, len(parts))
        for branch, rids in zip(self._sessions.branches(given, names, parts), names, strict=True):
            branches.append(branch)
            num_tokens += len(rids) * len(branch.history) if branch else 0
            self._reader.check_call_size(len(parts), num_tokens)
        return branches

    def _split(
        self, given: Generate, name: str, entries: list[Any], sizes: list[int]
    ) -> list[Generate]:
        """A call for each prompt, with that prompt's own value of each argument."""
        count = len(entries)
        columns = {key: per_prompt(key, getattr(given, key), count) for key in _PER_PROMPT}
        columns[name] = entries
        columns["lora_path"] = adapter_names(given.lora_path, count)
        columns["token_ids_logprob"] = self._named_tokens(given.token_ids_logprob, sizes)
        return [replace(given, **{key: columns[key][i] for key in columns}) for i in range(count)]

    def _named_tokens(self, given: Any, sizes: list[int]) -> list[tuple[int, ...]]:
        def read(ids: Any) -> tuple[int, ...]:
            return () if ids is None else tuple(self._reader.token_ids(name, ids))

        name, count = "token_ids_logprob", len(sizes)
        is_each = is_nested(given)
        named = [*map(read, per_prompt(name, given, count))] if is_each else [read(given)] * count
        check_named_tokens(name, sum(map(operator.mul, sizes, map(len, named))))
        return named

    def _request(self, own: Generate, params: SamplingParams, attached: Attached) -> EngineRequest:
        """What the samples of one prompt have in common: all but their rids and their noise."""
        room = self._reader.context_length - (params.max_new_tokens != 0)
        prompt = self._reader.fit(attached[0], room)
        return EngineRequest(
            rid="",
            prompt=prompt,
            params=params,
            noise_key=0,
            logprobs=self._logprob_options(own, prompt),
            stream=bool(own.stream),
            embeds=_cut(own.input_embeds, len(prompt)),
            processor=_processor(own.custom_logit_processor, params),
            adapter=own.lora_path,
            images=attached[1],
            routes_start=self._routes_start(own, prompt),
            returns_hidden_states=_flag("return_hidden_states", own.return_hidden_states),
        )

    def _logprob_options(self, own: Generate, prompt: array) -> LogprobOptions | None:
        start, top_k = own.logprob_start_len, own.top_logprobs_num
        start = integer("logprob_start_len", -1 if start is None else start, -1, len(prompt))
        if start >= 0 and own.input_embeds is not None:
            raise RequestError(
                "input_embeds have no token ids to score; leave logprob_start_len out"
            )
        most = min(self._reader.vocab_size, MAX_TOP_LOGPROBS)
        top_k = integer("top_logprobs_num", 0 if top_k is None else top_k, 0, most)
        options = LogprobOptions(None if start < 0 else start, top_k, own.token_ids_logprob)
        options = options._replace(has_entropy=_flag("return_entropy", own.return_entropy))
        has_texts = _flag(name := "return_text_in_logprobs", own.return_text_in_logprobs)
        if not _flag("return_logprob", own.return_logprob) and options == LogprobOptions():
            return None
        if has_texts and self._config.skip_tokenizer_init:
            raise RequestError(f"{name} needs a tokenizer", name)
        return options._replace(has_texts=has_texts)

    def _check_hidden_states(self, prompts: list[EngineRequest]) -> None:
        name, longest, num_tokens = "return_hidden_states", self._reader.context_length, 0
        for each in (each for each in prompts if each.returns_hidden_states):
            new = longest if (most := each.params.max_new_tokens) is None else most
            num_tokens += each.params.n * min(len(each.prompt) + new, longest)
        if num_tokens and not self._config.enable_return_hidden_states:
            raise RequestError(f"{name} needs enable_return_hidden_states at start", name)
        if (count := num_tokens * self._hidden_size) > MAX_HIDDEN_NUMBERS_PER_CALL:
            limit = f"the limit for a call is {MAX_HIDDEN_NUMBERS_PER_CALL}"
            raise RequestError(f"{name} could give {count} numbers, and {limit}", name)

    def _routes_start(self, own: Generate, prompt: array) -> int | None:
        is_wanted, first = own.return_routed_experts, own.routed_experts_start_len
        if is_wanted and not self._config.enable_return_routed_experts:
            raise RequestError("return_routed_experts needs enable_return_routed_experts at start")
        first = integer("routed_experts_start_len", 0 if first is None else first, 0, len(prompt))
        if first and not is_wanted:
            raise RequestError("routed_experts_start_len needs return_routed_experts")
        return first if is_wanted else None


def check_named_tokens(name: str, count: int) -> None:
    if count > MAX_NAMED_TOKENS_PER_CALL:
        raise RequestError(
            f"{name} has {count} ids, counted once for each sample; the limit is "
            f"{MAX_NAMED_TOKENS_PER_CALL}"
        )


def _flag(name: str, given: Any) -> bool:
    if not isinstance(given, bool | np.bool_ | None):
        raise RequestError(f"{name} must be true or false, not {given!r:.60}", name)
    return bool(given)


def _prompt_entries(given: Generate) -> tuple[str, Any, bool]:
    """The argument that holds the prompts, an entry for each, and whether they came as a batch."""
    forms = ("prompt", "input_ids", "input_embeds")
    names = [name for name in forms if getattr(given, name) is not None]
    if len(names) != 1:
        raise RequestError("pass either prompt or input_ids, or else input_embeds")
    if given.input_embeds is not None and given.session_params is not None:
        raise RequestError("session_params keep token ids, which input_embeds lack")
    if has_images(given.image_data) or has_images(given.video_data):
        for name in ("input_embeds", "session_params"):
            if getattr(given, name) is not None:
                raise RequestError(f"image_data and video_data do not go with {name}")
    value = getattr(given, name := names[0])
    if name == "prompt":
        is_batch = is_list(value) and len(value) > 0
    else:
        is_batch = is_nested(value) and (name == "input_ids" or is_nested(value[0]))
    return name, list(value) if is_batch else [value], is_batch


def _cut(matrix: np.ndarray | None, num_rows: int) -> np.ndarray | None:
    """A whole matrix stays the same object, by which copies of a prompt find their group."""
    return matrix if matrix is None or len(matrix) == num_rows else matrix[:num_rows]


def _processor(given: Any, params: SamplingParams) -> Any:
    check_name_lengths("custom_logit_processor", [given])
    if not (given is None or isinstance(given, str) or callable(given)):
        raise RequestError("custom_logit_processor must be a callable, or a registered name")
    check_custom_params(params, given is not None)
    return given


def _sample_rids(given: Any, sizes: list[int], is_batch: bool) -> list[list[list[str]]]:
    """Each sample's rid, and those that it was made from, by appending numbers."""
    rids = per_prompt("rid", uuid.uuid4().hex if given is None else given, len(sizes))
    if not all(isinstance(rid, str) and rid for rid in rids):
        raise RequestError("rid must be a non-empty string, or a list of them", "rid")
    check_name_lengths("rid", rids)
    is_shared = is_batch and not is_list(given)
    lines = [[f"{rid}_{index}", rid] if is_shared else [rid] for index, rid in enumerate(rids)]
    named = [
        [line] if size == 1 else [[f"{line[0]}_{sample}", *line] for sample in range(size)]
        for line, size in zip(lines, sizes, strict=True)
    ]
    rid, uses = Counter(line[0] for samples in named for line in samples).most_common(1)[0]
    if uses > 1:
        raise RequestError(f"rid {rid!r} is given to {uses} requests", "rid")
    return named


def _contents(request: EngineRequest) -> bytes:
    """A digest of all that the model reads."""
    digests = [each.digest for _, each in request.images.placed] if request.images else []
    return noise_source(0, request.prompt if request.embeds is None else request.embeds, *digests)


def _variant(request: EngineRequest) -> Hashable:
    """What else makes the samples of equal prompts differ."""
    processor = request.processor
    return request.adapter, processor if isinstance(processor, str) else id(processor)


def _noise_sources(prompts: list[EngineRequest], is_each_given: bool) -> list[bytes | None]:
    """For each prompt that has a seed."""
    seeds = {
        index: each.params.sampling_seed
        for index, each in enumerate(prompts)
        if each.params.sampling_seed is not None
    }
    digests = {index: _contents(prompts[index]) for index in seeds}
    kinds = {index: (digests[index], _variant(prompts[index])) for index in seeds}
    if seeds and not is_each_given:
        seeds = dict(enumerate(seeds_of_copies(seeds[0], kinds.values())))
    firsts: dict[Hashable, int] = {}
    for index, seed in seeds.items():
        first, params = firsts.setdefault((seed, kinds[index]), index), prompts[index].params
        draws = params.temperature and params.max_new_tokens != 0
        if first != index and draws and _are_alike(params, prompts[first].params):
            raise RequestError(
                f"prompts {first} and {index} are the same and have the same sampling_seed, so "
                "they would draw the same samples; give each its own, use n, or pass one dict "
                "of sampling_params for the whole batch"
            )
    return [
        noise_source(seeds[index], digests[index]) if index in seeds else None
        for index in range(len(prompts))
    ]


def _are_alike(one: SamplingParams, other: SamplingParams) -> bool:
    """`custom_params` may hold tensors, which cannot be compared."""
    return one is other or (not (one.custom_params or other.custom_params) and one == other)
