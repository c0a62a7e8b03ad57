"""`sidecar bench handover`: from the end of one rollout to the first token of the next."""

from argparse import Namespace
from collections.abc import Iterator
from statistics import median

from sidecar.bench.clock import timed
from sidecar.bench.harness import Figures, Harness, with_floor
from sidecar.bench.workloads import fixed_length, random_prompts

_ROUNDS = 4  # even, so that the weights end as they began
_PROMPT_TOKENS = 64
_CHECKED_TOKENS = 32


def measure(harness: Harness, flags: Namespace, seed: int) -> Iterator[Figures]:
    prompts = random_prompts(seed, harness.source.config.vocab_size, 1, _PROMPT_TOKENS)
    probe, checked = (fixed_length(prompts, length, {}) for length in (1, _CHECKED_TOKENS))
    harness.warm_up(checked)
    rounds, held, gaps = [], [], []
    for _ in range(_ROUNDS):
        times = {"release_s": timed(harness.engine.release_memory_occupation)[0]}
        held.append(harness.held_gib())
        for parameter in harness.trainer.parameters():
            parameter.neg_()  # the training step
        times["resume_s"], _ = timed(harness.engine.resume_memory_occupation)
        times["update_s"], _ = timed(harness.update_weights)
        times["first_token_s"], _ = timed(harness.generate, probe)
        rounds.append(times)
        gaps.append(harness.gap(checked, harness.generate(checked)) or 0.0)

    floor = None
    if harness.roofline:
        copied = 2 * sum(parameter.nbytes for parameter in harness.trainer.parameters())
        floor = copied / harness.roofline.bytes_per_s + harness.roofline.alone(_PROMPT_TOKENS, 1)
    measured = [each for each in held if each is not None]
    yield {
        **with_floor(median(sum(times.values()) for times in rounds), floor),
        **{key: median(times[key] for times in rounds) for key in rounds[0]},
        "held_gib": median(measured) if measured else None,
        "gap": max(gaps),
    }
