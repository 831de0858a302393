"""What a write costs in Redis and in the database, and how the rows of a filter are found."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import django
import pytest
from django.db import connection, transaction
from django.db.models import F, Func, IntegerField, Subquery
from django.test.utils import CaptureQueriesContext

from cacheguard.adapters.filters import Filter
from cacheguard.core.runtime.write_lock import WriteLock
from cacheguard.databases.base import writes as execution
from cacheguard.databases.base.cursors import Call
from cacheguard.databases.base.triggers import MAX_KEYS
from cacheguard.databases.database import Database
from cacheguard.dependencies import MAX_ROWS
from tests.app.models import Item, Sale, Shelf
from tests.helpers import queries
from tests.writes.models import Owner, Pet
from tests.writes.support import (
    SERVING,
    assert_fresh,
    elsewhere,
    is_cached,
    outcome,
    plain_django,
    run,
    set_stock,
    stock,
    warm,
)
from tools.servers import wait_until

pytestmark = SERVING

BYSTANDER = 9999


@pytest.fixture
def locks(monkeypatch):
    """The slots of each write lock."""
    taken, make = [], WriteLock.__init__
    monkeypatch.setattr(
        WriteLock,
        "__init__",
        lambda lock, writers, names, *rest: (taken.append(set(names)), make(lock, writers, names, *rest))[1],
    )
    return taken


def litter(count):
    run("DELETE FROM writes_pet")
    values = ", ".join(f"({pk}, 'pet')" for pk in range(1, count + 1))
    run(f"INSERT INTO writes_pet (id, name) VALUES {values}, ({BYSTANDER}, 'bystander')")
    warm(Pet, [1, count, BYSTANDER])


BULK = {
    "update": lambda count: Pet.objects.filter(name="pet").update(name="new"),
    "delete": lambda count: Pet.objects.filter(name="pet").delete()[0],
    "update by keys": lambda count: Pet.objects.filter(pk__in=range(1, count + 1)).update(name="new"),
    "update by own SQL": lambda count: Pet.objects.extra(where=["name = 'pet'"]).update(name="new"),
}


@pytest.mark.parametrize("name", BULK)
def test_up_to_a_thousand_rows_are_named_and_more_lock_one_slot(name, locks):
    # MySQL can't be asked for the rows of a filter that names no key, so its triggers name them.
    # Their list has room for fewer than MAX_KEYS, since it has one record for each row.
    most = MAX_KEYS // 2 if connection.vendor == "mysql" and name != "update by keys" else 1000
    litter(most)
    assert BULK[name](most) == most
    assert is_cached(Pet, BYSTANDER)
    assert_fresh(Pet, [1, most])

    litter(MAX_ROWS + 1)
    locks.clear()
    assert BULK[name](MAX_ROWS + 1) == MAX_ROWS + 1
    assert [len(slots) for slots in locks] == [1]
    assert_fresh(Pet, [1, MAX_ROWS + 1])


def test_a_transaction_of_many_small_writes_locks_the_table_and_no_row(locks):
    litter(1200)
    locks.clear()
    with transaction.atomic():
        for start in (0, 400, 800):
            Pet.objects.filter(pk__gt=start, pk__lte=start + 400).update(name="new")
    assert [sorted(slot.rpartition(":")[2] for slot in slots) for slots in locks] == [["generation"]]
    assert_fresh(Pet, [1, 1200])


@pytest.mark.parametrize("name", ["update", "delete"])
def test_a_large_write_sends_back_no_more_rows_than_can_be_named(name, monkeypatch):
    litter(3 * MAX_ROWS)
    fetched, fetch = [], Call.fetch
    monkeypatch.setattr(Call, "fetch", lambda call: (rows := fetch(call), fetched.append(len(rows)))[0])
    assert BULK[name](0) == 3 * MAX_ROWS
    assert max(fetched, default=0) <= MAX_ROWS + 1


@pytest.mark.parametrize("name", ["update", "delete"])
def test_execute_wrappers_see_djangos_own_statement(name):
    litter(2)
    with queries() as guarded:
        BULK[name](0)
    litter(2)
    with plain_django(), queries() as plain:
        BULK[name](0)
    assert guarded == plain


def test_the_oracle_has_djangos_own_compilers():
    with plain_django():
        assert connection.ops.compiler("SQLUpdateCompiler").__module__.startswith("django.")
    assert connection.ops.compiler("SQLUpdateCompiler").__module__.startswith("cacheguard.")


def test_a_write_to_an_unguarded_table_costs_no_redis_call_and_no_statement(items, monkeypatch, locks):
    for module in ("writes.transactions", "writes.tracker", "databases.base.writes"):
        monkeypatch.setattr(f"cacheguard.{module}.execute_untracked", None)
    with CaptureQueriesContext(connection) as seen:
        sale = Sale.objects.create(item_id=1)
        Sale.objects.filter(quantity=1).update(quantity=2)
        with transaction.atomic():
            run("UPDATE app_sale SET quantity = 3")
            sale.delete()
    verbs = [query["sql"].split()[0] for query in seen]
    assert verbs == ["INSERT", "UPDATE", "BEGIN", "UPDATE", "DELETE", "COMMIT"]
    assert not locks
    assert is_cached(Item, 1)


def test_an_unmanaged_models_statement_is_left_alone(items, monkeypatch):
    monkeypatch.setattr(Item._meta, "managed", False)
    with CaptureQueriesContext(connection) as seen:
        Item.objects.filter(name="item 1").update(stock=3)
    assert "RETURNING" not in seen[0]["sql"]
    assert stock() == 3


@pytest.mark.parametrize("mode", [nullcontext, transaction.atomic])
def test_a_row_is_created_in_a_table_whose_columns_may_not_be_asked_for(mode, monkeypatch):
    """As with an unmanaged model, row-level security, or a table that another process has just made."""
    following = Item.objects.create().pk + 1
    assert warm(Item, [following]) == {}
    monkeypatch.setattr(Item._meta, "managed", False)
    with mode():
        assert Item.objects.create(stock=4).pk == following
    assert stock(following) == 4


def test_a_save_gets_back_its_own_columns_when_its_row_has_to_be_asked_for(items, monkeypatch):
    """As with a text key. Since Django 6.0 this UPDATE has a RETURNING clause already."""
    monkeypatch.setattr(Filter, "named_keys", lambda chosen: None)
    item = Item(pk=1, stock=F("stock") - 7)
    item.save()
    assert stock() == 3
    assert item.stock == (3 if django.VERSION >= (6,) else F("stock") - 7)
    assert is_cached(Item, 2)


@contextmanager
def meanwhile(monkeypatch, call):
    """Another connection calls `call` right after the write's first look at its rows."""
    pending = [call]

    def hook(owner, name):
        original = getattr(owner, name)

        def then(*args):
            result = original(*args)
            while pending:
                elsewhere(pending.pop())
            return result

        monkeypatch.setattr(owner, name, then)

    if connection.vendor == "postgresql":
        monkeypatch.setattr(Call, "takes_several_statements", lambda call: False)
        hook(Call, "try_fetch")
    else:
        hook(execution.Execution, "_read")
    yield
    assert not pending


