"""What every process has reported to Redis: counts, hot rows and audits. pulse.lua writes them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from time import time

from cacheguard.core.hotkeys.heat import parse_ranking
from cacheguard.core.runtime import Runtime
from cacheguard.core.stats import BALANCE, BUCKET_SECONDS

# The ranking covers a minute, and is renewed only while some process has traffic.
RANKING_LIFE = 60

# For each model, its counts by event (see core.stats) in each bucket, oldest first.
History = Mapping[str, list[Counter[str]]]


@dataclass(frozen=True)
class Figures:
    """One model's counts, or all models', over some time."""

    memory: int
    redis: int
    misses: int
    shared: int
    fallbacks: int
    bypasses: int
    bypasses_by_reason: dict[str, int]
    reads: int
    hit_rate: float | None
    # The share of the hits that needed no trip to Redis.
    memory_share: float | None
    queries_saved: int
    # Rows that were read from their own slots, also for a join or a listing. Hot rows are ranked by these.
    row_reads: int
    sentinel_hits: int
    fill_waits: int
    lease_waits: int
    lock_waits: int
    invalidated_rows: int
    invalidated_tables: int
    invalidations: int
    outside_writes: int


def figures(counts: Counter[str]) -> Figures:
    reasons = {
        event.removeprefix("bypass:"): count
        for event, count in counts.most_common()
        if event.startswith("bypass:")
    }
    hits = counts["memory"] + counts["redis"]
    reads = hits + counts["miss"] + counts["shared"] + counts["fallback"] + sum(reasons.values())
    return Figures(
        memory=counts["memory"],
        redis=counts["redis"],
        misses=counts["miss"],
        shared=counts["shared"],
        fallbacks=counts["fallback"],
        bypasses=sum(reasons.values()),
        bypasses_by_reason=reasons,
        reads=reads,
        hit_rate=hits / reads if reads else None,
        memory_share=counts["memory"] / hits if hits else None,
        queries_saved=hits + counts["shared"],
        row_reads=counts["row_reads"],
        sentinel_hits=counts["sentinel"],
        fill_waits=counts["fill_wait"],
        lease_waits=counts["lease_wait"],
        lock_waits=counts["fill_wait"] + counts["lease_wait"],
        invalidated_rows=counts["invalidated:row"],
        invalidated_tables=counts["invalidated:table"],
        invalidations=counts["invalidated:row"] + counts["invalidated:table"],
        outside_writes=counts["outside"],
    )


def total(buckets: list[Counter[str]]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for bucket in buckets:
        summed.update(bucket)
    return summed


def _hash_in(reply: object) -> dict[bytes, bytes]:
    """Read a reply to HGETALL. A key of another type counts as empty."""
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else {}


def history(runtime: Runtime, minutes: int, step: int, blocks: bool = False) -> History:
    """Return the counts in buckets of `step` seconds. The last one is still filling.

    They are those of the models, or with `blocks` those of computed blocks, whose labels have a colon.
    """
    now, length = int(time()), minutes * 60 // step
    first = (now // step - length + 1) * step
    starts = range(first, now + 1, BUCKET_SECONDS)
    commands = [("HGETALL", runtime.link.key(f"{runtime.fleet}:counts:{start}")) for start in starts]
    found: dict[str, list[Counter[str]]] = defaultdict(lambda: [Counter() for _ in range(length)])
    for start, reply in zip(starts, runtime.link.pipeline(runtime.fleet, commands), strict=True):
        for name, count in _hash_in(reply).items():
            label, _, event = name.decode().partition(" ")
            if (":" in label) == blocks and not label.startswith(BALANCE):
                found[label][(start - first) // step][event] += int(count)
    return dict(found)


@dataclass(frozen=True)
class Row:
    database: str
    model: str
    pk: str
    reads: int = 0
    rate: float = 0
    hot: bool = False
    pinned_by: str = ""


class Fleet:
    """The fleet's state at one moment."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        commands = [("TIME",), ("HGETALL", runtime.link.key(runtime.fleet))]
        clock, state = runtime.link.pipeline(runtime.fleet, commands)
        self._now, self._state = int(clock[0]) * 1000 + int(clock[1]) // 1000, _hash_in(state)

    def _age(self, field: str) -> float | None:
        at = self._state.get(field.encode())
        return None if at is None else max(0, self._now - int(at)) / 1000

    def audit_age(self, name: str) -> float | None:
        return self._age(f"audit:{name}")

    def rows(self) -> list[Row]:
        """Return the most read rows of the last minute, and then the other pinned ones."""
        pins = {(pin.database, pin.model, pin.pk): pin.by for pin in sorted(self._runtime.pins.all())[::-1]}
        age, rows = self._age("ranked"), []
        if age is not None and age < RANKING_LIFE:
            for each in parse_ranking(self._state.get(b"ranking")):
                # Nothing was read since the ranking was made, or it would have been made again.
                rate = each.reads / (each.reads / each.rate + age) if each.reads else 0
                name = (each.database, each.model, each.pk)
                is_hot = rate >= self._runtime.project.hot_rate
                rows.append(Row(*name, each.reads, rate, is_hot, pins.pop(name, "")))
        rows.sort(key=lambda row: -row.rate)
        return rows + [Row(*name, pinned_by=by) for name, by in sorted(pins.items())]
