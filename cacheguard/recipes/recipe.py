"""What sequences of calls on a queryset have built before.

There is a recipe for each sequence that has succeeded twice, whatever the values of its parameters were. It
keeps the query that the calls built, and leads to the recipes of the calls that have followed.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.db.models import Lookup
from django.db.models.expressions import ResolvedOuterRef
from django.db.models.sql import Query
from django.db.models.sql.where import WhereNode

from cacheguard.adapters.where import Values, has_parameters, walk
from cacheguard.core.local.sizes import size_of
from cacheguard.memo import Memo
from cacheguard.recipes.copying import can_be_filled, copy_to_compile, unshared
from cacheguard.recipes.freezing import RECIPE, VALUES, Copier, Unfreezable, freeze, freeze_condition
from cacheguard.recipes.parameters import Conversion, Probes, with_placeholders, with_values
from cacheguard.recipes.resolving import is_resolved_alike_again
from cacheguard.schema.types import ModelClass

# The memory of all recipes together. One is estimated by its arguments and the nodes of its expressions.
MAX_BYTES = 32 * 2**20
_RECIPE_BYTES, _NODE_BYTES = 1500, 300
# Calls that were seen once. Most of them never come again.
MAX_SEEN = 100_000

MUTABLE = frozenset(
    """alias_map alias_refcount annotation_select_mask annotations combined_queries deferred_loading
    external_aliases extra extra_select_mask select_related selected table_map used_aliases where
    _annotation_select_cache _extra_select_cache _filtered_relations _lookup_joins""".split()
)
_IMMUTABLE = (type(None), bool, int, str, tuple, frozenset, type)
# Django changes a subquery when it compiles it, and a lookup when it resolves the OuterRef in it.
_CHANGED_IN_PLACE = (Query, ResolvedOuterRef)

# A query's attributes, with RECIPE and VALUES.
State = dict[str, Any]


@dataclass(frozen=True, eq=False, slots=True)
class Method:
    """A method of `Query` that is followed."""

    function: Callable[..., object]
    # Whether it changes the query's expressions, and whether its first argument is a filter's condition.
    resolves: bool = False
    filters: bool = False
    freeze: Callable[[object, Any], Hashable] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "freeze", freeze_condition if self.filters else freeze)


class _Refusal:
    """Stands for a recipe that can't be kept."""


