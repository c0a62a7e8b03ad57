"""`sidecar bench rollout`: the time to sample a whole RL batch."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sidecar.bench.audit import check_endings, tokens_of
from sidecar.bench.clock import timed
from sidecar.bench.rig import Figures, Rig, beside_floor
from sidecar.bench.routing import experts_of_each_step
from sidecar.bench.workloads import Request, arrival_times, parse_workload


def measure(rig: Rig, flags: Namespace, seed: int) -> Iterator[Figures]:
    for name in flags.workload:
        drawn = parse_workload(name).draw(rig.source.config.vocab_size, seed)
        requests = rig.adapters.deal([each.updated(**dict(flags.sampling)) for each in drawn])
        arrivals = arrival_times(len(requests), flags.request_rate, seed)
        run = partial(_send, rig, requests, arrivals)
        rig.warm_up(requests)
        seconds, replies = timed(run)

        check_endings(requests, replies, rig.source.eos_ids)
        prompts, lengths = [each.prompt for each in requests], [len(tokens_of(r)) for r in replies]
        floor = experts = None
        if rig.roofline:
            if rig.roofline.shape.routes and rig.trainer is not None:
                experts = experts_of_each_step(rig, requests, replies)
            floor = rig.roofline.staggered(prompts, lengths, arrivals, experts)
        yield {
            "workload": name,
            "request_rate": flags.request_rate,
            "loras": flags.loras,
            **beside_floor(seconds, floor),
            "output_tokens": sum(lengths),
            "tokens_per_s": sum(lengths) / seconds,
            "retractions": sum(reply["meta_info"].get("num_retractions", 0) for reply in replies),
            "gap": rig.gap(requests, replies),
            **rig.trace(flags.profile, run),
        }


def _send(rig: Rig, requests: list[Request], arrivals: np.ndarray) -> list[Any]:
    async def send(index: int) -> Any:
        prompt, params, adapter = requests[index]
        return await rig.engine.async_generate(
            input_ids=prompt, sampling_params=params, return_logprob=True, lora_path=adapter,
            verbatim=True,
        )  # fmt: skip

    return rig.send_each(send, arrivals) if arrivals.any() else rig.generate(requests)
