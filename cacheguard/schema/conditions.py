"""A WHERE clause as plain values. `adapters.where` makes them from Django's tree."""

from typing import NamedTuple

from cacheguard.schema.types import Field


class Column(NamedTuple):
    # The name that the query gives the column's table.
    alias: str
    field: Field


class Comparison(NamedTuple):
    """Compares columns with constants. Only a composite key is compared by several columns at once."""

    columns: tuple[Column, ...]
    # "in" (which `exact` is a case of), "gt", "gte", "lt", "lte" or "isnull".
    operator: str
    # Each has a part for each column, as the database would be sent it.
    values: tuple[tuple[object, ...], ...]


# None is a condition of any other kind.
Condition = Comparison | None
