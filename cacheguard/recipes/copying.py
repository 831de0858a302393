"""Copies a query so that the copy can be changed and compiled, and gives it the values of its parameters."""

from collections.abc import Callable
from copy import copy
from operator import is_
from typing import Any

from django.db.models import Model
from django.db.models.expressions import ResolvedOuterRef
from django.db.models.sql import Query
from django.db.models.sql.subqueries import AggregateQuery

from cacheguard.adapters.where import Parameter, has_parameters
from cacheguard.recipes.freezing import RECIPE, VALUES


def copy_to_compile(query: Query) -> Query:
    """`clone()` shares `selected`, to which compiling a union adds the columns that it is ordered by."""
    clone = query.clone()
    if clone.selected:
        clone.selected = dict(clone.selected)
    return clone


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
    """Return whether `unshared` reaches every parameter, which it doesn't in an aggregate's `default`."""
    return not _holds_a_stand_in(unshared(query, lambda lookup: setattr(lookup, "rhs", None)), set())


def _holds_a_stand_in(value: object, seen: set[int]) -> bool:
    """Search every attribute of every expression for a parameter, or an instance that has only its key."""
    if isinstance(value, Parameter | Model):
        return True
    if isinstance(value, list | tuple | set | frozenset):
        return any(_holds_a_stand_in(each, seen) for each in value)
    if isinstance(value, dict):
        return any(_holds_a_stand_in(each, seen) for each in value.values())
    kind = type(value)
    if id(value) in seen or not (hasattr(kind, "resolve_expression") or hasattr(kind, "as_sql")):
        return False
    seen.add(id(value))
    state = vars(value)
    # A query that has not been built fills in its recipe's parameters itself, from its own values.
    return _holds_a_stand_in(state[VALUES] if RECIPE in state else state, seen)
