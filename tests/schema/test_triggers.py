"""A trigger never gets in its writer's way, and the records that it leaves stay bounded."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from cacheguard.core.audit import LedgerError
from cacheguard.databases import installation as triggers
from cacheguard.databases import ledger
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.triggers import MAX_RECORDS
from cacheguard.databases.checks import why_writes_fail
from cacheguard.databases.postgresql import function
from cacheguard.schema.tables import registry
from tests.app.models import Book, Item
from tests.schema.support import (
    SERVING,
    audit,
    backlog,
    database,
    insert_item,
    is_mysql,
    outside,
    outsider,
    stock,
    stock_or_none,
    warm,
)
from tests.writes.support import run as run_in_django
from tools.servers import wait_until

pytestmark = SERVING
postgresql = pytest.mark.databases("postgresql")
servers = pytest.mark.databases("postgresql", "mariadb")


def impatient():
    """Return the statement after which a session fails where it would have waited for a lock."""
    return (
        "SET lock_timeout = 1000" if connection.vendor == "postgresql" else "SET innodb_lock_wait_timeout = 1"
    )


def begin(run, level):
    if connection.vendor == "mysql":
        run(f"SET TRANSACTION ISOLATION LEVEL {level}")
    run(f"BEGIN ISOLATION LEVEL {level}" if connection.vendor == "postgresql" else "BEGIN")


def write_often(run, times, table="app_item"):
    sql = f"UPDATE {table} SET stock = stock + 1 WHERE id = 1"
    if connection.vendor == "postgresql":
        run(f"DO $$ BEGIN FOR i IN 1 .. {times} LOOP {sql}; END LOOP; END $$")
    else:
        for _ in range(times):
            run(sql)


@pytest.mark.databases("postgresql", "sqlite")
def test_a_long_transactions_records_stay_bounded_and_lose_no_write():
    Book.objects.create(pk=1, stock=1)
    audit()
    warm(lambda: Book.objects.get(pk=1))
    with outsider() as run:
        run("UPDATE app_book SET stock = 2")
        run("BEGIN")
        write_often(run, 4 * MAX_RECORDS)
        run("COMMIT")
    assert backlog() < 3 * MAX_RECORDS
    audit()
    assert (Book.objects.get(pk=1).stock, stock(), backlog()) == (2, 10 + 4 * MAX_RECORDS, 0)


@servers
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_two_long_transactions_neither_wait_nor_fail_and_audits_pass_them(level):
    """Under MariaDB's snapshot isolation, touching a record that an audit has deleted would end them."""
    Book.objects.create(pk=1, stock=10)
    outside("INSERT INTO app_tag VALUES ('old')")
    with outsider() as first, outsider() as second:
        writers = {"app_item": first, "app_book": second}
        for table, run in writers.items():
            run(impatient())
            begin(run, level)
            run(f"SELECT stock FROM {table}")
            write_often(run, 1, table)
        audit()
        for table, run in writers.items():
            write_often(run, 2100, table)
        audit()
        first("COMMIT")
        second("COMMIT")
    audit()
    assert (stock(), Book.objects.get(pk=1).stock, backlog()) == (2111, 2111, 0)


@servers
def test_an_uncommitted_outside_row_holds_up_neither_a_write_to_another_table_nor_the_audit():
    Book.objects.bulk_create(Book(pk=pk, stock=1) for pk in range(1, 11))
    with outsider() as run:
        run("BEGIN")
        run("UPDATE app_item SET stock = 3 WHERE id = 1")
        execute_untracked(connection, impatient())
        try:
            assert Book.objects.filter(stock=1).update(stock=2) == 10
            outside("UPDATE app_book SET stock = 5")
            audit()
        finally:
            connection.close()
        assert (Book.objects.get(pk=1).stock, backlog()) == (5, 0)


@pytest.mark.databases("mariadb")
def test_a_statement_that_waits_half_way_holds_up_no_other_tables_writer():
    """An AUTO_INCREMENT id would lock the record table until the statement's end."""
    with outsider() as holder, ThreadPoolExecutor(1) as pool:
        holder("BEGIN")
        holder("SELECT * FROM app_item WHERE id = 2 FOR UPDATE")
        pool.submit(outside, "UPDATE app_item SET stock = 3")
        try:
            dirty = (
                "SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED",
                "SELECT 1 FROM cacheguard_change",
            )
            wait_until(lambda: outside(*dirty), "the first row's record")
            outside(impatient(), "INSERT INTO app_tag VALUES ('new')")
        finally:
            holder("COMMIT")


