"""Conditions and orderings on a row's own columns, for the cases in which Python provably agrees with SQL."""

import operator
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from django.db import connections
from django.db.models import lookups
from django.db.models.expressions import Col
from django.db.models.fields import related_lookups
from django.db.models.sql.where import AND, OR, WhereNode

from cacheguard.core.errors import Bypass
from cacheguard.core.slots.source import Value
from cacheguard.orm.internals.select import ordering_of
from cacheguard.orm.reads.rows import CachedModel
from cacheguard.orm.schema.keys import EXACT, IN, Key, innermost, is_integer

# SQL's three values: None is unknown.
Test = Callable[[Value], bool | None]

_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_MODULES = (lookups.__name__, related_lookups.__name__)
_TEXT = frozenset({"CharField", "TextField", "SlugField"})
_ORDERED_FIELDS = frozenset(
    {"BooleanField", "DateField", "DateTimeField", "DecimalField", "DurationField", "TimeField"}
)
_ORDERED_VALUES = frozenset({bool, int, date, datetime, time, timedelta, Decimal, float})


class Undecided(Bypass):
    """Only the database can tell whether this row matches."""

    def __init__(self) -> None:
        super().__init__("unsupported filter")


def test_for(cached: CachedModel, node: Any) -> Test | None:
    """None if only the database can tell. The test itself may raise `Undecided`."""
    if type(node) is WhereNode:
        tests = [test for child in node.children if (test := test_for(cached, child))]
        if not tests or len(tests) < len(node.children) or node.connector not in (AND, OR):
            return None
        return partial(_combine, tests, node.connector == OR, node.negated)
    if type(node).__module__ not in _MODULES or type(node.lhs) is not Col:
        return None
    if id(node.lhs.target) not in cached.positions:
        return None
    position, field = cached.positions[id(node.lhs.target)], innermost(node.lhs.target)
    if node.lookup_name == "isnull" and type(node.rhs) is bool:
        return lambda row: (row[position] is None) is node.rhs
    values = node.rhs if type(node) in IN else [node.rhs]
    if not isinstance(values, list | tuple) or not values or not type(field).__module__.startswith("django."):
        return None
    if is_integer(field) or field.get_internal_type() == "BooleanField":
        return _integer_test(cached, node, position, list(values))
    if type(node) in EXACT | IN and field.get_internal_type() in _TEXT | {"UUIDField"}:
        return _spelling_test(cached, node, position, list(values))
    return None


def _combine(tests: list[Test], decisive: bool, negated: bool, row: Value) -> bool | None:
    results = [test(row) for test in tests]
    result = decisive if decisive in results else None if None in results else not decisive
    return result if result is None else result != negated


def _integer_test(cached: CachedModel, node: Any, position: int, values: list[Any]) -> Test | None:
    kind = innermost(node.lhs.target).get_internal_type()
    is_boolean = kind == "BooleanField"
    # Past a field's range Django doesn't ask the database, and NULL then behaves otherwise.
    low, high = (0, 1) if is_boolean else connections[cached.alias].ops.integer_field_range(kind)
    if not all(isinstance(value, int) and low <= value <= high for value in values):
        return None
    compare = _COMPARISONS.get(node.lookup_name)
    if compare is None and type(node) not in EXACT | IN:
        return None

    def test(row: Value) -> bool | None:
        held = row[position]
        if held is None:
            return None
        if not isinstance(held, int) or (is_boolean and held not in (0, 1)):
            raise Undecided
        return bool(compare(held, values[0])) if compare else held in values

    return test


def _spelling_test(cached: CachedModel, node: Any, position: int, values: list[Any]) -> Test | None:
    key, connection = Key([node.lhs.target]), connections[cached.alias]
    if any(hasattr(value, "resolve_expression") for value in values):
        return None
    keys = {key.spell([node.lhs.output_field.get_db_prep_value(value, connection, True)]) for value in values}
    if None in keys:
        return None

    def test(row: Value) -> bool | None:
        if row[position] is None:
            return None
        is_equal = key.spell([row[position]]) in keys
        if not is_equal and not key.exact:  # under a collation, different texts can be equal
            raise Undecided
        return is_equal

    return test


def order_for(cached: CachedModel, query: Any, several: bool) -> list[tuple[int, bool]] | None:
    """The ordering as (position, descending), or None if only the database can sort these rows."""
    order = []
    for term in ordering_of(query):
        name = term.removeprefix("-") if type(term) is str else None
        if name == "pk":
            positions = cached.primary.positions
        else:
            positions = [position for position, field in enumerate(cached.fields) if field.attname == name]
        if not positions:
            return None
        for position in positions:
            field = innermost(cached.fields[position])
            if several and not (is_integer(field) or field.get_internal_type() in _ORDERED_FIELDS):
                return None
            order.append((position, term.startswith("-") == query.standard_ordering))
    return order


def sort(cached: CachedModel, rows: list[Value], order: list[tuple[int, bool]], key: list[int]) -> None:
    """Rows that the ordering leaves tied come in the order of `key`, as from the index that found them."""
    rows.sort(key=operator.itemgetter(*key))
    for position, descending in reversed(order):
        held = [row[position] for row in rows if row[position] is not None]
        if not _ORDERED_VALUES.issuperset(map(type, held)) or any(value != value for value in held):
            raise Bypass("unsupported ordering")
        nulls_largest = connections[cached.alias].features.nulls_order_largest
        rows.sort(key=partial(_sort_key, position, nulls_largest), reverse=descending)


def _sort_key(position: int, nulls_largest: bool, row: Value) -> tuple[bool, Any]:
    value = row[position]
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)  # within one zone, Python compares wall clocks
    return (value is None) == nulls_largest, 0 if value is None else value
