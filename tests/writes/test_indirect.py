"""Writes that a statement doesn't show: those of functions, triggers, rules, views, cascades and COPY."""

from contextlib import ExitStack, nullcontext

import pytest
from django.db import connection, transaction
from django.db.models import F, Func, IntegerField
from django.test.utils import CaptureQueriesContext

from cacheguard.core.audit import Audit
from cacheguard.models import Record
from tests.app.models import Item, Sale, Shelf
from tests.helpers import cached
from tests.writes.support import (
    MODES,
    SERVING,
    before_unlock,
    elsewhere,
    is_cached,
    outcome,
    rolled_back,
    run,
    set_stock,
    stock,
    warm,
    warm_stock,
)

pytestmark = SERVING

postgresql = pytest.mark.databases("postgresql")
servers = pytest.mark.databases("postgresql", "mariadb")


@pytest.fixture
def define(serving):
    """Runs a definition, and the statement that undoes it when the test ends."""
    with ExitStack() as stack:

        def create(sql, undo):
            run(sql)
            stack.callback(run, undo)

        yield create


def define_trigger(define, event, table, body, returns="NEW"):
    if connection.vendor == "postgresql":
        source = f"$$ BEGIN {body}; RETURN {returns}; END $$"
        define(f"CREATE FUNCTION react() RETURNS trigger LANGUAGE plpgsql AS {source}", "DROP FUNCTION react")
        create = f"CREATE TRIGGER react {event} ON {table} FOR EACH ROW EXECUTE FUNCTION react()"
        define(create, f"DROP TRIGGER react ON {table}")
    else:
        define(
            f"CREATE TRIGGER react {event} ON {table} FOR EACH ROW BEGIN {body}; END", "DROP TRIGGER react"
        )


@pytest.fixture
def restock(items, define):
    """A function that sets the stock of item 1."""
    body = "BEGIN UPDATE app_item SET stock = n WHERE id = 1; RETURN n; END"
    if connection.vendor == "postgresql":
        body = f"LANGUAGE plpgsql AS $$ {body} $$"
    define(f"CREATE FUNCTION restock(n integer) RETURNS integer {body}", "DROP FUNCTION restock")


def assert_seen_at_once(write, modes=MODES):
    """`write(n)` sets the stock of item 1. That row alone is locked, and before the COMMIT."""
    for value, mode in enumerate(modes):
        warm(Item, [1, 2])
        with before_unlock(lambda: is_cached(Item, 1)) as seen, mode():
            write(value)
            assert stock() == value
        assert seen == [False]
        assert not Record.objects.exists()
        assert (elsewhere(stock), cached(lambda: stock(2))) == (value, 10)


def call_restock(value):
    with connection.cursor() as cursor:
        cursor.callproc("restock", [value])
        assert cursor.fetchall() == [(value,)]


def annotate_restock(value):
    restocked = Func(value, function="restock", output_field=IntegerField())
    assert Shelf.objects.annotate(n=restocked).get().n == value


@servers
@pytest.mark.parametrize("write", [lambda n: run("SELECT restock (%s)", [n]), annotate_restock])
def test_a_function_in_a_select_is_seen_at_once(restock, write):
    Shelf.objects.create()
    assert_seen_at_once(write)


@servers
def test_a_function_in_an_update_of_an_unguarded_table_is_seen_at_once(restock):
    Sale.objects.create(item_id=2)
    assert_seen_at_once(lambda n: Sale.objects.update(quantity=Func(n, function="restock")))


@postgresql
def test_a_function_that_writes_the_table_that_is_being_updated_is_seen_at_once(restock):
    Item.objects.filter(pk=2).update(stock=Func(3, function="restock"))
    assert (stock(1), stock(2)) == (3, 3)


@postgresql
def test_callproc_is_seen_at_once(restock):
    assert_seen_at_once(call_restock)


