"""Lets the UPDATE of a `save()` check by itself that its row is still the one that was served.

It nearly always is. The row then need not be read again, and what the save changes is known in advance. If it
is not, the statement writes nothing, and `lost_updates.py` decides as it does for any other instance.
"""

from collections.abc import Callable
from functools import lru_cache

from django.db.models import Model
from django.db.models.signals import pre_save

from cacheguard.databases import process
from cacheguard.databases.base.statement import Prediction
from cacheguard.exceptions import StaleInstanceError
from cacheguard.schema.stock import foreign_methods, is_stock
from cacheguard.schema.types import Connection, ModelClass
from cacheguard.writes.lost_updates import Writing, protect
from cacheguard.writes.staleness import Columns, Read, reads_of, set_reads
from cacheguard.writes.tracker import tracker_of

_SAVING = ("__getattribute__", "_do_update", "_save_parents", "_save_table", "save_base")


class _CaughtUp(Exception):
    """The instance has taken newer values, so its statement has to be compiled again."""


def save_protected(
    save: Callable[[], object], instance: Model, connection: Connection, writing: Writing
) -> object:
    """Call `save`, which is Django's `save_base`, such that it can't undo an earlier write."""
    read = _predictable_read(instance, connection)
    if read is None:
        protect([instance], connection, writing)
        return save()
    held, tracker = vars(instance), tracker_of(connection)
    unsaved, is_refused = held.copy(), False

    def check() -> None:
        nonlocal is_refused
        saved, is_refused = held.copy(), True
        held.update(unsaved)  # as it was before fields such as `auto_now` set themselves
        if protect([instance], connection, writing):
            raise _CaughtUp
        held.update(saved)
        is_refused = False

    before = dict(zip(_columns_of(type(instance)).values(), read.values, strict=True))
    tracker.prediction = Prediction(before, check, lambda: set_reads(instance, ()))
    try:
        return save()
    except Exception as error:
        if is_refused and isinstance(error, _CaughtUp | StaleInstanceError):
            connection.needs_rollback = False  # nothing has been written, so an open transaction can go on
        if not isinstance(error, _CaughtUp):
            raise
    finally:
        tracker.prediction = None
    return save()


def _predictable_read(instance: Model, connection: Connection) -> Read | None:
    """Return the instance's row as it was served, if nothing but Django's code runs until its UPDATE."""
    model, (read, *others) = type(instance), reads_of(instance)
    columns = _columns_of(model)
    if (
        connection.vendor != "postgresql"
        or connection.connection is None
        or connection.needs_rollback
        or others
        or read.names != tuple(columns)
        or read.place != (connection.alias, "")
        or instance._state.adding
        or process.current().has_tenants
        or pre_save.has_listeners(model)
        or not foreign_methods(model).isdisjoint(_SAVING)
        or not vars(instance).keys().isdisjoint(_SAVING)
        or not all(map(is_stock, _kinds_of_field(model)))
    ):
        return None
    return read


@lru_cache(1024)
def _columns_of(model: ModelClass) -> dict[str, str]:
    """Return the columns by attname, or none if a value's trip to the database and back could change it."""
    meta = model._meta.concrete_model._meta if model._meta.concrete_model else model._meta
    # A deferred constraint could wait at COMMIT, past the statement's time limit.
    is_deferred = any(getattr(each, "deferrable", None) for each in meta.constraints)
    if meta.parents or is_deferred or not Columns(dict(enumerate(meta.concrete_fields))).is_flat:
        return {}
    return {each.attname: str(each.column) for each in meta.concrete_fields}


@lru_cache(1024)
def _kinds_of_field(model: ModelClass) -> set[type]:
    return set(map(type, model._meta.concrete_fields))
