"""Lets the UPDATE of a `save()` check by itself that its row is still the one that was served.

It nearly always is. The row then need not be read again, and what the save changes is known in advance. If it
is not, the statement writes nothing, and `lost_updates.py` decides as it does for any other instance.
"""

from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from django.db.models import Choices, Manager, Model, QuerySet
from django.db.models.signals import pre_save

from cacheguard.databases import process
from cacheguard.databases.base.connections import has_execute_wrappers
from cacheguard.databases.base.statement import Prediction
from cacheguard.exceptions import StaleInstanceError
from cacheguard.schema.keys import innermost
from cacheguard.schema.stock import foreign_methods, is_stock
from cacheguard.schema.types import Connection, ModelClass
from cacheguard.writes.lost_updates import Writing, protect
from cacheguard.writes.staleness import FLAT_TYPES, Read, reads_of, set_reads
from cacheguard.writes.tracker import tracker_of

_SAVING = ("__getattribute__", "_do_update", "_save_parents", "_save_table", "save_base")
_UPDATING = ("_update", "filter", "using")
# Any other value, such as an upload or a lazy one, may run the project's code as it is saved.
_PLAIN = {type(None), *FLAT_TYPES.values()}


class _Fields(NamedTuple):
    """A model's concrete fields, in order. `classes` has each of their classes once."""

    names: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    value_types: tuple[type | None, ...] = ()
    classes: frozenset[type] = frozenset()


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

    before = dict(zip(_fields_of(type(instance)).columns, read.values, strict=True))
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
    if connection.vendor != "postgresql" or connection.needs_rollback or has_execute_wrappers(connection):
        return None
    connection.close_if_health_check_failed()  # a new connection would run the receivers of its signal
    fields, held = _fields_of(model), vars(instance)
    if (
        connection.connection is None
        or others
        or read.names != fields.names
        or read.place != (connection.alias, "")
        or instance._state.adding
        or process.current().has_tenants
        or pre_save.has_listeners(model)
        or not foreign_methods(model).isdisjoint((*_SAVING, *fields.names))
        or not held.keys().isdisjoint(_SAVING)
        or type(model._base_manager) is not Manager
        or not foreign_methods(QuerySet).isdisjoint(_UPDATING)
    ):
        return None
    if not all(map(is_stock, fields.classes)):
        return None
    for name, expected, served in zip(fields.names, fields.value_types, read.values, strict=True):
        value = held.get(name, ...)
        if not (type(value) in _PLAIN or isinstance(value, Choices)):
            return None
        # Writing the served value back has to leave the column as it is. Its type may not be the model's.
        if served is not None and (type(served) is not expected or _is_naive(served)):
            return None
    return read


def _is_naive(value: object) -> bool:
    return type(value) is datetime and value.tzinfo is None


@lru_cache(1024)
def _fields_of(model: ModelClass) -> _Fields:
    """Return none for a model whose saves can't be predicted."""
    meta = (model._meta.concrete_model or model)._meta
    fields = meta.concrete_fields
    types = tuple(FLAT_TYPES.get(innermost(each).get_internal_type()) for each in fields)
    # A deferred constraint could wait at COMMIT, past the statement's time limit.
    is_deferred = any(getattr(each, "deferrable", None) for each in meta.constraints)
    if meta.parents or is_deferred or None in types:
        return _Fields()
    names, columns = tuple(each.attname for each in fields), tuple(str(each.column) for each in fields)
    return _Fields(names, columns, types, frozenset(map(type, fields)))
