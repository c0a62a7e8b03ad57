"""What a verifying step costs, by rows and drafted tokens, in times a plain decode step.

Every row gets a full draft from n-grams. Random weights hardly ever accept one, so each
step makes one token a row. The time is the caller's, and includes the host's work between steps.
"""

import argparse
import time
from typing import Any

import numpy as np

import sidecar

PROMPT_TOKENS, SHORT, LONG = 512, 32, 96


def seconds_a_step(engine: sidecar.Engine, rows: int, num_drafted: int) -> float:
    def set_size(core: Any) -> None:
        core._speculator._settings = core._speculator._settings._replace(max_size=num_drafted)

    def run(length: int) -> float:
        params = {"max_new_tokens": length, "ignore_eos": True}
        started = time.perf_counter()
        replies = engine.generate(None, params, prompts)
        accepted = sum(each["meta_info"].get("spec_num_correct_drafts", 0) for each in replies)
        assert accepted < 0.01 * rows * length + 1, "drafts were right, so there were fewer steps"
        return time.perf_counter() - started

    distinct = np.random.default_rng(0).integers(1000, 40_000, (rows, PROMPT_TOKENS)).tolist()
    prompts = [distinct[row // 8] for row in range(rows)]
    engine._channel.backend.core.call(set_size)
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
