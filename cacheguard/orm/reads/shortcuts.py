"""Reads by primary key, with no query built."""

from asyncio import _get_running_loop
from collections.abc import Collection, Mapping
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, router

from cacheguard.core.errors import Bypass
from cacheguard.core.local.tier import unshared
from cacheguard.core.slots.source import Value
from cacheguard.orm.admission import bypassing
from cacheguard.orm.process import current
from cacheguard.orm.reads.by_key import RowLookup
from cacheguard.orm.reads.executor import DATABASE_DOWN, answer, fail_without_database
from cacheguard.orm.reads.explain import Read, Tier, listeners, tell
from cacheguard.orm.reads.routing import known, locate, policy_of
from cacheguard.orm.reads.rows import CachedModel
from cacheguard.orm.reads.shapes import Shape, shape_of
from cacheguard.orm.reads.staleness import mark
from cacheguard.orm.types import ModelClass
from cacheguard.orm.writes.tracker import in_transaction


def get_by_key(
    model: ModelClass, using: str | None, hints: Mapping[str, Any], name: str, value: object
) -> Any:
    """`get(name=value)` with no query built: the instance, or the reason why the read is the database's.

    None if `name` and `value` are not plainly a primary key.
    """
    try:
        return _get_by_key(model, using, hints, name, value)
    except Bypass as bypass:  # not raised, or it would show in the traceback of Django's own errors
        return bypass.reason


def _get_by_key(
    model: ModelClass, using: str | None, hints: Mapping[str, Any], name: str, value: object
) -> Any:
    try:
        cached, alias = locate(model, using, hints)
    except DATABASE_DOWN as error:
        return _default_without_database(model, error, value if name in ("pk", model._meta.pk.name) else None)
    key = cached.key_for(name, value)
    if key is None:
        return None
    if not in_transaction and not _get_running_loop() and (instance := _from_memory(cached, alias, key)):
        return instance
    found = _look_up(cached, alias, [key])
    if len(found) > 1:  # an unmanaged model's key need not be unique
        raise Bypass("uncacheable value")
    return _only(model, found)


def bulk_by_key(
    model: ModelClass, using: str | None, hints: Mapping[str, Any], keys: Collection[object]
) -> list[Any] | str | None:
    """Like `get_by_key`, for the instances of `in_bulk(keys)`."""
    try:
        try:
            cached, alias = locate(model, using, hints)
        except DATABASE_DOWN as error:
            fail_without_database(model, error)
        row_keys = {row_key: None for key in keys if (row_key := cached.key_for("pk", key)) is not None}
        # Repeated keys, like odd ones, are left to a query that Django builds.
        return (
            _look_up(cached, alias, list(row_keys))
            if len(row_keys) == len(keys) <= cached.primary.limit
            else None
        )
    except Bypass as bypass:
        return bypass.reason


def _look_up(cached: CachedModel, alias: str, keys: list[str]) -> list[Any]:
    shape = shape_of(cached)
    found: list[Any] = answer(
        RowLookup(cached, shape, keys), alias, lambda rows: shape.instances(rows, alias)
    )
    return found


def _only(model: ModelClass, found: list[Any]) -> Any:
    if not found:
        raise model.DoesNotExist(f"{model._meta.object_name} matching query does not exist.")  # type: ignore[attr-defined]
    return found[0]


def _from_memory(cached: CachedModel, alias: str, key: str) -> Any:
    """The hot path. Whatever is out of the ordinary is left to `answer`."""
    shape = cached.shapes.get(None)
    if shape is None or bypassing.get():
        return None
    entry = cached.runtime.local.recall((cached.rows, key))
    if entry is None or entry.value is None:
        return None
    return _served(cached, shape, alias, key, unshared(entry.value), "memory")


def _served(cached: CachedModel, shape: Shape, alias: str, key: str, row: Value, tier: Tier) -> Any:
    (instance,) = shape.instances((row,), alias)
    cached.runtime.stats.counts[cached.label, tier] += 1
    if listeners.get():
        tell(Read(cached.label, f"pk={key}", tier))
    return instance


def get_without_thread(
    model: ModelClass, using: str | None, hints: Mapping[str, Any], name: str, value: object
) -> Any:
    """The instance if memory has it and no thread's own state can matter, or else None."""
    process = current()
    if process.refusal or process.has_tenants or (router.routers and len(settings.DATABASES) > 1):
        return None
    # Which thread would run this call is not known, so no open transaction may object.
    if not all(tracker.is_harmless for each in tuple(in_transaction) if (tracker := each())):
        return None
    instance = hints.get("instance")
    alias = using or (instance is not None and instance._state.db) or DEFAULT_DB_ALIAS
    cached = known().models.get((model, alias, ""))
    key = cached.key_for(name, value) if cached else None
    if cached is None or key is None:
        return None
    return _from_memory(cached, alias, key)


def _default_without_database(model: ModelClass, error: Exception, pk: object) -> Any:
    fallback = policy_of(model).fallback
    if isinstance(fallback, type) or not callable(fallback) or pk is None:
        fail_without_database(model, error)
    default = fallback(model._meta.pk.to_python(pk))
    if default is not None and not isinstance(default, model):
        raise error
    instance = _only(model, [] if default is None else [default])
    mark(instance)
    return instance
