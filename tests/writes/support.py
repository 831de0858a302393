import inspect
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from unittest.mock import patch

import pytest
from django.db import Error, connection, connections, transaction
from django.db.backends.base.operations import BaseDatabaseOperations
from django.db.backends.utils import CursorWrapper
from django.db.models import QuerySet
from django.db.models.deletion import Collector
from django.test import override_settings

from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.reads import admission
from cacheguard.writes import kept_locks
from cacheguard.writes.kept_locks import keeper
from tests.app.models import Item
from tests.helpers import cached, no_queries, redis_trips, runtime, tier_of
from tools.servers import wait_until


def serving_marks(*databases):
    """Emptying only these apps' tables saves most of a test's time."""
    apps = ["cacheguard", "tests.app", "tests.writes"]
    return [
        pytest.mark.django_db(transaction=True, databases=databases, available_apps=apps),
        pytest.mark.usefixtures("serving"),
    ]


SERVING = serving_marks("default")


@contextmanager
def plain_django():
    """Take away the backend, and also our compilers and hooks, so that no fault of theirs shows here too."""
    patched = [
        (BaseDatabaseOperations, "compiler"),
        (QuerySet, "_update"),
        (Collector, "delete"),
        (CursorWrapper, "_execute"),
        (CursorWrapper, "_executemany"),
    ]
    locmem = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    with pytest.MonkeyPatch.context() as patch, override_settings(CACHES=locmem):
        for owner, name in patched:
            patch.setattr(owner, name, inspect.unwrap(getattr(owner, name)))
        for name in ("commit", "rollback", "close", "set_autocommit"):
            patch.delitem(vars(connections["default"]), name, raising=False)
        yield


def run(sql, params=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return [tuple(row) for row in cursor.fetchall()] if cursor.description else cursor.rowcount


def stock(pk=1):
    return Item.objects.get(pk=pk).stock


def set_stock(value, pk=1):
    return Item.objects.filter(pk=pk).update(stock=value)


def warm_stock(pk=1):
    stock(pk)
    return cached(partial(stock, pk))


def is_cached(model, pk):
    return tier_of(lambda: model.objects.in_bulk([pk])) in ("memory", "redis")


def rows(manager, keys):
    found = manager.in_bulk(keys)
    return {
        pk: [getattr(row, each.attname) for each in row._meta.concrete_fields] for pk, row in found.items()
    }


def warm(model, keys):
    """Cache these rows, or that they are missing."""
    for pk in keys:
        model.objects.in_bulk([pk])
    with no_queries():
        return {pk: row for key in keys for pk, row in rows(model.objects, [key]).items()}


def assert_fresh(model, keys):
    served = {pk: row for key in keys for pk, row in rows(model.objects, [key]).items()}
    assert served == rows(model.objects.uncached(), keys)


@contextmanager
def savepoint():
    with transaction.atomic(), transaction.atomic():
        yield


@contextmanager
def manual():
    transaction.set_autocommit(False)
    try:
        yield
        transaction.commit()
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


@contextmanager
def begun_in_sql():
    run("BEGIN")
    try:
        yield
    except BaseException:
        with suppress(Error):
            run("ROLLBACK")
        raise
    run("COMMIT")


TRANSACTIONS = [transaction.atomic, savepoint, manual, begun_in_sql]
MODES = [nullcontext, *TRANSACTIONS]


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error)


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def elsewhere(call):
    """Call on another thread, and so on another connection."""

    def and_close():
        try:
            return call()
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(and_close).result()


@contextmanager
def before_unlock(look):
    """Yields a list of what another connection sees by `look` each time that a write is about to unlock."""
    seen, release = [], WriteLock.release
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WriteLock, "release", lambda *args: (seen.append(elsewhere(look)), release(*args))[1])
        yield seen


def in_request(read, may_write):
    """Return `read` as a request would make it. Only one that may write looks at the records first."""

    def within(*args):
        token = admission.request.set(admission.Request(may_write))
        try:
            return read(*args)
        finally:
            admission.request.reset(token)

    return within


in_get = partial(in_request, may_write=False)


def kept_locks_taken():
    return [kept.change.table.label for kept in list(keeper(runtime()).locks.values()) if kept.is_taken]


def end_keeping():
    locks = keeper(runtime())
    for key in list(locks.locks):
        locks.let_go(key)
    with patch.object(kept_locks, "LINGER", -math.inf):
        wait_until(lambda: not locks.locks, "the kept locks to be released")


_WAITING = """
    SELECT pid FROM pg_stat_activity
    WHERE wait_event_type = 'Lock' AND clock_timestamp() - query_start > '0.2 s'
"""


def await_blocked():
    """Return the process of PostgreSQL whose statement has come to wait for a lock."""
    wait_until(lambda: elsewhere(lambda: run(_WAITING)), "the statement to wait")
    return elsewhere(lambda: run(_WAITING))[0][0]


def kill_while_blocked(writer, write):
    """Kill a child whose statement waits for item 1, and then let PostgreSQL go on with that statement."""
    with transaction.atomic():
        Item.objects.select_for_update().get(pk=1)
        writer.start(write)
        pid = await_blocked()
        writer.kill()
    wait_until(lambda: not run("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid]), "its session to end")


def round_trips(call):
    """Return how often `call` waits for the database's server, and how often for Redis."""
    with redis_trips() as to_redis:
        to_database = _DATABASE_TRIPS[connection.vendor](call)
    return to_database, len(to_redis)


def _trips_to_postgresql(call):
    with tempfile.TemporaryFile("w+") as trace:
        connection.connection.pgconn.trace(trace.fileno())
        try:
            call()
        finally:
            connection.connection.pgconn.untrace()
        trace.seek(0)
        return trace.read().count("\tReadyForQuery\t")


def _trips_to_mariadb(call):
    def questions():
        return int(run("SHOW SESSION STATUS LIKE 'Questions'")[0][1])

    before = questions()
    call()
    return questions() - before - 1


def _trips_to_sqlite(call):
    call()
    return 0


_DATABASE_TRIPS = {"postgresql": _trips_to_postgresql, "mysql": _trips_to_mariadb, "sqlite": _trips_to_sqlite}
