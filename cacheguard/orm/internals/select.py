"""Which of Django's queries we understand, and a cheap fingerprint of them that compiles no SQL."""

from collections.abc import Hashable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.db.models import AutoField, F, OrderBy, lookups
from django.db.models.expressions import Col, ColPairs
from django.db.models.fields import related_lookups, tuple_lookups
from django.db.models.sql import Query
from django.db.models.sql.where import WhereNode

from cacheguard.core.errors import Bypass
from cacheguard.orm.schema.keys import innermost
from cacheguard.orm.schema.selection import is_djangos

_STOCK_LOOKUPS = frozenset(module.__name__ for module in (lookups, related_lookups, tuple_lookups))
_CONSTANTS = frozenset({type(None), bool, float, str, bytes, Decimal, UUID, date, timedelta})
# The attributes of a query on which nothing was called. Any method sets another, or fills one of these.
_BLANK = frozenset(vars(Query(None).chain()))
_FILTERED = _BLANK | {"base_table", "_lookup_joins"}


def is_blank(query: Any) -> bool:
    return (
        type(query) is Query
        and _BLANK.issuperset(query.__dict__)
        and not (query.where.children or query.alias_map or query.annotations or query.extra)
    )


def sole_integer_key(query: Any) -> int | None:
    """The primary key, if nothing was called on the query but `filter(pk=<an integer>)`."""
    if (
        type(query) is not Query
        or not _FILTERED.issuperset(query.__dict__)
        or query.annotations
        or query.extra
    ):
        return None
    where, pk = query.where, query.get_meta().pk
    if (
        len(query.alias_map) != 1
        or len(where.children) != 1
        or where.negated
        or not isinstance(pk, AutoField)
    ):
        return None
    lookup: Any = where.children[0]
    if (
        type(lookup) is not lookups.IntegerFieldExact
        or type(lookup.lhs) is not Col
        or lookup.lhs.target is not pk
    ):
        return None
    # Another field's preparation might not bear being done twice.
    return lookup.rhs if type(lookup.rhs) is int and type(pk).__module__ == AutoField.__module__ else None


def refuse_unknown(query: Any) -> None:
    if query.select_for_update:
        raise Bypass("select_for_update")
    if query.extra or query.extra_tables or query.extra_order_by:
        raise Bypass("raw SQL")
    if query.annotations or query.group_by or query.select or not query.default_cols:
        raise Bypass("annotations or values")
    if query.combinator or query.distinct_fields or query._filtered_relations or type(query) is not Query:
        raise Bypass("unsupported query")


def ordering_of(query: Any) -> tuple[Any, ...]:
    return tuple(query.order_by or (query.default_ordering and query.get_meta().ordering) or ())


def fingerprint(query: Any, ordered: bool) -> Hashable:
    """Equal for queries of one model that select the same rows in the same order."""
    joins = [_join(join) for alias, join in query.alias_map.items() if query.alias_refcount[alias]]
    order = (tuple(map(_order, ordering_of(query))), query.standard_ordering) if ordered else None
    return tuple(joins), _condition(query.where), order, query.low_mark, query.high_mark, query.distinct


def _join(join: Any) -> object:
    if not join.parent_alias:
        return join.table_alias
    # A field is the same object in an unpickled query. Its reverse relation is not.
    field = getattr(join.join_field, "field", join.join_field)
    return join.table_alias, join.parent_alias, join.join_type, id(field), field is join.join_field


def _order(term: Any) -> object:
    if type(term) is str and term != "?":
        return term
    kinds = type(term), type(getattr(term, "expression", None))
    if kinds[0] is F:
        return (term.name,)  # not as its name: that follows a relation's own ordering
    if kinds == (OrderBy, F):
        return term.expression.name, term.descending, term.nulls_first, term.nulls_last
    raise Bypass("unsupported ordering")


def _condition(node: Any) -> object:
    kind = type(node)
    if kind is WhereNode:
        return node.connector, node.negated, *map(_condition, node.children)
    if kind.__module__ not in _STOCK_LOOKUPS or type(node.lhs) not in (Col, ColPairs):
        raise Bypass("unsupported filter")
    return kind, operand(node.lhs), operand(node.rhs)


def operand(value: Any) -> object:
    """Equal only for operands that the database is sent alike. A constant's is the same in every process."""
    kind = type(value)
    if kind in _CONSTANTS:
        return repr(value)
    if kind is datetime or kind is time:
        return "at " + value.isoformat()  # a time zone's repr() need not tell its offset
    if kind is Col:
        if _is_prepared_plainly(value.target):
            return value.alias, id(value.target), type(value.output_field)
    elif isinstance(value, int | str):  # also choices, safe strings and the drivers' own integers
        return kind.__qualname__, hex(value) if isinstance(value, int) else str.__repr__(value), None
    elif kind is list or kind is tuple:
        return tuple(map(operand, value))
    elif kind is ColPairs:
        return tuple(map(operand, value.get_cols()))
    raise Bypass("unsupported filter")


def _is_prepared_plainly(field: Any) -> bool:
    """Any conversion but Django's own may depend on the moment, or on who asks."""
    inner = field.output_field if field.generated else innermost(field)
    return is_djangos(field, "get_db_prep_value") and is_djangos(inner, "get_db_prep_value")


def columns_in(node: Any) -> Iterator[Col]:
    """The columns that a fingerprinted condition reads."""
    if type(node) is Col:
        yield node
    elif type(node) is ColPairs:
        yield from node.get_cols()
    elif type(node) is WhereNode or type(node) in (list, tuple):
        for child in getattr(node, "children", node):
            yield from columns_in(child)
    elif isinstance(node, lookups.Lookup):
        yield from columns_in([node.lhs, node.rhs])
