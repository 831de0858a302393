"""Tells whether Django would resolve an expression in the same way for every caller."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.db.models import Lookup, Model, Transform, Value
from django.db.models.expressions import Col
from django.db.models.fields.related_lookups import RelatedIn, RelatedLookupMixin
from django.db.models.sql import Query
from django.db.models.sql.datastructures import Join
from django.db.models.sql.subqueries import AggregateQuery
from django.utils.functional import Promise

from cacheguard.adapters.context import is_restricted
from cacheguard.adapters.where import children_of, walk
from cacheguard.recipes.freezing import RECIPE
from cacheguard.schema.policies import is_djangos

_ITERABLES = (list, tuple, set, frozenset, dict)
_PREPARING = ("get_prep_value", "get_db_prep_value", "to_python")


def is_resolved_alike_again(node: object) -> bool:
    """Any code but Django's own may depend on the moment, or on who asks."""
    if isinstance(node, Value):
        return (field := vars(node).get("output_field")) is None or prepares_plainly(field)
    if isinstance(node, Query):
        orders = (each for term in node.order_by for each in walk(term))
        is_stock = RECIPE in vars(node) or type(node) in (Query, AggregateQuery)
        return is_stock and not (
            any(isinstance(each, Query) for each in orders) or _may_hold_restriction(node)
        )
    if isinstance(node, Col):
        return is_djangos(node.target, "get_transform")
    if isinstance(node, Transform) and not type(node).__module__.startswith("django."):
        return False  # a name such as `title__translated` may have made it, with the current language
    if not isinstance(node, Lookup):
        return not hasattr(node, "resolve_expression") or is_djangos(node, "resolve_expression")
    field = getattr(node.lhs, "_output_field_or_none", None)
    if not type(node).__module__.startswith("django.") or not (field is None or prepares_plainly(field)):
        return False
    arguments, _ = vars(node).get("_constructor_args", ((), {}))
    given = [part for each in arguments for part in (each if isinstance(each, _ITERABLES) else [each])]
    if any(isinstance(each, Model) for each in given):  # any other lookup would take its text
        return isinstance(node, RelatedLookupMixin | RelatedIn)
    return not any(isinstance(each, Query) for each in children_of(node)[2:])  # as in a list of subqueries


def is_ordered_alike_again(terms: Iterable[object]) -> bool:
    """An ordering is resolved at each compile. A lazy name in it may follow the language, for one."""
    nodes = (node for term in terms for node in walk(term))
    return all(is_resolved_alike_again(node) and not isinstance(node, Promise) for node in nodes)


def _may_hold_restriction(query: Query) -> bool:
    """`exclude()` across a relation makes a subquery from the far table, with the join's own condition."""
    joins = [each for each in vars(query)["alias_map"].values() if isinstance(each, Join)]
    if len(vars(query)["alias_map"]) - len(joins) < 2:
        return False
    models: list[Any] = [query.model, *(each.join_field.related_model for each in joins)]  # type: ignore[attr-defined]
    fields = (each for model in models for each in model._meta.get_fields(include_hidden=True))
    return any(is_restricted(getattr(each, "field", each)) for each in fields)


def _targets_of(field: object) -> Sequence[object]:
    """Return the fields that a relation, followed either way, is compared by. Any other field has none."""
    paths = getattr(field, "path_infos", None)
    return paths[-1].target_fields if paths else ()


def prepares_plainly(field: object) -> bool:
    """Return whether only Django's own code prepares the field's values for the database."""
    inner = (getattr(field, "output_field", None), getattr(field, "base_field", None))
    parts = (*_targets_of(field), *getattr(field, "fields", ()), *filter(None, inner))
    methods = (name for name in _PREPARING if hasattr(field, name))
    return all(is_djangos(field, name) for name in methods) and all(map(prepares_plainly, parts))
