"""`sidecar bench serving`: the latencies of streamed requests."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from time import perf_counter

import numpy as np

from sidecar.bench.audit import require
from sidecar.bench.clock import timed
from sidecar.bench.harness import Figures, Harness, with_floor
from sidecar.bench.workloads import Request, arrival_times, fixed_length, random_prompts

Chunks = list[tuple[float, int]]  # seconds since the request was sent, and its tokens by then


def measure(harness: Harness, flags: Namespace, seed: int) -> Iterator[Figures]:
    if flags.prompts:
        prompts = list(islice(cycle(flags.prompts), flags.requests or len(flags.prompts)))
    else:
        count, length = flags.requests or 256, flags.prompt_tokens or 512
        prompts = random_prompts(seed, harness.source.config.vocab_size, count, length)
    requests = fixed_length(prompts, flags.output_tokens, dict(flags.sampling))
    arrivals = arrival_times(len(requests), flags.request_rate, seed)
    stream = partial(_stream, harness, requests)
    run = partial(harness.send_each, stream, arrivals, flags.max_concurrency)
    harness.warm_up(requests)
    seconds, streams = timed(run)

    lengths = [chunks[-1][1] for chunks in streams]
    floor = first = between = whole = None
    if harness.roofline:
        floor = harness.roofline.staggered(prompts, lengths, arrivals)
        alone = partial(harness.roofline.alone, int(np.median([*map(len, prompts)])))
        first, between, whole = alone(1), alone(2) - alone(1), alone(int(np.median(lengths)))
    yield {
        "requests": len(requests),
        "request_rate": flags.request_rate,
        "max_concurrency": flags.max_concurrency,
        **with_floor(seconds, floor),
        "input_tokens": sum(map(len, prompts)),
        "output_tokens": sum(lengths),
        "requests_per_s": len(requests) / seconds,
        "tokens_per_s": sum(lengths) / seconds,
        "ttft_s": _summary([chunks[0][0] for chunks in streams], first),
        "itl_s": _summary([gap for chunks in streams for gap in token_gaps(chunks)], between),
        "latency_s": _summary([chunks[-1][0] for chunks in streams], whole),
        **harness.trace(flags.profile, run),
    }


def token_gaps(chunks: Chunks) -> Iterator[float]:
    """The inter-token latencies. The tokens of a chunk share the wait for it."""
    for (before, had), (now, has) in pairwise(chunks):
        yield from [(now - before) / (has - had)] * (has - had)


async def _stream(harness: Harness, requests: list[Request], index: int) -> Chunks:
    prompt, params, _ = requests[index]
    chunks: Chunks = []
    sent, num_tokens, reason = perf_counter(), 0, None
    replies = await harness.engine.async_generate(
        input_ids=prompt, sampling_params=params, stream=True, verbatim=True
    )
    async for reply in replies:
        reason = reply["meta_info"]["finish_reason"]
        if reply["meta_info"]["completion_tokens"] > num_tokens:
            num_tokens = reply["meta_info"]["completion_tokens"]
            chunks.append((perf_counter() - sent, num_tokens))
    is_whole = num_tokens == params["max_new_tokens"] or (reason or {}).get("type") == "stop"
    require(chunks and is_whole, f"request {index} ended after {num_tokens} tokens: {reason}")
    return chunks


def _summary(values: Sequence[float], floor: float | None) -> Figures | None:
    if not values:
        return None
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
    return {"mean": float(np.mean(values)), **percentiles, "floor": floor}
