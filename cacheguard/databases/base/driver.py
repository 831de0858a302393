"""Getting between Django and the driver at the end of a transaction, for which there is no public API."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cacheguard.schema.types import Connection


class _Shadow(NamedTuple):
    connection: object
    name: str
    around: Callable[..., object]
    # What another package had put on the connection itself.
    own: Callable[..., object] | None

    def __call__(self, *args: object, **kwargs: object) -> object:
        method = self.own or getattr(type(self.connection), self.name).__get__(self.connection)
        return self.around(method, *args, **kwargs)


def shadow(connection: object, name: str, around: Callable[..., object]) -> None:
    """Have `around` called in place of one connection's method, with that method as its first argument.

    The method is looked up at each call, so that another package may patch the class later.
    """
    own = vars(connection).get(name)
    if type(own) is _Shadow:  # a pool hands out the same connection again
        own = own.own
    setattr(connection, name, _Shadow(connection, name, around, own))


def is_closed(connection: Connection) -> bool:
    return connection.connection is None or connection.closed_in_transaction


def is_psycopg3(connection: Connection) -> bool:
    return hasattr(connection.connection, "pgconn")


def takes_several_statements(cursor: Any) -> bool:
    """Only psycopg 3 keeps each one's result, and only with client-side binding outside a pipeline."""
    return (
        hasattr(cursor, "pgresult")
        and hasattr(cursor, "mogrify")
        and not cursor.connection.pgconn.pipeline_status
    )


def has_djangos_time_zone(connection: Connection) -> bool:
    """PostgreSQL reports each change of the session's time zone, so this takes no query."""
    return bool(connection.connection.info.parameter_status("TimeZone") == connection.timezone_name)
