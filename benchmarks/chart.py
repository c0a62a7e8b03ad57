"""Draws the step's and the rollouts' tables of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
BLUE, GREY, LIGHT_GREY = "#1f6fb2", "#7a7a7a", "#c0c0c0"
ENGINES = {"sidecar": BLUE, "vLLM": GREY, "SGLang": LIGHT_GREY}
PROMPTS = {"math": "250-token prompts", "context": "4,000-token prompts"}
ROW = r"\| `([\w-]+)`[^|]*\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|"
STEP_ROW = r"\| `(\w+)`( with `--no-exact`)? \| \**([\d.]+)\** \| ([\d.]+) \| ([\d.]+) \|.*"


def find_rows(pattern: str) -> list[tuple[str, ...]]:
    return re.findall(f"^{pattern}$", (DOCS / "performance.md").read_text(), re.MULTILINE)


def read_table() -> dict[str, np.ndarray]:
    """For each workload, each engine's time over the floor."""
    rows = [row for row in find_rows(ROW) if row[0] not in PROMPTS]
    return {name: np.array(times, float) / float(floor) for name, *times, floor in rows}


def read_steps() -> dict[str, np.ndarray]:
    """For each bar's label, the seconds of the whole step, its rollout and its training."""
    return {
        f"{PROMPTS[name]}, {'TRL' if no_exact else 'sidecar'}'s forward pass": np.array(s, float)
        for name, no_exact, *s in find_rows(STEP_ROW)
        if name in PROMPTS
    }


def draw_steps() -> None:
    rows = read_steps()
    whole, rollout, training = np.array([*rows.values()]).T
    figure, panel = plt.subplots(figsize=(8, 2.4))
    panel.barh(list(rows), rollout, color=LIGHT_GREY, label="rollout, by sidecar")
    bars = panel.barh(list(rows), training, left=rollout, color=BLUE, label="training")
    panel.bar_label(bars, [f"{each} s" for each in whole], padding=3)
    panel.set(xlabel="seconds", xlim=(0, 1.13 * whole.max()))
    figure.suptitle("A whole TRL GRPO step of 128 samples: Qwen3-1.7B on one H100")
    panel.invert_yaxis()
    panel.legend(loc="upper right")
    figure.tight_layout()
    figure.savefig(DOCS / "step.png", dpi=100)


def draw_rollouts() -> None:
    rows = read_table()
    places, (figure, panel) = np.arange(len(rows)), plt.subplots(figsize=(7, 4))
    for engine, (label, colour) in enumerate(ENGINES.items()):
        ratios = [each[engine] for each in rows.values()]
        bars = panel.barh(places + 0.28 * (engine - 1), ratios, 0.28, label=label, color=colour)
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set(title="Qwen3-1.7B", xlabel="time over the H100's floor", xlim=(0, 3.3))
    panel.set_yticks(places, list(rows))
    panel.invert_yaxis()
    panel.legend(loc="lower right")
    figure.tight_layout()
    figure.savefig(DOCS / "rollouts.png", dpi=110)


if __name__ == "__main__":
    draw_steps()
    draw_rollouts()
