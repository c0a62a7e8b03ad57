"""The flags of `sidecar bench`. `docs/bench.md` explains each one."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

from sidecar.bench.workloads import WORKLOADS


def add_benchmarks(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(required=True, dest="bench", metavar="BENCHMARK")
    parser.set_defaults(
        url=None, profile=None, sampling=[], request_rate=None, prompts=(), loras=None
    )

    def add(name: str, summary: str) -> Callable[..., Any]:
        one = benchmarks.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _add_common(one.add_argument, only_generates=name in ("rollout", "one-batch", "serving"))
        one.set_defaults(parser=one)
        return one.add_argument

    count: dict[str, Any] = {"type": _at_least(1), "metavar": "N"}
    rate = {"type": _positive, "metavar": "X", "help": "arrivals a second; default: at once"}
    file = {"metavar": "FILE", "help": "JSON lines with text or input_ids; default: random"}

    def workloads(default: str) -> dict[str, Any]:
        summary = f"of {', '.join(WORKLOADS)}; default: {default}"
        return {
            "nargs": "+",
            "default": [default],
            "metavar": "NAME[:FIELD=VALUE,...]",
            "help": summary,
        }

    flag = add("step", "time whole steps of TRL's GRPOTrainer")
    flag("--workload", **workloads("math"))
    flag("--no-exact", action="store_true", help="train on TRL's own forward pass")
    flag("--micro-batch", default=8, help="samples in a forward pass; default: 8", **count)
    flag("--steps", default=2, help="steps to time, after one to warm up; default: 2", **count)
    flag("--prompts", default=(), **file)

    flag = add("rollout", "time the rollout of an RL step")
    flag("--workload", **workloads("grpo"))
    flag("--request-rate", **rate)
    flag("--prompts", default=(), **file)
    flag("--loras", help="random adapters, which the prompts take in turn", **count)

    flag = add("carry-over", "compare plain calls with over-sampling that carries samples over")
    flag("--workload", **workloads("tail"))
    flag("--steps", default=8, help="rollouts, each with a handover; default: 8", **count)
    flag("--oversample", help="groups beyond a step's; default: as many again", **count)
    flag("--max-staleness", default=1, help="default: 1", **count)

    flag = add("one-batch", "time the prefill and a decode step of one batch")
    flag("--batch-size", nargs="+", help="default: 1 8 64 512, up to max_running_requests", **count)
    flag("--prompt-tokens", default=256, help="default: 256", **count)
    flag("--steps", default=128, help="decode steps to time; default: 128", **count)

    add("handover", "time release, resume, a weight update and the first token")

    flag = add("serving", "measure the latencies of streamed requests")
    flag("--request-rate", **rate)
    flag("--max-concurrency", help="default: no cap", **count)
    flag("--requests", help="default: 256, or all of --prompts", **count)
    flag("--prompts", default=(), **file)
    flag("--prompt-tokens", help="of a random prompt; default: 512", **count)
    flag("--output-tokens", default=128, help="default: 128", **count)


def _add_common(flag: Callable[..., Any], only_generates: bool) -> None:
    pairs = {"nargs": "+", "action": "extend", "default": [], "type": _pair, "metavar": "KEY=VALUE"}
    number = {"type": _positive, "metavar": "X"}
    flag("--model-path", metavar="PATH", help="a folder, a Hub name or a config.json")
    flag("--real-weights", action="store_true", help="default: seeded random weights")
    flag("--engine", choices=["sidecar", "sglang", "transformers"], default="sidecar")
    flag("--set", help="engine arguments", **pairs)
    flag("--kv-gib", help="the size of the KV pool; default on a GPU: 32", **number)
    flag("--seed", nargs="+", type=_at_least(0), default=[0], metavar="N", help="a run for each")
    flag("--tb-per-s", help="the roofline's memory ceiling; default: measured", **number)
    flag("--tflop-per-s", help="the roofline's compute ceiling; default: measured", **number)
    flag("--out", metavar="FILE", help="append each result as a JSON line")
    if only_generates:
        flag("--sampling", help="sampling parameters", **pairs)
        flag("--url", help="measure this server instead of an engine in this process")
        flag("--profile", metavar="FOLDER", help="write the trace of one more, untimed run")


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"{text} is not between {lowest} and 2**31")
        return int(text)

    return integer


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
