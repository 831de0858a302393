"""Counts this process's reads of rows, and knows which rows are hot across the fleet."""

import heapq
import logging
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.msgpack import decode

from cacheguard import signals
from cacheguard.core.hotkeys.names import decode_row, encode_row
from cacheguard.core.local.tier import Part
from cacheguard.core.rng import random
from cacheguard.core.slots.source import Source

logger = logging.getLogger("cacheguard")

MAX_COUNTED = 20_000
REPORTED = 200
# A hot row stays hot until its rate falls to this share of the threshold, so that it doesn't flap.
COOLED = 0.5


class HotRow(NamedTuple):
    database: str
    model: str
    pk: str
    reads: int
    rate: float

    @property
    def member(self) -> str:
        return f"{self.database}\n{self.model}\n{self.pk}"


def parse_ranking(packed: bytes | None) -> list[HotRow]:
    rows = []
    for member, reads, milliseconds in decode(packed) if packed else ():
        if row := decode_row(member):
            rows.append(HotRow(*row, round(reads), reads * 1000 / milliseconds))
    return rows


def sample(counts: dict[Part, int]) -> list[tuple[str, float]]:
    """Return a bounded report of the reads of rows.

    This is priority sampling: the sum over the fleet is unbiased even for a row that no process reads twice.
    """
    rows = [
        (count / (1 - random()), source.fleet_name, key, count)
        for (source, key), count in counts.items()
        if source.fleet_name
    ]
    chosen = heapq.nlargest(REPORTED + 1, rows)
    floor = chosen.pop()[0] if len(chosen) > REPORTED else 0
    return [(encode_row(name, key), max(count, floor)) for _, name, key, count in chosen]


class Heat:
    def __init__(self, hot_rate: float) -> None:
        self._hot_rate = hot_rate
        self._counts: dict[Part, int] = {}
        self._hot: set[tuple[str, str]] = set()
        self.hot_rows: list[HotRow] = []

    def note(self, source: Source, keys: Iterable[str]) -> None:
        """Count reads that memory did not answer."""
        counts = self._counts
        for key in keys:
            before = counts.get((source, key), 0)
            if before or len(counts) < MAX_COUNTED:
                counts[source, key] = before + 1

    def is_hot(self, source: Source, key: str) -> bool:
        return bool(self._hot) and (source.fleet_name, key) in self._hot

    def turn(self, local_hits: dict[Part, int]) -> dict[Part, int]:
        """Begin a new window, and return the reads of the last one, with those that memory answered."""
        counts, self._counts = self._counts, {}
        counts = counts.copy()  # a reader may still be adding to it
        for part, hits in local_hits.items():
            counts[part] = counts.get(part, 0) + hits
        return counts

    def hear(self, ranking: list[HotRow]) -> None:
        was_hot = {row.member for row in self.hot_rows}
        self.hot_rows = [
            row for row in ranking if row.rate >= self._hot_rate * (COOLED if row.member in was_hot else 1)
        ]
        self._hot = {(f"{row.database}\n{row.model}", row.pk) for row in self.hot_rows}
        for row in self.hot_rows:
            if row.member not in was_hot:
                # A key may be a secret, such as a token, so it stays out of the log.
                logger.info("A row of %s turned hot: %.0f reads a second.", row.model, row.rate)
                signals.row_turned_hot.send_robust(None, row=row)
