"""What sequences of calls on a queryset have built before.

There is a recipe for each sequence that has succeeded twice, whatever the values of its parameters were. It
keeps the query that the calls built, and leads to the recipes of the calls that have followed.

A recipe is made only after Django has made the call, and is kept only if it gives the query that Django
gave. A sample of its later uses is left to Django too, and is compared in the same way.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from django.db.models import Lookup
from django.db.models.sql import Query

from cacheguard import shortcuts
from cacheguard.adapters.where import Parameter, Values, walk
from cacheguard.core.local.sizes import size_of
from cacheguard.memo import Memo
from cacheguard.reads.reporting import count
from cacheguard.recipes.contents import can_be_shared, is_same
from cacheguard.recipes.copying import Blueprint, Copier
from cacheguard.recipes.parameters import Conversion, Markers, with_placeholders, with_values
from cacheguard.recipes.state import RECIPE, VALUES, State
from cacheguard.schema.types import ModelClass

logger = logging.getLogger("cacheguard")

# The memory of all recipes together. One is estimated by its arguments and the nodes of its expressions.
# The blueprints of those whose queries are being built take up to a quarter more.
MAX_BYTES = 32 * 2**20
_RECIPE_BYTES, _NODE_BYTES = 2500, 300
# Calls that were seen once. Most of them never come again.
MAX_SEEN = 100_000
# Which of a recipe's uses is compared with Django first, and how many lie between one check and the next.
FIRST_CHECK, CHECK_EVERY = 50, 2000

# The attributes of a query that Django changes in place. A recipe's other attributes have to be immutable.
MUTABLE = frozenset(
    """alias_map alias_refcount annotation_select_mask annotations combined_queries deferred_loading
    external_aliases extra extra_select_mask inner_query select_related selected table_map used_aliases where
    _annotation_select_cache _extra_select_cache _filtered_relations _lookup_joins""".split()
)
_IMMUTABLE = (type(None), bool, int, str, tuple, frozenset, type)

# Makes a call on a query, with arguments from the copier. Returns the resulting query and the call's result.
Call = Callable[[Query, Copier], tuple[Query, object]]


class _NoRecipe(Enum):
    NEVER = auto()
    # The call's values are more than parameters, so each has a recipe of its own.
    BY_VALUE = auto()


def is_check_due(uses: int) -> bool:
    return uses % CHECK_EVERY == FIRST_CHECK


def report_difference(model: ModelClass) -> None:
    logger.warning("A recipe for %s gave another query than Django, and is off.", model._meta.label)
    count(model._meta.label, "recipe_off")


class Recipe:
    """What one sequence of calls builds. Its query is never changed, and never compiled."""

    __slots__ = ("__weakref__", "conversions", "query", "result", "state", "uses")

    def __init__(self, query: Query, result: object = None) -> None:
        self.query = query
        self.state: State = {**vars(query), RECIPE: self, VALUES: ()}
        # What the last call returned, and how the values of its parameters are made of its arguments.
        self.result = result
        self.conversions: dict[int, Conversion] = {}
        self.uses = 0

    @classmethod
    def starting_at(cls, query: Query) -> "Recipe | None":
        """Return a recipe that builds a clone of the query, unless that has an unknown part."""
        clone = query.clone()
        clone.filter_is_sticky = query.filter_is_sticky  # as an attribute of its own, for `chain()` to read
        if not _can_be_kept(clone):
            return None
        recipe = cls(Blueprint(clone).copy())
        recipe.uses = 1
        return recipe

    def build(self, values: Values) -> Query:
        """Return the query that Django builds with these values. It shares nothing which Django changes."""
        return self.copy(partial(with_values, values))

    def build_template(self) -> Query:
        """Return a query that compiles to the parameters of a `Template`."""
        return self.copy(with_placeholders)

    def copy(self, fill: Callable[[Any], None] = lambda lookup: None) -> Query:
        if (blueprint := _blueprints.get(self)) is None:
            blueprint = Blueprint(self.query)
            _blueprints.put(self, blueprint, blueprint.size)
        query: Query = blueprint.copy(fill)
        return query

    def state_after(self, values: Values, new: list[object]) -> State | None:
        """Return the state of a query with these earlier values, once the last call has added `new`."""
        if self.conversions:
            new = new.copy()
            try:
                for index, convert in self.conversions.items():
                    new[index - len(values)] = convert(new[index - len(values)])
            except ValueError:  # Django raises its own error
                return None
        return {**self.state, VALUES: (*values, *new)} if values or new else self.state


_recipes: Memo[Recipe | _NoRecipe] = Memo(MAX_BYTES)
_blueprints: Memo[Blueprint] = Memo(MAX_BYTES // 4)
_seen: set[int] = set()


def forget_recipes() -> None:
    _recipes.clear()
    _blueprints.clear()


def follow(key: Hashable, values: Values, new: list[object]) -> State | None:
    """Return the state of a query after a call, or None if Django has to make the call.

    `key` stands for the query's recipe and the call, apart from `new`, which is the values in its arguments.
    """
    found = _recipes.get(key)
    if found is _NoRecipe.BY_VALUE:
        found, new = _recipes.get((key, *new)), []
    if type(found) is not Recipe:
        return None
    found.uses += 1
    if is_check_due(found.uses):
        return None
    return found.state_after(values, new) if values or new else found.state


@dataclass
class Lesson:
    """A call that Django has just made, on the query that `recipe` built with `values`."""

    recipe: Recipe
    values: Values
    key: Hashable
    new: list[object]
    call: Call
    # What Django made of it.
    query: Query
    result: object = None

    def learn(self) -> State | None:
        """Make the call's recipe, or check the one that it has. Return the query's state under it."""
        if Parameter in map(type, self.values):  # it is a subquery, and the recipe around it is being made
            return None
        found = _recipes.get(self.key)
        if found is None and self._comes_again():
            found = self._keep(self._new_recipe())
        elif isinstance(found, Recipe) and not self._agrees_with(found):
            report_difference(self.query.get_meta().model)
            found = self._keep(_NoRecipe.NEVER)
        if found is _NoRecipe.BY_VALUE:
            self.key, self.new = (self.key, *self.new), []
            return self.learn()
        return found.state_after(self.values, self.new) if isinstance(found, Recipe) else None

    def _comes_again(self) -> bool:
        """The calls that follow a recipe which has just been made need not be seen twice themselves."""
        if not self.recipe.uses or (call := hash(self.key)) in _seen:
            return True
        if len(_seen) >= MAX_SEEN:
            _seen.clear()
        _seen.add(call)
        return False

    def _new_recipe(self) -> Recipe | _NoRecipe:
        """Make the call again, on copies. No code but Django's took part in it, so none runs twice."""
        shortcuts.review()  # or a patch that is there only for a moment might be learned, and outlast itself
        if shortcuts.RECIPES.cause or not (_can_be_kept(self.query) and can_be_shared(self.result)):
            return _NoRecipe.NEVER
        failure = _NoRecipe.BY_VALUE if self.new else _NoRecipe.NEVER
        markers = Markers(len(self.values), self.new) if self.new else None
        try:
            query, result = self.call(self.recipe.copy(), Copier(markers))
        except Exception:  # Django has refused a marker
            return failure
        if markers and not markers.replace_in(walk(query)):
            return failure
        for lookup in (each for each in walk(query) if isinstance(each, Lookup)):
            vars(lookup).pop("_constructor_args", None)  # they are this caller's values, or their markers
        recipe = Recipe(query, result)
        recipe.conversions = markers.conversions if markers else {}
        return recipe if self._agrees_with(recipe) else failure

    def _agrees_with(self, recipe: Recipe) -> bool:
        state = recipe.state_after(self.values, self.new)
        return state is not None and is_same(
            (recipe.build(state[VALUES]), recipe.result), (self.query, self.result)
        )

    def _keep(self, found: Recipe | _NoRecipe) -> Recipe | _NoRecipe:
        size = _RECIPE_BYTES + 2 * size_of(self.key)  # the query holds the key's values again
        if isinstance(found, Recipe):
            size += _NODE_BYTES * len(list(walk(found.query)))
        return _recipes.put(self.key, found, size)


def _can_be_kept(query: Query) -> bool:
    others = (value for name, value in vars(query).items() if name not in MUTABLE)
    return all(isinstance(each, _IMMUTABLE) for each in others) and can_be_shared(query)
