"""The calls that only read sequences: embeddings, rewards, values, label scores and logprobs."""

import math
import uuid
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sidecar.errors import EngineStateError, RequestError
from sidecar.frontend.prompts import (
    PromptReader,
    adapter_names,
    integer,
    is_list,
    is_nested,
    per_prompt,
)
from sidecar.models.encoder import EncoderSpec
from sidecar.models.hf_config import Spec, pooling_pad
from sidecar.models.task import Task
from sidecar.protocol.generate import EngineRequest, LogprobOptions
from sidecar.protocol.outputs import EngineOutput
from sidecar.protocol.sampling_params import SamplingParams, parse_sampling_params
from sidecar.protocol.scoring import (
    Encode,
    Logprobs,
    Reward,
    Score,
    ScoreResult,
    ScoringCall,
    Values,
)

_KINDS = {"generate": "a language model", "classify": "a classifier", "embed": "an embedding model"}
_PAIR_ROLES = ("query", "document")


class _Sequences(NamedTuple):
    """What a call gives to read, as token ids."""

    rows: list[array]
    is_batch: bool
    segments: list[array] | None = None


def require_task(task: Task, method: str, *kinds: str) -> None:
    if task.kind not in kinds:
        hint = "; start it with is_embedding=True" if "embed" in kinds else ""
        raise RequestError(
            f"{method} needs {' or '.join(_KINDS[kind] for kind in kinds)}, "
            f"and this engine serves {_KINDS[task.kind]}{hint}"
        )


class Job(NamedTuple):
    """The requests of a scoring call, and how its result follows from their outputs."""

    requests: list[EngineRequest]
    read: Callable[[list[EngineOutput]], Any]  # takes each request's last output

    def finish(self, outputs: list[EngineOutput]) -> Any:
        for output in outputs:
            if output.finish_reason and output.finish_reason["type"] == "abort":
                raise EngineStateError(f"scoring did not finish: {output.finish_reason['message']}")
        if len(versions := {output.weight_version for output in outputs}) > 1:
            raise EngineStateError(
                "an update came during a pause in the call, so its scores are from the weight "
                f"versions {sorted(versions)}, and cannot be compared; make the call again"
            )
        return self.read(outputs)


