"""Draws the time of single calls."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.contenders import GUARD


def draw(timings: dict[str, dict[str, float]], path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "cacheguard", "font.size": 9}):
        figure = Figure(figsize=(9, 1.9 * len(timings) / 2), layout="constrained")
        for axes, (work, row) in zip(
            figure.subplots(len(timings) // 2, 2).flat, timings.items(), strict=True
        ):
            times = list(row.values())
            colours = ["#0b7a5a" if name == GUARD else "#a9b1b8" for name in row]
            bars = axes.barh(list(row), times, color=colours)
            axes.bar_label(bars, [f"{time:,.{time < 100:d}f} µs" for time in times], padding=3)
            axes.set(xlim=(0, max(times) * 1.25), xticks=[])
            axes.set_title(work, loc="left", fontweight="bold")
            axes.invert_yaxis()
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})