@pytest.mark.databases("mariadb")
def test_a_marked_write_under_a_snapshot_survives_an_audit_that_renews_its_watch(reconnect):
    reconnect(OPTIONS={"isolation_level": "repeatable read"})
    with transaction.atomic():
        Item.objects.uncached().count()
        outside("UPDATE cacheguard_watch SET claimed_at = claimed_at + 1")
        Item.objects.filter(pk=1).update(stock=3)
    assert stock() == 3


@pytest.mark.databases("mariadb")
def test_a_comment_before_the_statement_leaves_the_mark_in_place():
    def comment(execute, sql, *arguments):
        return execute(f"/* from a view */ {sql}", *arguments)

    with connection.execute_wrapper(comment):
        Item(pk=1, stock=3).save()
    assert (stock(), backlog()) == (3, 0)


@pytest.mark.databases("mariadb")
def test_a_low_group_concat_max_len_changes_nothing(reconnect):
    reconnect(OPTIONS={"init_command": "SET group_concat_max_len = 4"})
    Item.objects.filter(pk=1).update(stock=3)
    assert (warm(), database().catalogue(connection).recorded.keys() >= {"app_item", "app_book"}) == (3, True)


@postgresql
def test_a_bulk_update_needs_no_temporary_file():
    outside(
        "INSERT INTO app_item (id, name, stock, active, notes) "
        "SELECT n, '', 1, true, repeat('x', 500) FROM generate_series(3, 2000) n",
        "SET work_mem = '64kB'; SET temp_file_limit = 0",
        "UPDATE app_item SET stock = 3",
    )
    audit()
    assert stock() == 3


@postgresql
def test_a_trigger_leaves_lastval_alone_and_uses_two_subtransactions_at_most():
    with outsider() as run:
        run("INSERT INTO app_shelf (name) VALUES ('')")
        assert run("SELECT lastval()") == run("SELECT max(id) FROM app_shelf")
        run("BEGIN; INSERT INTO app_shelf (name) SELECT '' FROM generate_series(1, 100)")
        assert run(
            "SELECT count(DISTINCT xmin::text) FROM cacheguard_change WHERE origin = txid_current()"
        ) == [(3,)]


def is_silent():
    return outside("SELECT last_value FROM cacheguard_listening") == [(0,)]


@postgresql
def test_triggers_that_nobody_listens_to_fall_silent_until_an_audit_wakes_them(ddl, monkeypatch):
    monkeypatch.setattr(function, "BODY", function.BODY.replace(f"({function.MAX_PAGES},0)", "(0,0)"))
    assert triggers.install(connection) == {}
    outside(insert_item(3), "SELECT setval('cacheguard_listening', 1)")
    audit()
    warm()
    outside(insert_item(4))
    assert not is_silent()
    outside(
        "SELECT setval('cacheguard_listening', last_value - 61) FROM cacheguard_listening", insert_item(5)
    )
    with outsider() as run:
        run("BEGIN; UPDATE app_item SET stock = 3 WHERE id = 1")
        outside(insert_item(6))
        assert (is_silent(), backlog(), database().records.waiting(connection)) == (True, 2, None)
        with pytest.raises(LedgerError, match="still open"):
            audit()
        run("COMMIT")
    audit()
    assert (is_silent(), warm()) == (False, 3)
    outside("UPDATE app_item SET stock = 4 WHERE id = 1")
    assert backlog() == 1
    monkeypatch.undo()


@postgresql
def test_a_record_that_cannot_be_inserted_fails_no_write_and_loses_none(ddl):
    ddl(
        "ALTER TABLE cacheguard_change ADD CONSTRAINT never CHECK (false)",
        undo="ALTER TABLE cacheguard_change DROP CONSTRAINT never",
    )
    audit()
    warm()
    outside("BEGIN", insert_item(3), "UPDATE app_item SET stock = 3", "COMMIT")
    audit()
    assert warm() == 3
    run_in_django("UPDATE app_item SET stock = 4")
    assert stock() == 4
    assert 'violates check constraint "never"' in why_writes_fail(database(), connection)


