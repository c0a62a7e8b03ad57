"""`sidecar bench carry-over`: the same RL steps by plain calls, and by a `GroupSampler`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from sidecar.bench.audit import check_endings, tokens_of
from sidecar.bench.clock import timed
from sidecar.bench.harness import Figures, Harness
from sidecar.bench.workloads import Request, parse_workload
from sidecar.rollouts import GroupSampler

_Groups = list[list[Request]]


def measure(harness: Harness, flags: Namespace, seed: int) -> Iterator[Figures]:
    for name in flags.workload:
        workload = parse_workload(name)
        size, vocab_size = workload.prompts, harness.source.config.vocab_size
        by_prompt: dict[int, list[Request]] = {}
        for each in replace(workload, prompts=size * flags.steps).draw(vocab_size, seed):
            by_prompt.setdefault(id(each.prompt), []).append(each)
        groups, oversample = [*by_prompt.values()], flags.oversample or size
        requests = [each for group in groups for each in group]
        harness.warm_up(requests[: (size + oversample) * workload.samples])

        plain_s, plain = timed(_by_plain_calls, harness, groups, size)
        seconds, replies = timed(
            _by_sampler, harness, groups, size, oversample, flags.max_staleness
        )
        for each_run in (plain, replies):
            check_endings(requests, each_run, harness.source.eos_ids)
        plain_tokens, tokens = (sum(len(tokens_of(x)) for x in run) for run in (plain, replies))
        yield {
            "workload": name,
            "steps": flags.steps,
            "oversample": oversample,
            "max_staleness": flags.max_staleness,
            "output_tokens": tokens,
            "plain_tokens_per_s": plain_tokens / plain_s,
            "tokens_per_s": tokens / seconds,
            "speedup": tokens / seconds / (plain_tokens / plain_s),
            "carried_samples": sum(len(x["meta_info"]["weight_versions"]) > 1 for x in replies),
            "gap": harness.gap(requests, replies),
        }


def _by_plain_calls(harness: Harness, groups: _Groups, size: int) -> list[Any]:
    replies = []
    for start in range(0, len(groups), size):
        replies += harness.generate([x for group in groups[start : start + size] for x in group])
        with harness.engine.handover(harness.trainer):
            pass
    return replies


def _by_sampler(
    harness: Harness, groups: _Groups, size: int, oversample: int, max_staleness: int
) -> list[Any]:
    rows = [{"prompt": x[0].prompt, "sampling_params": [each.params for each in x]} for x in groups]
    finished: dict[int, list[Any]] = {}
    with GroupSampler(harness.engine, rows, max_staleness=max_staleness, verbatim=True) as sampler:
        for _ in range(0, len(groups), size):
            finished |= {each.index: each.samples for each in sampler.take(size, oversample)}
            with sampler.handover(harness.trainer):
                pass
    return [reply for index in sorted(finished) for reply in finished[index]]
