"""Draws the rollout table of docs/performance.md, as times over the floor. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
MODELS = ("Qwen3-1.7B", "Qwen3-8B")


def read_table() -> dict[str, np.ndarray]:
    """For each workload and model, sidecar's and SGLang's time over the floor."""
    rows = {}
    for line in (DOCS / "performance.md").read_text().splitlines():
        if found := re.fullmatch(r"\| `([\w-]+)`[^|]*((?:\| [\d.]+ ){6})\|", line):
            figures = np.array(found[2].split("|")[1:], float).reshape(len(MODELS), 3)
            rows[found[1]] = figures[:, :2] / figures[:, 2:]
    return rows


def main() -> None:
    rows = read_table()
    places = np.arange(len(rows))
    figure, panels = plt.subplots(1, len(MODELS), figsize=(9, 3.4), sharex=True, sharey=True)
    for model, (name, panel) in enumerate(zip(MODELS, panels, strict=True)):
        for engine, (label, colour) in enumerate([("sidecar", "#1f6fb2"), ("SGLang", "#b0b0b0")]):
            ratios = [each[model, engine] for each in rows.values()]
            bars = panel.barh(places + 0.4 * engine - 0.2, ratios, 0.4, label=label, color=colour)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=name, xlabel="time over the H100's floor", xlim=(0, 3.3))
    panels[0].set_yticks(places, list(rows))
    panels[0].invert_yaxis()
    panels[-1].legend(loc="lower right")
    figure.tight_layout()
    figure.savefig(DOCS / "rollouts.png", dpi=110)


if __name__ == "__main__":
    main()
