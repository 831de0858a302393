"""Turns the arguments of a queryset's call into a key that is equal only if Django would treat them alike.

The values that may be mere parameters are left out of the key, and are collected beside it.
"""

from collections.abc import Hashable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import repeat
from typing import Any
from uuid import UUID

from django.db.models import F, Field, Model, Q, QuerySet
from django.db.models.expressions import BaseExpression
from django.db.models.sql import Query

from cacheguard.adapters.determinism import is_known_class
from cacheguard.recipes.contents import COLLECTIONS, DERIVED, can_be_shared
from cacheguard.recipes.state import RECIPE, VALUES, state_of
from cacheguard.schema.stock import is_djangos

MAX_ITEMS = 200
MAX_TEXT = 1000

_BY_VALUE = frozenset({bool, UUID, date, timedelta})
# Equal values of these can still differ, as 1.0 does from 1.00.
_BY_TEXT = frozenset({float, Decimal, time})
_PARAMETERS = frozenset({int, str, UUID, datetime})


class Unfreezable(Exception):
    """The value is not plain: it might mean something else the next time."""


def freeze(value: object, values: list[object] | None = None) -> Hashable:
    """The values of a subquery's parameters are appended to `values`, or without that are part of the key."""
    kind: type = type(value)
    if kind is int or value is None or (type(value) is str and len(value) <= MAX_TEXT):
        return value
    if kind in _BY_VALUE:
        return kind, value
    if type(value) is Q:
        return Q, value.connector, value.negated, *map(freeze, value.children, repeat(values))
    if kind in COLLECTIONS and isinstance(value, tuple | list | set | frozenset) and len(value) <= MAX_ITEMS:
        return kind, *map(freeze, value, repeat(values))
    return _freeze_other(value, values)


def freeze_condition(condition: object, values: list[object]) -> Hashable:
    """As `freeze`, for a filter. The values that its lookups compare with are appended to `values` too."""
    if type(condition) is not Q:
        return freeze(condition, values)
    frozen: list[Hashable] = [Q, condition.connector, condition.negated]
    for child in condition.children:
        if type(child) is tuple:
            name, operand = child
            frozen.append((name, _freeze_operand(operand, values)))
        else:
            frozen.append(freeze_condition(child, values))
    return tuple(frozen)


def may_be_parameter(value: object) -> bool:
    """Django treats an empty text specially. In another zone, equal datetimes can be different moments."""
    if type(value) is str:
        return 0 < len(value) <= MAX_TEXT
    return value.tzinfo is UTC if type(value) is datetime else type(value) in _PARAMETERS


def _freeze_operand(value: object, values: list[object]) -> Hashable:
    kind: Any = type(value)
    if kind is int or (kind in _PARAMETERS and may_be_parameter(value)):
        values.append(value)
        return kind  # type: ignore[no-any-return]
    if isinstance(value, Model) and may_be_parameter(pk := value.pk):  # also a lazy one, as request.user is
        meta = value._meta
        if meta.pk.remote_field and any(getattr(value, name) != pk for name in names_of_key(meta.pk)):
            raise Unfreezable
        values.append(pk)
        return meta, id(type(pk))
    if kind in COLLECTIONS and isinstance(value, tuple | list | set | frozenset) and len(value) <= MAX_ITEMS:
        return kind, *map(_freeze_operand, value, repeat(values))
    return freeze(value, values)


def names_of_key(pk: Any) -> list[str]:
    """Return the attributes that hold an instance's primary key: its own, and those of its parents."""
    is_link = pk.remote_field and pk.remote_field.parent_link
    return [pk.attname, *(names_of_key(pk.target_field) if is_link else ())]


def _freeze_other(value: Any, values: list[object] | None) -> Hashable:
    kind: Any = type(value)
    if type(value) is dict:
        return dict, *map(freeze, value.items(), repeat(values))
    if kind in _BY_TEXT or (type(value) is datetime and value.tzinfo):  # Django warns of each naive one
        return kind, str(value)
    if issubclass(kind, Enum):
        return kind, value
    # By the type, since `isinstance` would take a lazy object for what it stands for.
    if issubclass(kind, QuerySet) and is_djangos(value, "resolve_expression", "query"):
        return QuerySet, value._db, _freeze_query(value.query, values)
    if issubclass(kind, Query):
        return _freeze_query(value, values)
    if issubclass(kind, Field) and hasattr(value, "model"):  # it lives as long as its model
        return Field, id(value)
    if issubclass(kind, Field) and can_be_shared(value):  # an expression's output_field
        return Field, id(kind), freeze(value.deconstruct()[2:])
    if issubclass(kind, BaseExpression | F) and is_known_class(kind):
        state = vars(value).copy()  # another thread may be adding a cached property to it
        return kind, *[(name, freeze(part, values)) for name, part in state.items() if name not in DERIVED]
    raise Unfreezable


def _freeze_query(query: Query, values: list[object] | None) -> Hashable:
    state = state_of(query)
    if RECIPE not in state:
        raise Unfreezable
    if values is None:
        return Query, state[RECIPE], state[VALUES]
    values += state[VALUES]
    return Query, state[RECIPE]
