"""SQL that no compiler named: users' own, and that of fixtures, flush and migrations."""

import json

import pytest
from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import IntegrityError, connection, migrations, models, transaction
from django.db.migrations.state import ProjectState

from cacheguard.models import Record
from cacheguard.writes.statements import Kind, Reach, classify
from tests.app.models import Item, Shelf
from tests.writes.support import (
    MODES,
    SERVING,
    assert_fresh,
    is_cached,
    manual,
    outcome,
    run,
    set_stock,
    stock,
    warm,
    warm_stock,
)

pytestmark = SERVING

ANYWHERE = [
    "UPDATE app_item SET stock = 3",
    "  \n update\tapp_item\nset stock = 3;",
    "/* SELECT */ UPDATE app_item SET stock = 3",
    "-- SELECT\nUPDATE app_item SET stock = 3",
    "UPDATE/**/app_item/**/SET stock = 3",
    "UPDATE app_item SET stock = 3, name = '; commit'",
    "UPDATE app_item SET stock = 3, name = '; select'",
]
BY_VENDOR = {
    "postgresql": [
        'UPDATE "public"."app_item" SET stock = 3',
        "UPDATE ONLY APP_ITEM SET stock = 3",
        b"UPDATE app_item SET stock = 3",
        "/* a /* nested */ select */ UPDATE app_item SET stock = 3",
        "WITH sold AS (UPDATE app_item SET stock = 3 RETURNING id) SELECT count(*) FROM sold",
        "SELECT 1; UPDATE app_item SET stock = 3",
        "EXPLAIN ANALYZE UPDATE app_item SET stock = 3",
        "DO $$ BEGIN EXECUTE 'UPDATE app_' || 'item SET stock = 3'; END $$",
        "MERGE INTO app_item USING (SELECT 1 AS n) AS one ON id = n WHEN MATCHED THEN UPDATE SET stock = 3",
        "PREPARE sell AS UPDATE app_item SET stock = 3; EXECUTE sell; DEALLOCATE sell",
    ],
    "mysql": [
        "UPDATE `test_default`.`app_item` SET stock = 3",
        b"UPDATE app_item SET stock = 3",
        "# SELECT\nUPDATE app_item SET stock = 3",
        "/*!50000 UPDATE app_item SET stock = 3 */",
        "SET STATEMENT max_statement_time = 9 FOR UPDATE app_item SET stock = 3",
        "UPDATE (SELECT 1 AS n) AS one JOIN app_item ON id = n SET stock = 3",
        "EXECUTE IMMEDIATE CONCAT('UPDATE app_', 'item SET stock = 3')",
        "ANALYZE UPDATE app_item SET stock = 3",
        "BEGIN NOT ATOMIC UPDATE app_item SET stock = 3; END",
        "REPLACE INTO app_item (id, name, stock, active, notes) VALUES (1, '', 3, 1, '')",
    ],
    "sqlite": [
        'UPDATE "main".[APP_ITEM] SET stock = 3',
        "WITH three AS (SELECT 3 AS n) UPDATE app_item SET stock = (SELECT n FROM three)",
        "REPLACE INTO app_item (id, name, stock, active, notes) VALUES (1, '', 3, 1, '')",
    ],
}


@pytest.mark.parametrize("mode", MODES)
def test_raw_writes_leave_no_stale_row(items, mode):
    for sql in ANYWHERE + BY_VENDOR[connection.vendor]:
        set_stock(10)
        assert warm_stock() == 10, sql
        with mode():
            run(sql)
        assert stock() == 3, sql


@pytest.mark.parametrize("mode", MODES)
def test_executemany_leaves_no_stale_row(items, mode):
    with mode(), connection.cursor() as cursor:
        cursor.executemany("UPDATE app_item SET stock = %s WHERE id = %s", iter([(3, 1), (4, 2)]))
        assert cursor.rowcount == 2
    assert (stock(1), stock(2)) == (3, 4)


def test_the_rows_before_a_failure_in_executemany_stay_as_the_driver_leaves_them(items):
    with pytest.raises(IntegrityError), connection.cursor() as cursor:
        cursor.executemany("UPDATE app_item SET stock = %s WHERE id = %s", [(3, 1), (None, 2)])
    assert stock() == (10 if connection.vendor == "postgresql" else 3)


def test_a_raw_write_returns_its_rows_and_its_cursor_can_be_used_again(items):
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM app_item WHERE id < 3 RETURNING id, stock")
        assert [column[0] for column in cursor.description] == ["id", "stock"]
        assert sorted([cursor.fetchone(), *cursor.fetchmany(5)]) == [(1, 10), (2, 10)]
        assert cursor.rowcount == 2
        cursor.execute("SELECT 7")
        assert list(cursor) == [(7,)]
    assert outcome(stock) is Item.DoesNotExist


@pytest.mark.databases("sqlite", "postgresql")
@pytest.mark.psycopg3
def test_the_cursor_that_execute_returns_has_the_rows_each_time(items):
    with transaction.atomic(), connection.cursor() as cursor:
        for value in range(3):
            result = cursor.execute("UPDATE app_item SET stock = %s WHERE id = 1 RETURNING stock", [value])
            assert result.fetchall() == [(value,)]


def test_a_raw_queryset_that_writes_is_seen(items):
    assert [each.pk for each in Item.objects.raw("DELETE FROM app_item WHERE id = 1 RETURNING id")] == [1]
    assert outcome(stock) is Item.DoesNotExist


