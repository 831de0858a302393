"""Routers, replicas, isolation levels, drivers' options and tenants."""

from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from django.db import connection, connections, transaction

from cacheguard import explain
from tests.app.models import Item, Shelf, Ticket
from tests.helpers import cached, no_queries
from tests.writes.support import (
    MODES,
    elsewhere,
    is_cached,
    outcome,
    run,
    serving_marks,
    set_stock,
    stock,
    warm_stock,
)

pytestmark = serving_marks("default", "other")


class ReadFromReplica:
    def db_for_read(self, model, **hints):
        return "other"

    def db_for_write(self, model, **hints):
        return "default"


def test_a_lagging_replica_never_fills_the_cache(items, settings, monkeypatch):
    monkeypatch.setitem(connections["other"].settings_dict["TEST"], "MIRROR", "default")
    Item.objects.using("other").create(pk=1, stock=10)
    settings.DATABASE_ROUTERS = [ReadFromReplica()]
    set_stock(3)
    assert Item.objects.using("other").get(pk=1).stock == 10
    assert Item.objects.uncached().get(pk=1).stock == 10
    assert warm_stock() == 3
    assert Item.objects.get(pk=1)._state.db == "other"


@pytest.mark.parametrize("listed", [[], ["other"]])
def test_another_databases_rows_and_misses_stay_its_own(items, settings, listed):
    settings.CACHEGUARD = settings.CACHEGUARD | {"DATABASES": listed}
    other = Item.objects.db_manager("other")
    assert outcome(lambda: other.get(pk=1)) is Item.DoesNotExist
    assert warm_stock() == 10
    other.create(pk=1, stock=3)
    assert other.get(pk=1).stock == 3
    with explain() as reads:
        other.get(pk=1)
    assert (reads[0].tier != "database") == bool(listed), reads
    assert cached(stock) == 10


def test_each_database_commits_its_own_writes(items, settings):
    settings.CACHEGUARD = settings.CACHEGUARD | {"DATABASES": ["other"]}
    other = Item.objects.db_manager("other")
    other.create(pk=1, stock=20)
    assert (warm_stock(), other.get(pk=1).stock) == (10, 20)
    with transaction.atomic():
        set_stock(3)
        with transaction.atomic("other"):
            other.filter(stock=20).update(stock=4)
        transaction.set_rollback(True)
    assert (cached(stock), other.get(pk=1).stock) == (10, 4)


def assert_keeps_its_snapshot():
    """Within a transaction. Item 1 is cached meanwhile, and item 2 is not."""
    assert Item.objects.uncached().get(pk=1).stock == stock() == 10
    elsewhere(lambda: (set_stock(3), set_stock(4, pk=2), warm_stock()))
    assert (stock(1), stock(2)) == (10, 10)
    assert elsewhere(lambda: stock(2)) == 4


@pytest.mark.databases("sqlite")
def test_a_transaction_on_sqlite_keeps_its_snapshot(items):
    with transaction.atomic():
        assert_keeps_its_snapshot()


