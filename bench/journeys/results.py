"""What a system did on the journey, and how its pages compare with plain Django's."""

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from bench.counting import BACKGROUND

MIXED, NEW_URL = "mixed", "a listing under a new URL"
REQUESTS, CPU, WALL = "requests", "CPU, ms", "time, ms"


class Block(NamedTuple):
    """Some requests in a row. The phase is MIXED, NEW_URL or the name of a warm page."""

    phase: str
    totals: dict[str, float]
    pages: list[tuple[str, str]]


class Result:
    def __init__(self) -> None:
        self.blocks: list[Block] = []

    @property
    def warm_pages(self) -> list[str]:
        return list(
            dict.fromkeys(block.phase for block in self.blocks if block.phase not in (MIXED, NEW_URL))
        )

    def per_page(self, figure: str, phase: str = MIXED) -> float:
        blocks = [block.totals for block in self.blocks if block.phase == phase]
        return sum(each.get(figure, 0) for each in blocks) / sum(each[REQUESTS] for each in blocks)

    def with_background(self, figure: str) -> float:
        return self.per_page(figure) + self.per_page(BACKGROUND + figure)

    def pages(self) -> list[tuple[str, str]]:
        return [page for block in self.blocks for page in block.pages]

    def differences(self, plain: "Result") -> Iterator[str]:
        """Yield the beginning of a diff for each page that is not equal to plain Django's."""
        for (name, page), (_, right) in zip(self.pages(), plain.pages(), strict=True):
            if page != right:
                diff = difflib.unified_diff(
                    right.splitlines(), page.splitlines(), "plain", "cached", name, n=0
                )
                yield "\n".join([line.rstrip() for line in diff][:12])
