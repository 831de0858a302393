"""Warm, pin, unpin and invalidate, as the command, the dashboard and the admin's lists all do them."""

from collections.abc import Callable
from typing import NamedTuple

from django.db.models import Model, QuerySet

from cacheguard.exceptions import Unavailable
from cacheguard.operations.targets import Refused, runtime
from cacheguard.orm import maintenance
from cacheguard.orm.queryset import uncached
from cacheguard.profiling.unobserved import unobserved

ACTIONS = {
    "warm": "Put rows into Redis.",
    "pin": "Keep rows cached and refreshed.",
    "unpin": "Let pinned rows expire again.",
    "invalidate": "Drop rows from every tier, after a write that Django did not see.",
}


class Outcome(NamedTuple):
    # How many rows it was done to. An invalidation doesn't count them.
    rows: int | None
    message: str


@unobserved()
def act(
    action: str, rows: QuerySet[Model], typed_keys: int = 0, progress: Callable[[int], object] | None = None
) -> Outcome:
    """`typed_keys` is how many keys the operator typed to choose the rows. Any of them may be a mistake."""
    rows = uncached(rows)
    label, breaker = rows.model._meta.label, runtime().breaker
    try:
        if action == "invalidate":
            dropped = "the chosen rows" if maintenance.invalidate(rows) else "every row"
            done = f"Invalidated {dropped} of {label}."
            if typed_keys and (absent := typed_keys - rows.count()) > 0:
                done += f" The database has no row for {absent:,} of the keys."
            later = " Redis is away, so this is recorded in the database until it is back."
            return Outcome(None, done + later if breaker.is_open else done)
        if action == "warm":
            verb, count = "Warmed", maintenance.warm(rows, progress)
        elif action == "pin":
            verb, count = "Pinned", maintenance.pin(rows)
        else:
            verb, count = "Unpinned", maintenance.unpin(rows)
    except (Unavailable, ValueError) as error:  # the latter: too many pins
        raise Refused(str(error)) from error
    wanted = "pinned row" if action == "unpin" else "row that can be cached"
    if typed_keys and not count:
        raise Refused(f"{label} has no {wanted} with {'that key' if typed_keys == 1 else 'those keys'}.")
    done = f"{verb} {count:,} row{'' if count == 1 else 's'} of {label}."
    if count < typed_keys:
        done += f" There is no {wanted} for {typed_keys - count:,} of the keys."
    return Outcome(count, done)