@pytest.mark.databases("postgresql", "mariadb")
def test_a_row_that_comes_to_match_at_the_last_moment_is_written_and_dropped(items, monkeypatch):
    Item.objects.filter(pk=1).update(slug="a")
    # MariaDB takes a first look only where the filter names a unique key.
    chosen = {"slug__in": ["a", "b"]} if connection.vendor == "mysql" else {"name": "item 1"}

    def join():
        Item.objects.filter(pk=2).update(name="item 1", slug="b")
        warm(Item, [1, 2])

    with meanwhile(monkeypatch, join):
        assert Item.objects.filter(**chosen).update(stock=3) == 2
    assert (stock(1), stock(2)) == (3, 3)


@pytest.mark.databases("postgresql", "mariadb")
def test_an_update_does_not_wait_for_a_locked_row_that_it_does_not_match(items):
    def update():
        run(
            "SET lock_timeout = 1000"
            if connection.vendor == "postgresql"
            # Under snapshot isolation, plain MariaDB waits too.
            else "SET innodb_lock_wait_timeout = 1 /*M!101108 , innodb_snapshot_isolation = OFF */"
        )
        return Item.objects.filter(name="item 2").update(stock=4)

    with transaction.atomic():
        set_stock(3)
        assert elsewhere(update) == 1
    assert (stock(1), stock(2)) == (3, 4)


