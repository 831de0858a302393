"""The slots that a transaction's writes have to lock."""

from collections import defaultdict
from collections.abc import Iterator

from cacheguard.orm.dependencies import Change, SlotNames

# A transaction that writes more of a table's rows invalidates the table.
MAX_ROWS = 1000


class WriteSet:
    """A savepoint's rollback takes nothing out: locking too much is harmless."""

    def __init__(self) -> None:
        self._slots: set[str] = set()
        # By each table's generation: the slots that were added for it, and its rows' keys.
        self._table_slots: dict[str, set[str]] = defaultdict(set)
        self._rows: dict[str, set[str]] = defaultdict(set)
        # The generation of each table that was written, and that table's label.
        self.generations: dict[str, str] = {}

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
        self.generations[generation] = change.table.label
        rows = self._rows[generation]
        rows.update(change.keys or ())
        if change.keys is None or len(rows) > MAX_ROWS:
            self._slots -= self._table_slots.pop(generation, set())
            change = Change(change.table)
        slots = names.locked_by(change)
        self._table_slots[generation] |= slots
        self._slots |= slots

    def events(self) -> Iterator[tuple[tuple[str, str], int]]:
        for generation, label in self.generations.items():
            if generation in self._slots:
                yield (label, "invalidated:table"), 1
            else:
                yield (label, "invalidated:row"), len(self._rows[generation])