@pytest.mark.databases("sqlite")
def test_a_conditional_unique_index_is_searched_and_not_scanned(ddl):
    ddl(
        """CREATE UNIQUE INDEX "where" ON app_item (name) WHERE "app_item"."active" AND notes <> 'WHERE'""",
        undo='DROP INDEX "where"',
    )
    assert triggers.install(connection) == {}
    Item.objects.bulk_create(Item(pk=pk, name=f"item {pk}") for pk in range(3, 2000))
    audit()
    warm()
    with outsider() as run:
        steps = []
        run.driver.set_progress_handler(lambda: steps.append(1), 100)
        run("SELECT count(*) FROM sqlite_master")
        steps.clear()
        run("REPLACE INTO app_item (id, name, stock, active, notes) VALUES (5000, 'item 1', 1, true, '')")
    assert len(steps) < 20
    audit()
    assert stock_or_none() is None


@servers
def test_a_writer_needs_no_rights_on_our_tables(ddl):
    ddl(
        "CREATE USER clerk",
        "GRANT SELECT, UPDATE ON app_item TO clerk",
        undo=["DROP OWNED BY clerk" if connection.vendor == "postgresql" else "DO 1", "DROP USER clerk"],
    )
    audit()
    warm()
    with outsider(USER="clerk") as run:
        run("UPDATE app_item SET stock = 3 WHERE id = 1")
    audit()
    assert stock() == 3


def test_a_renamed_key_or_scope_column_fails_no_write(ddl):
    def rename(before, after):
        return f"ALTER TABLE app_item RENAME COLUMN {before} TO {after}"

    ddl(
        rename("id", "number"),
        rename("shelf_id", "place"),
        undo=[rename("number", "id"), rename("place", "shelf_id")],
    )
    outside("UPDATE app_item SET stock = 3 WHERE number = 1", "DELETE FROM app_item WHERE number = 2")
    assert outside("SELECT root FROM cacheguard_change") == [("app_item",)] * 2


def test_a_dropped_column_fails_no_write(ddl):
    ddl(
        "ALTER TABLE app_item DROP COLUMN notes",
        undo="ALTER TABLE app_item ADD COLUMN notes text NOT NULL" + " DEFAULT ''" * (not is_mysql()),
    )
    outside("UPDATE app_item SET stock = 3 WHERE id = 1")
    assert backlog() == 1


@servers
def test_a_missing_record_table_fails_no_write(ddl):
    ddl("ALTER TABLE cacheguard_change RENAME TO gone", undo="ALTER TABLE gone RENAME TO cacheguard_change")
    assert outside(insert_item(3, 5), "SELECT stock FROM app_item WHERE id = 3") == [(5,)]


@pytest.mark.databases("sqlite")
def test_a_blob_where_a_key_belongs_fails_no_write():
    outside("INSERT INTO app_tag VALUES (x'00ff')")
    assert outside("SELECT payload FROM cacheguard_change") == [(None,)]


def test_a_backlog_is_read_in_pages(monkeypatch):
    monkeypatch.setattr(ledger, "PAGE", 2)
    outside(*(insert_item(pk) for pk in range(3, 8)))
    pages = []
    database().audit.ledger.replay(pages.append)
    generation = database().slots.generation(registry().tables["app_item"])
    assert (generation in pages[0], pages[1:], backlog()) == (False, [{generation}] * 2, 0)


@pytest.mark.once
def test_a_record_that_another_release_wrote_invalidates_its_table():
    outside(
        "INSERT INTO cacheguard_change (root, layout, payload) VALUES ('app_item', 'another', '{}'), "
        "('unknown', '', NULL)"
    )
    replayed = []
    database().audit.ledger.replay(replayed.append)
    assert replayed == [{f"{database().name}:{table}:generation" for table in ("app_item", "unknown")}]


@pytest.mark.once
def test_a_page_of_many_rows_is_replayed_as_table_invalidations(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_REPLAYED", 10)
    outside(*(insert_item(pk) for pk in range(3, 14)))
    replayed = []
    database().audit.ledger.replay(replayed.append)
    assert replayed == [{f"{database().name}:app_item:generation"}]
