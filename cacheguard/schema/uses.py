"""How a SELECT uses its tables, as plain values. `adapters.analysis` finds them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple


class TableUse(NamedTuple):
    """One appearance of a table in a FROM clause."""

    db_table: str
    # The columns that decide the answer. None means all.
    columns: Collection[str] | None = None
    # For each column that must equal one of some parameters, the positions of those parameters.
    equalities: Mapping[str, Sequence[int]] = {}
    # Whether a new row can alter the answer.
    membership: bool = True


class Instant(NamedTuple):
    """A parameter that is only compared with a column of moments, as in `ends__gt=timezone.now()`."""

    position: int
    use: TableUse
    column: str


class Analysis(NamedTuple):
    uses: Sequence[TableUse]
    instants: Sequence[Instant]
    # The positions of the selected columns that the query also filters, joins or orders by.
    tested: Sequence[int]
    # The query compiles alike for all callers to whom these give the same, such as their time zone. None if
    # that is not known. Another query with the same SQL may have others, as `__year` has beside `__range`.
    getters: Collection[Callable[[], object]] | None
    # All that the compiler compiled, and the `Meta.ordering` of each model whose ordering it may have used.
    nodes: Sequence[object]
    orderings: Sequence[object]
