"""What cacheguard needs from Django's database connections beyond their public API."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

from django.db import Error, connections
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created

from cacheguard.schema.types import Connection

Row = tuple[Any, ...]
# Called with a statement and its parameters.
Observer = Callable[[object, object], None]

# Without the second, Django asks MySQL for READ COMMITTED, under which no statement locks a gap between rows.
_NOT_FOR_AUDITS = ("pool", "isolation_level")

# `connections[alias]` takes a microsecond to arrive at this thread-local object.
_thread_local: Any = connections._connections._storage  # type: ignore[attr-defined]


def thread_connection(alias: str) -> Connection:
    """Return `connections[alias]` sooner. Not for a thread that runs an event loop."""
    return getattr(_thread_local, alias, None) or connections[alias]


def execute_untracked(connection: Connection, sql: str, params: Sequence[object] | None = None) -> list[Row]:
    """Run SQL of our own, past the execute wrappers and the query log, and return what it selects."""
    connection.ensure_connection()
    with connection.wrap_database_errors, closing(connection.create_cursor()) as cursor:
        cursor.execute(sql, params)
        flush_pipeline(connection)
        # psycopg 3 starts at the first statement's result, and psycopg2 has only the last one's.
        while not cursor.description and hasattr(cursor, "pgresult") and cursor.nextset():
            pass
        return list(cursor.fetchall()) if cursor.description else []


def flush_pipeline(connection: Connection) -> None:
    """Run what psycopg's `pipeline()` has queued. Until then, there is no result or status."""
    driver = connection.connection
    if hasattr(driver, "pgconn") and driver.pgconn.pipeline_status:
        with connection.wrap_database_errors, driver.pipeline() as pipeline:
            pipeline.sync()


def succeeds(connection: Connection, sql: str) -> bool:
    """Run a statement whose failure is no reason for Django to doubt the connection."""
    errors_occurred = connection.errors_occurred
    try:
        execute_untracked(connection, sql)
    except Error:
        connection.errors_occurred = errors_occurred
        return False
    return True


def end_driver_transaction(connection: Connection, commit: bool) -> None:
    """Commit or roll back without Django's or the tracker's knowledge."""
    with connection.wrap_database_errors:
        connection.connection.commit() if commit else connection.connection.rollback()


def driver_of(connection: Connection) -> Any:
    """Return the driver's own connection, which a pool may have wrapped. Its cursors know it."""
    with closing(connection.connection.cursor()) as cursor:
        return cursor.connection


def has_no_database(connection: Connection) -> bool:
    return connection.alias == NO_DB_ALIAS


def has_execute_wrappers(connection: Connection) -> bool:
    return bool(connection.execute_wrappers)


def in_test_case(connection: Connection) -> bool:
    return any(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]


def select_rewritten(
    connection: Connection,
    sql: str,
    params: Sequence[object],
    rewrite: Callable[[str, object], tuple[str, int]],
) -> list[list[Row]] | None:
    """Run other SQL while the execute wrappers see `sql`, and return its sets of rows.

    `rewrite` is given what the wrappers put after `sql`, and the driver's cursor. It returns the SQL to
    run in place of both, and its number of results.

    Return None if a wrapper did more than add text around the statement. Any other SQL runs as it is.
    """
    found: list[list[Row]] = []

    def run(execute: Any, given: object, params: object, many: bool, context: Mapping[str, Any]) -> object:
        before, same, after = given.partition(sql) if isinstance(given, str) else ("", "", "")
        if not same or ";" in before:
            return execute(given, params, many, context)
        cursor = context["cursor"].cursor
        connection.validate_no_broken_transaction()
        rewritten, results = rewrite(after, cursor)
        found.clear()  # a wrapper may run its statement again
        with connection.wrap_database_errors:
            cursor.execute(before + rewritten, params)
            for _ in range(results):
                if found:
                    cursor.nextset()
                found.append(list(cursor.fetchall()))
        return None

    with connection.cursor() as cursor, connection.execute_wrapper(run):
        cursor.execute(sql, params)  # type: ignore[arg-type]
    return found or None


def separate_connection(alias: str, settings: Mapping[str, Any], options: Mapping[str, object]) -> Connection:
    """Return an autocommit connection for any thread. It stays outside the pool, which may be exhausted."""
    given = {name: value for name, value in settings["OPTIONS"].items() if name not in _NOT_FOR_AUDITS}
    connection = type(connections[alias])(
        {**settings, "AUTOCOMMIT": True, "OPTIONS": {**options, **given}}, alias
    )
    connection.inc_thread_sharing()
    return connection


def on_connection_first(receiver: Callable[..., None]) -> None:
    """Connect to `connection_created` ahead of the other receivers, which may set a role or a schema."""
    connection_created.disconnect(receiver)
    connection_created.connect(receiver)
    connection_created.receivers.insert(0, connection_created.receivers.pop())


_observers: "WeakKeyDictionary[object, WeakMethod[Observer]]" = WeakKeyDictionary()


def observe_driver(connection: Connection, driver: Any, observer: Observer) -> None:
    """Show the bound method `observer` every statement of the driver's connection, however it is sent."""
    is_new = driver not in _observers  # a pool hands out the same ones again
    _observers[driver] = WeakMethod(observer)
    if is_new and connection.vendor == "postgresql":
        driver.cursor_factory = _observed_cursor(driver.cursor_factory)
    elif is_new:
        base: type = type(driver)
        driver.__class__ = _observed_mysql(base)


def _show(driver: object, sql: object, params: object) -> None:
    reference = _observers.get(driver)
    if reference and (observer := reference()):
        observer(sql, params)


@cache
def _observed_cursor(base: type) -> type:
    class Cursor(base):  # type: ignore[misc]
        __slots__ = ()

        def execute(self, query: object, *args: object, **kwargs: object) -> object:
            _show(self.connection, query, args or kwargs)
            return super().execute(query, *args, **kwargs)

    return Cursor


@cache
def _observed_mysql(base: type) -> type:
    class DriverConnection(base):  # type: ignore[misc]
        __slots__ = ()

        def query(self, sql: object, *args: object, **kwargs: object) -> object:
            _show(self, sql, None)
            return super().query(sql, *args, **kwargs)

        def select_db(self, name: object) -> object:
            _show(self, "USE ", None)
            return super().select_db(name)

    return DriverConnection
