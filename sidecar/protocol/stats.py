"""The figures that a training loop logs at each step."""

from collections.abc import Mapping
from typing import TypedDict


class Stats(TypedDict):
    """What `stats` returns. `docs/troubleshooting.md` explains each."""

    generated_tokens: int
    seconds: float
    tokens_per_second: float
    cache_hit_rate: float
    tail_share: float
    samples: int
    truncated_share: float


def stats_of(totals: Mapping[str, int], replicas: int) -> Stats:
    """`totals` are what a `Counter` has gained, over all replicas."""

    def share(part: str, whole: str) -> float:
        return totals[part] / totals[whole] if totals[whole] else 0.0

    return {
        "generated_tokens": totals["generated_tokens"],
        "seconds": totals["step_nanoseconds"] / 1e9 / replicas,
        "tokens_per_second": share("generated_tokens", "step_nanoseconds") * 1e9 * replicas,
        "cache_hit_rate": share("cached_tokens", "prompt_tokens"),
        "tail_share": share("tail_nanoseconds", "step_nanoseconds"),
        "samples": totals["samples"],
        "truncated_share": share("truncated_samples", "samples"),
    }