@pytest.mark.databases("mariadb")
def test_a_procedure_is_seen_at_once(items, define):
    define("CREATE PROCEDURE refill(n integer) UPDATE app_item SET stock = n", "DROP PROCEDURE refill")
    warm_stock()
    with connection.cursor() as cursor:
        cursor.callproc("refill", [3])
    assert stock() == 3


def copy_item(pk):
    with (
        connection.cursor() as cursor,
        cursor.copy("COPY app_item (id, name, stock, active, notes) FROM STDIN") as copy,
    ):
        copy.write_row([pk, "copied", 3, True, ""])


@postgresql
@pytest.mark.parametrize("logging", [nullcontext, lambda: CaptureQueriesContext(connection)])
@pytest.mark.psycopg3
def test_copy_is_seen_at_once(items, logging):
    for pk, mode in enumerate(MODES, 7):
        warm(Item, [pk])
        with logging(), mode():
            copy_item(pk)
            assert stock(pk) == 3
        assert not Record.objects.exists()
        assert (elsewhere(lambda pk=pk: stock(pk)), cached(stock)) == (3, 10)


@postgresql
@pytest.mark.psycopg3
def test_copying_out_drops_nothing(items):
    with connection.cursor() as cursor, cursor.copy("COPY app_item (id) TO STDOUT") as copy:
        assert sorted(copy.rows()) == [("1",), ("2",)]
    assert cached(stock) == 10


@pytest.mark.databases("sqlite")
def test_a_script_is_seen_at_once(items):
    with connection.cursor() as cursor:
        cursor.executescript("SELECT 1; UPDATE app_item SET stock = 3")
        assert not hasattr(cursor, "copy")
    assert stock() == 3


@servers
@pytest.mark.psycopg3
def test_a_row_that_was_written_unseen_and_rolled_back_is_never_stored(restock, define):
    define_trigger(define, "AFTER INSERT", "app_sale", "UPDATE app_item SET stock = 3 WHERE id = 1")
    writes = [(1, lambda: run("SELECT restock(3)")), (1, lambda: Sale.objects.create(item_id=2))]
    if connection.vendor == "postgresql":
        writes += [(1, lambda: call_restock(3)), (7, lambda: copy_item(7))]
    for pk, write in writes:
        Item.objects.invalidate()
        with rolled_back():
            write()
            assert stock(pk) == 3
        assert elsewhere(lambda: (stock(), outcome(lambda: stock(7)))) == (10, Item.DoesNotExist)


@servers
def test_a_write_through_a_view_is_seen_at_once(items, define):
    define("CREATE VIEW goods AS SELECT * FROM app_item", "DROP VIEW goods")
    assert_seen_at_once(lambda n: run("UPDATE goods SET stock = %s WHERE id = 1", [n]))


def test_raw_sql_drops_only_the_rows_that_it_writes(items):
    assert_seen_at_once(lambda n: run("UPDATE app_item SET stock = %s WHERE name = 'item 1'", [n]))


def test_a_trigger_on_an_unguarded_table_is_seen_at_once(items, define):
    define_trigger(
        define, "AFTER INSERT", "app_sale", "UPDATE app_item SET stock = NEW.quantity WHERE id = 1"
    )
    assert_seen_at_once(lambda n: Sale.objects.create(item_id=2, quantity=n))


@postgresql
def test_a_deferred_trigger_is_seen_at_once(items, define):
    source = "$$ BEGIN UPDATE app_item SET stock = 3 WHERE id = 1; RETURN NULL; END $$"
    define(
        f"CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS {source}", "DROP FUNCTION late CASCADE"
    )
    run(
        "CREATE CONSTRAINT TRIGGER late AFTER INSERT ON app_sale"
        " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late()"
    )
    warm_stock()
    Sale.objects.create(item_id=2)
    assert not Record.objects.exists()
    assert stock() == 3