class Scoring:
    """Checks a scoring call, and makes a `Job` of it."""

    def __init__(self, spec: Spec, reader: PromptReader) -> None:
        self._task, self._reader = spec.task, reader
        self._is_encoder = isinstance(spec, EncoderSpec)
        self._pad = pooling_pad(spec, spec.hf_config)

    def plan(self, call: ScoringCall) -> Job:
        match call:
            case Encode():
                return self._encode(call)
            case Reward():
                return self._reward(call)
            case Score():
                return self._score(call)
            case Values():
                return self._values(call)
        return self._logprobs(call)

    def _encode(self, call: Encode) -> Job:
        require_task(self._task, "encode", "embed", "classify")
        return self._job(self._read(prompt=call.prompt, input_ids=call.input_ids), _encoded)

    def _reward(self, call: Reward) -> Job:
        require_task(self._task, "reward", "classify")
        index = self._label_index(call.label)
        sequences = self._read(
            texts=call.texts, conversations=call.conversations, input_ids=call.input_ids
        )
        return self._job(sequences, lambda _, output: _scores(output)[index])

    def _score(self, call: Score) -> Job:
        label_ids = call.label_token_ids
        require_task(self._task, "score", "generate", "classify")
        sequences = self._read(**self._joined(call.query, call.items, call.item_first))
        options = None
        if self._task.kind == "generate":
            labels = tuple(self._reader.token_ids("label_token_ids", label_ids))
            if not labels:
                raise RequestError("label_token_ids is empty")
            options = [LogprobOptions(token_ids=labels)] * len(sequences.rows)
        elif label_ids is not None:
            raise RequestError("a classifier has its own labels; leave label_token_ids out")

        def scores(_: array, output: EngineOutput) -> list[float]:
            row = [each for each, _ in output.alternatives[0].named] if options else _scores(output)
            if call.apply_softmax:
                return _softmax(row)
            return [*map(math.exp, row)] if options else row

        job, num_tokens = self._job(sequences, scores, options), sum(map(len, sequences.rows))
        return Job(job.requests, lambda outputs: ScoreResult(job.read(outputs), num_tokens))

    def _logprobs(self, call: Logprobs) -> Job:
        require_task(self._task, "logprobs", "generate")
        rows, is_batch = self._reader.rows("input_ids", call.input_ids)
        count, options = len(rows), self._scored_from(rows, call.start, call.temperature)
        attached = self._reader.attach(rows, call.image_data, call.video_data, is_batch)
        if any(len(new) != len(old) for (new, _), old in zip(attached, rows, strict=True)):
            raise RequestError("input_ids must have their placeholders expanded, as prompt_ids do")
        return self._job(
            _Sequences(rows, is_batch),
            lambda _, output: output.prompt_logprobs,
            options,
            adapter=adapter_names(call.lora_path, count),
            images=[images for _, images in attached],
        )

    def _values(self, call: Values) -> Job:
        """They come back in the place of a prompt's logprobs."""
        require_task(self._task, "values", "classify")
        if self._is_encoder or len(self._task.labels) != 1:
            raise RequestError("values needs a decoder whose classifier has one label")
        rows, is_batch = self._reader.rows("input_ids", call.input_ids)
        options = self._scored_from(rows, call.start, 1.0)
        return self._job(_Sequences(rows, is_batch), lambda _, x: x.prompt_logprobs, options)

    def _scored_from(self, rows: list[array], start: Any, temperature: Any) -> list[LogprobOptions]:
        options, firsts = [], per_prompt("start", start, len(rows))
        scales = per_prompt("temperature", temperature, len(rows))
        for row, first, scale in zip(rows, firsts, scales, strict=True):
            if len(row) > self._reader.context_length:  # a cut would misalign the result
                raise RequestError(
                    f"a sequence has {len(row)} tokens, and the context length is "
                    f"{self._reader.context_length}"
                )
            params = parse_sampling_params({"temperature": scale}, 1, frozenset())
            before = integer("start", first, 1, len(row)) - 1
            options.append(LogprobOptions(before, prompt_temperature=params.temperature or 1.0))
        return options

    def _read(self, **forms: Any) -> _Sequences:
        given = [(name, value) for name, value in forms.items() if value is not None]
        if len(given) != 1:
            raise RequestError(f"pass one of {', '.join(forms)}")
        ((name, value),) = given
        reader = self._reader
        if name == "input_ids":
            rows, is_batch = reader.rows(name, value)
        elif _is_conversation(value):
            rows, is_batch = reader.conversations(name, [value]), False
        elif is_nested(value) and all(map(_is_conversation, value)):
            rows, is_batch = reader.conversations(name, value), True
        elif name == "conversations":
            raise RequestError("a conversation is a non-empty list of dicts with role and content")
        elif self._task.message_format:
            rows, is_batch = self._as_messages(name, value), not isinstance(value, str)
        else:
            rows, segments = reader.whole_texts(name, self._texts(name, value))
            return _Sequences(rows, not isinstance(value, str), segments)
        return _Sequences([reader.fit(row, reader.context_length) for row in rows], is_batch)

    def _as_messages(self, name: str, given: Any) -> list[array]:
        """As sentence-transformers passes texts to a model that it saved with a chat template."""

        def message(role: str, text: str) -> dict[str, Any]:
            is_flat = self._task.message_format == "flat"
            return {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}

        chats = [
            [message("user", each)] if isinstance(each, str) else [*map(message, _PAIR_ROLES, each)]
            for each in self._texts(name, given)
        ]
        rows = self._reader.conversations(name, chats)
        if (longest := max(map(len, rows))) > self._reader.context_length:
            raise RequestError(  # a cut would take the template's end, where the model is read
                f"a text has {longest} tokens in the model's chat template, and the context length "
                f"is {self._reader.context_length}"
            )
        return rows

    def _texts(self, name: str, given: Any) -> list[Any]:
        texts = list(given) if is_list(given) else [given]
        if texts and all(isinstance(each, str) for each in texts):
            return [*map(str, texts)]
        if texts and all(map(_is_pair, texts)):
            return [tuple(map(str, pair)) for pair in texts]
        raise RequestError(
            f"{name} must be a string, or a non-empty list of strings, of pairs of strings, or of "
            "conversations. Token ids go in input_ids."
        )

    def _joined(self, query: Any, items: Any, item_first: bool) -> dict[str, list[Any]]:
        order = -1 if item_first else 1
        if is_list(items) and len(items) and not isinstance(items[0], int):
            # Each item gets a copy of the query. A text counts by its characters.
            length = len(query) if isinstance(query, str) or is_list(query) else 0
            self._reader.check_call_size(len(items), len(items) * length)
        if isinstance(query, str):
            texts = list(items) if is_list(items) else [items]
            if not all(isinstance(item, str) for item in texts):
                raise RequestError("query and items must both be text, or both be token ids")
            joined = tuple if self._is_encoder else "".join
            return {"items": [joined([query, item][::order]) for item in texts]}
        if self._is_encoder:
            raise RequestError("an encoder takes query and items as text, to make pairs of them")
        ids = self._reader.token_ids("query", query)
        pairs = [
            [ids, self._reader.token_ids("items", item)][::order]
            for item in (items if is_nested(items) else [items])
        ]
        return {"input_ids": [first + second for first, second in pairs]}

    def _label_index(self, label: Any) -> int:
        labels = self._task.labels
        if label is None and len(labels) == 1:
            return 0
        if label is not None and not isinstance(label, str):
            return integer("label", label, 0, len(labels) - 1)
        if label not in labels:
            raise RequestError(
                f"the head has the labels {labels}; pass label= with one, or its index"
            )
        return labels.index(label)

    def _job(
        self,
        sequences: _Sequences,
        read: Callable[[array, EngineOutput], Any],
        options: Sequence[LogprobOptions] | None = None,
        **columns: Any,
    ) -> Job:
        """`read` makes one sequence's result. `columns` hold other fields of the requests."""
        wants_next_token = bool(options and options[0].token_ids)
        params = SamplingParams(max_new_tokens=int(wants_next_token), temperature=0.0)
        call, requests = uuid.uuid4().hex, []
        columns |= {"logprobs": options, "segments": sequences.segments}
        for index, row in enumerate(sequences.rows):
            row = self._reader.fit(row, self._reader.context_length - wants_next_token)
            prompt = row if options else _without_end(row, self._pad)
            fields = {name: column[index] for name, column in columns.items() if column}
            requests.append(EngineRequest(f"{call}_{index}", prompt, params, noise_key=0, **fields))

        def read_all(outputs: list[EngineOutput]) -> Any:
            results = [*map(read, sequences.rows, outputs)]
            return results if sequences.is_batch else results[0]

        return Job(requests, read_all)


def _without_end(row: array, pad: int | None) -> array:
    """Up to the last token that is not `pad`. In a decoder, what follows changes nothing there."""
    length = len(row)
    while length > 1 and row[length - 1] == pad:
        length -= 1
    return row[:length] if length < len(row) else row


def _scores(output: EngineOutput) -> list[float]:
    return list(output.scores or ())


def _encoded(row: array, output: EngineOutput) -> dict[str, Any]:
    meta_info = {
        "id": output.rid,
        "prompt_tokens": len(row),
        "cached_tokens": output.cached_tokens,
        "weight_version": output.weight_version,
    }
    return {"embedding": _scores(output), "meta_info": meta_info}


def _is_conversation(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and all(isinstance(each, Mapping) for each in value)


def _is_pair(value: Any) -> bool:
    return is_list(value) and len(value) == 2 and all(isinstance(each, str) for each in value)


def _softmax(logits: list[float]) -> list[float]:
    if len(logits) == 1:
        raise RequestError("apply_softmax over one label would always give 1")
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
