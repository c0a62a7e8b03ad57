"""`sidecar bench rollout`: the time to sample a whole RL batch."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sidecar.bench.adapters import assign_adapters
from sidecar.bench.audit import check_endings, tokens_of
from sidecar.bench.clock import timed
from sidecar.bench.expert_routing import experts_per_step
from sidecar.bench.harness import Figures, Harness, with_floor
from sidecar.bench.workloads import Request, arrival_times, parse_workload


def measure(harness: Harness, flags: Namespace, seed: int) -> Iterator[Figures]:
    for name in flags.workload:
        drawn = parse_workload(name).draw(harness.source.config.vocab_size, seed, flags.prompts)
        requests = [each.updated(**dict(flags.sampling)) for each in drawn]
        requests = assign_adapters(requests, flags.loras) if flags.loras else requests
        arrivals = arrival_times(len(requests), flags.request_rate, seed)
        run = partial(_send, harness, requests, arrivals)
        harness.warm_up(requests)
        seconds, replies = timed(run)

        check_endings(requests, replies, harness.source.eos_ids)
        prompts, lengths = [each.prompt for each in requests], [len(tokens_of(r)) for r in replies]
        floor = experts = None
        if harness.roofline:
            if harness.roofline.shape.routes and harness.trainer is not None:
                experts = experts_per_step(harness.trainer, requests, replies)
            floor = harness.roofline.staggered(prompts, lengths, arrivals, experts)
        yield {
            "workload": name,
            "request_rate": flags.request_rate,
            "loras": flags.loras,
            **with_floor(seconds, floor),
            "output_tokens": sum(lengths),
            "tokens_per_s": sum(lengths) / seconds,
            "retractions": sum(reply["meta_info"].get("num_retractions", 0) for reply in replies),
            "gap": harness.gap(requests, replies),
            **harness.trace(flags.profile, run),
        }


def _send(harness: Harness, requests: list[Request], arrivals: np.ndarray) -> list[Any]:
    async def send(index: int) -> Any:
        prompt, params, adapter = requests[index]
        return await harness.engine.async_generate(
            input_ids=prompt, sampling_params=params, return_logprob=True, lora_path=adapter,
            verbatim=True,
        )  # fmt: skip

    return harness.send_each(send, arrivals) if arrivals.any() else harness.generate(requests)
