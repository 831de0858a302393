"""Queries that are not built until somebody looks inside them.

Building a `Query` costs more than a hit does. So a guarded queryset starts with a `DeferredQuery`, which
only records its calls, as steps from one `Recipe` to the next, and collects the values of its parameters.

Any other call, and any look at a mutable part of the query, its `__dict__` or its class, turns it into an
ordinary `Query`: a private copy of its recipe's. Django's errors therefore come where they always did.
"""

import sys
from collections.abc import Callable, Hashable
from types import MappingProxyType
from typing import Any

from django.db.models import QuerySet
from django.db.models.query import ValuesIterable
from django.db.models.sql import Query

from cacheguard.recipes.copying import Copier
from cacheguard.recipes.freezing import Unfreezable, freeze, freeze_condition
from cacheguard.recipes.recipe import MUTABLE, Lesson, Recipe, follow
from cacheguard.recipes.state import RECIPE, VALUES, State, set_class, set_state, state_of
from cacheguard.shortcuts import RECIPES

_SCALARS = frozenset({type(None), bool, int, str})
# The methods that are recorded: those that change a query's expressions, and those that don't.
_RESOLVING = ("add_q", "add_annotation", "combine", "set_values", "resolve_ref")
_SIMPLE = (
    *("add_deferred_loading", "add_distinct_fields", "add_extra", "add_immediate_loading", "add_ordering"),
    *("add_select_related", "clear_limits", "clear_ordering", "set_empty", "set_group_by", "set_limits"),
)
# These only read one of a query's dicts, so they need no copy of their own.
_READERS = frozenset(
    getattr(method, "__code__", None)
    for method in (
        ValuesIterable.__iter__,
        *map(vars(QuerySet).get, ("_annotate", "only", "prefetch_related")),
    )
)


def deferred(state: State) -> "DeferredQuery":
    query = object.__new__(DeferredQuery)
    set_state(query, state)
    return query


def _build(query: Query) -> Query:
    """Another thread may be doing the same, to a queryset that is a class attribute."""
    kind = Query
    if RECIPE in (state := state_of(query)):
        built = state[RECIPE].build(state[VALUES])
        set_state(query, state_of(built))
        kind = type(built)
    if type(query) is DeferredQuery:
        set_class(query, kind)
    return query


def _recorded(name: str) -> Callable[..., object]:
    """Return a method that has the effect of Django's, if possible without calling it."""
    resolves, filters = name in _RESOLVING, name == "add_q"
    freeze_argument: Callable[[object, Any], Hashable] = freeze_condition if filters else freeze

    def record(query: Query, /, *args: object, **kwargs: object) -> object:
        state = state_of(query)
        new: list[object] = []
        collected = new if resolves else None
        try:
            if not (RECIPES.is_on() if resolves else not RECIPES.cause):
                raise Unfreezable
            key: tuple[Hashable, ...] = (state[RECIPE], name)
            for each in args:
                key += (freeze_argument(each, collected),)
            for item in kwargs.items():
                key = (key, item[0], freeze(item[1], collected))
            found = follow(key, state[VALUES], new)
        except (Unfreezable, KeyError, RecursionError, TypeError, ValueError):  # the last two: a malformed Q
            key = ()
        else:
            if found is not None:
                set_state(query, found)
                return found[RECIPE].result
        result = getattr(_build(query), name)(*args, **kwargs)

        def call(copy: Query, copier: Copier) -> tuple[Query, object]:
            given = list(map(copier.copy_condition if filters else copier.copy, args))
            return copy, getattr(copy, name)(*given, **copier.copy(kwargs))

        if key and (found := Lesson(state[RECIPE], state[VALUES], key, new, call, query, result).learn()):
            set_class(query, DeferredQuery)
            set_state(query, found)
        return result

    return record


_set_scalar = _recorded("__setattr__")


def derived(query: Query, name: Hashable, derive: Callable[[Query, Copier], Query]) -> Query:
    """Return the query that `derive` makes of a copy of this deferred one. `name` stands for `derive`."""
    state = state_of(query)
    if RECIPE not in state or RECIPES.cause:
        return derive(query.clone(), Copier())
    recipe: Recipe = state[RECIPE]
    key, values = (recipe, name), state[VALUES]
    if found := follow(key, values, []):
        return deferred(found)
    made = derive(recipe.build(values), Copier())
    found = Lesson(recipe, values, key, [], lambda copy, copier: (derive(copy, copier), None), made).learn()
    return deferred(found) if found else made


class DeferredQuery(Query):
    """Its own attributes are its recipe's, so that Django reads the immutable ones at full speed."""

    def __init_subclass__(cls) -> None:
        """A package that mixes its class into `type(query)` means to extend Django's."""
        cls.__bases__ = tuple(Query if base is DeferredQuery else base for base in cls.__bases__)

    @property  # type: ignore[override]
    def __class__(self) -> type[Query]:
        return type(_build(self))

    @__class__.setter
    def __class__(self, kind: type[Query]) -> None:
        set_class(_build(self), kind)

    @property
    def __dict__(self) -> State:  # type: ignore[override]
        return state_of(_build(self))

    def __setattr__(self, name: str, value: object) -> None:
        if type(value) in _SCALARS:
            _set_scalar(self, name, value)
        else:
            setattr(_build(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_build(self), name)

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        return _build(self).__reduce_ex__(protocol)

    def clone(self, *args: object, **kwargs: object) -> Query:
        state = state_of(self)
        if args or kwargs or RECIPE not in state or RECIPES.cause:
            return _build(self).clone(*args, **kwargs)
        return deferred(state)

    def chain(self, *args: Any, **kwargs: Any) -> Query:
        state = state_of(self)
        if args or kwargs or RECIPE not in state or RECIPES.cause:
            return _build(deferred(state) if RECIPE in state else self).chain(*args, **kwargs)
        if state["used_aliases"] or state["filter_is_sticky"]:
            return derived(self, "chain", lambda copy, _: copy.chain())
        return deferred(state)

    def exists(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return _build(self).exists(*args, **kwargs)
        return derived(self, "exists", lambda copy, _: copy.exists())

    def is_empty(self) -> bool:
        state = state_of(self)
        return Query.is_empty(state[RECIPE].query if RECIPE in state else self)


class _Mutable:
    """Builds the query before one of its mutable parts is handed out or replaced."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, query: Query | None, owner: type) -> object:
        if query is None:
            return self
        state = state_of(query)
        if RECIPE in state and self._name not in state and not hasattr(Query, self._name):
            raise AttributeError(f"'Query' object has no attribute {self._name!r}")
        value = state.get(self._name)
        if type(value) is dict and sys._getframe(1).f_code in _READERS:
            return MappingProxyType(value)
        return getattr(_build(query), self._name)

    def __set__(self, query: Query, value: object) -> None:
        setattr(_build(query), self._name, value)


for _name in (*_RESOLVING, *_SIMPLE):
    setattr(DeferredQuery, _name, _recorded(_name))
for _name in MUTABLE:
    setattr(DeferredQuery, _name, _Mutable(_name))
