"""Queries that are not built until somebody looks inside them.

Building a `Query` costs more than a hit does. So a guarded queryset starts with a `DeferredQuery`, which
only follows its calls through a table of `Recipe`s: one for each sequence of calls, with these very values,
that has succeeded before. A recipe keeps the query that those calls built, and the plan that answers it.

Any other call, and any look at a mutable part of the query, turns it into an ordinary `Query`: a private
copy of its recipe's. Django's errors therefore come where they always did.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from types import MappingProxyType
from typing import Any, SupportsIndex

from django.db.models import Lookup, Model, Q, QuerySet, Transform, Value
from django.db.models.expressions import Col, ResolvedOuterRef
from django.db.models.fields.related_lookups import RelatedIn, RelatedLookupMixin
from django.db.models.query import MAX_GET_RESULTS, ValuesIterable
from django.db.models.sql import Query
from django.db.models.sql.subqueries import AggregateQuery
from django.db.models.sql.where import WhereNode

from cacheguard.core.local.sizes import size_of
from cacheguard.orm.internals.freezing import RECIPE, Unfreezable, detach, freeze
from cacheguard.orm.internals.where import children_of, walk
from cacheguard.orm.memo import Memo
from cacheguard.orm.schema.selection import is_djangos
from cacheguard.orm.types import ModelClass

# The memory of all recipes together. One is estimated by its arguments and the nodes of its expressions.
MAX_BYTES = 64 * 2**20
_RECIPE_BYTES, _NODE_BYTES = 1500, 300
# Calls that were seen once. Most of them, such as those with the current time, never come again.
MAX_SEEN = 100_000

_MUTABLE = frozenset(
    """alias_map alias_refcount annotation_select_mask annotations combined_queries deferred_loading
    external_aliases extra extra_select_mask select_related selected table_map used_aliases where
    _annotation_select_cache _extra_select_cache _filtered_relations _lookup_joins""".split()
)
_SCALARS = (type(None), bool, int, str)
_IMMUTABLE = (*_SCALARS, tuple, frozenset, type)
_ITERABLES = (list, tuple, set, frozenset, dict)
# Django changes a subquery when it compiles it, and a lookup when it resolves the OuterRef in it.
_CHANGED_IN_PLACE = (Query, ResolvedOuterRef)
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


class Recipe:
    """What one sequence of calls builds. Its query is never changed, and never compiled."""

    __slots__ = ("has_subqueries", "is_new", "plans", "query", "result", "size", "state")

    def __init__(
        self, query: Query, result: object = None, has_subqueries: bool = False, size: int = 0
    ) -> None:
        self.query = query
        self.size = size
        self.state = vars(query)
        self.state[RECIPE] = self
        # What the last call returned.
        self.result = result
        self.has_subqueries = has_subqueries
        # Until its calls come again. The calls that follow them need not be seen twice themselves.
        self.is_new = True
        self.plans: dict[Hashable, Any] = {}

    def deferred(self) -> "DeferredQuery":
        query = object.__new__(DeferredQuery)
        _set(query, "__dict__", self.state)
        return query

    def build(self) -> Query:
        """Return a query that shares nothing which Django changes, not even while it compiles."""
        query: Query = _unshared(self.query) if self.has_subqueries else copy_to_compile(self.query)
        del vars(query)[RECIPE]
        return query

    def after(self, step: Hashable) -> "Recipe | None":
        found = _recipes.get((self, step))
        if found is not None:
            found.is_new = False
        return found

    def learn(
        self, step: Hashable, query: Query, result: object = None, resolves: bool = False
    ) -> "Recipe | None":
        """Keep `query`, which the step has made of a copy of ours, unless it could turn out otherwise."""
        state, has_subqueries = vars(query), self.has_subqueries
        if not all(name in _MUTABLE or isinstance(value, _IMMUTABLE) for name, value in state.items()):
            return None
        size = _RECIPE_BYTES + 2 * size_of(step)  # the query holds the values again
        if resolves:
            nodes = list(walk(query))
            size += _NODE_BYTES * len(nodes)
            if not all(map(is_resolved_alike_again, nodes)):
                return None
            has_subqueries = any(isinstance(node, _CHANGED_IN_PLACE) for node in nodes[1:])
        for name in _MUTABLE.intersection(state, self.state):  # to save memory
            if _is_same(state[name], self.state[name]):
                state[name] = self.state[name]
        return _recipes.put((self, step), Recipe(query, result, has_subqueries, size))


_recipes: Memo[Recipe] = Memo(MAX_BYTES, lambda recipe: recipe.size)
_seen: set[int] = set()


def recipe_of(query: Query) -> Recipe | None:
    """Return the query's recipe, or None if it has been built."""
    return query.__dict__.get(RECIPE)


