"""A trigger never gets in its writer's way, and the records that it leaves stay bounded."""

import pytest
from django.db import connection

from cacheguard.databases import ledger
from cacheguard.databases.base.triggers import MAX_RECORDS
from cacheguard.schema.tables import registry
from tests.app.models import Book
from tests.schema.support import (
    SERVING,
    audit,
    backlog,
    database,
    insert_item,
    outside,
    outsider,
    stock,
    warm,
)

pytestmark = SERVING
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


def test_the_records_stay_bounded_with_no_audit_and_lose_no_write():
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
def test_two_writers_that_merge_records_neither_wait_nor_fail_and_an_audit_passes_them(level):
    Book.objects.create(pk=1, stock=10)
    audit()
    if (connection.vendor, level) == ("postgresql", "SERIALIZABLE"):  # which merges only much older records
        outside(
            "INSERT INTO cacheguard_change (root, layout, payload) "
            "SELECT 'app_tag', '', repeat('x', 1800) FROM generate_series(1, 6000)",
            f"SELECT setval('cacheguard_change_id_seq', lastval() + {96 * MAX_RECORDS})",
        )
    else:
        old = ", ".join([f"('app_tag', '', '{'x' * 200}')"] * (2 * MAX_RECORDS))
        outside(f"INSERT INTO cacheguard_change (root, layout, payload) VALUES {old}")
    with outsider() as first, outsider() as second:
        writers = {"app_item": first, "app_book": second}
        for table, run in writers.items():
            run(impatient())
            begin(run, level)
            write_often(run, 1, table)
        for table, run in writers.items():
            write_often(run, MAX_RECORDS, table)
        audit()
        first("COMMIT")
        second("COMMIT")
    assert outside("SELECT COUNT(*) FROM cacheguard_change WHERE root = 'app_tag' AND payload IS NULL")[0][0]
    audit()
    assert (stock(), Book.objects.get(pk=1).stock, backlog()) == (11 + MAX_RECORDS, 11 + MAX_RECORDS, 0)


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
        undo="ALTER TABLE app_item ADD COLUMN notes text NOT NULL DEFAULT ''",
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


@pytest.mark.databases("postgresql")
def test_a_sequence_that_a_restore_left_behind_fails_no_write():
    outside(insert_item(3), "SELECT setval('cacheguard_change_id_seq', lastval(), false)", insert_item(4))
    assert backlog() == 2
