"""Reads by primary key, with no query built."""

from asyncio import _get_running_loop
from collections.abc import Collection, Mapping
from functools import partial
from time import monotonic
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, router

from cacheguard.core.errors import Bypass, Contended
from cacheguard.core.local.tier import unshared
from cacheguard.core.read.read_slots import ask, worth_leasing
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import CodecError, Value
from cacheguard.orm.admission import admit, bypassing
from cacheguard.orm.process import current
from cacheguard.orm.reads.by_key import Asked, RowLookup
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
    asked = None
    if not in_transaction and not _get_running_loop():
        instance = _from_memory(cached, alias, key)
        if instance is None:
            instance, asked = _from_redis(cached, alias, key)
        if instance is not None:
            return instance
    found = _look_up(cached, alias, [key], asked)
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


def _look_up(cached: CachedModel, alias: str, keys: list[str], asked: Asked = None) -> list[Any]:
    shape = shape_of(cached)
    found: list[Any] = answer(
        RowLookup(cached, shape, keys, asked), alias, lambda rows: shape.instances(rows, alias)
    )
    return found


def _only(model: ModelClass, found: list[Any]) -> Any:
    if not found:
        raise model.DoesNotExist(f"{model._meta.object_name} matching query does not exist.")  # type: ignore[attr-defined]
    return found[0]


def _from_memory(cached: CachedModel, alias: str, key: str) -> Any:
    """The hot path. Whatever is out of the ordinary is left to `answer`."""
    copy = cached.runtime.local.copies.get((cached.rows, key))
    if copy is None or monotonic() >= copy.renew_at or type(copy.value) is not tuple or bypassing.get():
        return None
    shape = cached.shapes.get(None)
    if shape is None:
        return None
    copy.hits += 1
    return _served(cached, shape, alias, key, copy.value if copy.plain else unshared(copy.value), "memory")


def _from_redis(cached: CachedModel, alias: str, key: str) -> tuple[Any, Asked]:
    """The instance of a plain hit. Anything else that Redis says is handed on to `answer`."""
    runtime, audit, rows, shape = cached.runtime, cached.database.audit, cached.rows, cached.shapes.get(None)
    copy, now = runtime.local.copies.get((rows, key)), monotonic()
    if shape is None or not cached.is_ordinary or (copy and now < copy.expires) or now >= audit.trusted_until:
        return None, None
    try:
        admit(cached.database, cached.tables, alias)
        kind = "V" if worth_leasing(runtime, rows, (key,)) else "v"
        asked = ask(runtime, audit, rows, rows.generations, (key,), (kind,), "fill")
    except Contended as contended:
        return None, contended
    fill, payload, lease = asked.replies
    if lease or type(fill) is int:
        return None, asked
    try:
        row = rows.decode(payload)
    except CodecError:
        return None, asked
    return _served(cached, shape, alias, key, row, "redis"), None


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
    if cached.rows.background and cached.runtime.local.claim_renewal((cached.rows, key)):
        reading = ReadThrough(cached.runtime, cached.database.audit)
        cached.runtime.workers.submit(partial(reading.renew, cached.rows, key, cached.primary.load))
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
