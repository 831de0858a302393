"""The figures for computed pages, fragments and functions."""

from collections import Counter
from typing import NamedTuple

from cacheguard.computed.causes import Why
from cacheguard.operations import fleet
from cacheguard.reasons import in_words

MAX_BLOCKS, MAX_CAUSES = 30, 3


class BlockFigures(NamedTuple):
    kind: str
    name: str
    hits: int
    calls: int
    hit_rate: float
    seconds_saved: float
    # The commonest reasons for which it ran: each one's count, its words and its line.
    causes: list[tuple[int, str, str]]


def busiest(history: fleet.History) -> list[BlockFigures]:
    found = [_figures(label, fleet.total(buckets)) for label, buckets in history.items()]
    return sorted(found, key=lambda block: -block.calls)[:MAX_BLOCKS]


def _figures(label: str, counts: Counter[str]) -> BlockFigures:
    kind, _, name = label.partition(":")
    runs = [
        (count, Why(*event.removeprefix("run:").split("|", 2)))
        for event, count in counts.most_common()
        if event.startswith("run:")
    ]
    hits, calls = counts["hit"], counts["hit"] + sum(count for count, _ in runs)
    causes = [(count, in_words(why.cause, why.culprit), why.line) for count, why in runs[:MAX_CAUSES]]
    saved = (counts["saved"] - counts["lost"]) / 1e6
    return BlockFigures(kind, name, hits, calls, hits / max(calls, 1), saved, causes)
