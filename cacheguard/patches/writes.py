"""Patches to how Django writes: it gets the compilers of `dml`, and protects instances from the cache."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from django.db import connections, router
from django.db.models import Model, QuerySet

from cacheguard.orm import maintenance
from cacheguard.patches.dml import being_saved, naming
from cacheguard.writes import staleness
from cacheguard.writes.lost_updates import Writing, protect
from cacheguard.writes.predictions import save_protected

SAVE_PARAMETERS = ("raw", "force_insert", "force_update", "using", "update_fields")


def find_compiler(find: Callable[..., type], operations: object, /, *args: Any, **kwargs: Any) -> type:
    compiler = find(operations, *args, **kwargs)
    return naming(args[0] if args else kwargs.get("compiler_name"), compiler)


def save_base(save: Callable[..., object], instance: Model, /, *args: Any, **kwargs: Any) -> object:
    given = dict(zip(SAVE_PARAMETERS, args, strict=False), **kwargs)
    fields, is_new = given.get("update_fields"), instance._state.adding
    staleness.refuse_old_values(instance, fields)
    token = being_saved.set(instance)
    try:
        if staleness.reads_of(instance) and not given.get("force_insert"):
            using = given.get("using") or router.db_for_write(type(instance), instance=instance)
            # Django itself names the fields of an instance that has deferred ones.
            is_deliberate = fields is not None and not instance.get_deferred_fields()
            writing = Writing(fields, fields is None and not given.get("force_update"), is_deliberate)
            return save_protected(
                partial(save, instance, *args, **kwargs), instance, connections[using], writing
            )
        result = save(instance, *args, **kwargs)
    finally:
        being_saved.reset(token)
    if is_new:
        maintenance.store_created(instance)
    return result


def reusable_argument(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """Return an argument. An iterator is replaced by a list, so that Django can still go through it."""
    if position < len(args):
        if isinstance(args[position], Iterator):
            args[position] = list(args[position])
        return args[position]
    if isinstance(kwargs.get(name), Iterator):
        kwargs[name] = list(kwargs[name])
    return kwargs.get(name)


def bulk_update(update: Callable[..., int], queryset: QuerySet[Model], /, *args: Any, **kwargs: Any) -> int:
    listed = list(args)
    objs, fields = (
        reusable_argument(listed, kwargs, 0, "objs"),
        reusable_argument(listed, kwargs, 1, "fields"),
    )
    if fields and isinstance(objs, Iterable) and isinstance(fields, Collection):  # or Django raises its error
        instances = [each for each in objs if isinstance(each, queryset.model._meta.concrete_model or Model)]
        for instance in instances:
            staleness.refuse_old_values(instance, fields)
        if served := list(filter(staleness.reads_of, instances)):
            protect(served, connections[maintenance.database_of(queryset)], Writing(fields))
    return update(queryset, *listed, **kwargs)
