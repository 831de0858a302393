"""The slots that a transaction's writes have to lock."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from cacheguard.orm.names import SlotNames
from cacheguard.orm.tables import Table

# A transaction that writes more of a table's rows invalidates the table.
MAX_ROWS = 1000


class Notes:
    """A savepoint's rollback takes nothing out: locking too much is harmless."""

    def __init__(self) -> None:
        self._slots: set[str] = set()
        self._rows: dict[str, set[str]] = defaultdict(set)
        # The generation of each table that was written, and that table's label.
        self.generations: dict[str, str] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def add_table(self, names: SlotNames, table: Table) -> None:
        generation = names.generation(table)
        self.generations[generation] = table.label
        self._slots -= self._rows.pop(generation, set())
        self._slots.add(generation)

    def add_rows(
        self,
        names: SlotNames,
        table: Table,
        idents: Iterable[str],
        columns: Collection[str],
        membership: bool,
    ) -> None:
        generation, stem = names.generation(table), names.row_stem(table)
        if generation in self._slots:
            return
        self.generations[generation] = table.label
        slots = {stem + ident for ident in idents}
        self._rows[generation] |= slots
        self._slots |= slots
        if membership:
            self._slots.add(names.membership(table))
        if len(columns) > 1 and table.columns.difference(table.key_columns).issubset(columns):
            self._slots.add(names.whole_rows(table))
        else:
            self._slots.update(names.column(table, column) for column in columns)
        if len(self._rows[generation]) > MAX_ROWS:
            self.add_table(names, table)

    def events(self) -> Iterator[tuple[tuple[str, str], int]]:
        for generation, label in self.generations.items():
            if generation in self._slots:
                yield (label, "invalidated:table"), 1
            else:
                yield (label, "invalidated:row"), len(self._rows[generation])
