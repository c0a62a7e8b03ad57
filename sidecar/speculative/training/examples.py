"""What a head learns from: finished rollouts, whose hidden states lie beside their cached KV."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.page_pool import PagePool
from sidecar.runner.transfer import Arrays
from sidecar.scheduler.request import Request

_MAX_TOKENS = 2**22  # that are remembered, with their prompts
_LEAST_TEMPERATURE = 0.5  # a colder target would tell little beside its likeliest token
_OPEN_BATCHES = 8


@dataclass
class Rollout:
    """What is kept of a finished request, to find its pages again."""

    tokens: np.ndarray
    page_keys: list[Hashable]
    prompt_len: int
    temperature: float
    learnt: set[int] = field(default_factory=set)  # the starts of the examples that were used


class Example(NamedTuple):
    """A run of a rollout's positions. The head reads a position's state and the token after it."""

    rollout: Rollout
    start: int
    slots: np.ndarray  # of its states
    first_scored: int  # the first position at which the head would have drafted

    @property
    def num_scored(self) -> int:
        return self.start + len(self.slots) - 1 - self.first_scored


class RolloutLog:
    """The latest finished requests. It holds no page, so the cache may drop what it likes."""

    def __init__(self) -> None:
        self._rollouts: deque[Rollout] = deque()
        self._num_tokens = 0

    def __len__(self) -> int:
        return len(self._rollouts)

    def add(self, request: Request) -> None:
        num_pages = (len(request.tokens) - 1) // PAGE_SIZE
        if request.embeds is not None or num_pages * PAGE_SIZE <= request.prompt_len:
            return
        tokens = np.array(request.tokens, np.int32)
        keys = [*map(request.page_key, range(num_pages))]
        temperature = max(request.params.temperature, _LEAST_TEMPERATURE)
        self._rollouts.append(Rollout(tokens, keys, request.prompt_len, temperature))
        self._num_tokens += len(tokens)
        while self._num_tokens > _MAX_TOKENS:
            self._num_tokens -= len(self._rollouts.popleft().tokens)

    def clear(self) -> None:
        self._rollouts.clear()
        self._num_tokens = 0

    def examples(self, pool: PagePool, size: int) -> list[Example]:
        """Of what is still cached, with at most `size` positions each."""
        found: dict[int, list[Example]] = {}  # by the last page, so equal samples count once
        for each in self._rollouts:
            pages = pool.match(each.page_keys.__getitem__, len(each.page_keys) * PAGE_SIZE)
            if len(pages) * PAGE_SIZE > each.prompt_len and pages[-1] not in found:
                slots = np.array(pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)
                found[pages[-1]] = [*_cut(each, slots.ravel(), size)]
        return [example for some in found.values() for example in some]


def _cut(rollout: Rollout, slots: np.ndarray, size: int) -> Iterator[Example]:
    """Each example starts with up to a quarter of `size` that is only context."""
    first = rollout.prompt_len - 1
    while first < len(slots) - 1:
        start = max(first - size // 4, 0)
        example = Example(rollout, start, slots[start : start + size], first)
        first += example.num_scored
        yield example


def packed(examples: Sequence[Example], size: int) -> Iterator[list[Example]]:
    """Batches of whole examples with at most `size` positions, roughly in the order given."""
    batches: list[list[Example]] = []
    room: list[int] = []
    for each in examples:
        place = next((i for i, left in enumerate(room) if left >= len(each.slots)), len(room))
        if place == len(room):
            batches.append([])
            room.append(size)
        batches[place].append(each)
        room[place] -= len(each.slots)
        if len(batches) > _OPEN_BATCHES:
            del room[0]
            yield batches.pop(0)
    yield from batches


def batch_arrays(batch: Sequence[Example], size: int) -> Arrays:
    """Padding up to `size` rows repeats the last one, as any other slot may hold NaN."""
    parts = []
    for number, (rollout, start, slots, first_scored) in enumerate(batch):
        positions = start + np.arange(len(slots))
        parts.append({
            "slots": slots,
            "positions": positions,
            "next_tokens": rollout.tokens[positions + 1],
            "examples": np.full(len(slots), number),
            # How many drafts from this position on have their target's state in the example.
            "reach": np.where(positions >= first_scored, positions[-1] - positions, 0),
            "temperatures": np.full(len(slots), rollout.temperature, np.float32).view(np.int32),
        })  # fmt: skip
    joined = {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}
    padded = {name: np.pad(each, (0, size - len(each)), "edge") for name, each in joined.items()}
    return padded | {"scored": np.flatnonzero(joined["reach"])}
