"""Holds a run's history against the promises."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from msgspec.structs import replace

from chaos.catalogue import ACCOUNTS, Query
from chaos.history import (
    KILLED,
    Began,
    Breaker,
    Cause,
    Commit,
    Ended,
    Event,
    Failure,
    Fault,
    ItemRow,
    Read,
    Row,
    Saving,
    ShelfRow,
    ValueRead,
    ValueSet,
)
from chaos.timeline import Timeline, keys_of, matches, rank

# The promise under a fault, in seconds.
BOUND = 2.0
# That for a write to a row whose list of holders Redis has evicted, however long ago: one process lease.
BOUND_AFTER_EVICTION = 0.1
EXAMPLES = 3

STALE = "stale with no fault to excuse it"
STALE_IN_REQUEST = "stale in a request that may write"
TOO_STALE = "stale for more than 2 s"
TORN = "rows from different moments"
UNCOMMITTED = "a value that was not committed"
MISFIT = "a row against the filter or the order"
FAILED = "failed request"
LOST = "lost write"
LOST_UPDATE = "lost update"
REFUSED = "a save was refused with no fault to excuse it"
UNDONE = "a write that was rolled back took effect"
DISAGREE = "cache and database disagree at the end"
UNTESTED = "the run shows nothing"


@dataclass
class Findings:
    tiers: Counter[str] = field(default_factory=Counter)
    pages: Counter[str] = field(default_factory=Counter)
    commits: int = 0
    near_fault: int = 0
    # Reads that the cache answered and that were held to no staleness at all.
    served_strictly: int = 0
    worst: float = 0.0
    worst_near_fault: float = 0.0
    # Reads near a fault whose rows were each within the bound, but not of one moment.
    mixed_near_fault: int = 0
    slowest_read: float = 0.0
    slowest_write: float = 0.0
    openings: list[Breaker] = field(default_factory=list)
    # How many of those came while no fault was being made: Redis or the process was starved.
    unprovoked: int = 0
    # Saves that raised StaleInstanceError, as they may near a fault.
    refused: int = 0
    violations: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)

    @property
    def reads(self) -> int:
        return self.tiers.total()

    @property
    def stale(self) -> int:
        return sum(self.violations[kind] for kind in (STALE, STALE_IN_REQUEST, TOO_STALE, LOST_UPDATE))

    def violate(self, kind: str, example: str) -> None:
        self.violations[kind] += 1
        if self.violations[kind] <= EXAMPLES:
            self.examples.append(f"{kind}: {example}")


def _fits(query: Query, rows: tuple[Row, ...]) -> bool:
    items = [row for row in rows if isinstance(row, ItemRow)]
    shelves = [row for row in rows if isinstance(row, ShelfRow)]
    return (
        all(matches(query, item, shelf) for item, shelf in zip_longest(items, shelves))
        and all(item.shelf_id == shelf.id for item, shelf in zip(items, shelves, strict=False))
        and all(rank(query, first) < rank(query, second) for first, second in pairwise(items))
    )


def _writers_outages(events: Sequence[Event]) -> list[Fault]:
    """A writer's open breaker is a Redis fault, whatever opened it. A reader's excuses nothing."""
    outages: list[Fault] = []
    # A process has a breaker for each shard.
    still_open: dict[str, list[Fault]] = defaultdict(list)
    changes = [each for each in events if isinstance(each, Breaker) and each.process.startswith("writer")]
    for change in sorted(changes, key=lambda each: (each.at, not each.is_open)):
        if change.is_open:
            outages.append(Fault(change.at, math.inf))
            still_open[change.process].append(outages[-1])
        else:
            waiting = still_open[change.process]
            for _ in waiting[: None if change.cause == KILLED else 1]:
                waiting.pop().ended = change.at
    return outages


class Checker:
    def __init__(
        self,
        queries: Sequence[Query],
        commits: Sequence[Commit],
        events: Sequence[Event],
        faults: Sequence[Fault],
        may_refuse: bool = False,
    ) -> None:
        self._may_refuse = may_refuse
        self._queries = queries
        self._commits = commits
        self._events = events
        self._faults = faults
        began = {event.write: event.at for event in events if isinstance(event, Began)}
        ended = {event.write: event.at for event in events if isinstance(event, Ended)}
        self._timeline = Timeline(queries, commits, began, ended)
        # A fault reaches as far as the last write that it met, and the bound counts from there.
        self._windows: list[Fault] = []
        for fault in (*faults, *_writers_outages(events)):
            met = [at for write, at in ended.items() if began[write] <= fault.ended]
            self._windows.append(Fault(fault.began, max([fault.ended, *met]) + BOUND, fault.cause))
        self._evicted = min((each.began for each in faults if each.cause == "eviction"), default=math.inf)
        outside = {event.write for event in events if isinstance(event, Began) and event.is_outside}
        self._outside = {number for number, commit in enumerate(commits) if commit.write in outside}
        slowest = max((at - began[write] for write, at in ended.items()), default=0.0)
        self.findings = Findings(commits=len(commits) - 1, slowest_write=slowest)

    def check(self, reads: Iterable[Read], final_rows: Collection[Row]) -> Findings:
        for read in reads:
            self._check_read(read)
        self._check_events()
        self._check_accounts()
        self._check_saves()
        self._check_values()
        journalled = {spans.last for spans in self._timeline.rows.values()} - {None}
        for row in journalled.symmetric_difference(final_rows):
            self.findings.violate(LOST, f"the tables and the commits differ in {row}")
        self._check_coverage()
        return self.findings

    def _check_read(self, read: Read) -> None:
        findings, timeline = self.findings, self._timeline
        findings.tiers[read.tier] += 1
        findings.pages[read.page] += 1
        findings.slowest_read = max(findings.slowest_read, read.ended - read.began)
        causes = self._causes(read.began, read.ended)
        near_fault = bool(causes)
        findings.near_fault += near_fault
        findings.served_strictly += not near_fault and read.tier != "database"
        if whole := timeline.staleness(timeline.answers[read.query], read.answer, read):
            self._judge(read, whole, causes)

    def _causes(self, began: float, ended: float) -> set[Cause]:
        return {each.cause for each in self._windows if each.began <= ended and began <= each.ended}

    def _judge(self, read: Read, whole: float, causes: set[Cause]) -> None:
        """The database did not give this answer at any moment of the read."""
        findings, query = self.findings, self._queries[read.query]
        age = self._oldest_part(read)
        source = f"a page in {read.tier}" if read.page else read.tier
        example = f"{age:.4f} s, from {source} at {read.began:.4f}: {query} gave {read.answer}"
        if isinstance(read.answer, tuple) and not _fits(query, read.answer):
            findings.violate(MISFIT, example)
        if age == math.inf:
            findings.violate(UNCOMMITTED, example)
        elif causes and age and read.may_write and "database failover" not in causes:
            findings.violate(STALE_IN_REQUEST, example)
        elif causes == {"outside writes"} and self._oldest_row(read, excused=self._outside):
            findings.violate(STALE, example)
        elif causes:
            findings.worst_near_fault = max(findings.worst_near_fault, age)
            findings.mixed_near_fault += whole > age
            if age > BOUND:
                findings.violate(TOO_STALE, example)
        elif read.ended > self._evicted and age <= BOUND_AFTER_EVICTION and not read.may_write:
            findings.worst_near_fault = max(findings.worst_near_fault, age)
        else:
            findings.worst = max(findings.worst, age)
            findings.violate(STALE if age else TORN, example)

    def _oldest_part(self, read: Read) -> float:
        timeline = self._timeline
        return max(
            timeline.staleness(timeline.keys[read.query], keys_of(read.answer), read), self._oldest_row(read)
        )

    def _oldest_row(self, read: Read, excused: Container[int] = ()) -> float:
        timeline, rows = self._timeline, read.answer if isinstance(read.answer, tuple) else ()
        ages = (timeline.staleness(timeline.rows[type(row), row.id], row, read, excused) for row in rows)
        return max(ages, default=0.0)

    def _check_accounts(self) -> None:
        """Each deposit has to add one to the balance before it. Only a failover takes deposits back."""
        for pk in ACCOUNTS:
            versions = [(n, row) for n, commit in enumerate(self._commits) if (row := commit.items.get(pk))]
            for (_, before), (number, after) in pairwise(versions):
                if after.stock != before.stock + 1 and number not in self._outside:
                    self.findings.violate(LOST_UPDATE, f"{before} was followed by {after}")

    def _check_saves(self) -> None:
        """Each value that a save wrote back, or added to, must still have been the row's when it was read."""
        numbers = {commit.write: number for number, commit in enumerate(self._commits)}
        refused = {
            each.write: each.at
            for each in self._events
            if isinstance(each, Ended) and each.outcome == "refused"
        }
        for save in (each for each in self._events if isinstance(each, Saving)):
            causes = self._causes(save.read_began, refused.get(save.write, save.read_began))
            if (at := refused.pop(save.write, None)) is not None:
                self.findings.refused += 1
                if not (causes or at > self._evicted or self._may_refuse):
                    self.findings.violate(REFUSED, f"{save}")
            elif save.write in numbers and "database failover" not in causes:
                self._check_save(save, numbers[save.write])
        for write in refused:
            self.findings.violate(REFUSED, f"write {write}, which had taken a lock")

    def _check_save(self, save: Saving, number: int) -> None:
        saved = self._commits[number].items[save.pk]
        assert saved is not None
        base = replace(saved, stock=saved.stock - save.added)
        current: list[ItemRow | None] = []
        for earlier in reversed(range(number)):
            if save.pk in self._commits[earlier].items:
                current.append(self._commits[earlier].items[save.pk])
                if self._timeline.is_owed(earlier, save.read_began):
                    break
        for column in set(ItemRow.__struct_fields__).difference(save.assigned):
            if getattr(base, column) not in [getattr(row, column) for row in current if row]:
                self.findings.violate(LOST_UPDATE, f"{column} of {current[0]} was followed by {saved}")

    def _check_values(self) -> None:
        """No scenario has both plain values and a fault, so only another client's write may show late."""
        stored: dict[str, list[ValueSet]] = defaultdict(list)
        for each in sorted((e for e in self._events if isinstance(e, ValueSet)), key=lambda e: e.number):
            stored[each.key].append(each)
        reads = [each for each in self._events if isinstance(each, ValueRead)]
        for read in reads:
            writes = stored[read.key]
            later = bisect_right(writes, read.number, key=lambda each: each.number)
            if (
                later < len(writes)
                and (age := read.began - writes[later].at) > BOUND * writes[later].is_outside
            ):
                self.findings.violate(
                    TOO_STALE if writes[later].is_outside else STALE, f"{age:.4f} s: {read}"
                )
        if reads and not any(read.tier == "memory" and read.number for read in reads):
            self.findings.violate(UNTESTED, "no plain value came from memory")

    def _check_events(self) -> None:
        findings, committed = self.findings, {commit.write for commit in self._commits}
        for event in self._events:
            if isinstance(event, Failure):
                if not (event.is_from_database and "database failover" in self._causes(event.at, event.at)):
                    findings.violate(FAILED, f"in {event.process}: {event.error}")
            elif isinstance(event, Ended) and (event.outcome == "committed") != (event.write in committed):
                findings.violate(LOST if event.outcome == "committed" else UNDONE, f"write {event.write}")
            elif isinstance(event, Breaker) and event.is_open:
                findings.openings.append(event)
                findings.unprovoked += not any(
                    fault.began <= event.at <= fault.ended + BOUND for fault in self._faults
                )

    def _check_coverage(self) -> None:
        findings = self.findings
        needed = {
            "nothing was committed": findings.commits,
            "no read came from memory": findings.tiers["memory"],
            "no read came from Redis": findings.tiers["redis"],
            "no page was reused": findings.pages["reused"] or not findings.pages["run"],
            "the cache served nothing away from a fault": findings.served_strictly,
        }
        for lack, count in needed.items():
            if not count:
                findings.violate(UNTESTED, lack)
