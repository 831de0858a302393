"""What sequences of calls on a queryset have built before.

There is a recipe for each sequence that has succeeded twice, whatever the values of its parameters were. It
keeps the query that the calls built, and leads to the recipes of the calls that have followed.
"""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any

from django.db.models import Lookup, Model, Transform, Value
from django.db.models.expressions import Col, ResolvedOuterRef
from django.db.models.fields.related_lookups import RelatedIn, RelatedLookupMixin
from django.db.models.sql import Query
from django.db.models.sql.subqueries import AggregateQuery
from django.db.models.sql.where import WhereNode

from cacheguard.core.local.sizes import size_of
from cacheguard.orm.internals.freezing import RECIPE, VALUES, Copier, Unfreezable, freeze, freeze_condition
from cacheguard.orm.internals.parameters import Conversion, Probes, with_placeholders, with_values
from cacheguard.orm.internals.where import Values, children_of, has_parameters, walk
from cacheguard.orm.memo import Memo
from cacheguard.orm.schema.selection import is_djangos
from cacheguard.orm.types import ModelClass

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
_ITERABLES = (list, tuple, set, frozenset, dict)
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
        query: Query = copy_to_compile(self.query) if self.is_shallow else _unshared(self.query, fill)
        del vars(query)[RECIPE], vars(query)[VALUES]
        return query

    def follow(
        self, values: Values, method: Method, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> State | None:
        """Return the state of the query after this call, or None if Django has to make the call."""
        new: list[object] = []
        collected = repeat(new if method.resolves else None)
        try:
            step: tuple[Hashable, ...] = (self, method, *map(method.freeze, args, collected))
            if kwargs:
                step = (step, *map(freeze, kwargs.items(), collected))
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
        # An ordering is resolved later, so it would keep the instances themselves.
        is_fit = (method.resolves or not copier.has_instances) and not any(map(has_parameters, walk(result)))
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
    return (
        all(isinstance(each, _IMMUTABLE) for each in parts)
        and (not resolves or all(map(is_resolved_alike_again, nodes)))
        and not (any(map(has_parameters, nodes)) and any(map(_hides_a_subquery, nodes)))
    )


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


def _unshared(node: Any, fill: Callable[[Any], None]) -> Any:
    """Copy a query, and every expression on the way down to its subqueries, OuterRefs and parameters.

    `fill` is given the copy of each lookup that has parameters.
    """
    if isinstance(node, Query):
        query: Any = copy_to_compile(node)
        query.where = _unshared(query.where, fill)
        query.annotations = {name: _unshared(each, fill) for name, each in query.annotations.items()}
        query.combined_queries = tuple([_unshared(each, fill) for each in query.combined_queries])
        if isinstance(node, AggregateQuery):
            query.inner_query = _unshared(node.inner_query, fill)
        return query
    if has_parameters(node):
        lookup = object.__new__(type(node))  # much sooner than copy()
        vars(lookup).update(vars(node))
        fill(lookup)
        return lookup
    sources: list[object] = getattr(node, "get_source_expressions", list)()
    copies = [_unshared(each, fill) for each in sources]
    if all(map(is_, copies, sources)) and not any(isinstance(each, ResolvedOuterRef) for each in sources):
        return node
    copied = copy(node)
    copied.set_source_expressions(copies)
    return copied


def _hides_a_subquery(node: object) -> bool:
    """Return whether a query has a subquery where `_unshared` would not find its parameters."""
    if not isinstance(node, Query):
        return False
    grouped = node.group_by if isinstance(node.group_by, tuple) else ()
    terms = (*node.select, *grouped, *(node.selected or {}).values())
    return any(isinstance(each, Query) for term in terms for each in walk(term))


def is_resolved_alike_again(node: object) -> bool:
    """Any code but Django's own may depend on the moment, or on who asks."""
    if isinstance(node, Value):
        return (field := vars(node).get("output_field")) is None or _prepares_plainly(field)
    if isinstance(node, Query):
        orders = (each for term in node.order_by for each in walk(term))
        return (RECIPE in vars(node) or type(node) in (Query, AggregateQuery)) and not any(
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
