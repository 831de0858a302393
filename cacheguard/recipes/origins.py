"""Gives recipes to the querysets that are made from a long-lived one, such as a view's class attribute.

Its calls were made only once, perhaps before our patches were in place, so its query is an ordinary `Query`.
A copy of that query becomes a recipe to start from, for as long as no part of the original has changed.
"""

import weakref
from collections.abc import Collection, Iterator
from itertools import chain
from operator import is_
from typing import Any

from django.db.models.sql import Query

from cacheguard.adapters.determinism import is_known_class
from cacheguard.core.clock import monotonic
from cacheguard.recipes.contents import COLLECTIONS
from cacheguard.recipes.copying import is_node
from cacheguard.recipes.recipe import Recipe

# A query is long-lived if it is copied again this many seconds after its first copy. Most end sooner.
MIN_AGE = 1.0
# Each is looked at for every copy.
MAX_PARTS = 5000
# Follows each container, so that an item which moves to the next one is a change.
_BOUNDARY = (object(),)


class _Snapshot:
    """Tells whether a query has been changed, in less time than copying it takes."""

    def __init__(self, query: Query) -> None:
        self._containers = [each for found in _containers_in(query, set()) for each in (found, _BOUNDARY)]
        self.parts = list(chain.from_iterable(self._containers))

    def holds(self) -> bool:
        now = list(chain.from_iterable(self._containers))
        return len(now) == len(self.parts) and all(map(is_, now, self.parts))


def _containers_in(value: Any, seen: set[int]) -> Iterator[Collection[object]]:
    """Yield a live view of each dict, list and set in a query, its nodes' attributes among them."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inside: Collection[object] = ()
    if type(value) is dict:
        yield value.keys()
        yield (inside := value.values())
    elif type(value) in COLLECTIONS:
        yield (inside := value)
    elif is_node(value) and is_known_class(type(value)):
        inside = [vars(value)]
    parts = list(inside)  # another thread may be adding a cached property to a node
    for each in parts:
        yield from _containers_in(each, seen)


class _Origin(weakref.ref[Query]):
    """What is known of an ordinary query that has been copied. It ends with that query."""

    __slots__ = ("key", "learned", "since")
    key: int
    since: float
    # Without a recipe, the query holds something that can't be shared.
    learned: tuple[_Snapshot, Recipe | None] | None


_origins: dict[int, _Origin] = {}


def _end(origin: _Origin, origins: dict[int, _Origin] = _origins) -> None:
    """`origins` is bound here, since a query may end after this module has, as Python exits."""
    origins.pop(origin.key, None)


def forget_origins() -> None:
    _origins.clear()


def recipe_of(query: Query) -> Recipe | None:
    """Return a recipe that builds a clone of this ordinary query, if the query is long-lived."""
    origin = _origins.get(id(query))
    if origin is not None and (learned := origin.learned) is not None:
        if learned[0].holds():
            return learned[1]
        origin = None
    if origin is None:
        origin = _Origin(query, _end)
        origin.key, origin.since, origin.learned = id(query), monotonic(), None
        _origins[origin.key] = origin
    elif monotonic() - origin.since >= MIN_AGE:
        snapshot = _Snapshot(query)
        origin.learned = snapshot, Recipe.starting_at(query) if len(snapshot.parts) <= MAX_PARTS else None
        return recipe_of(query)  # another thread may have been compiling it
    return None
