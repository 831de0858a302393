"""Copies the arguments that go into a recipe, and the queries that come out of one."""

from collections.abc import Callable
from copy import copy
from enum import Enum
from operator import itemgetter
from typing import Any

from django.db.models import F, Field, ForeignObjectRel, Model, Q, QuerySet
from django.db.models.base import ModelState
from django.db.models.expressions import BaseExpression, Col
from django.db.models.sql import Query

from cacheguard.adapters.where import has_parameters
from cacheguard.recipes.contents import COLLECTIONS, DERIVED
from cacheguard.recipes.freezing import Unfreezable, may_be_parameter, names_of_key
from cacheguard.recipes.parameters import Markers
from cacheguard.recipes.state import VALUES, set_state, state_of

# What `Query.clone()` and an expression's `copy()` leave out, so that it is worked out again.
_CACHES = frozenset({"_annotation_select_cache", "base_table", "convert_value", "identity"})


def is_node(value: Any) -> bool:
    """Return whether this is a query or a part of one. Django shares a field's own column between all.

    Its class may have been patched since its recipe was made, and it has to be copied all the same.
    """
    kind = type(value)
    return (
        (hasattr(kind, "resolve_expression") or hasattr(kind, "as_sql"))
        and not issubclass(kind, QuerySet | Field | ForeignObjectRel | Enum)
        and not (kind is Col and value is value.target.cached_col)
    )


# Makes a copy of one value, given the copies of the query's nodes.
_Maker = Callable[[list[Any]], Any]


class Blueprint:
    """Copies a query and all that it holds, since a caller may change any part of it.

    What has to be copied is worked out once, which takes far longer than the copying.
    """

    def __init__(self, query: Query) -> None:
        # Each node's class, and by its id(), its place among those.
        self._kinds: list[type] = []
        self._places: dict[int, int] = {}
        # The nodes' places and attributes, inner ones first, and the places of lookups that have parameters.
        self._states: list[tuple[int, _Maker]] = []
        self._lookups: list[int] = []
        self._maker_of(query)
        # In bytes, with the query that it keeps alive.
        self.size = 5000 + 2000 * len(self._kinds)

    def copy(self, fill: Callable[[Any], None] = lambda lookup: None) -> Any:
        """`fill` is given the copy of each lookup that has parameters."""
        nodes: list[Any] = list(map(object.__new__, self._kinds))
        for place, state in self._states:
            vars(nodes[place]).update(state(nodes))
        for place in self._lookups:
            fill(nodes[place])
        return nodes[0]

    def _maker_of(self, value: Any) -> _Maker | None:
        """Return None for a value that the copies can share."""
        kind = type(value)
        if kind is dict:
            return self._maker_of_dict(value)
        if kind in COLLECTIONS:
            parts = [(self._maker_of(each), each) for each in value]
            if any(make for make, _ in parts):
                return lambda nodes: kind([make(nodes) if make else each for make, each in parts])
            return (lambda _: kind(value)) if kind in (list, set) else None
        if id(value) not in self._places:
            if not is_node(value):
                return None
            place = self._places[id(value)] = len(self._kinds)
            self._kinds.append(kind)
            state = {name: each for name, each in vars(value).copy().items() if name not in _CACHES}
            self._states.append((place, self._maker_of_dict(state)))
            self._lookups += [place] * has_parameters(value)
        return itemgetter(self._places[id(value)])

    def _maker_of_dict(self, value: dict[Any, Any]) -> _Maker:
        if not (own := [(name, make) for name, each in value.items() if (make := self._maker_of(each))]):
            return lambda _: value.copy()
        return lambda nodes: value | {name: make(nodes) for name, make in own}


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
