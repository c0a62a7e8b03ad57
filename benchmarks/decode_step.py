"""One decode step on a GPU: where its time goes, and what each way of sampling adds to it.

Rows come in groups of 8. Times are from the GPU's side of a profile, so they include its idle gaps.
"""

import argparse
import gzip
import json
import tempfile
from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

import sidecar

PROMPT_TOKENS, SKIPPED_STEPS, STEPS = 512, 40, 24
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
SAMPLINGS = {
    "top-p 0.95": {"top_p": 0.95},
    "top-k 50": {"top_k": 50},
    "penalties": PENALTIES,
    "all three": {"top_p": 0.95, "top_k": 50, **PENALTIES},
}
KINDS = {
    "attention": ("_attend", "_merge_parts"),
    "small kernels": ("_add_rms_norm", "_rope_and_store", "_activate", "_fetch", "at::", "Mem"),
    "sampling": ("_sum_chunks", "_sample"),
}


def end_of(event: dict[str, Any]) -> float:
    return event["ts"] + event["dur"]


def profile_steps(engine: sidecar.Engine, rows: int, sampling: dict[str, Any]) -> Counter[str]:
    """Milliseconds a step. Where kernels overlap, the time counts for the one that ends first."""
    prompts = np.random.default_rng(0).integers(1000, 100_000, (rows, PROMPT_TOKENS)).tolist()
    params = {"max_new_tokens": SKIPPED_STEPS + STEPS + 8, "ignore_eos": True, **sampling}
    with tempfile.TemporaryDirectory() as folder:
        engine.start_profile(folder, start_step=SKIPPED_STEPS, num_steps=STEPS, activities=["GPU"])
        engine.generate(None, params, [prompts[row // 8] for row in range(rows)])
        with gzip.open(engine.stop_profile()) as file:
            events = json.load(file)["traceEvents"]
    kinds = ("kernel", "gpu_memcpy", "gpu_memset")
    ran = sorted((each for each in events if each.get("cat") in kinds), key=end_of)
    # The first steps wait for the profiler to start.
    step_ends = [place for place, each in enumerate(ran) if each["name"] == "_sample"][4:]
    times: Counter[str] = Counter()
    to_ms = 1 / 1000 / (len(step_ends) - 1)
    for before, event in pairwise(ran[step_ends[0] : step_ends[-1] + 1]):
        start, name = max(event["ts"], end_of(before)), event["name"]
        is_one_launch = event["args"]["correlation"] == before["args"]["correlation"]
        times["gaps in the graph" if is_one_launch else "idle"] += (start - end_of(before)) * to_ms
        kind = next((k for k, marks in KINDS.items() if any(m in name for m in marks)), "products")
        times[kind] += (end_of(event) - start) * to_ms
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64, 512])
    flags = parser.parse_args()
    with sidecar.Engine(
        flags.model, load_format="dummy", skip_tokenizer_init=True, context_length=8192
    ) as engine:
        for rows in flags.rows:
            plain = profile_steps(engine, rows, {})
            parts = ", ".join(f"{kind} {ms:.3f}" for kind, ms in plain.most_common())
            idle = plain["idle"] / plain.total()
            print(f"{rows} rows: {plain.total():.3f} ms ({parts}); idle {idle:.1%}")
            for name, sampling in SAMPLINGS.items():
                times = profile_steps(engine, rows, sampling)
                added = times["sampling"] - plain["sampling"]
                print(f"  {name}: {added / plain.total():+.1%} (a step of {times.total():.3f} ms)")


if __name__ == "__main__":
    main()
