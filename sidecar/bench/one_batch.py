"""`sidecar bench one-batch`: the prefill, and one decode step, at each batch size."""

import math
from argparse import Namespace
from collections.abc import Iterator

from sidecar.bench.audit import check_endings, require, tokens_of
from sidecar.bench.clock import timed
from sidecar.bench.harness import Figures, Harness, with_floor
from sidecar.bench.workloads import fixed_length, random_prompts
from sidecar.config import PAGE_SIZE
from sidecar.errors import ConfigError

_REPEATS = 5
_SIZES = (1, 8, 64, 512)


def measure(harness: Harness, flags: Namespace, seed: int) -> Iterator[Figures]:
    most = harness.engine.get_server_info().get("max_running_requests") or math.inf
    for size in flags.batch_size or [each for each in _SIZES if each <= most]:
        yield _measure_batch(harness, flags, seed, size)


def _measure_batch(harness: Harness, flags: Namespace, seed: int, size: int) -> Figures:
    """Time a step as the difference between a long and a short run. Streaming would slow it."""
    info, num_prompt_tokens = harness.engine.get_server_info(), size * flags.prompt_tokens
    # Early rows decode while later ones prefill. The shorter run covers all such steps.
    chunk = max(info.get("chunked_prefill_size") or 0, 0) or num_prompt_tokens
    short = math.ceil(num_prompt_tokens / chunk) + 1
    long = short + flags.steps
    num_tokens = size * PAGE_SIZE * math.ceil((flags.prompt_tokens + long) / PAGE_SIZE)
    for key, needed in (("max_running_requests", size), ("max_total_num_tokens", num_tokens)):
        if needed > (info.get(key) or needed):
            raise ConfigError(f"a batch of {size} needs {key} of {needed}, and it is {info[key]}")

    prompts = random_prompts(seed, harness.source.config.vocab_size, size, flags.prompt_tokens)
    runs = {n: fixed_length(prompts, n, dict(flags.sampling)) for n in (1, short, long)}
    harness.warm_up(runs[long])
    best = dict.fromkeys(runs, math.inf)  # a garbage collection can only add time
    for _ in range(_REPEATS):
        for length, requests in runs.items():
            harness.flush()
            seconds, replies = timed(harness.generate, requests)
            check_endings(requests, replies, harness.source.eos_ids)
            require(all(len(tokens_of(r)) == length for r in replies), "a row stopped early")
            best[length] = min(best[length], seconds)

    prefill_floor = step_floor = None
    if harness.roofline:
        prefill_floor, before, after = (harness.roofline.seconds(prompts, [n] * size) for n in runs)
        step_floor = (after - before) / flags.steps
    return {
        "batch_size": size,
        "prompt_tokens": flags.prompt_tokens,
        "steps": flags.steps,
        **with_floor(best[1], prefill_floor, "prefill_"),
        **with_floor((best[long] - best[short]) / flags.steps, step_floor, "step_"),
        "gap": harness.gap(runs[long], replies),
        **harness.trace(flags.profile, lambda: harness.generate(runs[long])),
    }
