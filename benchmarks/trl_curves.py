"""Plot the reward of `examples/trl_grpo.py` with and without `exact`, and without sidecar.

Run it from the repository root, as `python -m benchmarks.trl_curves`. It needs matplotlib.
"""

import argparse
import tempfile

from matplotlib.figure import Figure

from examples.trl_grpo import make_trainer
from sidecar.integrations.trl import use_sidecar

GAP = "sampling/sampling_logp_difference/max"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", default="docs/trl_curves.png")
    args = parser.parse_args()

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    runs = {
        "sidecar, exact=True": True,
        "sidecar, exact=False": False,
        "TRL's own generation": None,
    }
    for name, exact in runs.items():
        with tempfile.TemporaryDirectory() as output_dir:
            trainer = make_trainer(args.model, args.steps, 0, output_dir)
            if exact is not None:
                use_sidecar(trainer, exact=exact)
            seconds = trainer.train().metrics["train_runtime"]
        rewards = [logs["reward"] for logs in trainer.state.log_history if "reward" in logs]
        print(f"{name}: {seconds:.0f} s, rewards {[round(each, 2) for each in rewards]}")
        gaps = [logs.get(GAP, 0) for logs in trainer.state.log_history]
        print(f"  largest gap {max(gaps):.2g}" if exact is not None else "")
        axes.plot(range(1, len(rewards) + 1), rewards, marker="o", label=name)
    axes.set(xlabel="Optimizer step", ylabel="Mean reward of 32 samples", ylim=(0, 1.05))
    axes.legend(loc="lower right")
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
