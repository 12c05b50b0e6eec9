"""Draws the training benchmark's result."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from contenders import STEP, WRAPPER, fastest_stock
from matplotlib.figure import Figure

BARS = {
    "stock": ("fastest stock set-up", "#9aa0a6"),
    WRAPPER: ("compilepath.compile", "#8ab4f8"),
    STEP: ("compilepath.compile_step", "#1a56c4"),
}


def draw(results: Mapping[str, Mapping[str, float]], machine: str, path: Path) -> None:
    """`results` holds each workload's milliseconds a step, by trainer."""
    shown = [name for name in BARS if name == "stock" or all(name in each for each in results.values())]
    figure = Figure(figsize=(7.5, 1.3 + 0.27 * len(results) * (len(shown) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(shown) + 1)
    baselines = [fastest_stock(each) for each in results.values()]
    for index, name in enumerate(shown):
        times = baselines if name == "stock" else [each[name] for each in results.values()]
        ratios = [baseline / time for baseline, time in zip(baselines, times)]
        places = [row + (index - (len(shown) - 1) / 2) * height for row in range(len(results))]
        bars = axes.barh(places, ratios, height, label=BARS[name][0], color=BARS[name][1])
        labels = [f"{ratio:.1f}\N{MULTIPLICATION SIGN}  {time:.1f} ms" for ratio, time in zip(ratios, times)]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlabel(f"Training steps a second, relative to stock\n{machine}", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(shown), frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "compilepath"}):
        figure.savefig(path, metadata={"Date": None})
