"""Getting between Django and the driver at the end of a transaction, for which there is no public API."""

from collections.abc import Callable
from functools import partial

from cacheguard.schema.types import Connection


def shadow(connection: object, name: str, around: Callable[..., object]) -> None:
    """Have `around` called in place of one connection's method, with that method as its first argument."""
    setattr(connection, name, partial(around, getattr(connection, name)))


def is_closed(connection: Connection) -> bool:
    return connection.connection is None or connection.closed_in_transaction


def is_psycopg3(connection: Connection) -> bool:
    return hasattr(connection.connection, "pgconn")


def has_djangos_time_zone(connection: Connection) -> bool:
    """PostgreSQL reports each change of the session's time zone, so this takes no query."""
    return bool(connection.connection.info.parameter_status("TimeZone") == connection.timezone_name)
