"""Queries that are not built until somebody looks inside them.

Building a `Query` costs more than a hit does. So a guarded queryset starts with a `DeferredQuery`, which
only follows its calls from one `Recipe` to the next, and collects the values of its parameters.

Any other call, and any look at a mutable part of the query, turns it into an ordinary `Query`: a private
copy of its recipe's. Django's errors therefore come where they always did.
"""

import sys
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, SupportsIndex

from django.db.models import QuerySet
from django.db.models.query import MAX_GET_RESULTS, ValuesIterable
from django.db.models.sql import Query

from cacheguard.recipes.freezing import RECIPE, VALUES
from cacheguard.recipes.recipe import MUTABLE, Method, Recipe

_SCALARS = (type(None), bool, int, str)
# The methods that are followed: those that change a query's expressions, and those that don't.
_RESOLVING = ("add_q", "add_annotation", "combine", "set_values", "resolve_ref")
_SIMPLE = (
    *("add_deferred_loading", "add_distinct_fields", "add_extra", "add_immediate_loading", "add_ordering"),
    *("add_select_related", "clear_limits", "clear_ordering", "set_empty", "set_group_by", "set_limits"),
)
# These only read one of a query's dicts, so they need no copy of their own.
_READERS = frozenset(
    [
        ValuesIterable.__iter__.__code__,
        *(vars(QuerySet)[name].__code__ for name in ("_annotate", "only", "prefetch_related")),
    ]
)

_set = object.__setattr__


def recipe_of(query: Query) -> Recipe | None:
    """Return the query's recipe, or None if it has been built."""
    return query.__dict__.get(RECIPE)


def deferred(state: dict[str, object]) -> "DeferredQuery":
    query = object.__new__(DeferredQuery)
    _set(query, "__dict__", state)
    return query


def _built(state: dict[str, Any]) -> Query:
    recipe: Recipe = state[RECIPE]
    return recipe.build(state[VALUES])


def _build(query: Query) -> None:
    """Another thread may be doing the same, to a queryset that is a class attribute."""
    if RECIPE in (state := query.__dict__):
        _set(query, "__dict__", vars(_built(state)))
    _set(query, "__class__", Query)


def _followed(function: Callable[..., object], name: str = "") -> Callable[..., object]:
    """Return a method that has the effect of `function`, if possible without calling it."""
    method = Method(function, resolves=name in _RESOLVING, filters=name == "add_q")

    def follow(query: Query, /, *args: object, **kwargs: object) -> object:
        state = query.__dict__
        if RECIPE in state and (found := state[RECIPE].follow(state[VALUES], method, args, kwargs)):
            _set(query, "__dict__", found)
            return found[RECIPE].result
        _build(query)
        return function(query, *args, **kwargs)

    return follow


_set_scalar = _followed(_set)


def _derive(query: Query, derive: Callable[[Query], Query]) -> Query:
    """Return `derive(query)`, for a method that takes no values and leaves its own query alone."""
    state = query.__dict__
    if RECIPE not in state:
        return derive(query)
    found = state[RECIPE].derived(derive, derive)
    return deferred(found.state_with(state[VALUES])) if found else derive(_built(state))


def _narrowed(query: Query) -> Query:
    narrowed = query.chain()
    narrowed.clear_ordering(force=True, clear_default=True)
    narrowed.set_limits(high=MAX_GET_RESULTS)
    return narrowed


def query_for_get(query: Query) -> Query:
    """Return the query that `get()` makes of one that is not sliced, combined or distinct."""
    return _derive(query, _narrowed)


class DeferredQuery(Query):
    """Its `__dict__` has its recipe's attributes, so that Django reads the plain ones at full speed."""

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, _SCALARS):
            _set_scalar(self, name, value)
        else:
            _build(self)
            _set(self, name, value)

    def __delattr__(self, name: str) -> None:
        _build(self)
        delattr(self, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        _build(self)
        return self.__reduce_ex__(protocol)

    def clone(self) -> Query:
        state = self.__dict__
        return deferred(state) if RECIPE in state else Query.clone(self)

    def chain(self, klass: type[Query] | None = None) -> Query:
        state = self.__dict__
        if RECIPE not in state:
            return Query.chain(self, klass)
        if klass is not None:
            return _built(state).chain(klass)
        if state["used_aliases"] or state["filter_is_sticky"]:
            return _derive(self, Query.chain)
        return deferred(state)

    def exists(self, limit: bool = True) -> Query:
        return _derive(self, Query.exists) if limit is True else Query.exists(self, limit)

    def is_empty(self) -> bool:
        recipe = recipe_of(self)
        return Query.is_empty(recipe.query if recipe else self)


class _Mutable:
    """Builds the query before one of its mutable parts is handed out or replaced."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, query: Query | None, owner: type) -> object:
        if query is None:
            return self
        value = vars(query).get(self._name)
        if type(value) is dict and sys._getframe(1).f_code in _READERS:
            return MappingProxyType(value)
        _build(query)
        return getattr(query, self._name)

    def __set__(self, query: Query, value: object) -> None:
        _build(query)
        setattr(query, self._name, value)


for _name in (*_RESOLVING, *_SIMPLE):
    setattr(DeferredQuery, _name, _followed(getattr(Query, _name), _name))
for _name in MUTABLE:
    setattr(DeferredQuery, _name, _Mutable(_name))
