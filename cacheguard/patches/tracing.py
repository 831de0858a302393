"""Patches through which a computed block's trace sees all that is not a served read.

Outside a block, each of them costs one look at a context variable.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, wraps
from itertools import chain
from typing import Any

from django.core.cache import caches
from django.core.cache.backends.base import BaseCache
from django.core.cache.backends.dummy import DummyCache
from django.core.signing import b62_decode
from django.db.backends.utils import CursorWrapper
from django.template.context import BaseContext

from cacheguard.computed import reads
from cacheguard.computed.causes import Cause
from cacheguard.computed.fragments.context import flattened
from cacheguard.computed.reads import ABSENT
from cacheguard.computed.trace import Trace, running, under
from cacheguard.databases.base.cursors import FetchedCursor

Method = Callable[..., Any]


def watch_caches_and_greenlets() -> None:
    for alias in caches:
        if (backend := getattr(caches._connections, alias, None)) is not None:  # type: ignore[attr-defined]
            _watch(backend, alias)
    if gevent := sys.modules.get("gevent"):
        gevent.Greenlet.add_spawn_callback(_note_other_thread)


# Django's cursor


def execute(original: Method, cursor: CursorWrapper, sql: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
    trace = running()
    if trace is None or trace.is_spent or (type(sql) is str and reads.is_housekeeping(sql)):
        return original(cursor, sql, params, *args, **kwargs)
    is_plain = type(sql) is str and not getattr(cursor.cursor, "name", None)  # or it is a server-side cursor
    if cause := reads.cause_against(sql) if is_plain else Cause.SQL:
        trace.refuse(cause, reads.table_in(sql) if type(sql) is str else "")
    try:
        result = original(cursor, sql, params, *args, **kwargs)
        if trace.wants_reads():
            if (rows := _peek(cursor, sql, trace)) is not None:
                with trace.refusing_on_error("a parameter"):
                    trace.selected(cursor.db, sql, params, rows)
            if isinstance(cursor.cursor, FetchedCursor) and result is cursor.cursor._cursor:
                result = cursor.cursor
    except BaseException:
        trace.refuse(Cause.FAILED_READ)
        raise
    return result


def _peek(cursor: CursorWrapper, sql: str, trace: Trace) -> Any:
    """Return a SELECT's rows and leave them for the caller too, or refuse the trace and return None."""
    driver = cursor.cursor
    if driver.rowcount < 0:  # the driver has no rows yet, as on SQLite, and so can't go back to them
        with cursor.db.wrap_database_errors:
            rows = driver.fetchmany(reads.MAX_ROWS + 1)
        every_row = chain(rows, driver if len(rows) > reads.MAX_ROWS else ())
        cursor.cursor = FetchedCursor(driver, every_row, driver.rowcount, type(rows))
        return rows
    if driver.rowcount > reads.MAX_ROWS:
        return trace.refuse(Cause.TOO_MANY_READS, reads.table_in(sql))
    try:
        return driver.fetchall()
    except Exception:  # the caller meets this too, if it fetches that row
        return trace.refuse(Cause.FAILED_READ)
    finally:
        if driver.rowcount:
            driver.scroll(0, "absolute")


def execute_otherwise(original: Method, *args: Any, **kwargs: Any) -> Any:
    """For `executemany()` and `callproc()`."""
    if trace := running():
        trace.refuse(Cause.WRITE)
    return original(*args, **kwargs)


def connect(original: Method, *args: Any, **kwargs: Any) -> Any:
    """What a new connection is sent is no part of the block that happened to open it."""
    if (trace := running()) is None:
        return original(*args, **kwargs)
    try:
        with under(None):
            return original(*args, **kwargs)
    except BaseException:
        trace.refuse(Cause.FAILED_READ)
        raise


# Templates


def flatten(original: Method, context: BaseContext, /, *args: Any, **kwargs: Any) -> Any:
    watched = None if args or kwargs or running() is None else flattened(context)
    return original(context, *args, **kwargs) if watched is None else watched


# Time


def unsign(original: Method, signer: Any, value: str, *args: Any, **kwargs: Any) -> Any:
    """Output that accepted a signed value ends when the value's `max_age` does."""
    found = original(signer, value, *args, **kwargs)
    max_age = args[0] if args else kwargs.get("max_age")
    if max_age is not None and (trace := running()):
        seconds = max_age.total_seconds() if hasattr(max_age, "total_seconds") else max_age
        trace.ends = min(trace.ends, b62_decode(value.rsplit(signer.sep, 2)[-2]) + seconds)
    return found


# Threads

# What lies between the code that wants a thread and us, with the packages that wrap the same methods.
_THREADING = (
    *("threading", "concurrent.futures.", "asyncio.base_events", "gevent.", "cacheguard.patches."),
    *("sentry_sdk.", "opentelemetry.", "ddtrace."),
)
# These take the trace along, or start threads that do nothing for the block.
_TRUSTED = ("asgiref.", "asyncio.threads", "cacheguard.", "psycopg_pool.")


