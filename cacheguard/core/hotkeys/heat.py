"""Which rows this process reads often, and which are hot across the fleet."""

import heapq
import logging
from typing import NamedTuple

from msgspec.msgpack import decode

from cacheguard import signals
from cacheguard.core.local.tier import Key
from cacheguard.core.rng import random
from cacheguard.core.slots.source import Source

logger = logging.getLogger("cacheguard")

MAX_COUNTED = 20_000
REPORTED = 200
# Reads within the last second or so, after which a process asks for a lease.
OFTEN = 1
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
        database, model, pk = member.split("\n", 2)
        rows.append(HotRow(database, model, pk, round(reads), reads * 1000 / milliseconds))
    return rows


class Heat:
    def __init__(self, hot_rate: float) -> None:
        self._hot_rate = hot_rate
        self._counts: dict[Key, int] = {}
        self._previous: dict[Key, int] = {}
        self._hot: set[tuple[str, str]] = set()
        self.hot_rows: list[HotRow] = []

    def note(self, key: Key) -> bool:
        """Count a read that memory did not answer, and say whether it is read often enough to be leased."""
        counts = self._counts
        before = counts.get(key, 0)
        if before or len(counts) < MAX_COUNTED:
            counts[key] = before + 1
        return before + self._previous.get(key, 0) >= OFTEN

    def is_hot(self, source: Source, key: str) -> bool:
        return bool(self._hot) and (source.fleet_name, key) in self._hot

    def turn(self, local_hits: dict[Key, int]) -> list[tuple[str, float]]:
        """Begin a new window, and return a bounded report of the last one."""
        counts, self._counts = self._counts, {}
        counts = counts.copy()  # a reader may still be adding to it
        for key, hits in local_hits.items():
            counts[key] = counts.get(key, 0) + hits
        self._previous = counts
        rows = [
            (count / (1 - random()), source.fleet_name, row_key, count)
            for (source, row_key), count in counts.items()
            if source is not None and source.fleet_name and type(row_key) is str
        ]
        # Priority sampling: the sum over the fleet is unbiased even for a row that no process reads twice.
        sample = heapq.nlargest(REPORTED + 1, rows)
        floor = sample.pop()[0] if len(sample) > REPORTED else 0
        return [(f"{name}\n{row_key}", max(count, floor)) for _, name, row_key, count in sample]

    def hear(self, ranking: list[HotRow]) -> None:
        was_hot = {row.member for row in self.hot_rows}
        self.hot_rows = [
            row for row in ranking if row.rate >= self._hot_rate * (COOLED if row.member in was_hot else 1)
        ]
        self._hot = {(f"{row.database}\n{row.model}", row.pk) for row in self.hot_rows}
        for row in self.hot_rows:
            if row.member not in was_hot:
                logger.info("%s %r turned hot: %.0f reads a second.", row.model, row.pk, row.rate)
                signals.row_turned_hot.send_robust(None, row=row)
