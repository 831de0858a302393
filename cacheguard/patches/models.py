"""Patches to how Django saves, deletes, validates and refreshes. Its reads for those bypass the cache."""

from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

from django.apps import apps
from django.db.models import Model
from django.db.models.deletion import Collector
from django.db.models.fields import related_descriptors
from django.db.models.sql.compiler import SQLUpdateCompiler

from cacheguard.patches import compilers, querysets
from cacheguard.patches.patching import wrap
from cacheguard.reads.admission import bypassing, request
from cacheguard.reasons import Reason
from cacheguard.writes import staleness

T = TypeVar("T")

_MANAGER_FACTORIES = ("create_forward_many_to_many_manager", "create_reverse_many_to_one_manager")
# These list a relation's members to work out which rows to change.
_CHANGING = ("set", "set_base", "_add_items", "_clear", "_clear_base", "_remove_items", "clear")


@cache
def install() -> None:
    compilers.install()
    querysets.install()
    wrap(Model, "refresh_from_db", _refresh)
    for name in ("clean_fields", "validate_unique", "validate_constraints"):
        wrap(Model, name, _validate)
    for owner, name in ((Model, "_save_table"), (Collector, "collect"), (SQLUpdateCompiler, "pre_sql_setup")):
        wrap(owner, name, _for_a_write)
    for name in _MANAGER_FACTORIES:
        wrap(related_descriptors, name, _create_manager)  # type: ignore[arg-type]
    if apps.is_installed("django.contrib.contenttypes"):
        from django.contrib.contenttypes import fields

        wrap(fields, "create_generic_related_manager", _create_manager)  # type: ignore[arg-type]
    for model in apps.get_models():
        for descriptor in vars(model).values():
            if isinstance(descriptor, related_descriptors.ReverseManyToOneDescriptor):
                vars(descriptor).pop("related_manager_cls", None)  # it was made before the patch


def _bypass(reason: str, method: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    token = bypassing.set(reason)
    try:
        return method(*args, **kwargs)
    finally:
        bypassing.reset(token)


_for_a_write = partial(_bypass, Reason.FOR_A_WRITE)


def _validate(validate: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """A request that may not write, such as a GET, validates only to decide what it shows."""
    if (current := request.get()) is not None and not current.may_write:
        return validate(*args, **kwargs)
    return _bypass(Reason.VALIDATION, validate, *args, **kwargs)


def _create_manager(create: Callable[..., type], /, *args: object, **kwargs: object) -> type:
    manager = create(*args, **kwargs)
    for name in vars(manager).keys() & _CHANGING:
        wrap(manager, name, _for_a_write)
    return manager


def _refresh(refresh: Callable[..., None], instance: Model, /, *args: object, **kwargs: object) -> None:
    _bypass(Reason.REFRESH, refresh, instance, *args, **kwargs)
    if (args[1] if len(args) > 1 else kwargs.get("fields")) is None:
        staleness.unmark(instance)