@pytest.mark.databases("postgresql")
@pytest.mark.psycopg3
def test_composed_sql_is_seen(items):
    from psycopg import sql

    run(sql.SQL("UPDATE {} SET stock = 3").format(sql.Identifier("app_item")))
    assert stock() == 3


def test_reads_and_writes_of_other_tables_drop_nothing(items):
    run("WITH some_rows AS (SELECT id FROM app_item) SELECT * FROM some_rows")
    run("select replace(name, 'a', 'b') from app_item")
    run("UPDATE app_shelf SET name = 'app_items'")
    assert is_cached(Item, 1)


@pytest.mark.databases("sqlite")
def test_what_sqlite_commits_by_itself_with_autocommit_off_is_seen(items):
    with manual():
        run("WITH three AS (SELECT 3 AS n) UPDATE app_item SET stock = (SELECT n FROM three)")
        connection.rollback()
    assert warm_stock() == 3


@pytest.mark.databases("mariadb")
def test_a_write_keeps_the_tables_locked_that_its_caller_locked(items):
    run("LOCK TABLES app_item WRITE")
    try:
        set_stock(3)
        assert run("SHOW OPEN TABLES WHERE `Table` = 'app_item' AND `Database` = DATABASE()")[0][2] == 1
    finally:
        run("UNLOCK TABLES")
    assert stock() == 3


def test_loaddata_leaves_no_stale_row(items, tmp_path):
    fixture = tmp_path / "items.json"
    fixture.write_text(json.dumps([{"model": "app.item", "pk": pk, "fields": {"stock": 3}} for pk in (1, 7)]))
    warm(Item, [7])
    call_command("loaddata", fixture, verbosity=0)
    assert (stock(1), stock(7)) == (3, 3)
    assert is_cached(Item, 2)


def test_flush_leaves_no_row(items):
    call_command("flush", interactive=False, verbosity=0)
    assert outcome(stock) is Item.DoesNotExist


def test_a_write_is_seen_although_its_transaction_empties_the_record_table(items):
    """`flush` does so, in no particular order."""
    with transaction.atomic():
        run("DELETE FROM app_item")
        run(f"DELETE FROM {Record._meta.db_table}")
    assert outcome(stock) is Item.DoesNotExist


@pytest.mark.databases("postgresql")
def test_truncating_a_parent_with_cascade_leaves_no_child(items):
    run(f"TRUNCATE {Shelf._meta.db_table} CASCADE")
    assert outcome(stock) is Item.DoesNotExist


def migrate(*operations, atomic=True):
    migration = migrations.Migration("change", "app")
    migration.operations, migration.atomic = operations, atomic
    with connection.schema_editor(atomic=atomic) as editor:
        migration.apply(ProjectState.from_apps(apps), editor)


def save_historical(old_apps, editor):
    historical = old_apps.get_model("app", "Item")
    assert historical is not Item
    historical.objects.filter(name="item 1").update(stock=2)
    row = historical.objects.get(pk=1)
    row.stock += 1
    row.save()


@pytest.mark.parametrize("atomic", [True, False])
def test_a_data_migration_drops_only_the_rows_that_it_writes(items, atomic):
    migrate(migrations.RunPython(save_historical), atomic=atomic)
    assert stock() == 3
    assert is_cached(Item, 2)


@pytest.mark.parametrize("atomic", [True, False])
def test_sql_in_a_migration_is_seen(items, atomic):
    migrate(
        migrations.RunSQL("UPDATE app_item SET stock = 2; UPDATE app_item SET stock = stock + 1;"),
        atomic=atomic,
    )
    assert stock() == 3


def test_a_column_that_is_dropped_and_added_again_has_its_new_values(items):
    migrate(
        migrations.RemoveField("Item", "stock"),
        migrations.AddField("Item", "stock", models.IntegerField(default=3)),
    )
    assert stock() == 3
    assert_fresh(Item, [1, 2])


@pytest.mark.once
@pytest.mark.parametrize(
    ("sql", "kind", "reach"),
    [
        ("(select 1) union (select 2)", Kind.READ, Reach.NOTHING),
        ("with a as (select 1 from t for no key update) select 1", Kind.READ, Reach.NOTHING),
        ("update %s set a = 1", Kind.WRITE, Reach.EVERYTHING),
        ("create index concurrently i on t (a)", Kind.OTHER, Reach.NOTHING),
        ("kill 7", Kind.OTHER, Reach.NOTHING),
        ("call restock()", Kind.OTHER, Reach.EVERYTHING),
        ("commit prepared 'x'", Kind.OTHER, Reach.EVERYTHING),
        ("drop schema s cascade", Kind.OTHER, Reach.EVERYTHING),
        ("alter type size rename value 's' to 'small'", Kind.OTHER, Reach.EVERYTHING),
        ("something new", Kind.OTHER, Reach.EVERYTHING),
    ],
)
def test_a_statement_in_doubt_reaches_every_table(sql, kind, reach):
    assert classify(sql)[:2] == (kind, reach)


def test_a_test_that_follows_a_flush_is_served_at_once(items, monkeypatch):
    monkeypatch.setattr("cacheguard.reads.admission.PAUSE", 0.0)
    tables = [name for name in connection.introspection.table_names() if name != "django_migrations"]
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), tables))
    Item.objects.create(pk=1, stock=4)
    assert warm_stock() == 4
