"""The requests that a benchmark sends."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from sidecar.errors import ConfigError, suggest

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_LENGTH_SIGMA = 0.7


class Request(NamedTuple):
    """One sample to ask for."""

    prompt: list[int]
    params: dict[str, Any]
    adapter: str | None = None

    def updated(self, **params: Any) -> "Request":
        return self._replace(params=self.params | params)


class Workload(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The shape of an RL step's rollout. `docs/bench.md` explains each field."""

    prompts: _Positive
    samples: _Positive
    prompt_tokens: _Positive
    median_tokens: _Positive
    max_tokens: _Positive
    min_tokens: _Positive = 8
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    system_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0

    def draw(self, vocab_size: int, seed: int, listed: Sequence[list[int]] = ()) -> list[Request]:
        """A request for each sample, as RL frameworks send them."""
        rng = np.random.default_rng(seed)
        prompts = self.draw_prompts(rng, vocab_size, self.prompts, listed)
        owners = np.repeat(range(self.prompts), self.samples)
        params: dict[str, Any] = {"temperature": 1.0, "top_p": self.top_p}
        if not self.system_tokens:
            sigma = _LENGTH_SIGMA if self.median_tokens < self.max_tokens else 0
            lengths = self.median_tokens * rng.lognormal(0, sigma, len(owners))
            lengths = lengths.clip(self.min_tokens, self.max_tokens)
            return [
                Request(prompts[owner], params | {"max_new_tokens": int(n), "ignore_eos": True})
                for owner, n in zip(owners, lengths, strict=True)
            ]
        (system,) = random_prompts(rng, vocab_size, 1, self.system_tokens)
        shortest = min(16, self.prompt_tokens - 1)
        prompts = [system + each[: rng.integers(shortest, self.prompt_tokens)] for each in prompts]
        params["stop_token_ids"] = self.draw_stops(rng, vocab_size)
        params["max_new_tokens"] = self.max_tokens
        return [Request(prompts[owner], dict(params)) for owner in rng.permutation(owners)]

    def draw_prompts(
        self, rng: np.random.Generator, vocab_size: int, count: int, listed: Sequence[list[int]]
    ) -> list[list[int]]:
        prompts = [*islice(cycle(listed), count)]
        return prompts or random_prompts(rng, vocab_size, count, self.prompt_tokens)

    def draw_stops(self, rng: np.random.Generator, vocab_size: int) -> list[int]:
        """So many stop tokens that half of all uniform draws end within the median."""
        count = int(vocab_size * math.log(2) / self.median_tokens)
        return rng.choice(vocab_size, count, replace=False).tolist()


WORKLOADS = {
    "grpo": Workload(64, 8, 512, 400, 2048),
    "long-prompt": Workload(32, 16, 4096, 256, 1024),
    "ragged": Workload(64, 8, 800, 250, 1536, system_tokens=301),
    "tail": Workload(8, 8, 512, 1000, 3072),
    "unshared": Workload(256, 1, 512, 256, 1024, top_p=0.95),
    "single": Workload(1, 1, 128, 512, 512),
    "reasoning": Workload(12, 8, 256, 2500, 7680),
    "math": Workload(16, 8, 250, 500, 2048),
    "context": Workload(8, 16, 4000, 250, 1024),
}


def parse_workload(text: str) -> Workload:
    """Read a workload's name, and perhaps fields to replace: `grpo:prompts=8,samples=4`."""
    name, _, changes = text.partition(":")
    if name not in WORKLOADS:
        raise ConfigError(f"unknown workload {name!r}{suggest(name, WORKLOADS)}")
    fields = dict(each.partition("=")[::2] for each in changes.split(",") if each)
    try:
        given = msgspec.structs.asdict(WORKLOADS[name]) | fields
        return msgspec.convert(given, Workload, strict=False)
    except msgspec.ValidationError as problem:
        raise ConfigError(f"bad workload {text!r}: {problem}") from None


def random_prompts(
    seed: int | np.random.Generator, vocab_size: int, count: int, length: int
) -> list[list[int]]:
    """Random token ids, without the ends of a large vocabulary, where special tokens lie."""
    low, high = (1000, 100_000) if vocab_size >= 100_000 else (0, vocab_size)
    return np.random.default_rng(seed).integers(low, high, (count, length)).tolist()


def fixed_length(prompts: list[list[int]], num_tokens: int, sampling: dict) -> list[Request]:
    params = {"temperature": 1.0, "max_new_tokens": num_tokens, "ignore_eos": True} | sampling
    return [Request(prompt, dict(params)) for prompt in prompts]


def arrival_times(count: int, rate: float | None, seed: int) -> np.ndarray:
    """Seconds from the start: a Poisson process that begins with a request, or all zero."""
    if rate is None:
        return np.zeros(count)
    gaps = np.random.default_rng([seed, 1]).exponential(1 / rate, count - 1)
    return np.concatenate([[0], gaps.cumsum()])
