"""Takes a call apart into its prompts, and puts the replicas' answers together again."""

import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from sidecar.client.codec import given_fields
from sidecar.errors import RequestError
from sidecar.frontend.prompts import check_name_lengths, is_list, is_nested, per_prompt
from sidecar.protocol.generate import Generate, GenerateOptions, SequenceCall
from sidecar.protocol.scoring import Encode, Ids, Logprobs, Reward, Score, ScoreResult, Values
from sidecar.text.seeds import seeds_of_copies

_SEQUENCES: dict[type, tuple[str, ...]] = {  # the fields of each call that may hold its sequences
    Generate: ("prompt", "input_ids", "input_embeds"),
    Score: ("items",),
    Encode: ("prompt", "input_ids"),
    Reward: ("texts", "conversations", "input_ids"),
    Logprobs: ("input_ids",),
    Values: ("input_ids",),
}
_LISTS_FOR_ALL = ("query", "label_token_ids")
# For these options of `generate`, a flat list is one value, and is not an entry for each prompt.
_ID_LISTS = [name for name, hint in GenerateOptions.__annotations__.items() if hint is Ids]


@dataclass(eq=False)
class Row:
    """One prompt, with its entry of each argument."""

    index: int
    fields: dict[str, Any]
    num_samples: int = 1
    first_sample: int = 0  # its place among the call's replies

    @property
    def rid(self) -> str | None:
        return rid if isinstance(rid := self.fields.get("rid"), str) else None

    @property
    def adapter(self) -> str | None:
        return name if isinstance(name := self.fields.get("lora_path"), str) else None

    @property
    def session(self) -> str | None:
        params = self.fields.get("session_params")
        return (
            name
            if isinstance(params, Mapping) and isinstance(name := params.get("id"), str)
            else None
        )

    @property
    def samples(self) -> range:
        return range(self.first_sample, self.first_sample + self.num_samples)

    def tokens(self) -> np.ndarray | None:
        """Numbers that stand for the prompt, unless it is one that a server will refuse."""
        prompt, embeds = self.fields.get("prompt"), self.fields.get("input_embeds")
        if isinstance(prompt, str):
            return np.frombuffer(prompt.encode(errors="replace"), np.uint8)
        try:
            if embeds is not None:
                return np.array([hash(tuple(each)) for each in embeds], np.int64)
            return np.array(self.fields.get("input_ids"), np.int64).ravel()
        except (TypeError, ValueError, OverflowError, RuntimeError):
            return None

    def identity(self) -> str:
        """Equal for copies of a prompt."""
        session = self.fields.get("session_params")
        names = (*_SEQUENCES[Generate], "image_data", "video_data", "lora_path")
        given = [self.fields.get(name) for name in (*names, "custom_logit_processor")]
        return repr((given, session.get("rid") if isinstance(session, Mapping) else None))

    def salt(self) -> int:
        """Of images only the first counts, as a later turn may add some."""
        firsts = [self.fields.get("image_data"), self.fields.get("video_data")]
        while any(isinstance(each, list) for each in firsts):
            firsts = [next(iter(each), None) if isinstance(each, list) else each for each in firsts]
        return hash((self.adapter, *firsts))