@pytest.mark.databases("mariadb")
def test_an_update_takes_its_locks_in_the_order_that_djangos_does():
    """InnoDB locks the index by which it finds a row, and then the row."""
    Shelf.objects.bulk_create([Shelf(pk=1), Shelf(pk=2)])
    Item.objects.bulk_create(Item(pk=pk, name=str(pk), shelf_id=1 + (pk > 2)) for pk in range(1, 100))

    def sell(name):
        return Item.objects.filter(shelf=1, name=name).update(stock=F("stock") - 1)

    def is_waiting():
        return run("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0"

    with ThreadPoolExecutor(1) as pool, transaction.atomic():
        assert Item.objects.select_for_update().filter(shelf=1).first().pk == 1
        other = pool.submit(elsewhere, lambda: sell("2"))
        wait_until(is_waiting, "the other update to wait")
        run("UPDATE app_item SET stock = stock - 1 WHERE id = 2")
    assert (other.result(), stock(2)) == (1, -2)


@pytest.mark.databases("mariadb")
def test_a_subquery_of_a_write_sees_past_the_snapshot(items, reconnect):
    reconnect(OPTIONS={"isolation_level": "repeatable read"})
    with transaction.atomic():
        assert not Sale.objects.exists()
        elsewhere(lambda: Sale.objects.create(item_id=1))
        assert Item.objects.filter(pk__in=Subquery(Sale.objects.values("item"))).update(stock=3) == 1
    assert stock() == 3


@pytest.mark.databases("mariadb")
def test_a_schema_change_that_arrives_while_the_rows_are_sought_causes_no_deadlock(items, monkeypatch):
    waiting = "SELECT 1 FROM information_schema.processlist WHERE state = 'Waiting for table metadata lock'"

    def alter():
        pool.submit(elsewhere, lambda: run("ALTER TABLE app_item COMMENT = ''"))
        wait_until(lambda: run(waiting), "the schema change to wait")

    with ThreadPoolExecutor(1) as pool, meanwhile(monkeypatch, alter):
        assert Item.objects.filter(pk=1).update(stock=3) == 1


@pytest.mark.databases("sqlite")
def test_sqlites_write_lock_is_taken_before_the_rows_are_counted(items, monkeypatch):
    """If another writer could commit in between, this one would fail with "database is locked"."""

    def intrude():
        run("PRAGMA busy_timeout = 0")
        outcome(Owner.objects.create)

    with meanwhile(monkeypatch, intrude):
        assert Item.objects.filter(name="item 1").update(stock=3) == 1


@pytest.mark.databases("postgresql", "mariadb")
def test_a_filter_with_an_effect_is_evaluated_once_for_each_row(items):
    run("CREATE TEMPORARY SEQUENCE turns")
    name = "'turns'" if connection.vendor == "postgresql" else "turns"
    turn = Func(template=f"nextval({name})", output_field=IntegerField())
    try:
        assert Item.objects.filter(stock__gt=turn).update(stock=F("stock") + 1) == 2
        assert run(f"SELECT nextval({name})") == [(3,)]
    finally:
        run("DROP SEQUENCE turns")
    assert (stock(1), stock(2)) == (11, 11)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    "write", [lambda: set_stock(3), Owner.objects.create, lambda: run("UPDATE app_item SET stock = 3")]
)
def test_sqlites_write_lock_is_taken_before_the_catalogue_is_read(items, monkeypatch, write):
    intruded, catalogue = [], Database.catalogue

    def intrude():
        run("PRAGMA busy_timeout = 0")
        return outcome(lambda: connection.connection.execute("DELETE FROM writes_kennel"))

    def read_afresh(database, on):
        database.forget_catalogue()
        found = catalogue(database, on)
        if not intruded:
            intruded.append(elsewhere(intrude))
        return found

    with transaction.atomic(), monkeypatch.context() as patch:
        patch.setattr(Database, "catalogue", read_afresh)
        write()
    assert intruded == [connection.Database.OperationalError]
