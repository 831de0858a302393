"""Turns the arguments of a queryset's call into a key that is equal only if Django would treat them alike."""

from collections.abc import Hashable
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from django.db.models import F, Field, Model, Q, QuerySet, Subquery
from django.db.models.expressions import BaseExpression
from django.db.models.sql import Query

from cacheguard.orm.internals.determinism import refusal_of
from cacheguard.orm.schema.selection import is_djangos

# Where a query that has not been built keeps its recipe. See deferred.py.
RECIPE = "_cacheguard_recipe"

MAX_ITEMS = 200
MAX_TEXT = 1000

_BY_VALUE = frozenset({bool, UUID, date, timedelta})
# Equal values of these can still differ, as 1.0 does from 1.00.
_BY_TEXT = frozenset({float, Decimal, time})
_COLLECTIONS = frozenset({tuple, list, set, frozenset})
_DERIVED = frozenset({"_constructor_args", "identity", "convert_value"})


class Unfreezable(Exception):
    """The value is not plain: it might mean something else the next time."""


def freeze(value: object) -> Hashable:
    kind: type = type(value)
    if kind is int or value is None or (type(value) is str and len(value) <= MAX_TEXT):
        return value
    if type(value) is Q:
        return Q, value.connector, value.negated, *map(freeze, value.children)
    if kind in _COLLECTIONS and isinstance(value, tuple | list | set | frozenset) and len(value) <= MAX_ITEMS:
        return kind, *map(freeze, value)
    if kind in _BY_VALUE:
        return kind, value
    if isinstance(value, Model):  # also a lazy one, such as request.user
        if (pk := value.pk) is None:
            raise Unfreezable
        return value._meta, freeze(pk)
    return _freeze_other(value)


def _freeze_other(value: object) -> Hashable:
    kind: type = type(value)
    if type(value) is dict:
        return dict, *map(freeze, value.items())
    if kind in _BY_TEXT or (type(value) is datetime and value.tzinfo):  # Django warns of each naive one
        return kind, str(value)
    if issubclass(kind, Enum):
        return kind, value
    if isinstance(value, QuerySet) and is_djangos(value, "resolve_expression"):
        return QuerySet, value._db, freeze(value.query)  # type: ignore[attr-defined]
    if isinstance(value, Query):
        if recipe := vars(value).get(RECIPE):
            return Query, recipe
    elif isinstance(value, BaseExpression | F) and _can_be_shared(value):
        state = vars(value).copy()  # another thread may be adding a cached property to it
        return kind, *[(name, freeze(part)) for name, part in state.items() if name not in _DERIVED]
    elif isinstance(value, Field):
        # A model's field lives as long as its model. Any other is an expression's output_field.
        if hasattr(value, "model"):
            return Field, id(value)
        return Field, id(kind), freeze(value.deconstruct()[2:])
    raise Unfreezable


def _can_be_shared(expression: BaseExpression | F) -> bool:
    """Another package's expression may change itself as it is compiled. A recipe copies its subqueries."""
    kind = type(expression)
    is_known = (
        kind.__module__.startswith("django.") or issubclass(kind, Subquery) or not refusal_of(expression)
    )
    return is_known and is_djangos(expression, "resolve_expression")


def detach(value: Any, instances: list[Model]) -> Any:
    """Return a copy of a freezable value that its owner can't change. Note the instances that are in it."""
    if type(value) in _COLLECTIONS:
        return type(value)(detach(each, instances) for each in value)
    if type(value) is dict:
        return {detach(key, instances): detach(each, instances) for key, each in value.items()}
    if isinstance(value, Q | BaseExpression | F):
        copied = copy(value)
        vars(copied).update(detach(vars(copied), instances))
        return copied
    if isinstance(value, Model):
        instances.append(value)
    return value.clone() if isinstance(value, Query) else value
