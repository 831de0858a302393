"""Works out from the commits alone what each query's answer was, and from when until when."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from chaos.catalogue import Query
from chaos.history import Answer, Commit, ItemRow, Read, Row, ShelfRow


class Entry(NamedTuple):
    item: ItemRow
    shelf: ShelfRow


def matches(query: Query, item: ItemRow, shelf: ShelfRow | None) -> bool:
    for lookup, wanted in query.where.items():
        name, _, rest = lookup.partition("__")
        value = getattr(shelf, rest) if name == "shelf" else getattr(item, name)
        if not (value in wanted if rest == "in" else value > wanted if rest == "gt" else value == wanted):
            return False
    return True


def rank(query: Query, item: ItemRow) -> list[int]:
    return [-getattr(item, name[1:]) if name[0] == "-" else getattr(item, name) for name in query.order]


def keys_of(answer: Answer) -> Hashable:
    return (
        tuple(row.id for row in answer if isinstance(row, ItemRow)) if isinstance(answer, tuple) else answer
    )


def _answer(query: Query, members: Mapping[int, Entry]) -> Answer:
    if query.how == "count":
        return len(members)
    if query.how == "sum":
        return sum(item.price for item, _ in members.values())
    page = sorted(members.values(), key=lambda entry: rank(query, entry.item))[query.start : query.stop]
    if query.how == "ids":
        return str([item.id for item, _ in page])
    if query.how in ("annotated", "only"):
        return str([(item.id, item.mark if query.how == "only" else item.price) for item, _ in page])
    return tuple(row for item, shelf in page for row in ((item, shelf) if query.related else (item,)))


def _changes(commits: Sequence[Commit]) -> Iterator[dict[int, Entry | None]]:
    """For each commit, the items that it changed, or whose shelf it changed."""
    items: dict[int, ItemRow | None] = {}
    shelves: dict[int, ShelfRow] = {}
    for commit in commits:
        items |= commit.items
        shelves |= commit.shelves
        yield {
            pk: Entry(item, shelves[item.shelf_id]) if item else None
            for pk, item in items.items()
            if pk in commit.items or (item and item.shelf_id in commit.shelves)
        }


class Spans:
    """The values that one thing took, each with the commit that brought it and the one that replaced it."""

    def __init__(self) -> None:
        self.of: dict[Hashable, list[list[int]]] = defaultdict(list)
        self.last: Hashable = object()
        self.changed_by: list[int] = []

    def note(self, value: Hashable, commit: int) -> None:
        if value != self.last:
            if self.of:
                self.of[self.last][-1][1] = commit
            self.of[value].append([commit, -1])
            self.last = value
            self.changed_by.append(commit)

    def first_change(self, commit: int, excused: Container[int]) -> int:
        """Return the first commit from this one on that is not excused, or -1."""
        if commit not in excused:
            return commit
        return next((later for later in self.changed_by if later > commit and later not in excused), -1)


class Timeline:
    """`commits` are in the order in which they became visible, and the first one made the rows."""

    def __init__(
        self,
        queries: Sequence[Query],
        commits: Sequence[Commit],
        began: Mapping[int, float],
        acknowledged: Mapping[int, float],
    ) -> None:
        # No commit is visible before its write began, or before an earlier commit is.
        self._possible = list(accumulate((began.get(each.write, -math.inf) for each in commits), max))
        # A commit is owed once it or a later one is acknowledged: that dates a killed writer's too.
        latest_first = (acknowledged.get(each.write, math.inf) for each in reversed(commits))
        self._owed = [*reversed(list(accumulate(latest_first, min))), math.inf]
        self.answers = [Spans() for _ in queries]
        self.keys = [Spans() for _ in queries]
        self.rows: dict[tuple[type[Row], int], Spans] = defaultdict(Spans)
        for number, commit in enumerate(commits):
            for pk, item in commit.items.items():
                self.rows[ItemRow, pk].note(item, number)
            for pk, shelf in commit.shelves.items():
                self.rows[ShelfRow, pk].note(shelf, number)
        changes = list(_changes(commits))
        for query, answers, keys in zip(queries, self.answers, self.keys, strict=True):
            for number, answer in self._follow(query, changes):
                answers.note(answer, number)
                keys.note(keys_of(answer), number)

    @staticmethod
    def _follow(query: Query, changes: Sequence[Mapping[int, Entry | None]]) -> Iterator[tuple[int, Answer]]:
        members: dict[int, Entry] = {}
        for number, changed in enumerate(changes):
            touched = number == 0
            for pk, entry in changed.items():
                touched |= members.pop(pk, None) is not None
                if entry and matches(query, *entry):
                    members[pk], touched = entry, True
            if touched:
                yield number, _answer(query, members)

    def is_owed(self, commit: int, at: float) -> bool:
        """Return whether a read that began then has to show this commit."""
        return commit == 0 or self._owed[commit] <= at

    def staleness(self, spans: Spans, value: Hashable, read: Read, excused: Container[int] = ()) -> float:
        """Return how long before a read began `value` had been replaced, by a commit that is not excused.

        It is infinite if the value had never been true.
        """
        for brought, replaced in reversed(spans.of.get(value, ())):
            if self._possible[brought] <= read.ended:
                return max(0.0, read.began - self._owed[spans.first_change(replaced, excused)])
        return math.inf
