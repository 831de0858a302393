"""Conditions and orderings on a row's own columns, for the cases in which Python provably agrees with SQL."""

import operator
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial

from django.db import connections

from cacheguard.core.errors import Bypass
from cacheguard.core.slots.source import Value
from cacheguard.reads.instants import moment_of
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason
from cacheguard.schema.conditions import Comparison, Condition, Junction
from cacheguard.schema.keys import Key, innermost, is_integer
from cacheguard.schema.types import Field

# SQL's three values: None is unknown.
Test = Callable[[Value], bool | None]
# Each column's position, and whether it descends.
Order = list[tuple[int, bool]]

_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_SPELLED = frozenset({"CharField", "TextField", "SlugField", "UUIDField"})
_ORDERED_FIELDS = frozenset(
    {"BooleanField", "DateField", "DateTimeField", "DecimalField", "DurationField", "TimeField"}
)
_ORDERED_VALUES = frozenset({bool, int, date, datetime, time, timedelta, Decimal, float})


class Undecided(Bypass):
    """Only the database can tell whether this row matches, or where it belongs."""

    def __init__(self) -> None:
        super().__init__(Reason.NOT_A_KEY_LOOKUP)


def fields_in(conditions: Sequence[Condition]) -> Iterator[Field]:
    for each in conditions:
        if each is not None:
            yield from (
                fields_in(each.parts) if isinstance(each, Junction) else (c.field for c in each.columns)
            )


def test_for(cached: CachedModel, condition: Condition) -> Test | None:
    """Return a test of a row, or None if only the database can tell. The test may raise `Undecided`."""
    if isinstance(condition, Junction):
        tests = [test for part in condition.parts if (test := test_for(cached, part))]
        is_complete = len(tests) == len(condition.parts)
        return partial(_combine, tests, condition.is_or, condition.negated) if is_complete else None
    if condition is None or len(condition.columns) > 1 or not condition.values:
        return None
    field = condition.columns[0].field
    if (position := cached.positions.get(id(field))) is None:
        return None
    if condition.operator == "isnull":
        return lambda row: (row[position] is None) is condition.values[0][0]
    if (
        not type(innermost(field)).__module__.startswith("django.")
        or (test := _value_test(cached, condition)) is None
    ):
        return None
    return lambda row: None if row[position] is None else test(row[position])


def _combine(tests: list[Test], decisive: bool, negated: bool, row: Value) -> bool | None:
    results = [test(row) for test in tests]
    result = decisive if decisive in results else None if None in results else not decisive
    return result if result is None else result != negated


def _value_test(cached: CachedModel, comparison: Comparison) -> Callable[[object], bool] | None:
    field, values = comparison.columns[0].field, [value for (value,) in comparison.values]
    kind, compare = innermost(field).get_internal_type(), _COMPARISONS.get(comparison.operator)
    if is_integer(field) or kind == "BooleanField":
        # Past a field's range Django doesn't ask the database, and NULL then behaves otherwise.
        low, high = connections[cached.alias].ops.integer_field_range(kind) if is_integer(field) else (0, 1)
        integers = [value for value in values if isinstance(value, int) and low <= value <= high]
        return (
            partial(_test_integer, compare, integers, not is_integer(field)) if integers == values else None
        )
    if kind == "DateTimeField" and compare and (moment := moment_of(values[0])):
        return partial(_test_moment, compare, moment)
    if kind in _SPELLED and compare is None:
        key = Key([field])
        spellings = {key.spell([value]) for value in values}
        return None if None in spellings else partial(_test_spelling, key, spellings)
    return None


def _test_integer(
    compare: Callable[[int, int], bool] | None, values: list[int], is_flag: bool, held: object
) -> bool:
    if not isinstance(held, int) or (is_flag and held not in (0, 1)):
        raise Undecided
    return compare(held, values[0]) if compare else held in values


def _test_moment(compare: Callable[[datetime, datetime], bool], moment: datetime, held: object) -> bool:
    if (own := moment_of(held)) is None or (own.tzinfo is None) != (moment.tzinfo is None):
        raise Undecided
    return compare(own, moment)


def _test_spelling(key: Key, spellings: set[str | None], held: object) -> bool:
    is_equal = key.spell([held]) in spellings
    if not is_equal and not key.exact:  # under a collation, different texts can be equal
        raise Undecided
    return is_equal


def order_for(
    cached: CachedModel, ordering: Sequence[tuple[str, bool]] | None, several: bool
) -> Order | None:
    """Return how to sort the rows, or None if only the database can."""
    if ordering is None:
        return None
    order = []
    for name, descending in ordering:
        named = [position for position, field in enumerate(cached.fields) if field.attname == name]
        if not (positions := cached.primary.positions if name == "pk" else named):
            return None
        for position in positions:
            field = innermost(cached.fields[position])
            if several and not (is_integer(field) or field.get_internal_type() in _ORDERED_FIELDS):
                return None
            order.append((position, descending))
    return order


def sort(cached: CachedModel, rows: list[Value], order: Order, key: list[int]) -> None:
    """Sort in place. Rows that the ordering leaves tied come in the order of `key`, as from its index."""
    rows.sort(key=operator.itemgetter(*key))
    for position, descending in reversed(order):
        held = [row[position] for row in rows if row[position] is not None]
        if not _ORDERED_VALUES.issuperset(map(type, held)) or any(value != value for value in held):
            raise Undecided
        nulls_largest = connections[cached.alias].features.nulls_order_largest
        rows.sort(key=partial(_sort_key, position, nulls_largest), reverse=descending)


def _sort_key(position: int, nulls_largest: bool, row: Value) -> tuple[bool, object]:
    value = row[position]
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)  # within one zone, Python compares wall clocks
    return (value is None) == nulls_largest, 0 if value is None else value