def start_work(original: Method, *args: Any, **kwargs: Any) -> Any:
    """For what starts a thread, or hands work to one."""
    _note_other_thread()
    return original(*args, **kwargs)


def _note_other_thread(*_: object) -> None:
    if (trace := running()) is None:
        return
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_THREADING):
            if module.startswith(_TRUSTED):
                return
            break
        frame = frame.f_back
    trace.refuse(Cause.THREAD)


# The cache API

_HARMLESS = frozenset(
    "aclose close get_backend_timeout make_and_validate_key make_key validate_key serialize".split()
)
_in_cache: ContextVar[bool] = ContextVar("cacheguard_in_cache", default=False)


def call_redis(original: Method, *args: Any, **kwargs: Any) -> Any:
    """A block that uses a Redis client by itself may be counting a view, or queueing a task."""
    if (trace := running()) and not _in_cache.get():
        trace.refuse(Cause.CACHE_CALL, "Redis")
    return original(*args, **kwargs)


def create_cache(original: Method, handler: Any, alias: str, *args: Any, **kwargs: Any) -> Any:
    return _watch(original(handler, alias, *args, **kwargs), alias)


def _watch(backend: Any, alias: str) -> Any:
    backend.cacheguard_alias = alias
    kind: type = type(backend)
    if kind is not DummyCache:  # which holds nothing, whatever is done to it
        _watch_class(kind)
    return backend


@cache
def _watch_class(kind: type) -> None:
    for name in dir(kind):
        method = inspect.getattr_static(kind, name)
        if name.startswith("_") or name in _HARMLESS or not inspect.isfunction(method):
            continue
        if not inspect.iscoroutinefunction(method):
            setattr(kind, name, _traced(method, _READS.get(name, _other)))
        elif name == "aget_or_set" or not method.__module__.startswith((BaseCache.__module__, "cacheguard.")):
            setattr(kind, name, _traced_async(method))  # the others call their synchronous forms


def _traced(method: Method, record: Method) -> Method:
    @wraps(method)
    def traced(backend: Any, /, *args: Any, **kwargs: Any) -> Any:
        trace = running()
        if trace is None or trace.is_spent:
            return method(backend, *args, **kwargs)
        token = _in_cache.set(True)
        try:
            is_usual = len(args) <= _POSITIONS.get(method.__name__, 0) and kwargs.get("client") is None
            return (record if is_usual else _other)(trace, method, backend, *args, **kwargs)
        except BaseException:
            trace.refuse(Cause.FAILED_READ, "the cache")
            raise
        finally:
            _in_cache.reset(token)

    return traced


def _traced_async(method: Method) -> Method:
    @wraps(method)
    async def traced(backend: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (trace := running()) is None:
            return await method(backend, *args, **kwargs)
        token = _in_cache.set(True)
        try:
            value = await method(backend, *args, **kwargs)
        finally:
            _in_cache.reset(token)
        if method.__name__ == "aget_or_set" and 0 < len(args) <= 3:
            trace.fetched(backend, args[0], kwargs.get("version"), value)
        else:
            trace.refuse(Cause.CACHE_CALL, f"{method.__name__}()")
        return value

    return traced


def _get(
    trace: Trace, get: Method, backend: Any, key: str, default: Any = None, version: Any = None, **more: Any
) -> Any:
    value = get(backend, key, ABSENT, version, **more)
    trace.fetched(backend, key, version, value)
    return default if value is ABSENT else value


def _get_many(
    trace: Trace, get_many: Method, backend: Any, keys: Iterable[str], version: Any = None, **more: Any
) -> Any:
    keys = list(keys)
    found = get_many(backend, keys, version=version, **more)
    for key in keys:
        trace.fetched(backend, key, version, (found or {}).get(key, ABSENT))
    return found


def _has_key(trace: Trace, has_key: Method, backend: Any, key: str, version: Any = None, **more: Any) -> Any:
    """It is checked as a `get()`, so one is made."""
    found = has_key(backend, key, version=version, **more)
    if trace.wants_reads():
        with trace.refusing_on_error("has_key()"):
            if bool(found) != (backend.get(key, ABSENT, version) is not ABSENT):
                trace.refuse(Cause.CACHE_CALL, "has_key()")
    return found


def _get_or_set(trace: Trace, get_or_set: Method, backend: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    """For as long as the key holds this value, the call would give it and do nothing else."""
    value = get_or_set(backend, key, *args, **kwargs)
    trace.fetched(backend, key, args[2] if len(args) > 2 else kwargs.get("version"), value)
    return value


def _other(trace: Trace, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    trace.refuse(Cause.CACHE_CALL, f"{method.__name__}()")
    return method(*args, **kwargs)


_READS: dict[str, Method] = {
    "get": _get,
    "get_many": _get_many,
    "has_key": _has_key,
    "get_or_set": _get_or_set,
}
# How many arguments of each come before django-redis's `client`.
_POSITIONS = {"get": 3, "get_many": 2, "has_key": 2, "get_or_set": 4}
