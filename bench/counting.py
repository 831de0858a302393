"""Counts round trips at the drivers, so that a cache's own statements and threads count too."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import psycopg
from redis.connection import AbstractConnection

SELECT = re.compile(r"(?:[\s(]|/\*.*?\*/)*(?:SELECT|WITH\b(?!.*\b(?:UPDATE|INSERT|DELETE)\b))", re.DOTALL)

# The calls that the main thread waits for. Those of other threads are counted with a prefix.
SELECTS, OTHER_SQL, REDIS = KINDS = "SELECTs", "other SQL", "Redis"
BACKGROUND = "background "


class Trips(NamedTuple):
    total: int
    selects: int


@contextmanager
def round_trips() -> Iterator[Counter[str]]:
    counts: Counter[str] = Counter()

    def counting(owner: type, name: str, kind_of: Callable[[object], str]) -> None:
        method = getattr(owner, name)

        def count(self: object, first: object, *args: object, **kwargs: object) -> object:
            is_waited_for = threading.current_thread() is threading.main_thread()
            counts[kind_of(first) if is_waited_for else BACKGROUND + kind_of(first)] += 1
            return method(self, first, *args, **kwargs)

        patches.enter_context(mock.patch.object(owner, name, count))

    with ExitStack() as patches:
        counting(psycopg.Cursor, "execute", lambda sql: SELECTS if is_select(sql) else OTHER_SQL)
        counting(psycopg.Connection, "_exec_command", lambda _: OTHER_SQL)  # BEGIN, COMMIT and ROLLBACK
        counting(AbstractConnection, "send_packed_command", lambda _: REDIS)
        yield counts


def is_select(sql: object) -> bool:
    return bool(SELECT.match(sql.decode() if isinstance(sql, bytes) else str(sql)))
