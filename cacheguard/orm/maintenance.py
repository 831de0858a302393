"""Filling and dropping slots on purpose: warm, pin, invalidate, and storing a saved row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial

from django.apps import apps
from django.db import Error, connections, router
from django.db.models import Field, Model, QuerySet

from cacheguard.adapters.filters import can_be_filtered, keys_named_by, routing_of
from cacheguard.core.errors import Unserved
from cacheguard.core.hotkeys.pins import MAX_PINS, Pin, Pinnable
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.databases.base.metadata import SessionState
from cacheguard.databases.base.statement import Save
from cacheguard.databases.database import Database
from cacheguard.databases.process import current
from cacheguard.databases.session import session_of
from cacheguard.dependencies import Change
from cacheguard.exceptions import Unavailable
from cacheguard.profiling.unobserved import unobserved
from cacheguard.reads.admission import admit
from cacheguard.reads.routing import locate, model_in, policy_of
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason
from cacheguard.schema.tables import family_of, registry, table_of
from cacheguard.schema.types import Connection, ModelClass
from cacheguard.writes.tracker import tracker_of

BATCH = 500


@contextmanager
def reaching(queryset: QuerySet[Model]) -> Iterator[CachedModel]:
    """Yield the queryset's cached model. Whatever keeps the cache from it is raised as `Unavailable`."""
    try:
        cached, alias = locate(queryset.model, *routing_of(queryset))
        if admit(alias, cached.alias, for_request=False).written is not None:
            raise Unserved(Reason.HAS_WRITTEN)
        with unobserved():
            yield cached
    except Unserved as unserved:
        raise Unavailable(
            f"The cache can't be used for {queryset.model._meta.label}: {unserved.reason}."
        ) from None


def primary_keys(queryset: QuerySet[Model], batch: int = BATCH) -> Iterator[list[object]]:
    """Yield the primary keys in batches, with no cursor held open in between."""
    keys = queryset.values_list("pk", flat=True)
    if not can_be_filtered(queryset):
        everything = list(keys.iterator())
        yield from (everything[start : start + batch] for start in range(0, len(everything), batch))
        return
    keys = keys.order_by(*(each.attname for each in queryset.model._meta.pk_fields))
    found = list(keys[:batch].iterator())
    while found:
        yield found
        found = list(keys.filter(pk__gt=found[-1])[:batch].iterator()) if len(found) == batch else []


def keys_of(cached: CachedModel, keys: Sequence[object]) -> list[str]:
    connection = connections[cached.alias]
    row_keys = (cached.primary.key.key_of(key, connection) for key in keys)
    return list(dict.fromkeys(row_key for row_key in row_keys if row_key is not None))


def fill(cached: CachedModel, keys: Sequence[str]) -> int:
    reading = ReadThrough(cached.runtime, cached.database.audit, timeout=cached.policy.wait)
    return reading.fill(cached.rows, keys, cached.primary.loader(reading, with_pointers=True)) if keys else 0


def _fill_pointers(cached: CachedModel, keys: Sequence[str]) -> None:
    """A row that was cached already has not been loaded, and so has brought no pointers along."""
    reading = ReadThrough(cached.runtime, cached.database.audit, timeout=cached.policy.wait)
    rows = cached.primary.select(keys, {}) if keys and cached.uniques else []
    for index in cached.uniques:
        if unique_keys := [key for key in map(index.key_in, rows) if key is not None]:
            reading.fill(index.source, unique_keys, index.load)


def warm(queryset: QuerySet[Model], progress: Callable[[int], object] | None = None) -> int:
    warmed = 0
    with reaching(queryset) as cached:
        for keys in primary_keys(queryset):
            warmed += fill(cached, row_keys := keys_of(cached, keys))
            _fill_pointers(cached, row_keys)
            if progress:
                progress(len(keys))
    return warmed


def database_of(queryset: QuerySet[Model]) -> str:
    """Return the alias that a write through the queryset would go to."""
    using, hints = routing_of(queryset)
    return using or router.db_for_write(queryset.model, **hints)


def invalidate(queryset: QuerySet[Model]) -> bool:
    """Drop the rows as a write would, so that it also works in a transaction and while Redis is away.

    Return True if only the rows that the queryset names were dropped, and False if the whole table was.
    """
    model, connection = queryset.model, connections[database_of(queryset)]
    if model not in registry().guarded or not current().tracks(connection):
        return False
    tables = [registry().tables[table_of(member)] for member in family_of(model)]
    # Only a filter on primary keys also names the rows that no longer exist, or no longer match.
    keys = keys_named_by(queryset, tables[0], connection)
    tracker_of(connection).invalidate(
        [Change(table, keys if table.root == tables[0].root else None) for table in tables]
    )
    return keys is not None


