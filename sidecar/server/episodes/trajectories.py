"""An episode's samples, laid into trajectories so that each sampled token is in one mask."""

from array import array
from collections import defaultdict
from typing import Any, NamedTuple

from sidecar.protocol.episodes import Turn
from sidecar.protocol.replies import SampledWith, VersionSpan


class Sample(NamedTuple):
    """One answer, as it was drawn."""

    id: str
    key: bytes  # of the conversation that ends with it
    logprobs: array
    versions: list[VersionSpan]
    sampled_with: SampledWith
    forced_positions: list[int]
    finish_reason: str
    is_guided: bool
    stop: str | None  # how its last token spells the turn's end. None if nothing can follow it.


class Placed(NamedTuple):
    """A sample, and where its tokens are."""

    sample: Sample
    number: int
    parent: int | None
    trajectory: int
    start: int
    end: int


class Trajectories:
    """Ids are only ever appended, so a thread may read those of a sample that is placed."""

    def __init__(self) -> None:
        self._ids: list[array] = []
        self._by_key: dict[bytes, list[Placed]] = defaultdict(list)
        self.placed: list[Placed] = []
        self.num_tokens = 0

    def find(self, key: bytes) -> Placed | None:
        """Of samples with the same text, the latest. One that nothing follows comes first."""
        found = self._by_key.get(key, [])[::-1]
        return next(filter(self._is_last, found), found[0] if found else None)

    def ids_through(self, placed: Placed) -> array:
        return self._ids[placed.trajectory][: placed.end]

    def num_shared(self, parent: Placed | None, prompt: array) -> int:
        """How many of a prompt's tokens a trajectory holds that a sample of it would extend."""
        extends = (
            parent and self._is_last(parent) and prompt[: parent.end] == self.ids_through(parent)
        )
        return parent.end if parent and extends else 0

    def add(self, sample: Sample, prompt: array, output: array, parent: Placed | None) -> None:
        num_shared = self.num_shared(parent, prompt)
        if not num_shared:
            self._ids.append(array("i"))
        trajectory = parent.trajectory if parent and num_shared else len(self._ids) - 1
        end = len(prompt) + len(output)
        self._ids[trajectory] += prompt[num_shared:] + output
        self.num_tokens += end - num_shared
        parent_number = parent.number if parent else None
        placed = Placed(sample, len(self.placed), parent_number, trajectory, len(prompt), end)
        self.placed.append(placed)
        self._by_key[sample.key].append(placed)

    def as_lists(self, placed: list[Placed]) -> tuple[list[dict[str, list[Any]]], list[Turn]]:
        """The trajectories and the turns, as they were when `placed` were all the samples."""
        rows: dict[int, dict[str, list[Any]]] = {}
        for index, length in {each.trajectory: each.end for each in placed}.items():
            rows[index] = {
                "token_ids": self._ids[index][:length].tolist(), "mask": [0] * length,
                "logprobs": [0.0] * length, "weight_versions": [None] * length, "sampled_with": [],
            }  # fmt: skip
        for sample, _, _, trajectory, start, end in placed:
            row = rows[trajectory]
            row["mask"][start:end] = [1] * (end - start)
            row["logprobs"][start:end] = sample.logprobs
            row["sampled_with"].append(
                {"start": start, "end": end, "settings": sample.sampled_with}
            )
            for span in sample.versions:
                first, last = start + span["start"], start + span["end"]
                row["weight_versions"][first:last] = [span["version"]] * (last - first)
            for at in (start + each for each in sample.forced_positions):
                row["mask"][at], row["logprobs"][at], row["weight_versions"][at] = 0, 0.0, None
        return [*rows.values()], [*map(_as_turn, placed)]

    def _is_last(self, placed: Placed) -> bool:
        return placed.end == len(self._ids[placed.trajectory])


def _as_turn(placed: Placed) -> Turn:
    sample = placed.sample
    return Turn(
        id=sample.id, trajectory=placed.trajectory, start=placed.start, end=placed.end,
        parent=placed.parent, finish_reason=sample.finish_reason, is_guided=sample.is_guided,
    )  # fmt: skip
