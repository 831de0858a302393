"""A statement that one of Django's compilers wrote, as plain values. `patches.dml` makes them."""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from cacheguard.core.slots.source import Source, Value
from cacheguard.schema.tables import Table

_COMMENTS = re.compile(r"(?:\s|--[^\n]*|/\*(?!M?!)(?:(?!\*/).)*\*/)*+", re.DOTALL)


class Verb(StrEnum):
    INSERT = "insert"
    UPDATE = "update"
    DELETE = "delete"


class Where(NamedTuple):
    """A WHERE clause that can be evaluated once more without any effect."""

    sql: str
    params: Sequence[object]
    # Whether a row that matches goes on matching for as long as it is locked.
    depends_on_row_alone: bool


class Save(NamedTuple):
    """How the row that a `save()` writes is kept in the cache."""

    table: Table
    source: Source
    # The columns that make up the source's values, in order.
    columns: tuple[str, ...]


class Prediction(NamedTuple):
    """What the next statement, the UPDATE of a `save()`, is expected to do. See `writes/predictions.py`."""

    # By column, the row as it was served.
    before: Mapping[str, object]
    # One of these is called: the first before a statement that can't check the row, the second once one has.
    check: Callable[[], None]
    on_success: Callable[[], None]


class Write(Struct, eq=False):
    verb: Verb
    sql: str
    params: Sequence[object]
    # The table's name as the registry spells it, and as the model does.
    name: str
    db_table: str
    # None if no guarded model needs the table. The fields below `may_cascade` then mean nothing.
    table: Table | None
    # The columns that it sets in existing rows.
    columns: tuple[str, ...]
    # Whether it deletes or changes something that a foreign key could refer to.
    may_cascade: bool = False
    # Whether it counts as a change to the whole table, such as an update with no filter.
    is_whole: bool = False
    # Primary keys that include those of all the rows that it writes, if the statement shows them.
    keys: Sequence[str] | None = None
    # Whether the rows are sure to be few enough to be named.
    is_few: bool = True
    where: Where | None = None
    # Whether it only counts columns up or down. They are then sure to change, so no old value is needed.
    only_counts: bool = False
    model_columns: frozenset[str] = frozenset()
    is_managed: bool = True
    # Whether it ends in a RETURNING clause of Django's.
    has_returning: bool = False
    # Whether the cursor's `lastrowid` will name the only row.
    has_row_id: bool = False
    # For the UPDATE of a `save()`: returns how to keep its row, if it can be kept. It is called only once the
    # connection is open, and after the project's execute wrappers, which may change the session.
    saving: Callable[[], Save | None] | None = None
    # For the same, the values of `columns`, before their fields prepare them.
    values: Sequence[object] = ()

    def matches(self, sql: object, params: object) -> bool:
        """Return whether this is what reached the cursor. An execute wrapper may have added comments."""
        if sql is self.sql or params is not self.params or not isinstance(sql, str):
            return sql is self.sql and params is self.params
        before, same, after = sql.partition(self.sql)
        return bool(same and _COMMENTS.fullmatch(before) and _COMMENTS.fullmatch(after))


class ReturnedRow(NamedTuple):
    """A saved row as its statement returned it."""

    source: Source
    key: str
    value: Value
