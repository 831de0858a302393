"""Tells a read's tier from the calls that it made. Under explain(), a hit would take another path."""

from contextvars import ContextVar
from pkgutil import resolve_name
from unittest.mock import patch

from django.db import connection

# The slowest tier that the read under way has used. It is in a list, which a hop to another thread shares.
_slowest: ContextVar[list[str]] = ContextVar("slowest")


def _watch(name: str, tier: str) -> None:
    function = resolve_name(name)

    def watched(*args: object, **kwargs: object) -> object:
        if (slowest := _slowest.get(None)) and slowest[0] != "database":
            slowest[0] = tier
        return function(*args, **kwargs)

    patch(name, watched).start()


def install() -> None:
    _watch("redis.connection.AbstractConnection.send_packed_command", "redis")
    is_postgresql = connection.vendor == "postgresql"
    _watch("psycopg.Cursor.execute" if is_postgresql else "pymysql.cursors.Cursor.execute", "database")
    _watch("cacheguard.core.runtime.flights.Flights.share", "database")  # another thread's query


def begin() -> list[str]:
    """Return a list whose one item names the tier of this context's reads from now on."""
    _slowest.set(slowest := ["memory"])
    return slowest