class Recipe:
    """What one sequence of calls builds. Its query is never changed, and never compiled."""

    __slots__ = ("conversions", "is_new", "is_shallow", "memo", "query", "result", "state")

    def __init__(self, query: Query, result: object = None, is_shallow: bool = True) -> None:
        self.query = query
        self.state = vars(query)
        self.state.update({RECIPE: self, VALUES: ()})
        # What the last call returned, and how the values of its parameters are made of its arguments.
        self.result = result
        self.conversions: dict[int, Conversion] = {}
        # Whether a clone of the query shares nothing that has to be changed.
        self.is_shallow = is_shallow
        # Until its calls come again. The calls that follow them need not be seen twice themselves.
        self.is_new = True
        # What `Select` has worked out of the query.
        self.memo: dict[Hashable, Any] = {}

    @classmethod
    def blank(cls, model: ModelClass) -> "Recipe":
        recipe = cls(Query(model).chain())
        recipe.is_new = False
        return recipe

    def state_with(self, values: Values) -> State:
        return {**self.state, VALUES: values} if values else self.state

    def build(self, values: Values) -> Query:
        """Return the query that Django builds with these values. It shares nothing which Django changes."""
        return self._copy(partial(with_values, values))

    def build_template(self) -> Query:
        """Return a query that compiles to the parameters of a `Template`."""
        return self._copy(with_placeholders)

    def _copy(self, fill: Callable[[Any], None] = lambda lookup: None) -> Query:
        query: Query = copy_to_compile(self.query) if self.is_shallow else unshared(self.query, fill)
        del vars(query)[RECIPE], vars(query)[VALUES]
        return query

    def follow(
        self, values: Values, method: Method, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> State | None:
        """Return the state of the query after this call, or None if Django has to make the call."""
        new: list[object] = []
        collected = new if method.resolves else None
        step: tuple[Hashable, ...] = (self, method)
        try:
            for each in args:
                step += (method.freeze(each, collected),)
            if kwargs:
                step = (step, freeze(kwargs, collected))
            known = _recipes.get(step)
        except (Unfreezable, RecursionError, TypeError, ValueError):  # the last two for a malformed `Q`
            return None
        found = known or self._learn(step, method, args, kwargs, Probes(len(values), new))
        if new and type(found) is _Refusal:  # they are more than parameters, so each has a recipe of its own
            step, new = (step, None, *new), []
            known = _recipes.get(step)
            found = known or self._learn(step, method, args, kwargs, None)
        if type(found) is not Recipe:
            return None
        found.is_new = known is None
        if found.conversions:
            try:
                for index, convert in found.conversions.items():
                    new[index - len(values)] = convert(new[index - len(values)])
            except ValueError:
                return None
        return {**found.state, VALUES: (*values, *new)} if values or new else found.state

    def _learn(
        self,
        step: Hashable,
        method: Method,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        probes: Probes | None,
    ) -> "Recipe | _Refusal | None":
        """Make the call on a copy of our query, unless it is seen for the first time."""
        if not (self.is_new or _comes_again(hash(step))):
            return None
        query, copier = self._copy(), Copier(probes if method.resolves else None)
        try:
            given = list(map(copier.copy_condition if method.filters else copier.copy, args))
            result = method.function(query, *given, **copier.copy(kwargs))
        except Exception:  # if the real values are at fault too, Django raises it again, in its own place
            return self._keep(step, None)
        is_fit = not any(map(has_parameters, walk(result)))
        if is_fit and method.resolves and probes:
            is_fit = probes.replace_in(walk(query))
        conversions = probes.conversions if probes else {}
        return self._keep(step, query if is_fit else None, result, method.resolves, conversions)

    def derived(self, name: Hashable, derive: Callable[[Query], Query | None]) -> "Recipe | None":
        """Return the recipe of the query that `derive` makes of ours, for which `name` stands."""
        step = (self, name)
        known = _recipes.get(step)
        found = known or self._keep(step, derive(self._copy()), resolves=True)
        if type(found) is not Recipe:
            return None
        found.is_new = known is None
        return found

    def _keep(
        self,
        step: Hashable,
        query: Query | None,
        result: object = None,
        resolves: bool = False,
        conversions: dict[int, Conversion] | None = None,
    ) -> "Recipe | _Refusal":
        """Keep the query that the step has made of a copy of ours, unless it could turn out otherwise."""
        size, nodes = _RECIPE_BYTES + 2 * size_of(step), list(walk(query))  # the query holds the values again
        if query is None or not _can_be_kept(query, nodes, resolves):
            return _recipes.put(step, _Refusal(), size)
        state = vars(query)
        for name in MUTABLE.intersection(state, self.state):  # to save memory
            if _is_same(state[name], self.state[name]):
                state[name] = self.state[name]
        is_shallow = not any(
            isinstance(each, _CHANGED_IN_PLACE) or has_parameters(each) for each in nodes[1:]
        )
        recipe = Recipe(query, result, is_shallow)
        recipe.conversions = conversions or {}
        return _recipes.put(step, recipe, size + _NODE_BYTES * len(nodes) * resolves)


_recipes: Memo[Recipe | _Refusal] = Memo(MAX_BYTES)
_seen: set[int] = set()


def _comes_again(call: int) -> bool:
    if call in _seen:
        return True
    if len(_seen) >= MAX_SEEN:
        _seen.clear()
    _seen.add(call)
    return False


def _can_be_kept(query: Query, nodes: list[object], resolves: bool) -> bool:
    parts = (value for name, value in vars(query).items() if name not in MUTABLE and name != "inner_query")
    if not all(isinstance(each, _IMMUTABLE) for each in parts):
        return False
    if resolves and not all(map(is_resolved_alike_again, nodes)):
        return False
    for lookup in (each for each in nodes if isinstance(each, Lookup)):
        vars(lookup).pop("_constructor_args", None)  # they are the first caller's values, or their probes
    return can_be_filled(query)


def _is_same(new: object, old: object) -> bool:
    """By the identity of what they hold: two expressions or joins can be equal and still differ."""
    if isinstance(new, WhereNode) and isinstance(old, WhereNode):
        is_alike = (new.connector, new.negated, len(new)) == (old.connector, old.negated, len(old))
        return is_alike and all(map(_is_same, new.children, old.children))
    if type(new) is dict and type(old) is dict:
        return list(new) == list(old) and all(map(_is_same, new.values(), old.values()))
    return new is old or (type(new) in (set, int) and new == old)