def _pins(cached: CachedModel, queryset: QuerySet[Model]) -> list[Pin]:
    if cached.process.has_tenants:
        raise Unserved("pinned rows are refreshed in the background, where there is no tenant")
    keys = next(primary_keys(queryset, MAX_PINS + 1), [])
    return [Pin("hand", cached.alias, cached.label, key) for key in keys_of(cached, keys)]


def pin(queryset: QuerySet[Model]) -> int:
    with reaching(queryset) as cached:
        pins = _pins(cached, queryset)
        cached.runtime.pins.add(pins)
        _refresh(cached, [each.pk for each in pins])
    return len(pins)


def unpin(queryset: QuerySet[Model]) -> int:
    with reaching(queryset) as cached:
        mine = [
            each for each in cached.runtime.pins.all() if each[:3] == ("hand", cached.alias, cached.label)
        ]
        kept = _passed_over(cached, queryset, [each.pk for each in mine])
        mine = [each for each in mine if each.pk not in kept]
        cached.runtime.pins.remove(mine)
    return len(mine)


def _passed_over(cached: CachedModel, queryset: QuerySet[Model], row_keys: list[str]) -> set[str]:
    """Return the keys of existing rows that the queryset leaves out. No filter chooses a deleted row."""
    among = {"pk__in": [cached.pk_from(key) for key in row_keys]}
    existing: QuerySet[Model] = QuerySet(queryset.model, using=cached.alias).filter(**among)
    chosen = queryset.filter(**among) if can_be_filtered(queryset) else queryset
    found = {key for keys in primary_keys(existing) for key in keys_of(cached, keys)}
    for keys in primary_keys(chosen):
        found.difference_update(keys_of(cached, keys))
    return found


def _refresh(cached: CachedModel, keys: list[str]) -> None:
    """Reload pinned rows, with an expiry that outlasts their next turn."""
    policy = cached.rows.policy
    source = replace(
        cached.rows,
        policy=replace(policy, expiry=max(policy.expiry, 3 * policy.pin_refresh + 10), cold_expiry=None),
    )
    for start in range(0, len(keys), BATCH):
        reading = ReadThrough(cached.runtime, cached.database.audit, timeout=policy.wait)
        reading.fill(
            source, keys[start : start + BATCH], cached.primary.loader(reading, with_pointers=True), "refresh"
        )


def pinnable(alias: str, label: str) -> Pinnable | None:
    """Return how to refresh a pin that another process made, or None if this process can't."""
    process = current()
    if process.refusal or process.has_tenants or process.under_tests or alias not in connections:
        return None
    try:
        model = apps.get_model(label)
        return Pinnable(policy_of(model), lambda keys: _refresh(locate(model, alias, {})[0], keys))
    except (LookupError, Unserved):
        return None


def _served_model(instance: Model) -> ModelClass | None:
    """Return the model under which a saved instance is cached, if it is."""
    guarded, meta = registry().guarded, instance._meta
    model = meta.model if meta.model in guarded else meta.concrete_model
    return model if model in guarded and not current().refusal and policy_of(model).serve else None


def describe_save(instance: Model, connection: Connection) -> Save | None:
    """Return how to keep the row that a save writes, or None to leave that to its next reader.

    Only a fill can check a tenant's schema or a changed session, and deferred columns may be large.
    """
    process, session, model = current(), session_of(connection), _served_model(instance)
    if model is None or process.has_tenants or session.is_changed or instance.get_deferred_fields():
        return None
    return _save_of(model, process.database(connection), session.state())


@lru_cache(1024)
def _save_of(model: ModelClass, database: Database, state: SessionState) -> Save | None:
    try:
        cached = model_in(model, database, database.viewpoint(state, ""))
    except Unserved:
        return None
    if len(cached.tables) > 1 or any(type(f).select_format is not Field.select_format for f in cached.fields):
        return None
    return Save(cached.tables[0], cached.rows, tuple(str(field.column) for field in cached.fields))


def store_created(instance: Model) -> None:
    """Warm a new row once it has committed, if its policy says so."""
    model, using = _served_model(instance), instance._state.db
    if model is None or using is None or not policy_of(model).store_created:
        return
    connection, warm_row = connections[using], partial(_warm_row, model, using, instance.pk)
    if not tracker_of(connection).in_transaction:
        warm_row()
    elif connection.in_atomic_block:
        connection.on_commit(warm_row)


def _warm_row(model: ModelClass, alias: str, pk: object) -> None:
    """The save has committed, and must not be reported as failed."""
    with suppress(Unavailable, Error), reaching(QuerySet(model, using=alias)) as cached:
        fill(cached, keys_of(cached, [pk]))
