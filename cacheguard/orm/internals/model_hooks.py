"""Patches to models and relations: which of Django's own reads are served, and which never are."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from django.apps import apps
from django.db.models import Model
from django.db.models.deletion import Collector
from django.db.models.fields.related_descriptors import (
    ForwardManyToOneDescriptor,
    ReverseManyToOneDescriptor,
    ReverseOneToOneDescriptor,
)

from cacheguard.core.errors import Bypass
from cacheguard.orm.admission import bypassing
from cacheguard.orm.internals.patching import wrap
from cacheguard.orm.internals.queryset import for_a_write, guard
from cacheguard.orm.managers import serve_through_own_managers
from cacheguard.orm.reads import staleness
from cacheguard.orm.reads.routing import policy_of
from cacheguard.orm.schema.tables import registry


@cache
def install() -> None:
    for descriptor in (ForwardManyToOneDescriptor, ReverseOneToOneDescriptor):
        wrap(descriptor, "get_queryset", _follow_relation)
    wrap(Model, "refresh_from_db", _refresh)
    for name in ("clean_fields", "validate_unique", "validate_constraints"):
        wrap(Model, name, _validate)
    # These read through the base manager, which `Meta.base_manager_name` may make a guarded one.
    wrap(Model, "_do_update", _update_row)
    wrap(Collector, "related_objects", _find_dependants)
    if apps.is_installed("django.contrib.contenttypes"):
        from django.contrib.contenttypes.fields import GenericRelation

        wrap(GenericRelation, "bulk_related_objects", _find_dependants)
    if apps.is_installed("django.contrib.admin"):
        from django.contrib.admin.options import BaseModelAdmin

        wrap(BaseModelAdmin, "get_queryset", _administer)


def _follow_relation(get_queryset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    queryset = get_queryset(*args, **kwargs)
    return guard(queryset) if queryset.model in registry().guarded else queryset


def _update_row(update: Callable[..., Any], instance: Model, base_qs: Any, *args: Any, **kwargs: Any) -> Any:
    return update(instance, for_a_write(base_qs), *args, **kwargs)


def _find_dependants(find: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return for_a_write(find(*args, **kwargs))


def _administer(get_queryset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The admin saves what it shows."""
    queryset = get_queryset(*args, **kwargs)
    with suppress(Bypass):
        policy = policy_of(queryset.model)
        if policy.max_stale or policy.fallback is not None:
            return for_a_write(queryset)
    return queryset


def _bypass(reason: str, call: Callable[[], object]) -> None:
    token = bypassing.set(reason)
    try:
        call()
    finally:
        bypassing.reset(token)


def _refresh(refresh: Callable[..., None], instance: Model, /, *args: Any, **kwargs: Any) -> None:
    _bypass("refresh_from_db", lambda: refresh(instance, *args, **kwargs))
    fields = args[1] if len(args) > 1 else kwargs.get("fields")
    if fields is None:
        staleness.unmark(instance)


def _validate(validate: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    _bypass("validation", lambda: validate(*args, **kwargs))


def serve_listed_models() -> None:
    listed = tuple(registry().guarded)
    for model in apps.get_models():
        if issubclass(model, listed):
            serve_through_own_managers(model)
        for descriptor in vars(model).values():
            if listed and isinstance(descriptor, ReverseManyToOneDescriptor):
                # It is a subclass of the related model's manager, as that was when first asked for.
                vars(descriptor).pop("related_manager_cls", None)
