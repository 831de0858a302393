"""What a recipe may hold: immutable values and Django's own classes, and nothing else in any clause.

Any other code may depend on the moment, or on who asks, so it has to run for every caller.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import (
    DateTimeField,
    Field,
    ForeignObjectRel,
    JSONField,
    Lookup,
    Model,
    Q,
    QuerySet,
    Value,
)
from django.db.models.expressions import Col, RawSQL
from django.db.models.fields.related_lookups import RelatedIn, RelatedLookupMixin
from django.db.models.sql import Query
from django.db.models.sql.datastructures import Join
from django.db.models.sql.where import ExtraWhere
from django.utils.functional import cached_property

from cacheguard.adapters.context import is_restricted
from cacheguard.adapters.determinism import is_known_class
from cacheguard.adapters.where import children_of, walk
from cacheguard.schema.stock import is_djangos

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, Decimal, UUID})
_IMMUTABLE |= {date, datetime, time, timedelta, timezone, ZoneInfo}
COLLECTIONS = frozenset({tuple, list, set, frozenset})
_MUTABLE = (dict, list, set)
# Attributes that Django works out from the others, or that only say how an object was made.
DERIVED = frozenset(
    {"_annotation_select_cache", "_constructor_args", "_extra_select_cache", "convert_value", "identity"}
)


def _attributes(node: object) -> dict[str, object]:
    """Copied first, since another thread may be adding a cached property to a shared expression."""
    return {name: value for name, value in vars(node).copy().items() if name not in DERIVED}


def _items(collection: Any) -> Iterator[object]:
    return iter(collection.items() if type(collection) is dict else collection)


def can_be_shared(value: Any, seen: set[int] | None = None) -> bool:
    """Return whether the value, and all that it holds, means the same to every caller."""
    kind: type = type(value)
    seen = set() if seen is None else seen
    if kind in _IMMUTABLE or issubclass(kind, Enum) or id(value) in seen:
        return True
    if kind in COLLECTIONS or kind is dict:
        return all(can_be_shared(each, seen) for each in _items(value))
    if issubclass(kind, type):
        return issubclass(value, Model) or is_known_class(value)
    if issubclass(kind, Field | ForeignObjectRel):  # without a model, it is an expression's output_field
        return hasattr(value, "model") or (is_known_class(kind) and "instance_lookups" not in vars(value))
    seen.add(id(value))
    return (
        is_known_class(kind)
        and not issubclass(kind, Model | QuerySet)
        and is_resolved_alike_again(value)
        and not _has_callers_container(value)
        and all(can_be_shared(each, seen) for each in _attributes(value).values())
    )


def _has_callers_container(node: object) -> bool:
    """Django reads such a dict or list only when it compiles, and its owner may change it until then."""
    if isinstance(node, Lookup):  # its lists are copies
        return _contains(node.rhs, (dict,))
    if isinstance(node, Q):
        return any(_contains(each, _MUTABLE) for each in node.children)
    if isinstance(node, RawSQL | ExtraWhere):
        return _contains(node.params, _MUTABLE)
    return isinstance(node, Value) and _contains(node.value, _MUTABLE)


def _contains(value: Any, kinds: tuple[type, ...]) -> bool:
    kind = type(value)
    return kind in kinds or (kind in COLLECTIONS and any(_contains(each, kinds) for each in value))


def is_resolved_alike_again(node: object) -> bool:
    """Return whether no code of the project's took part in making this one of Django's nodes."""
    if isinstance(node, Query):
        if any("%" in name for name in (*node.annotations, *node.extra, *(node.selected or ()))):
            return False  # Django 6 warns of such an alias
        # A subquery in an ordering is resolved only when it is compiled.
        orders = (each for term in node.order_by for each in walk(term))
        has_subquery = any(isinstance(each, Query) for each in orders)
        return _has_plain_columns(node.model) and not (has_subquery or _may_hold_restriction(node))
    if isinstance(node, Value):
        return (field := vars(node).get("output_field")) is None or prepares_plainly(field)
    if isinstance(node, Col):  # a name such as `title__translated` may follow the current language
        return is_djangos(node.target, "get_transform", "get_lookup")
    if isinstance(node, Join):
        relation: Any = node.join_field
        is_plain = is_djangos(relation, "get_joining_fields", "get_path_info")
        return is_plain and _has_plain_columns(relation.related_model)
    return not isinstance(node, Lookup) or _compares_plainly(node)


def _has_plain_columns(model: Any) -> bool:
    """A virtual field may stand for another column for each caller, and leave no trace of itself."""
    fields = model._meta.get_fields() if model else ()
    return all(is_djangos(each, "get_col") for each in fields)


def _compares_plainly(lookup: Lookup[object]) -> bool:
    field = getattr(lookup.lhs, "_output_field_or_none", None)
    if field is not None and not prepares_plainly(field):
        return False
    arguments, _ = vars(lookup).get("_constructor_args", ((), {}))
    given = [part for each in arguments for part in (each if type(each) in COLLECTIONS else [each])]
    if isinstance(field, DateTimeField) and any(type(each) in (date, str) for each in given):
        return False  # Django warns of each that has no time zone
    if isinstance(field, JSONField) and any(each is None for each in given):
        return False  # Django 6.1 warns of it
    if any(not isinstance(each, Query) and isinstance(each, Model) for each in given):
        return isinstance(lookup, RelatedLookupMixin | RelatedIn)  # any other would take its text
    return not any(isinstance(each, Query) for each in children_of(lookup)[2:])  # as in a list of subqueries


def _may_hold_restriction(query: Query) -> bool:
    """`exclude()` across a relation makes a subquery from the far table, with the join's own condition."""
    joins = [each for each in query.alias_map.values() if isinstance(each, Join)]
    if len(query.alias_map) - len(joins) < 2:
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
    is_plain = is_djangos(field, "get_prep_value", "get_db_prep_value", "to_python")
    return is_plain and all(map(prepares_plainly, parts))


def is_same(ours: Any, theirs: Any) -> bool:
    """Return whether two queries, or parts of them, hold the same. `==` leaves much of them out."""
    kind: Any = type(ours)
    if issubclass(kind, Query) and isinstance(theirs, Query):
        # `__class__` builds a query that is deferred.
        return ours.__class__ is theirs.__class__ and _have_same_attributes(ours, theirs)
    if id(ours) == id(theirs) or kind is not type(theirs):
        return id(ours) == id(theirs)
    if kind in _IMMUTABLE or kind in (set, frozenset):
        return bool(ours == theirs)
    if kind in COLLECTIONS or kind is dict:
        return len(ours) == len(theirs) and all(map(is_same, _items(ours), _items(theirs)))
    if issubclass(kind, Field):
        return not hasattr(ours, "model") and is_same(ours.deconstruct()[1:], theirs.deconstruct()[1:])
    return is_known_class(kind) and _have_same_attributes(ours, theirs)


def _have_same_attributes(ours: object, theirs: object) -> bool:
    first, second, kind = _attributes(ours), _attributes(theirs), type(ours)
    for name in first.keys() | second.keys():
        default = getattr(kind, name, first)
        is_computed = type(default) is cached_property and not (name in first and name in second)
        if not is_computed and not is_same(first.get(name, default), second.get(name, default)):
            return False
    return True