@pytest.mark.databases("postgresql", "mariadb")
@pytest.mark.parametrize("source", ["settings", "server", "session"])
def test_repeatable_read_keeps_its_snapshot(items, reconnect, source):
    is_mysql = connection.vendor == "mysql"
    if source == "settings":
        reconnect(OPTIONS={"isolation_level": "repeatable read" if is_mysql else 3})
    elif source == "server":  # which is MariaDB's own default
        default = {"options": r"-c default_transaction_isolation=repeatable\ read"}
        reconnect(OPTIONS={"isolation_level": None} if is_mysql else default)
    else:
        reconnect()
        with transaction.atomic():
            cached(stock)
        scope = "SESSION" if is_mysql else "SESSION CHARACTERISTICS AS"
        run(f"SET {scope} TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        with transaction.atomic():
            stock()
    with transaction.atomic():
        assert_keeps_its_snapshot()


@pytest.mark.databases("postgresql", "mariadb")
def test_set_transaction_holds_for_one_transaction(items):
    sql = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
    with transaction.atomic():
        cached(stock)
    if connection.vendor == "mysql":
        run(sql)
    with transaction.atomic():
        if connection.vendor == "postgresql":
            run(sql)
        assert_keeps_its_snapshot()
    with transaction.atomic():
        assert cached(stock) == 3


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("source", ["settings", "session"])
def test_a_dirty_read_is_never_stored(items, reconnect, settings, source):
    if source == "settings":
        reconnect(OPTIONS={"isolation_level": "read uncommitted"})
        settings.CACHEGUARD = dict(settings.CACHEGUARD)  # makes the cache look at the database again
    else:
        reconnect()
        run("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
    Item.objects.invalidate()
    assert stock() == 10
    assert not is_cached(Item, 1)


@pytest.mark.databases("sqlite")
def test_a_half_read_cursor_stores_nothing_from_its_snapshot(items):
    Item.objects.bulk_create(Item() for _ in range(5))
    half_read = Item.objects.iterator(chunk_size=1)
    next(half_read)
    elsewhere(lambda: set_stock(3))
    assert stock() == Item.objects.uncached().get(pk=1).stock == 10
    assert elsewhere(stock) == 3
    list(half_read)


def test_rows_can_be_saved_while_they_are_iterated(items):
    for item in Item.objects.iterator(chunk_size=1):
        item.stock = 3
        item.save()
    assert (stock(1), stock(2)) == (3, 3)


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize("option", ["server_side_binding", "pool"])
@pytest.mark.psycopg3
def test_psycopgs_options_change_nothing(items, reconnect, option):
    reconnect(OPTIONS={option: True})
    ticket = Ticket.objects.create()
    for value, mode in enumerate(MODES):
        warm_stock(1), warm_stock(2), Ticket.objects.get(pk=ticket.pk)
        with mode():
            assert Item.objects.filter(name="item 1").update(stock=value) == 1
            assert Ticket.objects.filter(seat__gte=0).update(seat=value) == 1
        connection.close()
        assert (stock(), cached(lambda: stock(2))) == (value, 10)
        assert Ticket.objects.get(pk=ticket.pk).seat == value


def test_writes_are_seen_after_each_reconnect_even_within_a_wrapper_block(items):
    def write():
        for value in (3, 4):
            with connection.execute_wrapper(lambda execute, *args: execute(*args)):
                run("SELECT 1")
            run(f"UPDATE app_item SET stock = {value}")
            assert warm_stock() == value
            connection.close()

    elsewhere(write)


tenant = ContextVar("tenant", default="public")


def tenant_key(key, prefix, version):
    return f"{tenant.get()}:{prefix}:{version}:{key}"


@contextmanager
def as_tenant(name):
    token = tenant.set(name)
    run(f"SET search_path = {name}, public")
    try:
        yield
    finally:
        tenant.reset(token)
        run(f"SET search_path = {tenant.get()}, public")


@pytest.fixture
def schemas(serving):
    """Each tenant has its own item 1, and they share the shelves."""
    for name, count in [("north", 1), ("south", 2)]:
        run(f"CREATE SCHEMA {name}; CREATE TABLE {name}.app_item (LIKE app_item INCLUDING ALL)")
        run(f"INSERT INTO {name}.app_item (id, name, stock, active, notes) VALUES (1, '', {count}, true, '')")
    yield
    connections["default"].close()
    run("DROP SCHEMA north, south CASCADE")


@pytest.fixture
def tenants(schemas, settings):
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_FUNCTION": tenant_key}}


def for_each_tenant(read):
    seen = []
    for name in ("north", "south"):
        with as_tenant(name):
            read()
            with no_queries():
                seen.append(read())
    return seen


@pytest.mark.databases("postgresql")
def test_tenants_never_see_each_others_rows(tenants):
    assert for_each_tenant(stock) == [1, 2]
    with as_tenant("north"):
        Item(pk=1, stock=3).save()
    assert for_each_tenant(stock) == [3, 2]


@pytest.mark.databases("postgresql")
def test_one_tenants_write_to_a_shared_table_reaches_the_others(tenants):
    Shelf.objects.create(pk=1, name="old")
    assert for_each_tenant(lambda: Shelf.objects.get(pk=1).name) == ["old", "old"]
    with as_tenant("north"):
        Shelf(pk=1, name="new").save()
    assert for_each_tenant(lambda: Shelf.objects.get(pk=1).name) == ["new", "new"]


@pytest.mark.databases("postgresql")
def test_a_save_is_not_stored_for_the_schema_that_is_current_after_the_commit(tenants):
    for_each_tenant(stock)
    with as_tenant("south"), transaction.atomic(), as_tenant("north"):
        Item(pk=1, stock=3).save()
    assert for_each_tenant(stock) == [3, 2]


@pytest.mark.databases("postgresql")
@pytest.mark.parametrize(
    ("sql", "params"),
    [
        ("SET search_path = %s, public", []),
        ("SELECT set_config(%s, %s || ', public', false)", ["search_path"]),
    ],
)
def test_schemas_without_a_key_function_stop_the_cache(schemas, sql, params, caplog):
    with explain() as reads:
        for name, count in [("north", 1), ("south", 2)]:
            run(sql, [*params, name])
            assert stock() == count
    assert {read.reason for read in reads} == {"schemas without KEY_FUNCTION: app.Item"}
    assert caplog.text.count("app.Item is not cached") == caplog.text.count("no KEY_FUNCTION") == 1
