"""The names of a database's slots. Every release must spell them alike, or it misses the others' values."""

from collections.abc import Iterable

from cacheguard.orm.tables import Table


class SlotNames:
    def __init__(self, database: str) -> None:
        self._database = database

    def row_stem(self, table: Table) -> str:
        return f"{self._database}:{table.root}:row:"

    def generation(self, table: Table) -> str:
        return f"{self._database}:{table.root}:generation"

    def membership(self, table: Table) -> str:
        """A generation that changes when a row is inserted or deleted."""
        return f"{self._database}:{table.name}:rows"

    def whole_rows(self, table: Table) -> str:
        """A generation that changes when all of a row's columns are written, as by save()."""
        return f"{self._database}:{table.name}:columns"

    def column(self, table: Table, column: str) -> str:
        return f"{self._database}:{table.name}:column:{column}"

    def changing(self, table: Table, columns: Iterable[str]) -> list[str]:
        """The generations of which one changes when any of these columns is written."""
        own = [self.column(table, each) for each in sorted(columns) if each not in table.key_columns]
        return [self.whole_rows(table), *own] if own else []

    def pointer_stem(self, table: Table, columns: Iterable[str]) -> str:
        return f"{self._database}:{table.root}:by:{','.join(columns)}:"

    def result_stem(self, table: Table) -> str:
        return f"{self._database}:{table.root}:result:"
