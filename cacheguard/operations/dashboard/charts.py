"""The geometry of the dashboard's charts. Each is drawn in a box of 100 by 100, stretched to fit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Chart(NamedTuple):
    # What the top of the box stands for.
    top: float
    # An SVG path for each series.
    paths: dict[str, str]


def _round_up(value: float) -> float:
    steps = (step * 10.0**power for power in range(-1, 12) for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8))
    return next((step for step in steps if step >= value), value)


def bars(series: Mapping[str, Sequence[float]]) -> Chart:
    """Draw stacked bars, with the first series at the bottom."""
    columns = list(zip(*series.values(), strict=True))
    top, width = _round_up(max(map(sum, columns))), 100 / len(columns)
    paths = dict.fromkeys(series, "")
    for at, column in enumerate(columns):
        base = 100.0
        for name, value in zip(series, column, strict=True):
            if value:
                height = value / top * 100
                paths[name] += (
                    f"M{(at + 0.1) * width:.2f} {base:.2f}v{-height:.2f}h{0.8 * width:.2f}v{height:.2f}z"
                )
                base -= height
    return Chart(top, paths)
