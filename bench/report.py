"""Prints Markdown tables, and judges figures against their targets."""

from collections.abc import Iterable


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    heading = list(heading)
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(figure(cell) if isinstance(cell, float) else str(cell) for cell in row), "|")
    print(flush=True)


def figure(number: float) -> str:
    return f"{number:,.{(abs(number) < 100) + (0 < abs(number) < 1)}f}"


class Verdicts:
    def __init__(self) -> None:
        self._rows: list[tuple[str, str, str, str]] = []

    def at_least(self, work: str, measured: float, target: float) -> None:
        self._add(work, f"at least {target:g}", measured, measured >= target)

    def at_most(self, work: str, measured: float, target: float) -> None:
        self._add(work, f"at most {target:g}", measured, measured <= target)

    def show(self) -> None:
        table(["work", "target", "measured", "verdict"], self._rows)

    def _add(self, work: str, target: str, measured: float, is_met: bool) -> None:
        self._rows.append((work, target, f"{round(measured, 2):g}", "met" if is_met else "**missed**"))
