"""`migrate` installs, mends and removes the triggers, and a table without them is not served."""

from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, models, transaction

from cacheguard.databases import installation as triggers
from cacheguard.databases import ledger, process
from cacheguard.databases.base.metadata import layout_of
from cacheguard.schema.tables import registry
from tests.app.models import Item
from tests.schema.support import (
    audit,
    database,
    drop_a_trigger,
    is_mysql,
    outcome,
    outside,
    outsider,
    stock,
    warm,
)
from tests.writes.support import elsewhere
from tools.servers import wait_until

# Migrating needs every app.
pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("items")]


def migrate(*arguments):
    call_command("migrate", *arguments, verbosity=0)


def triggered_tables():
    return {each.table.strip('"`') for each in triggers.triggers_of(connection).installed(connection)}


def warnings():
    errors = StringIO()
    call_command("check", databases=["default"], stdout=StringIO(), stderr=errors)
    return errors.getvalue()


def test_a_dropped_trigger_stops_the_table_and_migrate_mends_it(ddl, caplog, monkeypatch):
    monkeypatch.setattr(process.current(), "under_tests", False)
    assert "W002" not in warnings()
    drop_a_trigger()
    outside("UPDATE app_item SET stock = 3")
    audit()
    assert outcome() == outcome() == (3, "no triggers")
    assert caplog.text.count("lacks working triggers. Run `manage.py cacheguard triggers`") == 1
    assert list(database().vetting.problems(connection)) == ["app.Item"]
    assert "(cacheguard.W002) Not cached in the database 'default': app.Item." in warnings()
    migrate()
    audit()
    assert warm() == 3


@pytest.mark.databases("postgresql")
def test_a_load_with_the_triggers_disabled_is_noticed(ddl):
    outside(
        "ALTER TABLE app_item DISABLE TRIGGER ALL",
        "UPDATE app_item SET stock = 3",
        "ALTER TABLE app_item ENABLE TRIGGER ALL",
    )
    audit()
    assert outcome() == (3, "no triggers")
    call_command("cacheguard", "triggers", stdout=StringIO())
    audit()
    assert warm() == 3


def test_a_table_that_was_swapped_in_gets_the_triggers_of_the_old_one(ddl):
    copy = {"postgresql": "(LIKE app_ticket INCLUDING ALL)", "mysql": "LIKE app_ticket"}
    ddl(
        f"CREATE TABLE fresh {copy.get(connection.vendor, '(id char(32) PRIMARY KEY, seat int)')}",
        "ALTER TABLE app_ticket RENAME TO worn",
        "ALTER TABLE fresh RENAME TO app_ticket",
        undo=["DROP TABLE app_ticket", "ALTER TABLE worn RENAME TO app_ticket"],
    )
    assert list(database().vetting.problems(connection)) == ["app.Ticket"]
    call_command("cacheguard", "triggers", stdout=StringIO())
    assert (database().vetting.problems(connection), "worn" in triggered_tables()) == ({}, False)


@pytest.mark.databases("sqlite")
def test_a_rebuilt_table_gets_its_triggers_back(ddl):
    name, longer = Item._meta.get_field("name"), models.CharField(max_length=60)
    longer.set_attributes_from_name("name")
    longer.model = Item
    with connection.schema_editor() as editor:
        editor.alter_field(Item, name, longer)
    assert "app_item" not in triggered_tables()
    migrate()
    assert "app_item" in triggered_tables()


def test_a_table_that_only_django_writes_loses_its_triggers_and_is_still_served(ddl, settings):
    before = settings.CACHEGUARD
    settings.CACHEGUARD = before | {"MODELS": {"app.Item": {"triggers": False}, "auth.User": {}}}
    migrate()
    assert ("app_item" in triggered_tables(), "auth_user" in triggered_tables()) == (False, True)
    database().needs_triggers = True
    assert warm() == 10
    Item.objects.filter(pk=1).update(stock=3)
    assert stock() == 3
    settings.CACHEGUARD = before
    migrate()
    assert {"app_item", "auth_user"} <= triggered_tables()
    call_command("cacheguard", "triggers", "--prune", stdout=StringIO())
    assert ("app_item" in triggered_tables(), "auth_user" in triggered_tables()) == (True, False)


def test_triggers_for_other_scope_columns_do_not_count(ddl, monkeypatch):
    monkeypatch.delitem(registry().tables["app_item"].scope_columns, "shelf_id")
    layout_of.cache_clear()
    assert list(database().vetting.problems(connection)) == ["app.Item"]
    monkeypatch.undo()
    layout_of.cache_clear()