class Batch:
    """A call as rows, from any of which a smaller call can be made.

    What is wrong with a call is left for a server to say, unless splitting would hide it.
    """

    def __init__(self, call: SequenceCall, next_seed: Callable[[], int]) -> None:
        self._kind: Any = type(call)
        self.generates = isinstance(call, Generate)
        given = {name: _plain(value) for name, value in given_fields(call).items()}
        self._for_all = {name: given.pop(name) for name in _LISTS_FOR_ALL if name in given}
        forms = [name for name in _SEQUENCES[self._kind] if name in given]
        self.is_split = len(forms) == 1 and self._holds_several(forms[0], given[forms[0]])
        self.rid: str | None = None  # one that stands for all of a batch
        if self.is_split:
            columns = self._columns(given, len(given[forms[0]]))
            entries = [
                dict(zip(columns, each, strict=True))
                for each in zip(*columns.values(), strict=True)
            ]
        else:
            for name in given.keys() & {"sampling_params", "session_params", "lora_path", "rid"}:
                (given[name],) = per_prompt(name, given[name], 1)
            entries = [dict(given)]
        self.rows = [Row(index, each, first_sample=index) for index, each in enumerate(entries)]
        if self.generates:
            self._spread_seed(given.pop("sampling_params", None))
            self._seed_and_count(next_seed)
        self._for_all |= {name: value for name, value in given.items() if not is_list(value)}

    def part(self, rows: Sequence[Row]) -> Any:
        """The call that has only these rows."""
        blank = dict.fromkeys(self._kind.__struct_fields__)  # a required field may be None too
        if not self.is_split:
            return self._kind(**blank | self._for_all | rows[0].fields)
        columns = {name: [row.fields[name] for row in rows] for name in rows[0].fields}
        for name in columns.keys() - _SEQUENCES[self._kind]:
            if all(each is None for each in columns[name]):
                del columns[name]
        return self._kind(**blank | columns | self._for_all)

    def merged(self, answers: Sequence[tuple[Sequence[Row], Any]]) -> Any:
        if not self.is_split:
            return answers[0][1]
        by_sample: dict[int, Any] = {}
        for rows, answer in answers:
            results = answer.scores if self._kind is Score else answer
            by_sample.update(zip(samples_of(rows), results, strict=True))
        results = [by_sample[index] for index in range(len(by_sample))]
        if self._kind is not Score:
            return results
        return ScoreResult(results, sum(answer.prompt_tokens for _, answer in answers))

    def _holds_several(self, name: str, value: Any) -> bool:
        if name == "input_embeds":
            return is_nested(value) and is_nested(value[0])
        if name == "input_ids" or (
            name == "items" and not isinstance(self._for_all.get("query"), str)
        ):
            return is_nested(value) and all(map(is_list, value))
        # A list of messages is one conversation.
        return (
            is_list(value)
            and len(value) > 0
            and not any(isinstance(each, Mapping) for each in value)
        )

    def _columns(self, given: dict[str, Any], count: int) -> dict[str, list[Any]]:
        if (
            self.generates
            and isinstance(rid := given.setdefault("rid", uuid.uuid4().hex), str)
            and rid
        ):
            check_name_lengths("rid", [rid])  # before it is copied for each prompt
            self.rid, given["rid"] = rid, [f"{rid}_{index}" for index in range(count)]
        for name in given.keys() & _ID_LISTS:
            if not is_nested(given[name]):
                given[name] = [given[name]] * count
        if (frames := given.get("video_data")) and isinstance(frames[0], str):
            given["video_data"] = [frames] * count  # one video, for all prompts
        return {name: per_prompt(name, value, count) for name, value in given.items()}

    def _spread_seed(self, params: Any) -> None:
        """One seed for the whole batch becomes the seeds that an engine makes of it."""
        seed = _plain(params.get("sampling_seed")) if isinstance(params, Mapping) else None
        if isinstance(seed, int) and self.is_split:
            seeds = seeds_of_copies(seed, (row.identity() for row in self.rows))
            for row, own in zip(self.rows, seeds, strict=True):
                row.fields["sampling_params"] = {**params, "sampling_seed": own}

    def _seed_and_count(self, next_seed: Callable[[], int]) -> None:
        """With a seed of its own, a prompt's draws don't depend on the replica that it gets."""
        for row in self.rows:
            params = row.fields.get("sampling_params")
            params = {} if params is None else params
            if isinstance(params, Mapping):
                if params.get("sampling_seed") is None:
                    params = {**params, "sampling_seed": next_seed()}
                if isinstance(count := _plain(params.get("n")), int) and count > 0:
                    row.num_samples = count
            row.fields["sampling_params"] = params
        firsts = accumulate((row.num_samples for row in self.rows), initial=0)
        for row, first in zip(self.rows, firsts, strict=False):
            row.first_sample = first
        for rid, uses in Counter(row.rid for row in self.rows if row.rid).most_common(1):
            if uses > 1:
                raise RequestError(f"rid {rid!r} is given to {uses} requests")


def samples_of(rows: Sequence[Row]) -> list[int]:
    return [sample for row in rows for sample in row.samples]


def _plain(value: Any) -> Any:
    """A tensor is read on the caller's thread and stream."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "tolist"):
        return [*map(_plain, value)]
    return value.tolist() if hasattr(value, "tolist") else value