def blank_recipe(model: ModelClass) -> Recipe:
    recipe = Recipe(Query(model).chain())
    recipe.is_new = False
    return recipe


def _become(query: Query, built: Query) -> None:
    _set(query, "__dict__", vars(built))
    _set(query, "__class__", Query)


def _build(query: Query) -> None:
    """Another thread may be doing the same, to a queryset that is a class attribute."""
    if recipe := recipe_of(query):
        _set(query, "__dict__", vars(recipe.build()))
    _set(query, "__class__", Query)


def _follow(
    query: Query,
    method: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    resolves: bool,
) -> object:
    """Have the effect of `method(query, *args, **kwargs)`, if possible without calling it."""
    recipe = query.__dict__.get(RECIPE)
    try:
        step: Hashable = (
            (method, *map(freeze, args), freeze(kwargs)) if kwargs else (method, *map(freeze, args))
        )
    except (Unfreezable, RecursionError):
        step = None
    if recipe is not None and step is not None:
        if found := recipe.after(step):
            _set(query, "__dict__", found.state)
            return found.result
        if recipe.is_new or _comes_again(hash((recipe, step))):
            built, instances = recipe.build(), list[Model]()
            result = method(built, *detach(args, instances), **detach(kwargs, instances))
            # An ordering is resolved later, so it would keep the instances themselves.
            if (resolves or not instances) and (found := recipe.learn(step, built, result, resolves)):
                _set(query, "__dict__", found.state)
            else:
                _become(query, built)
            return result
    _build(query)
    return method(query, *args, **kwargs)


def _comes_again(call: int) -> bool:
    if call in _seen:
        return True
    if len(_seen) >= MAX_SEEN:
        _seen.clear()
    _seen.add(call)
    return False


def _derive(query: Query, derive: Callable[[Query], Query]) -> Query:
    """Return `derive(query)`, for a method that takes no values and leaves its own query alone."""
    recipe: Recipe | None = query.__dict__.get(RECIPE)
    if recipe is None:
        return derive(query)
    if found := recipe.after(derive):
        return found.deferred()
    derived = derive(recipe.build())
    return found.deferred() if (found := recipe.learn(derive, derived)) else derived


def _narrow(query: Query, condition: Q) -> None:
    query.add_q(condition)
    query.clear_ordering(force=True, clear_default=True)
    query.set_limits(high=MAX_GET_RESULTS)


def _narrowed(query: Query) -> Query:
    narrowed = query.chain()
    _narrow(narrowed, Q())
    return narrowed


def query_for_get(query: Query, args: tuple[Q, ...], kwargs: dict[str, object]) -> Query:
    """Return the query that `get()` makes of one that is not sliced, combined or distinct."""
    if not args and not kwargs:
        return _derive(query, _narrowed)
    narrowed = query.chain()
    _follow(narrowed, _narrow, (Q(*args, **kwargs),), {}, True)
    return narrowed


class DeferredQuery(Query):
    """Its `__dict__` is its recipe's own, so that Django reads plain attributes at full speed."""

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, _SCALARS):
            _follow(self, _set, (name, value), {}, False)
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
        recipe = recipe_of(self)
        return recipe.deferred() if recipe else Query.clone(self)

    def chain(self, klass: type[Query] | None = None) -> Query:
        state = self.__dict__
        if RECIPE not in state:
            return Query.chain(self, klass)
        recipe: Recipe = state[RECIPE]
        if klass is not None:
            return recipe.build().chain(klass)
        if state["used_aliases"] or state["filter_is_sticky"]:
            return _derive(self, Query.chain)
        return recipe.deferred()

    def exists(self, limit: bool = True) -> Query:
        return _derive(self, Query.exists) if limit is True else Query.exists(self, limit)

    def is_empty(self) -> bool:
        recipe = recipe_of(self)
        return Query.is_empty(recipe.query if recipe else self)