@pytest.mark.databases("postgresql", "sqlite")
def test_a_trigger_that_writes_in_place_of_a_statement_is_seen_though_no_row_is_counted(items, define):
    body = "UPDATE app_item SET stock = 3 WHERE id = OLD.id"
    if connection.vendor == "sqlite":
        body += "; SELECT RAISE(IGNORE)"
    define_trigger(define, "BEFORE DELETE", "app_item", body, returns="NULL")
    warm_stock()
    assert Item.objects.filter(pk=1).delete()[0] == 0
    assert stock() == 3


def test_a_saved_row_is_cached_as_its_trigger_left_it(items, define):
    if connection.vendor == "sqlite":
        define_trigger(
            define, "AFTER UPDATE", "app_item", "UPDATE app_item SET notes = 'seen' WHERE id = NEW.id"
        )
    else:
        assignment = "NEW.notes := 'seen'" if connection.vendor == "postgresql" else "SET NEW.notes = 'seen'"
        define_trigger(define, "BEFORE UPDATE", "app_item", assignment)
    warm_stock()
    Item(pk=1, stock=3).save()
    assert Item.objects.get(pk=1).notes == cached(lambda: Item.objects.get(pk=1)).notes == "seen"


@postgresql
def test_a_table_with_a_conditional_rule_can_be_updated(items, define):
    rule = "CREATE RULE keep AS ON UPDATE TO app_item WHERE OLD.id = 2 DO INSTEAD NOTHING"
    define(rule, "DROP RULE keep ON app_item")
    outcome(stock), outcome(lambda: stock(2))
    assert Item.objects.filter(active=True).update(stock=3) == 1
    assert (stock(1), stock(2)) == (3, 10)


@postgresql
@pytest.mark.psycopg3
def test_a_rule_that_another_program_has_just_made_fails_no_update(items, monkeypatch):
    set_stock(9)
    with monkeypatch.context() as patch:
        patch.setattr(Audit, "run", lambda *_: None)  # as in a process that only writes
        connection.connection.execute(
            "CREATE RULE keep AS ON UPDATE TO app_item WHERE OLD.id = 2 DO INSTEAD NOTHING"
        )
        try:
            assert Item.objects.filter(active=True).update(stock=3) == 1
        finally:
            run("DROP RULE keep ON app_item")
    assert (stock(1), stock(2)) == (3, 10)


@pytest.mark.databases("postgresql", "sqlite")
def test_a_cascade_that_no_model_declares_is_seen_at_once(items, define):
    define("CREATE TABLE batch (id integer PRIMARY KEY)", "DROP TABLE batch")
    define(
        "ALTER TABLE app_item ADD COLUMN batch_id integer REFERENCES batch (id) ON DELETE CASCADE",
        "ALTER TABLE app_item DROP COLUMN batch_id",
    )
    run("INSERT INTO batch VALUES (1)")
    run("UPDATE app_item SET batch_id = 1 WHERE id = 1")
    warm(Item, [1, 2])
    run("DELETE FROM batch")
    assert outcome(stock) is Item.DoesNotExist
    assert cached(lambda: stock(2)) == 10


@postgresql
@pytest.mark.parametrize("mode", [nullcontext, transaction.atomic])
@pytest.mark.parametrize(
    "write",
    [
        lambda: set_stock(3),
        lambda: Item.objects.filter(name="item 1").update(stock=F("stock") - 7),
        lambda: run("UPDATE app_item SET stock = 3 WHERE id = 1"),
    ],
    ids=["by key", "by a filter", "raw"],
)
@pytest.mark.psycopg3
def test_in_a_pipeline_a_write_has_committed_before_it_unlocks(items, mode, write):
    committed = before_unlock(lambda: Item.objects.uncached().get(pk=1).stock)
    with committed as seen, connection.connection.pipeline(), mode():
        Sale.objects.update(quantity=2)  # it stays in the queue
        write()
    assert seen == [3]
    assert stock() == 3
