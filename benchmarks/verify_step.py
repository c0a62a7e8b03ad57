"""What a verifying step costs, by rows and drafted tokens, in times a plain decode step.

The n-gram drafter does its work, but every row then gets a full draft that is never right, so each
step makes one token a row. The time is the caller's, and includes the host's work between steps.
"""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sidecar.speculative.drafts import Draft
from sidecar.speculative.ngrams import NgramDrafter

import sidecar

PROMPT_TOKENS, SHORT, LONG, BANNED = 512, 16, 80, 0


def seconds_a_step(engine: sidecar.Engine, rows: int, num_drafted: int) -> float:
    def propose(drafter: NgramDrafter, requests: Sequence[Any], *rest: Any) -> list[Draft]:
        NgramDrafter.propose(drafter, requests, *rest)
        return [Draft.chain([BANNED] * num_drafted)] * len(requests)

    def set_drafts(core: Any) -> None:
        speculator = core._speculator
        speculator.drafter.propose = partial(propose, speculator.drafter)
        speculator._settings = speculator._settings._replace(max_nodes=num_drafted)

    def run(length: int) -> float:
        params = {"max_new_tokens": length + num_drafted, "ignore_eos": True}
        started = time.perf_counter()
        engine.generate(None, params | {"logit_bias": {BANNED: -100}}, prompts)
        return time.perf_counter() - started

    distinct = np.random.default_rng(0).integers(1000, 40_000, (rows, PROMPT_TOKENS)).tolist()
    prompts = [distinct[row // 8] for row in range(rows)]
    engine._channel.backend.core.call(set_drafts)
    # The better of two, as the first run compiles and caches the prompts.
    short, long = (min(run(length), run(length)) for length in (SHORT, LONG))
    return (long - short) / (LONG - SHORT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--drafted", type=int, nargs="+", default=[1, 3, 7])
    flags = parser.parse_args()
    with sidecar.Engine(
        flags.model, load_format="dummy", skip_tokenizer_init=True, context_length=1024,
        speculative_algorithm="NGRAM", disable_adaptive_speculation=True,
        max_running_requests=max(flags.rows) * (1 + max(flags.drafted)),
    ) as engine:  # fmt: skip
        for rows in flags.rows:
            plain = seconds_a_step(engine, rows, 0)
            costs = (f"{n}: {seconds_a_step(engine, rows, n) / plain:.2f}" for n in flags.drafted)
            print(f"{rows} rows: a plain step takes {1000 * plain:.2f} ms;", ", ".join(costs))


if __name__ == "__main__":
    main()
