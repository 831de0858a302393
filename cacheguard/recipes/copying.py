"""Copies the arguments that go into a recipe, and the queries that come out of one."""

from collections.abc import Callable
from copy import copy
from operator import is_
from typing import Any

from django.db.models import F, Field, Model, Q, QuerySet
from django.db.models.base import ModelState
from django.db.models.expressions import BaseExpression, ResolvedOuterRef
from django.db.models.sql import Query
from django.db.models.sql.subqueries import AggregateQuery

from cacheguard.adapters.select import copy_to_compile
from cacheguard.adapters.where import Parameter, has_parameters
from cacheguard.recipes.contents import COLLECTIONS, DERIVED
from cacheguard.recipes.freezing import Unfreezable, may_be_parameter, names_of_key
from cacheguard.recipes.parameters import Markers
from cacheguard.recipes.state import VALUES, set_state, state_of


def unshared(node: Any, fill: Callable[[Any], None]) -> Any:
    """Copy a query, and every expression on the way down to its subqueries, OuterRefs and parameters.

    `fill` is given the copy of each lookup that has parameters.
    """
    if isinstance(node, Query):
        query: Any = copy_to_compile(node)
        query.where = unshared(query.where, fill)
        query.annotations = {name: unshared(each, fill) for name, each in query.annotations.items()}
        query.combined_queries = tuple([unshared(each, fill) for each in query.combined_queries])
        if isinstance(node, AggregateQuery):
            query.inner_query = unshared(node.inner_query, fill)
        return query
    if has_parameters(node):
        lookup = object.__new__(type(node))  # much sooner than copy()
        vars(lookup).update(vars(node))
        fill(lookup)
        return lookup
    sources: list[object] = getattr(node, "get_source_expressions", list)()
    copies = [unshared(each, fill) for each in sources]
    if all(map(is_, copies, sources)) and not any(isinstance(each, ResolvedOuterRef) for each in sources):
        return node
    copied = copy(node)
    copied.set_source_expressions(copies)
    return copied


def can_be_filled(query: Query) -> bool:
    """Return whether `unshared` reaches every parameter. An expression may keep one aside."""
    return not _holds_a_stand_in(unshared(query, lambda lookup: setattr(lookup, "rhs", None)), set())


def _holds_a_stand_in(value: Any, seen: set[int]) -> bool:
    """Search every attribute of every expression for a parameter, or an instance that has only its key."""
    kind = type(value)
    if issubclass(kind, Parameter | Model):
        return True
    if kind in COLLECTIONS or kind is dict:
        return any(_holds_a_stand_in(each, seen) for each in (value.values() if kind is dict else value))
    if id(value) in seen or not (hasattr(kind, "resolve_expression") or hasattr(kind, "as_sql")):
        return False
    seen.add(id(value))
    return _holds_a_stand_in((state_of if issubclass(kind, Query) else vars)(value).copy(), seen)


def _with_key_alone(instance: Model, key: object) -> Model:
    """An instance is frozen as its key. So Django is given one that raises if any other field is read."""

    def refuse(**_: object) -> None:
        raise Unfreezable

    bare = object.__new__(instance._meta.model)
    vars(bare).update(dict.fromkeys(names_of_key(instance._meta.pk), key))
    vars(bare).update(_state=ModelState(), refresh_from_db=refuse)
    return bare


class Copier:
    """Copies freezable arguments, so that their owner can't change what a recipe keeps of them."""

    def __init__(self, markers: Markers | None = None) -> None:
        """With `markers`, those take the place of the values that freezing collects, in the same order."""
        self._markers = markers

    def copy(self, value: Any) -> Any:
        if type(value) in COLLECTIONS:
            return type(value)(map(self.copy, value))
        if type(value) is dict:
            return dict(map(self.copy, value.items()))
        if isinstance(value, Query):
            return self._copy_query(value)
        if isinstance(value, Q | BaseExpression | F):
            return self._copy_expression(value)
        if isinstance(value, Field) and not hasattr(value, "model"):
            return value.clone()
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
        state.update({name: (Copier() if name in DERIVED else self).copy(state[name]) for name in state})
        if "_constructor_args" in state and self._count_left() != left:
            raise ValueError("Django compares such expressions by their arguments, so the values matter.")
        return copied

    def _count_left(self) -> int:
        return len(self._markers.unused) if self._markers else 0

    def _copy_operand(self, value: Any) -> object:
        if may_be_parameter(value):
            return self._markers.marker(value) if self._markers else value
        if isinstance(value, Model):
            return _with_key_alone(value, self._copy_operand(value.pk))
        if type(value) not in COLLECTIONS:
            return self.copy(value)
        left = self._count_left()
        items = list(map(self._copy_operand, value))
        # Markers stay in a list, which keeps the order that a set's own values had.
        return items if self._count_left() != left else type(value)(items)

    def _copy_query(self, query: Query) -> Query:
        copied = query.clone()
        if self._markers is not None:
            state = state_of(copied)
            parameters = tuple(map(self._markers.parameter, state[VALUES]))
            set_state(copied, {**state, VALUES: parameters})
        return copied
