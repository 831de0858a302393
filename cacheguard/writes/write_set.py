"""The slots that a transaction's writes have to lock, and the saved rows to store afterwards."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from cacheguard.databases.base.statement import ReturnedRow
from cacheguard.dependencies import MAX_ROWS, Change, SlotNames
from cacheguard.schema.tables import Table

# A transaction stores no more of its saved rows than this.
MAX_SAVED = 100


class WriteSet:
    """A savepoint's rollback takes no slot out: locking too much is harmless."""

    def __init__(self) -> None:
        self._slots: set[str] = set()
        # By each table's generation: the slots that were added for it, its changes, and its rows' keys.
        self._table_slots: dict[str, set[str]] = defaultdict(set)
        self._changes: dict[str, list[Change]] = defaultdict(list)
        self._rows: dict[str, set[str]] = defaultdict(set)
        # The generation of each table that was written, and that table.
        self.generations: dict[str, Table] = {}
        # By slot: a saved row as the database returned it, for as long as nothing may have changed it again.
        self.returned: dict[str, ReturnedRow] = {}
        # Whether its slots are locked for a statement that has yet to show that it writes anything.
        self.is_tentative = False

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, names: SlotNames, change: Change) -> None:
        generation = names.generation(change.table)
        if generation in self._slots:
            return
        self.generations[generation] = change.table
        rows = self._rows[generation]
        rows.update(change.keys or ())
        if (change.keys is None and not change.schema) or len(rows) > MAX_ROWS:
            self._slots -= self._table_slots.pop(generation, set())
            self._changes[generation].clear()
            change = Change(change.table)
            self.returned.clear()
        slots = names.locked_by(change)
        if not slots <= self._slots:
            self._changes[generation].append(change)
        self._table_slots[generation] |= slots
        self._slots |= slots
        for slot in slots.intersection(self.returned):
            del self.returned[slot]

    def changes(self) -> list[Change]:
        """Return changes that lock all of these slots, for a record."""
        return [change for each in self._changes.values() for change in each]

    def keep(self, row: ReturnedRow | None) -> None:
        """Remember a row that was just added as a change."""
        if row and (slot := row.source.slot(row.key)) in self._slots and len(self.returned) < MAX_SAVED:
            self.returned[slot] = row

    def without(self, generations: Collection[str]) -> set[str]:
        """Return the slots of the other tables."""
        return self._slots.difference(*(self._table_slots[each] for each in generations))

    def event(self, generation: str) -> tuple[str, int]:
        """Return what to count for one table, and how often."""
        is_whole = generation in self._slots
        return ("invalidated:table", 1) if is_whole else ("invalidated:row", len(self._rows[generation]))
