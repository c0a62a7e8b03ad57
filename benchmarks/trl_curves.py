"""Plot the reward of `examples/trl_grpo.py` with sidecar's settings, and without sidecar.

Run it from the repository root, as `python -m benchmarks.trl_curves`. It needs matplotlib.
"""

import argparse
import tempfile
from contextlib import nullcontext
from typing import Any

import numpy as np

from examples.trl_grpo import make_trainer
from sidecar.integrations.trl import use_sidecar

GAP = "sampling/sampling_logp_difference/max"
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}
RUNS: dict[str, Any] = {
    "sidecar": {}, "sidecar, FP8": FP8, "sidecar, exact=False": {"exact": False},
    "TRL's own generation": None,
}  # fmt: skip
SIZES: dict[str, Any] = {"context_length": 128, "max_running_requests": 32}


def rewards_of(name: str, model: str, steps: int, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(model, steps, seed, output_dir)
        with nullcontext() if RUNS[name] is None else use_sidecar(trainer, **SIZES | RUNS[name]):
            trainer.train()
    logs = [each for each in trainer.state.log_history if "reward" in each]
    rewards, gap = [each["reward"] for each in logs], max(each.get(GAP, np.nan) for each in logs)
    print(f"{name}, seed {seed}: largest gap {gap:.2g}, rewards {rewards}", flush=True)
    return rewards


def draw(curves: dict[str, list[list[float]]], path: str) -> None:
    """Each run's mean over its seeds, and their range."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, rewards in curves.items():
        steps = range(1, len(rewards[0]) + 1)
        axes.plot(steps, np.mean(rewards, 0), label=name)
        axes.fill_between(steps, np.min(rewards, 0), np.max(rewards, 0), alpha=0.15)
    axes.set(xlabel="Optimizer step", ylabel="Mean reward of 32 samples", ylim=(0, 1.05))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=[*RUNS])
    parser.add_argument("--out", default="docs/trl_curves.png")
    args = parser.parse_args()
    curves = {
        name: [rewards_of(name, args.model, args.steps, seed) for seed in args.seeds]
        for name in args.runs
    }
    draw(curves, args.out)


if __name__ == "__main__":
    main()