def test_migrating_to_zero_removes_everything(ddl):
    try:
        migrate("cacheguard", "zero")
        assert triggered_tables() == set()
        assert not [name for name in connection.introspection.table_names() if "cacheguard" in name]
        if connection.vendor == "postgresql":
            assert outside("SELECT proname FROM pg_proc WHERE proname LIKE 'cacheguard%'") == []
        outside("UPDATE app_item SET stock = 4")
    finally:
        migrate()
    audit()
    assert stock() == 4
    assert triggered_tables() >= set(registry().tables)


def test_installing_gives_up_on_a_table_that_a_long_transaction_holds(ddl, monkeypatch):
    monkeypatch.setattr(triggers, "ATTEMPTS", 1)
    drop_a_trigger()
    with outsider() as run:
        run("BEGIN")
        run("UPDATE app_item SET stock = 3 WHERE id = 1")
        with pytest.raises(CommandError, match=r"app_item: .*(?i:lock)") as failure:
            call_command("cacheguard", "triggers", "--lock-timeout=0.05", stdout=StringIO())
        assert failure.value.returncode == 1
        run("COMMIT")
    assert triggers.install(connection) == {}


def test_installing_tries_a_table_again(ddl, monkeypatch):
    drop_a_trigger()
    installation, plans = triggers.Installation(connection, lock_timeout=0.05), []
    with outsider() as run:
        run("BEGIN")
        run("UPDATE app_item SET stock = 3 WHERE id = 1")

        def plan(plan=installation.plan):
            if plans:
                run("COMMIT")
            plans.append(plan())
            return plans[-1]

        monkeypatch.setattr(installation, "plan", plan)
        assert (installation.apply(), len(plans)) == (triggers.Outcome(["app_item"], {}), 2)


@pytest.mark.databases("postgresql")
def test_installing_outwaits_an_autovacuum_and_holds_up_no_writer_meanwhile(ddl):
    """PostgreSQL cancels an autovacuum for a waiter after deadlock_timeout. This lock is the same."""
    drop_a_trigger()
    waiting = (
        "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND now() - query_start > '0.3 s'"
    )
    with outsider() as vacuum, ThreadPoolExecutor(1) as pool:
        vacuum("BEGIN; LOCK TABLE app_item IN SHARE UPDATE EXCLUSIVE MODE")
        errors = pool.submit(
            elsewhere, lambda: triggers.Installation(connection, lock_timeout=0.05).apply().errors
        )
        wait_until(lambda: outside(waiting), "a wait beyond the lock timeout", 10)
        outside("SET lock_timeout = 1", "UPDATE app_item SET stock = 3")
        vacuum("COMMIT")
        assert errors.result() == {}


def test_flush_and_a_projects_own_test_database_get_no_triggers(ddl, monkeypatch):
    drop_a_trigger()
    call_command("flush", interactive=False, verbosity=0)
    monkeypatch.setattr("cacheguard.databases.migrating.tests.own", lambda _: True)
    migrate()
    assert list(database().vetting.problems(connection)) == ["app.Item"]


@pytest.mark.once
def test_dumpdata_leaves_the_records_and_the_watches_out():
    outside("UPDATE app_item SET stock = 3")
    dump = StringIO()
    call_command("dumpdata", "cacheguard", stdout=dump)
    assert dump.getvalue().strip() == "[]"


@pytest.mark.once
def test_the_models_need_no_further_migration():
    output = StringIO()
    call_command("makemigrations", "cacheguard", dry_run=True, stdout=output)
    assert "No changes detected" in output.getvalue()


@pytest.mark.databases("mariadb")
def test_the_catalogue_is_left_alone_until_the_server_counts_some_ddl(ddl, statements, monkeypatch):
    if is_mysql():
        pytest.skip("MySQL's catalogue is cheap to read.")
    monkeypatch.setattr(ledger, "CATALOGUE_INTERVAL", 0)
    auditor = database().audit.ledger
    audit()
    monkeypatch.setattr(auditor, "inline", False)
    auditor._version_seen -= database().vendor.version_lead
    with statements() as sent:
        audit()
    assert "information_schema.triggers" not in str(sent)
    drop_a_trigger()
    audit()
    assert outcome() == (10, "no triggers")


@pytest.mark.databases("postgresql")
def test_a_tables_version_does_not_depend_on_how_the_catalogue_is_scanned():
    """The plan changes when autovacuum analyses the catalogue. A new version would drop every cached row."""

    def relations(*disabled):
        with transaction.atomic(), connection.cursor() as cursor:
            for scan in disabled:
                cursor.execute(f"SET LOCAL enable_{scan} = off")
            return database().vendor.ask_relations(connection, ["app_item"])

    assert relations("seqscan", "bitmapscan") == relations("indexscan", "indexonlyscan")
