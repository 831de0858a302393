"""What an instance remembers of having come from the cache, so that writing it back can't lose an update.

Every such instance keeps the row that it was made from. One from a fallback or from `max_stale` is also
marked as stale. Both are kept on `_state`, in built-in types only, so that any process can unpickle them.
"""

import datetime
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from decimal import Decimal
from operator import itemgetter
from typing import NamedTuple
from uuid import UUID

from django.db.models import Model

from cacheguard.core.clock import monotonic
from cacheguard.core.local.sizes import unshared
from cacheguard.exceptions import StaleInstanceError
from cacheguard.schema.keys import innermost
from cacheguard.schema.types import Field

_SERVED, _READS = "cacheguard_served", "served_from"
# The kinds of field whose values no driver gives as a mutable object or as a memoryview, each with the type
# that PostgreSQL's drivers give.
FLAT_TYPES: dict[str, type] = {
    **{f"{size}{kind}Field": int for size in ("", "Big", "Small") for kind in ("Auto", "Integer")},
    **{f"Positive{size}IntegerField": int for size in ("", "Big", "Small")},
    **{f"{kind}Field": str for kind in ("Char", "Text", "Slug", "File", "FilePath")},
    "BooleanField": bool,
    "DecimalField": Decimal,
    "FloatField": float,
    "UUIDField": UUID,
    "DateField": datetime.date,
    "DateTimeField": datetime.datetime,
    "TimeField": datetime.time,
    "DurationField": datetime.timedelta,
}

# When this process's monotonic clock began. It lets another process make sense of a pickled time.
CLOCK_START = time.time() - monotonic()
# When a read began, that clock's start, the alias of the primary database, and the tenant.
Stamp = tuple[float, float, str, str]

# Collects the instances that are served while Django loads a deferred field.
_collected: ContextVar[list[Model] | None] = ContextVar("cacheguard_collected", default=None)


class Columns:
    """Where one model's fields are in a query's rows."""

    def __init__(self, fields: Mapping[int, Field]) -> None:
        self.names = tuple(each.attname for each in fields.values())
        first = min(fields, default=0)
        is_run = list(fields) == list(range(first, first + len(fields)))
        # A slice of a whole tuple is that tuple, so the usual case copies nothing.
        self.pick = itemgetter(slice(first, first + len(fields))) if is_run else itemgetter(*fields)
        self.is_flat = all(
            type(each).__module__.startswith("django.") and each.get_internal_type() in FLAT_TYPES
            for each in map(innermost, fields.values())
        )


class Read(NamedTuple):
    """Some of an instance's fields, with the driver's values that they were served from."""

    names: tuple[str, ...]
    values: Sequence[object]
    stamp: Stamp

    @property
    def began(self) -> float:
        """By this process's monotonic clock."""
        return self.stamp[0] + (self.stamp[1] - CLOCK_START)

    @property
    def place(self) -> tuple[str, str]:
        return self.stamp[2:]

    def as_outdated(self) -> "Read":
        return self._replace(stamp=(-math.inf, *self.stamp[1:]))

    def only(self, names: Collection[str]) -> "Read":
        kept = {name: value for name, value in zip(self.names, self.values, strict=True) if name in names}
        return Read(tuple(kept), tuple(kept.values()), self.stamp)


def note_served(instance: Model, columns: Columns, row: Sequence[object], stamp: Stamp) -> None:
    """Call this for each instance that is made from a cached row, before its caller has it."""
    values = columns.pick(row)
    if not columns.is_flat:
        values = unshared(tuple([bytes(each) if type(each) is memoryview else each for each in values]))
    instance._state.served_from = ((columns.names, values, stamp),)  # type: ignore[attr-defined]
    if (collected := _collected.get()) is not None:
        collected.append(instance)


def reads_of(instance: Model) -> list[Read]:
    """An instance has several if its deferred fields were served later."""
    return [Read(*each) for each in getattr(instance._state, _READS, ())]


def set_reads(instance: Model, reads: Iterable[Read]) -> None:
    if plain := tuple(map(tuple, reads)):
        vars(instance._state)[_READS] = plain
    else:
        vars(instance._state).pop(_READS, None)


@contextmanager
def refreshing(instance: Model, fields: Collection[str] | None) -> Iterator[None]:
    """Surround `refresh_from_db`, which copies these fields from another instance. None means all."""
    others: list[Model] = []
    token = _collected.set(others)
    try:
        yield
    finally:
        _collected.reset(token)
    meta, reads = instance._meta, []
    if fields is None:
        unmark(instance)
    elif reads := reads_of(instance):
        keys = {each.attname for each in meta.pk_fields}
        kept = {
            each.attname
            for each in meta.concrete_fields
            if not (each.name in fields or each.attname in fields)
        }
        reads = [each.only(kept | keys) for each in reads if not (kept - keys).isdisjoint(each.names)]
    set_reads(instance, [*reads, *(read for each in others if each == instance for read in reads_of(each))])


def mark(instance: Model) -> None:
    """Remember the values that the instance was served with."""
    held = vars(instance)
    names = (each.attname for each in instance._meta.concrete_fields if each.attname in held)
    served = {
        name: deepcopy(held[name]) if type(held[name]) in (list, dict) else held[name] for name in names
    }
    vars(instance._state)[_SERVED] = served


def is_stale(instance: Model) -> bool:
    """Whether the instance came from a fallback or under `max_stale`, and has not been refreshed since."""
    return hasattr(instance._state, _SERVED)


def unmark(instance: Model) -> None:
    vars(instance._state).pop(_SERVED, None)


def refuse_old_values(instance: Model, update_fields: Collection[str] | None) -> None:
    if (served := getattr(instance._state, _SERVED, None)) is None:
        return
    old = [
        each.name
        for each in instance._meta.concrete_fields
        if each not in instance._meta.pk_fields
        and (update_fields is None or each.name in update_fields or each.attname in update_fields)
        and each.attname in served
        and vars(instance).get(each.attname) == served[each.attname]
        and not (each.generated or getattr(each, "auto_now", False))
    ]
    if old:
        raise StaleInstanceError(
            f"This {instance._meta.label} may be out of date, and this would write back its old "
            f"{', '.join(old)}. Call refresh_from_db() first, or name your changes in update_fields."
        )
