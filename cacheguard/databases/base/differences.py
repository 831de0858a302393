"""Turns the values that rows had before and after a statement into a `Change`. It does no I/O."""

from collections.abc import Collection, Sequence
from datetime import date
from uuid import UUID

from cacheguard.dependencies import Change
from cacheguard.schema.tables import Table

Row = Sequence[object]

_EQUAL_IF_SAME = frozenset({str, int, bytes, date, UUID})


class Watched:
    """The columns of a table that tell what a statement changed: the key, the scopes, and those it sets."""

    def __init__(self, table: Table, written: Sequence[str], present: Collection[str]) -> None:
        """`present` is the columns that may be read. A foreign key may be waiting for its migration."""
        scopes = [each for each in table.scope_columns if each in present]
        self.table = table
        self.columns = tuple(dict.fromkeys([*table.key_columns, *scopes, *written]))
        # How many of them, from the first, are the key and the scopes.
        self.identifying = len({*table.key_columns, *scopes})
        self._width = len(table.key_columns)
        self._written = {column: self.columns.index(column) for column in written}
        self._scopes = {column: self.columns.index(column) for column in scopes}

    def key_of(self, row: Row) -> str | None:
        return self.table.key.encode_key(row[: self._width])

    def inserted(self, after: Sequence[Row]) -> Change:
        """An upsert may have updated any of these rows instead, from values that are not known."""
        return self._change(after, self._written, True, after, unknown=self._written)

    def deleted(self, before: Sequence[Row]) -> Change:
        return self._change(before, None, True, before)

    def updated(self, before: Sequence[Row] | None, after: Sequence[Row]) -> Change:
        """`before` was read under the rows' locks. It may lack some rows, and may have others."""
        old = {self.key_of(row): row for row in before or ()}
        if None in old or len(old) < len(before or ()):
            old = {}
        changed: set[str] = set()
        moved: list[Row] = []
        for row in after:
            previous = old.get(self.key_of(row))
            if previous is None:
                return self._change(after, self._written, False, after, unknown=self._written)
            if different := [
                name
                for name, at in self._written.items()
                if previous[at] is not row[at] and _differ(previous[at], row[at])
            ]:
                changed.update(different)
                moved += (previous, row)
        return self._change(after, changed, False, moved)

    def _change(
        self,
        rows: Sequence[Row],
        columns: Collection[str] | None,
        membership: bool,
        versions: Sequence[Row],
        unknown: Collection[str] = (),
    ) -> Change:
        """`versions` give the scopes, apart from the `unknown` ones."""
        scopes = {}
        for column, at in self._scopes.items():
            spell = self.table.scope_columns[column].encode_key
            values = [spell((row[at],)) for row in versions if row[at] is not None]
            if column not in unknown and None not in values:
                scopes[column] = {value for value in values if value is not None}
        # No reader can ask for a row whose key has no spelling.
        keys = [key for row in rows if (key := self.key_of(row)) is not None]
        return Change(self.table, keys, columns, membership, scopes)


def _differ(old: object, new: object) -> bool:
    """A reader can tell apart values that Python finds equal, such as `1.0` and `1.00`."""
    kind = type(old)
    return kind is not type(new) or old != new or (kind not in _EQUAL_IF_SAME and repr(old) != repr(new))
