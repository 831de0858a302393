"""Warm, pin, unpin and invalidate, as the command, the dashboard and the admin's lists all do them."""

from collections.abc import Callable
from typing import Any

from django.db import connections
from django.db.models import QuerySet

from cacheguard.exceptions import Unavailable
from cacheguard.operations.targets import Refused, runtime
from cacheguard.orm.internals.filters import Filter
from cacheguard.orm.internals.queryset import GuardedQuerySet, guard
from cacheguard.orm.schema.tables import registry, table_of

ACTIONS = {
    "warm": "Put rows into Redis.",
    "pin": "Keep rows cached and refreshed.",
    "unpin": "Let pinned rows expire again.",
    "invalidate": "Drop rows from every tier, after a write that Django did not see.",
}
_DONE = {"warm": "Warmed", "pin": "Pinned", "unpin": "Unpinned"}


def act(action: str, rows: QuerySet[Any], progress: Callable[[int], object] | None = None) -> int | None:
    """Returns how many rows it was done to. An invalidation doesn't count them."""
    runtime()
    # Through the class, since a project's queryset may have a warm() or a pin() of its own.
    method, rows = getattr(GuardedQuerySet, action), guard(rows.all())
    try:
        count: int | None = method(rows, progress) if action == "warm" else method(rows)
    except (Unavailable, ValueError) as error:  # the latter: too many pins
        raise Refused(str(error)) from error
    return count


def outcome(action: str, rows: QuerySet[Any], count: int | None) -> str:
    label = rows.model._meta.label
    if action in _DONE:
        return f"{_DONE[action]} {count:,} row{'' if count == 1 else 's'} of {label}."
    table = registry().tables[table_of(rows.model._meta.concrete_model)]
    named = Filter(rows.query, table, connections[rows.db]).named_keys()
    done = f"Invalidated {'every row' if named is None else 'the chosen rows'} of {label}."
    if runtime().breaker.is_open:
        return f"{done} Redis is away, so this is recorded in the database until it is back."
    return done
