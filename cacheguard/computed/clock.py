"""The moments at which output may change although nothing was written. All are Unix times."""

import base64
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta

from django.db import connections
from django.utils import timezone

# The claims of a JSON Web Token.
_CLAIMS = re.compile(r"eyJ[\w-]+\.([\w-]+)\.")


def now() -> float:
    return timezone.now().timestamp()


def next_change(rows: Iterable[tuple[Sequence[Sequence[object]], str]], after: float) -> float:
    """Return the next midnight, or an earlier moment that is in a row: code may compare it with the clock.

    Each list of rows comes with its database's alias, whose time zone is that of its naive datetimes.
    """
    moments, times = [], {time()}
    for each, alias in rows:
        for value in _temporal(each):
            if isinstance(value, time):
                times.add(value)
            elif 1970 < value.year < 9999:
                moments.append(value.replace(tzinfo=value.tzinfo or connections[alias].timezone).timestamp())
    for zone in {UTC, timezone.get_default_timezone(), timezone.get_current_timezone()}:
        today = datetime.fromtimestamp(after, zone).date()
        days = (today, today + timedelta(days=1))
        moments += [datetime.combine(day, at, at.tzinfo or zone).timestamp() for day in days for at in times]
    return min(moment for moment in moments if moment > after)


def _temporal(rows: Iterable[Sequence[object]]) -> Iterator[datetime | time]:
    for row in rows:
        for value in row:
            if isinstance(value, datetime | time):
                yield value
            elif type(value) is str and value[13:14] == ":" and len(value) <= 32:  # as SQLite gives them
                with suppress(ValueError):
                    yield datetime.fromisoformat(value)
            elif type(value) is list:
                yield from _temporal([value])
            elif hasattr(value, "upper_inc"):  # a range of PostgreSQL's
                yield from _temporal([(value.lower, value.upper)])  # type: ignore[attr-defined]


def end_of_tokens(text: str, after: float) -> float:
    """Return when the first JSON Web Token in the text expires, or begins to be valid."""
    end = math.inf
    for claims in _CLAIMS.findall(text):
        with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            found = json.loads(base64.urlsafe_b64decode(claims + "=="))
            end = min(end, float(found.get("exp", end)))
            if (start := float(found.get("nbf", 0))) > after:
                end = min(end, start)
    return end
