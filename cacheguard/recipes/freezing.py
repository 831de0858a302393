"""Turns the arguments of a queryset's call into a key that is equal only if Django would treat them alike.

The values that may be mere parameters are left out of the key, and are collected beside it.
"""

from collections.abc import Hashable
from copy import copy
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import repeat
from typing import Any
from uuid import UUID

from django.db.models import F, Field, Model, Q, QuerySet, Subquery
from django.db.models.base import ModelState
from django.db.models.expressions import BaseExpression
from django.db.models.sql import Query

from cacheguard.adapters.determinism import refusal_of
from cacheguard.recipes.parameters import Probes
from cacheguard.schema.policies import is_djangos

# Where a query that has not been built keeps its recipe, and the values of its parameters. See deferred.py.
RECIPE, VALUES = "_cacheguard_recipe", "_cacheguard_values"

MAX_ITEMS = 200
MAX_TEXT = 1000

_BY_VALUE = frozenset({bool, UUID, date, timedelta})
# Equal values of these can still differ, as 1.0 does from 1.00.
_BY_TEXT = frozenset({float, Decimal, time})
_PARAMETERS = frozenset({int, str, UUID, datetime})
_COLLECTIONS = frozenset({tuple, list, set, frozenset})
_DERIVED = frozenset({"_constructor_args", "identity", "convert_value"})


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
    if kind in _COLLECTIONS and isinstance(value, tuple | list | set | frozenset) and len(value) <= MAX_ITEMS:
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


def _may_be_parameter(value: object) -> bool:
    """Django treats an empty text specially. In another zone, equal datetimes can be different moments."""
    if type(value) is str:
        return 0 < len(value) <= MAX_TEXT
    return value.tzinfo is UTC if type(value) is datetime else type(value) in _PARAMETERS


def _freeze_operand(value: object, values: list[object]) -> Hashable:
    kind: Any = type(value)
    if kind is int or (kind in _PARAMETERS and _may_be_parameter(value)):
        values.append(value)
        return kind  # type: ignore[no-any-return]
    if isinstance(value, Model) and _may_be_parameter(pk := value.pk):  # also a lazy one, as request.user is
        meta = value._meta
        if meta.pk.remote_field and any(getattr(value, name) != pk for name in _names_of_key(meta.pk)):
            raise Unfreezable
        values.append(pk)
        return meta, id(type(pk))
    if kind in _COLLECTIONS and isinstance(value, tuple | list | set | frozenset) and len(value) <= MAX_ITEMS:
        return kind, *map(_freeze_operand, value, repeat(values))
    return freeze(value, values)


def _names_of_key(pk: Any) -> list[str]:
    """Return the attributes that hold an instance's primary key: its own, and those of its parents."""
    is_link = pk.remote_field and pk.remote_field.parent_link
    return [pk.attname, *(_names_of_key(pk.target_field) if is_link else ())]


def _with_key_alone(instance: Model, key: object) -> Model:
    """An instance is frozen as its key. So Django is given one that raises if any other field is read."""

    def refuse(**_: object) -> None:
        raise Unfreezable

    bare = object.__new__(instance._meta.model)
    vars(bare).update(dict.fromkeys(_names_of_key(instance._meta.pk), key))
    vars(bare).update(_state=ModelState(), refresh_from_db=refuse)
    return bare


def _freeze_other(value: object, values: list[object] | None) -> Hashable:
    kind: type = type(value)
    if type(value) is dict:
        return dict, *map(freeze, value.items(), repeat(values))
    if kind in _BY_TEXT or (type(value) is datetime and value.tzinfo):  # Django warns of each naive one
        return kind, str(value)
    if issubclass(kind, Enum):
        return kind, value
    if isinstance(value, QuerySet) and is_djangos(value, "resolve_expression"):
        return QuerySet, value._db, _freeze_query(value.query, values)  # type: ignore[attr-defined]
    if isinstance(value, Query):
        return _freeze_query(value, values)
    if isinstance(value, BaseExpression | F) and _can_be_shared(value):
        state = vars(value).copy()  # another thread may be adding a cached property to it
        return kind, *[(name, freeze(part, values)) for name, part in state.items() if name not in _DERIVED]
    if isinstance(value, Field):
        # A model's field lives as long as its model. Any other is an expression's output_field.
        if hasattr(value, "model"):
            return Field, id(value)
        return Field, id(kind), freeze(value.deconstruct()[2:])
    raise Unfreezable


def _freeze_query(query: Query, values: list[object] | None) -> Hashable:
    state = vars(query)
    if RECIPE not in state:
        raise Unfreezable
    if values is None:
        return Query, state[RECIPE], state[VALUES]
    values += state[VALUES]
    return Query, state[RECIPE]


def _can_be_shared(expression: BaseExpression | F) -> bool:
    """Another package's expression may change itself as it is compiled. A recipe copies its subqueries."""
    kind = type(expression)
    is_known = (
        kind.__module__.startswith("django.") or issubclass(kind, Subquery) or not refusal_of(expression)
    )
    return is_known and is_djangos(expression, "resolve_expression")


class Copier:
    """Copies freezable arguments, so that their owner can't change what a recipe keeps of them."""

    def __init__(self, probes: Probes | None = None) -> None:
        """With `probes`, those take the place of the values that freezing collects, in the same order."""
        self._probes = probes

    def copy(self, value: Any) -> Any:
        if type(value) in _COLLECTIONS:
            return type(value)(map(self.copy, value))
        if type(value) is dict:
            return dict(map(self.copy, value.items()))
        if isinstance(value, Query):
            return self._copy_query(value)
        if isinstance(value, Q | BaseExpression | F):
            return self._copy_expression(value)
        if isinstance(value, QuerySet):  # copy() would run it
            queryset = object.__new__(type(value))
            vars(queryset).update(vars(value), _query=self.copy(value.query))
            vars(queryset).update(_result_cache=None, _hints={}, _known_related_objects={})
            return queryset
        return value

    def copy_condition(self, condition: object) -> object:
        if type(condition) is not Q:
            return self.copy(condition)
        copied: Any = copy(condition)
        copied.children = [
            (each[0], self._copy_operand(each[1])) if type(each) is tuple else self.copy_condition(each)
            for each in condition.children
        ]
        return copied

    def _copy_expression(self, expression: object) -> object:
        copied, left = copy(expression), self._count_left()
        state = vars(copied)
        state.pop("identity", None)
        state.update({name: (Copier() if name in _DERIVED else self).copy(state[name]) for name in state})
        if "_constructor_args" in state and self._count_left() != left:
            raise ValueError("Django compares such expressions by their arguments, so the values matter.")
        return copied

    def _count_left(self) -> int:
        return len(self._probes.unused) if self._probes else 0

    def _copy_operand(self, value: Any) -> object:
        if _may_be_parameter(value):
            return self._probes.probe(value) if self._probes else value
        if isinstance(value, Model):
            return _with_key_alone(value, self._copy_operand(value.pk))
        if type(value) not in _COLLECTIONS:
            return self.copy(value)
        left = self._count_left()
        items = list(map(self._copy_operand, value))
        # Probes stay in a list, which keeps the order that a set's own values had.
        return items if self._count_left() != left else type(value)(items)

    def _copy_query(self, query: Query) -> Query:
        copied = query.clone()
        if self._probes is not None:
            state = vars(copied)
            parameters = tuple(map(self._probes.parameter, state[VALUES]))
            object.__setattr__(copied, "__dict__", {**state, VALUES: parameters})
        return copied
