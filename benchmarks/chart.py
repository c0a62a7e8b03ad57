"""Draws the rollout table of docs/performance.md, as times over the floor. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
ENGINES = {"sidecar": "#1f6fb2", "vLLM": "#7a7a7a", "SGLang": "#c0c0c0"}
ROW = r"\| `([\w-]+)`[^|]*\| ([\d.]+) \|[^|]*\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|"


def read_table() -> dict[str, np.ndarray]:
    """For each workload, each engine's time over the floor."""
    found = re.findall(f"^{ROW}$", (DOCS / "performance.md").read_text(), re.MULTILINE)
    return {name: np.array(times, float) / float(floor) for name, *times, floor in found}


def main() -> None:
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
    main()
