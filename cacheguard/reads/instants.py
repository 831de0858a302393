"""Filters on the current time, such as `ends__gt=timezone.now()`.

Such a filter has one answer for every instant between two neighbouring values of its column. So the instant
is left out of the result's key, and the result is stored with the interval in which it holds.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from django.utils import timezone

from cacheguard.core.slots.source import Value
from cacheguard.schema.types import Connection
from cacheguard.schema.uses import Instant

# How long after `timezone.now()` was called its query may run, and how far the clock may step back.
MAX_AGE, MAX_LEAD = 15, 5
# Neighbours are looked for no further than this, so a result holds for at most this long.
REACH = timedelta(days=1)


def moment_of(value: object) -> datetime | None:
    """Return a parameter's or a column's value as a datetime that compares as it does in the database."""
    if isinstance(value, str):  # as SQLite and MySQL are sent it
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            return None
        return moment if str(moment) == value and moment.tzinfo is None else None
    if isinstance(value, datetime):
        return value.astimezone(UTC) if value.tzinfo else value
    return None


def minutes_from_now(param: object, connection: Connection) -> int | None:
    """Return the offset of a parameter that looks like the current time plus whole minutes, or else None.

    A wrong guess costs hits, and never changes an answer.
    """
    moment, now = moment_of(param), moment_of(connection.ops.adapt_datetimefield_value(timezone.now()))
    if moment is None or now is None or (moment.tzinfo is None) != (now.tzinfo is None):
        return None
    seconds = (moment - now).total_seconds()
    minutes = round(seconds / 60)
    is_moving = -MAX_AGE < seconds - 60 * minutes < MAX_LEAD and (moment.microsecond or not minutes)
    return minutes if is_moving and 1 < moment.year < 9999 else None


def neighbours_query(
    instants: Sequence[Instant], params: Sequence[object], connection: Connection
) -> tuple[str, list[object]]:
    """Return a SELECT of the values just below and just above each instant, in the rows that may matter."""
    quote, parts, values = connection.ops.quote_name, [], []
    for position, use, name in instants:
        moment, column = moment_of(params[position]), quote(name)
        assert moment is not None
        confined = "".join(
            f" AND {quote(other)} IN ({', '.join(['%s'] * len(at))})" for other, at in use.equalities.items()
        )
        equal = [params[each] for at in use.equalities.values() for each in at]
        for function, bounds in (("MAX", (moment - REACH, moment)), ("MIN", (moment, moment + REACH))):
            rows = f"{quote(use.db_table)} WHERE {column} BETWEEN %s AND %s{confined}"
            parts.append(f"(SELECT {function}({column}) FROM {rows})")
            values += [*(map(str, bounds) if isinstance(params[position], str) else bounds), *equal]
    return f"SELECT {', '.join(parts)}", values


def intervals_around(moments: Sequence[datetime], neighbours: Value) -> Value:
    """Return three values for each instant: its lower neighbour, itself and its upper neighbour."""
    found: list[object] = []
    for moment, below, above in zip(moments, neighbours[::2], neighbours[1::2], strict=True):
        low = moment - REACH if below is None else _comparable(below, moment)
        high = moment + REACH if above is None else _comparable(above, moment)
        found += [low, moment, high]
    return tuple(found)


def _comparable(neighbour: object, moment: datetime) -> datetime:
    """A value that can't be read leaves an interval of one instant."""
    found = moment_of(neighbour)
    return found if found is not None and (found.tzinfo is None) == (moment.tzinfo is None) else moment


def are_within(moments: Sequence[datetime], intervals: Value) -> bool:
    """Return whether an answer with these intervals holds at these instants."""
    parts = iter(intervals)
    return len(intervals) == 3 * len(moments) and all(
        low < moment < high or moment == filled_at  # type: ignore[operator]
        for moment, low, filled_at, high in zip(moments, parts, parts, parts, strict=False)
    )