def _followed(name: str) -> Callable[..., object]:
    method, resolves = getattr(Query, name), name in _RESOLVING
    return lambda query, *args, **kwargs: _follow(query, method, args, kwargs, resolves)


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
    setattr(DeferredQuery, _name, _followed(_name))
for _name in _MUTABLE:
    setattr(DeferredQuery, _name, _Mutable(_name))


def _is_same(new: object, old: object) -> bool:
    """By the identity of what they hold: two expressions or joins can be equal and still differ."""
    if isinstance(new, WhereNode) and isinstance(old, WhereNode):
        is_alike = (new.connector, new.negated, len(new)) == (old.connector, old.negated, len(old))
        return is_alike and all(map(_is_same, new.children, old.children))
    if type(new) is dict and type(old) is dict:
        return list(new) == list(old) and all(map(_is_same, new.values(), old.values()))
    return new is old or (type(new) in (set, int) and new == old)


def copy_to_compile(query: Query) -> Query:
    """`clone()` shares `selected`, to which compiling a union adds the columns that it is ordered by."""
    clone = query.clone()
    if clone.selected:
        clone.selected = dict(clone.selected)
    return clone


def _unshared(node: Any) -> Any:
    """Copy a query, and every expression on the way down to its subqueries and its OuterRefs."""
    if isinstance(node, Query):
        query: Any = copy_to_compile(node)
        query.where = _unshared(query.where)
        query.annotations = {name: _unshared(each) for name, each in query.annotations.items()}
        query.combined_queries = tuple(map(_unshared, query.combined_queries))
        return query
    if isinstance(node, ResolvedOuterRef) or not any(isinstance(n, _CHANGED_IN_PLACE) for n in walk(node)):
        return node
    copied = copy(node)
    copied.set_source_expressions([_unshared(each) for each in node.get_source_expressions()])
    return copied


def is_resolved_alike_again(node: object) -> bool:
    """Any code but Django's own may depend on the moment, or on who asks."""
    if isinstance(node, Value):
        return (field := vars(node).get("output_field")) is None or _prepares_plainly(field)
    if isinstance(node, Query):
        orders = (each for term in node.order_by for each in walk(term))
        return type(node) in (Query, DeferredQuery, AggregateQuery) and not any(
            isinstance(each, Query) for each in orders
        )
    if isinstance(node, Col):
        return is_djangos(node.target, "get_transform")
    if isinstance(node, Transform) and not type(node).__module__.startswith("django."):
        return False  # a name such as `title__translated` may have made it, with the current language
    if not isinstance(node, Lookup):
        return not hasattr(node, "resolve_expression") or is_djangos(node, "resolve_expression")
    field = getattr(node.lhs, "_output_field_or_none", None)
    if not type(node).__module__.startswith("django.") or not (field is None or _prepares_plainly(field)):
        return False
    # The arguments would keep the caller's instances alive, and with them perhaps its whole request.
    arguments, _ = vars(node).pop("_constructor_args", ((), {}))
    given = [part for each in arguments for part in (each if isinstance(each, _ITERABLES) else [each])]
    if any(isinstance(each, Model) for each in given):  # each was frozen as its primary key
        is_related = isinstance(node, RelatedLookupMixin | RelatedIn)
        return is_related and all(
            getattr(each, "primary_key", False) for each in _targets_of(field) or [field]
        )
    return not any(isinstance(each, Query) for each in children_of(node)[2:])  # as in a list of subqueries


def _targets_of(field: object) -> Sequence[object]:
    """Return the fields that a relation, followed either way, is compared by. Any other field has none."""
    paths = getattr(field, "path_infos", None)
    return paths[-1].target_fields if paths else ()


def _prepares_plainly(field: object) -> bool:
    inner = (getattr(field, "output_field", None), getattr(field, "base_field", None))
    parts = (*_targets_of(field), *getattr(field, "fields", ()), *filter(None, inner))
    methods = (name for name in ("get_prep_value", "get_db_prep_value", "to_python") if hasattr(field, name))
    return all(is_djangos(field, name) for name in methods) and all(map(_prepares_plainly, parts))
