"""Every hook into Django: its signals, and the few methods for which it has none."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.base.operations import BaseDatabaseOperations
from django.db.backends.signals import connection_created
from django.db.models import Model
from django.db.models.deletion import Collector
from django.db.models.fields.related_descriptors import (
    ForwardManyToOneDescriptor,
    ReverseManyToOneDescriptor,
    ReverseOneToOneDescriptor,
)
from django.db.models.signals import class_prepared, post_migrate, post_save, pre_save

from cacheguard.core.errors import Bypass
from cacheguard.core.pins import Pins
from cacheguard.orm import process, staleness, upkeep
from cacheguard.orm.answering import bypassing
from cacheguard.orm.compilers import naming
from cacheguard.orm.manager import serve_through_own_managers
from cacheguard.orm.notes import Notes
from cacheguard.orm.queryset import for_a_write, guard
from cacheguard.orm.routing import policy_of
from cacheguard.orm.tables import listed_models, registry
from cacheguard.orm.tracker import tracker_of

_SETTINGS = frozenset({"CACHEGUARD", "CACHES", "DATABASES", "INSTALLED_APPS", "TIME_ZONE", "USE_TZ"})


def install(config: AppConfig) -> None:
    _wrap_methods()
    for alias, database in settings.DATABASES.items():
        process.tests.real_names.setdefault(alias, database.get("NAME", ""))
    Pins.resolve = staticmethod(upkeep.pinnable)
    connection_created.connect(_on_connection)
    setting_changed.connect(_on_setting)
    class_prepared.connect(_on_model)
    post_migrate.connect(_on_migrate, sender=config)
    pre_save.connect(staleness.refuse_old_values)
    post_save.connect(upkeep.read_back)
    for connection in connections.all(initialized_only=True):
        tracker_of(connection)
    registry.cache_clear()
    _serve_listed_models()


def _serve_listed_models() -> None:
    listed = tuple(listed_models())
    for model in apps.get_models():
        if issubclass(model, listed):
            serve_through_own_managers(model)
        for descriptor in vars(model).values():
            if listed and isinstance(descriptor, ReverseManyToOneDescriptor):
                # It is a subclass of the related model's manager, as that was when first asked for.
                vars(descriptor).pop("related_manager_cls", None)


def _on_connection(connection: Any, **_: Any) -> None:
    process.notice_connection(connection)
    tracker_of(connection).connected()


def _on_setting(setting: str, **_: Any) -> None:
    if setting in _SETTINGS:
        process.reset()
        if apps.ready:
            _serve_listed_models()


def _on_model(sender: Any, **_: Any) -> None:
    if sender._meta.apps is apps:
        process.notice_model()


def _on_migrate(using: str, plan: Any = None, **_: Any) -> None:
    """Until the record table existed, a write that Redis missed left no record."""
    connection = connections[using]
    if any(migration.app_label == "cacheguard" for migration, _ in plan or ()) and process.current().tracks(
        connection
    ):
        names = process.current().database(connection).slots

        def note(notes: Notes) -> None:
            for table in registry().tables.values():
                notes.add_table(names, table)

        connection.ensure_connection()
        tracker_of(connection).invalidate(note)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs)))


@cache
def _wrap_methods() -> None:
    # On the class, because a connection's first statement is compiled before the connection announces itself.
    _wrap(BaseDatabaseOperations, "compiler", _find_compiler)
    for descriptor in (ForwardManyToOneDescriptor, ReverseOneToOneDescriptor):
        _wrap(descriptor, "get_queryset", _follow_relation)
    _wrap(Model, "refresh_from_db", _refresh)
    for name in ("clean_fields", "validate_unique", "validate_constraints"):
        _wrap(Model, name, _validate)
    # These read through the base manager, which `Meta.base_manager_name` may make a guarded one.
    _wrap(Model, "_do_update", _update_row)
    _wrap(Collector, "related_objects", _find_dependants)
    if apps.is_installed("django.contrib.contenttypes"):
        from django.contrib.contenttypes.fields import GenericRelation

        _wrap(GenericRelation, "bulk_related_objects", _find_dependants)
    if apps.is_installed("django.contrib.admin"):
        from django.contrib.admin.options import BaseModelAdmin

        _wrap(BaseModelAdmin, "get_queryset", _administer)


def _find_compiler(find: Callable[..., type], operations: Any, compiler_name: str) -> type:
    return naming(compiler_name, find(operations, compiler_name), operations.connection.vendor)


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
