"""Runs one benchmark from its flags, and reports the results."""

import json
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from sidecar.bench import carry_over, handover, one_batch, rollout, serving
from sidecar.bench.harness import Figures, Harness
from sidecar.bench.model import ModelSource
from sidecar.bench.prompt_file import read_prompts
from sidecar.bench.start import connect, device_name, placement, start
from sidecar.bench.workloads import parse_workload
from sidecar.errors import ConfigError, require_extra
from sidecar.version import __version__

_SET_BY_THE_BENCHMARK = [
    "--set model_path",
    "--set load_format",
    "--sampling n",
    "--sampling max_new_tokens",
]
_NO_ROOFLINE = {"tb_per_s": None, "tflop_per_s": None}
_BENCHMARKS = {
    "rollout": rollout.measure,
    "carry-over": carry_over.measure,
    "one-batch": one_batch.measure,
    "handover": handover.measure,
    "serving": serving.measure,
}


def run(flags: Namespace) -> None:
    _check_flags(flags)
    with ExitStack() as stack:
        out = stack.enter_context(_open(flags.out)) if flags.out else None
        remote = connect(flags, stack) if flags.url else None
        source = remote[0].source if remote else ModelSource(flags.model_path, dict(flags.set))
        if flags.prompts:
            flags.prompts = read_prompts(flags.prompts, source.config.vocab_size, source.tokenizer)
        if flags.bench == "step":  # its trainer starts the engine
            require_extra("trl", "trl")
            from sidecar.bench import step

            setting = _setting(flags, device_name(placement(dict(flags.set))[0]), None)
            setting |= _NO_ROOFLINE
            measure = partial(step.measure, source)
        else:
            harness, device, at_start = remote or start(flags, source, stack)
            kv_tokens = harness.engine.get_server_info().get("max_total_num_tokens")
            setting = _setting(flags, device, kv_tokens) | _describe_roofline(harness, flags)
            measure = partial(_BENCHMARKS[flags.bench], harness)
            if at_start:
                _report(out, setting, "start", at_start)
        for seed in flags.seed:
            for figures in measure(flags, seed):
                _report(out, setting, flags.bench, {"seed": seed} | figures)


def _setting(flags: Namespace, device: str, kv_tokens: int | None) -> Figures:
    """Print what all results have in common."""
    setting = {
        "version": __version__, "engine": flags.engine, "device": device,
        "model": flags.model_path, "real_weights": None if flags.url else flags.real_weights,
        "set": dict(flags.set), "sampling": dict(flags.sampling), "kv_tokens": kv_tokens,
    }  # fmt: skip
    print(_format(setting))
    return setting


def _check_flags(flags: Namespace) -> None:
    if not (flags.model_path or flags.url):
        raise ConfigError("--model-path is needed")
    for name in getattr(flags, "workload", ()):
        if parse_workload(name).system_tokens and flags.prompts:
            raise ConfigError("--prompts does not go with a workload that has system_tokens")
    given = {f"--{key.replace('_', '-')}" for key, value in vars(flags).items() if value}
    given |= {flags.bench, f"--engine {flags.engine}"}
    given |= {f"--set {key}" for key, _ in flags.set}
    given |= {f"--sampling {key}" for key, _ in flags.sampling}
    excluded = {
        "--url": [
            "--engine sglang", "--engine transformers", "--set", "--kv-gib", "--real-weights",
        ],
        "--engine transformers": ["handover", "serving", "--request-rate", "--profile"],
        "step": ["--engine sglang", "--kv-gib", "--tb-per-s", "--tflop-per-s"],
        "carry-over": ["--engine sglang", "--engine transformers"],
        "--loras": ["--url", "--engine sglang", "--engine transformers"],
        "--prompts": ["--prompt-tokens"],
        "--kv-gib": ["--set max_total_tokens"],
    }  # fmt: skip
    for one, others in [*excluded.items(), (flags.bench, _SET_BY_THE_BENCHMARK)]:
        for other in others:
            if {one, other} <= given:
                raise ConfigError(f"{other} does not go with {one}")


def _describe_roofline(harness: Harness, flags: Namespace) -> Figures:
    """Print the ceilings, or why there is no floor."""
    if not harness.source.has_only_full_attention:
        harness.roofline = None
        print("no floor: the roofline does not model sliding windows or recurrent layers")
    elif harness.roofline is None:
        print("no floor: a server's ceilings cannot be measured; give --tb-per-s and --tflop-per-s")
    else:
        memory, compute = harness.roofline.bytes_per_s / 1e12, harness.roofline.flop_per_s / 1e12
        origins = ["given" if each else "measured" for each in (flags.tb_per_s, flags.tflop_per_s)]
        print(f"roofline: {memory:.4g} TB/s ({origins[0]}), {compute:.4g} TFLOP/s ({origins[1]})")
        return {"tb_per_s": memory, "tflop_per_s": compute}
    return _NO_ROOFLINE


def _open(path: str) -> TextIO:
    try:
        return Path(path).expanduser().open("a", encoding="utf-8")
    except OSError as problem:
        raise ConfigError(f"cannot write --out: {problem}") from None


def _report(out: TextIO | None, setting: Figures, bench: str, figures: Figures) -> None:
    print(f"{bench}: {_format(figures)}", flush=True)
    if out:
        print(json.dumps({"bench": bench} | setting | figures), file=out, flush=True)


def _format(figures: Figures) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return f"({_format(value)})"
        if isinstance(value, float):
            return f"{value:.4g}" if value < 1000 else f"{value:.0f}"
        return str(value)

    return " ".join(f"{key}={text(x)}" for key, x in figures.items() if x not in (None, {}))
