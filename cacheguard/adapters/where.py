"""The one walker over a query's expressions, and a WHERE clause as plain conditions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from django.db.models import Lookup, lookups
from django.db.models.expressions import Col, ColPairs
from django.db.models.fields import related_lookups, tuple_lookups
from django.db.models.sql import Query
from django.db.models.sql.subqueries import AggregateQuery
from django.db.models.sql.where import AND, WhereNode

from cacheguard.schema.conditions import Column, Comparison, Condition
from cacheguard.schema.stock import is_stock
from cacheguard.schema.types import Connection

_MODULES = frozenset(module.__name__ for module in (lookups, related_lookups, tuple_lookups))
_OPERATORS = {"exact": "in"} | {name: name for name in ("in", "gt", "gte", "lt", "lte", "isnull")}

# One for each of a query's parameters. They have the types in which Django's lookups keep them.
Values = tuple[object, ...]


class Parameter:
    """Stands for `values[index]` in a lookup of a recipe's query. See recipes/parameters.py."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


def has_parameters(node: object) -> bool:
    """Return whether this is a lookup that compares with parameters. It then has no other values."""
    if not isinstance(node, Lookup):
        return False
    given = node.rhs
    return type(given) is Parameter or (type(given) is list and bool(given) and type(given[0]) is Parameter)


def rhs_of(lookup: Lookup[object], values: Values) -> object:
    """Return what a lookup compares with, given the values of its parameters."""
    if not has_parameters(lookup):
        return lookup.rhs
    return (
        [values[each.index] for each in lookup.rhs] if type(lookup.rhs) is list else values[lookup.rhs.index]
    )


def children_of(node: object) -> list[object]:
    """Return the expressions directly inside an expression, a WHERE tree or a subquery."""
    if isinstance(node, Query):
        inner = [node.inner_query] if isinstance(node, AggregateQuery) else node.combined_queries
        return [node.where, *node.annotations.values(), *inner]
    found = [each for each in getattr(node, "get_source_expressions", list)() if each is not None]
    if isinstance(node, Lookup) and type(node.rhs) in (list, tuple):
        found += [each for each in node.rhs if hasattr(each, "resolve_expression")]
    return found


def walk(node: object) -> Iterator[object]:
    """Yield an expression and all that is inside it, subqueries included."""
    yield node
    for child in children_of(node):
        yield from walk(child)


def conjuncts(node: object) -> Iterator[object]:
    """Yield the nodes that all hold for every row that `node` selects."""
    if type(node) is WhereNode and not node.negated and (node.connector == AND or len(node.children) == 1):
        for child in node.children:
            yield from conjuncts(child)
    else:
        yield node


def operator_of(node: object) -> str | None:
    """Return the `Comparison.operator` of one of Django's plain lookups on a column, or else None."""
    if (
        not isinstance(node, Lookup)
        or type(node).__module__ not in _MODULES
        or type(node.lhs) not in (Col, ColPairs)
    ):
        return None
    return (
        _OPERATORS.get(str(node.lookup_name)) if is_stock(type(node)) and is_stock(type(node.lhs)) else None
    )


def conditions_of(query: Query, connection: Connection, values: Values = ()) -> list[Condition]:
    """Return the conditions that all hold for every row that the query selects."""
    return [_condition(node, connection, values) for node in conjuncts(query.where)]


def _condition(node: object, connection: Connection, values: Values) -> Condition:
    if isinstance(node, Lookup) and (operator := operator_of(node)):
        with suppress(Exception):  # a field that rejects the value does so again when Django compiles it
            return _comparison(node, rhs_of(node, values), operator, connection)
    return None


def _comparison(
    node: Lookup[object], rhs: object, operator: str, connection: Connection
) -> Comparison | None:
    is_composite = type(node.lhs) is ColPairs
    cols: list[Col] = node.lhs.get_cols() if is_composite else [node.lhs]
    columns = tuple([Column(col.alias, col.target) for col in cols])
    if operator == "isnull":
        return Comparison(columns, operator, ((rhs,),)) if type(rhs) is bool else None
    given = rhs if node.lookup_name == "in" else [rhs]
    if not isinstance(given, list | tuple) or (
        is_composite and type(node).__module__ != tuple_lookups.__name__
    ):
        return None
    rows = given if is_composite else [(value,) for value in given]
    if any(hasattr(part, "resolve_expression") or hasattr(part, "_meta") for row in rows for part in row):
        return None
    prepare = [col.output_field.get_db_prep_value for col in cols]
    values = [
        tuple([each(part, connection, not is_composite) for each, part in zip(prepare, row, strict=True)])
        for row in rows
    ]
    return Comparison(columns, operator, tuple(values))
