"""The patches through which a connection's tracker sees everything that Django's cursor does.

They sit below a project's execute wrappers. So those see Django's own SQL, and whatever they send or
rewrite is tracked as well.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Protocol

from django.db.backends.utils import CursorWrapper

from cacheguard.core.trace import tracing
from cacheguard.databases.base.cursors import Call
from cacheguard.schema.types import Connection

Method = Callable[..., object]


class Observer(Protocol):
    """What a connection's `cacheguard_tracker` is asked to do."""

    def execute(self, call: Call) -> object: ...

    def copying(self, sql: str) -> AbstractContextManager[None]: ...


def watch_cursors(connection: Connection) -> None:
    _watch_class(CursorWrapper)
    _watch_class(type(connection.make_debug_cursor(None)))  # type: ignore[arg-type]


@cache
def _watch_class(owner: type[CursorWrapper]) -> None:
    for name in _DRIVER_METHODS:
        if owner is CursorWrapper or name in vars(owner):
            setattr(owner, name, property(partial(_find_driver_method, name, vars(owner).get(name))))


def _find_driver_method(name: str, own: Method | None, cursor: CursorWrapper) -> Method:
    """Raises AttributeError, as Django's cursor does, if the driver has no such method."""
    method = partial(own, cursor) if own else getattr(cursor.cursor, name)
    if (trace := tracing.get()) is not None:
        trace.refuse("SQL that can't be repeated", f"{name}()")
    return partial(_DRIVER_METHODS[name], cursor, method) if _observer(cursor) else method


def _observer(cursor: CursorWrapper) -> Observer | None:
    return getattr(cursor.db, "cacheguard_tracker", None)


def execute_tracked(
    execute: Method, cursor: CursorWrapper, sql: object, params: object, /, *args: object, **kwargs: object
) -> object:
    if (observer := _observer(cursor)) is None:
        return execute(cursor, sql, params, *args, **kwargs)
    return observer.execute(Call(cursor, lambda *given: execute(*given, *args, **kwargs), sql, params))


def _as_statement(cursor: CursorWrapper, sql: object, run: Callable[[], object]) -> object:
    """Track a call that is not an execute(), as if it were this statement."""
    return execute_tracked(lambda *_: run(), cursor, sql, None)


def callproc_tracked(
    callproc: Method, cursor: CursorWrapper, procname: object, *args: object, **kwargs: object
) -> object:
    name = Call(cursor, callproc, procname, None).text()
    sql = f"SELECT {name}()" if cursor.db.vendor == "postgresql" else f"CALL {name}()"
    return _as_statement(cursor, sql, partial(callproc, cursor, procname, *args, **kwargs))


@contextmanager
def _copy(
    cursor: CursorWrapper,
    copy: Callable[..., AbstractContextManager[object]],
    statement: object,
    *args: object,
    **kwargs: object,
) -> Iterator[object]:
    observer = _observer(cursor)
    assert observer is not None
    with (
        observer.copying(Call(cursor, copy, statement, None).text()),
        copy(statement, *args, **kwargs) as stream,
    ):
        yield stream


def _copy_expert(cursor: CursorWrapper, copy: Method, sql: object, *args: object, **kwargs: object) -> object:
    return _as_statement(cursor, sql, partial(copy, sql, *args, **kwargs))


def _copy_from(
    cursor: CursorWrapper, copy: Method, file: object, table: str, *args: object, **kwargs: object
) -> object:
    return _as_statement(cursor, f"COPY {table} FROM STDIN", partial(copy, file, table, *args, **kwargs))


def _executescript(cursor: CursorWrapper, run: Method, script: str) -> object:
    return _as_statement(cursor, f"COMMIT; {script}", partial(run, script))


# Methods of psycopg 3, psycopg2 and sqlite3, which Django's cursor passes on unseen.
_DRIVER_METHODS: dict[str, Method] = {
    "copy": _copy,
    "copy_expert": _copy_expert,
    "copy_from": _copy_from,
    "executescript": _executescript,
}
