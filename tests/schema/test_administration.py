"""A DBA's ordinary work fails no write and leaves no row stale. These sites run in processes of their own."""

import math
import os
import re
import secrets
import signal
from contextlib import nullcontext
from time import monotonic

import pytest

from tests.schema.steps import assert_shows, configure, deploy, labels, manage, sql, until_bypassed
from tests.writes.project.steps import disconnect, migrate, read, save, warm
from tools.servers import PostgreSQL, Redis, ServerError, wait_until

postgresql = pytest.mark.databases("postgresql")
mariadb = pytest.mark.databases("mariadb")
servers = pytest.mark.databases("postgresql", "mariadb")
# A copy under another name is served once the original's claim is 30 s old.
LONG_AGO = "UPDATE cacheguard_watch SET claimed_at = 0"
# One record, with the id that a new database's sequence would give first.
PENDING = """TRUNCATE cacheguard_change; UPDATE store_lamp SET name = 'pending';
UPDATE cacheguard_change SET id = 1"""
CHECKS = [("check", "--database", "default"), ("cacheguard", "status"), ("cacheguard", "triggers", "--check")]


@pytest.fixture
def dba(site, database_server):
    """Runs a script with the database's own client."""
    return lambda script: database_server.execute(site.name, script)


@pytest.fixture
def account(dba):
    def create(name):
        name = f"{name}_{secrets.token_hex(3)}"
        dba(f"CREATE USER {name}")
        return name

    return create


def rename_from_outside(dba, child, name, table="store_lamp"):
    dba(f"UPDATE {table} SET name = '{name}'")
    child.call(assert_shows, name, monotonic())


def assert_mended(dba, child, table="store_lamp"):
    assert child.call(manage, "cacheguard", "triggers", "--check") == (0, "The triggers are up to date.\n")
    child.call(warm)
    rename_from_outside(dba, child, "mended", table)
    assert child.call(warm) == ["mended"]


def test_migrate_says_what_it_did_and_its_check_fails_while_triggers_are_missing(site):
    listing = {
        "SITE_SETTINGS": "INSTALLED_APPS += ['django.contrib.contenttypes']; CACHEGUARD['MODELS'] = {'*': {}}"
    }
    child = site(listing)
    status, printed = child.call(manage, "migrate", "--run-syncdb")
    assert (status, "not cached" in printed, "served" in printed) == (0, False, False)
    assert "cacheguard: brought the triggers up to date for django_content_type, site_counter0" in printed
    assert child.call(manage, "migrate", "--check") == (0, "")

    # Settings that guard less, and a migration, for which SQLite's triggers have to go.
    other = site({"SITE_SETTINGS": "INSTALLED_APPS += ['django.contrib.sessions']"})
    assert "left the triggers on django_content_type, site_note" in other.call(manage, "migrate")[1]
    assert child.call(manage, "migrate", "--check") == (0, "")
    assert other.call(manage, "cacheguard", "triggers", "--prune")[0] == 0
    status, printed = child.call(manage, "migrate", "--check")
    assert (status, "site_note: not up to date" in printed) == (1, True)


@servers
def test_the_printed_sql_installs_the_triggers(site, dba):
    child = site(
        {"SITE_SETTINGS": "CACHES = {'default': {'BACKEND': 'django.core.cache.backends.dummy.DummyCache'}}"}
    )
    child.call(migrate)
    assert "TRIGGER cacheguard_" in child.call(manage, "sqlmigrate", "cacheguard", "0003")[1]
    status, script = child.call(manage, "cacheguard", "triggers", "--sql", "--skip-checks")
    assert (status, child.call(manage, "cacheguard", "triggers", "--check")[0]) == (0, 1)
    dba(script)
    child = site()
    child.call(save, name="desk")
    assert_mended(dba, child)


@pytest.mark.once
def test_settings_with_another_backend_can_run_the_usual_commands(site):
    child = site({"SITE_SETTINGS": "del CACHES"})
    assert [
        child.call(manage, *each)[0] for each in (["check"], ["migrate"], ["makemigrations", "--check"])
    ] == [0] * 3


@postgresql
@pytest.mark.parametrize("move", ["rename", "each table"])
def test_a_moved_schema_shows_and_is_mended(site, dba, move):
    child = deploy(site(OPTIONS={"options": "-c search_path=moved,public"}))
    tables = dba("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").split()
    each = "".join(f"ALTER TABLE {table} SET SCHEMA moved;" for table in tables)
    dba(
        "ALTER SCHEMA public RENAME TO moved"
        if move == "rename"
        else f"BEGIN; CREATE SCHEMA moved; {each} COMMIT"
    )
    rename_from_outside(dba, child, "floor", "moved.store_lamp")
    child.call(save, name="wall")
    assert "W002" in child.call(manage, *CHECKS[0])[1]
    assert [child.call(manage, *check)[0] for check in CHECKS[1:]] == [1, 1]
    assert child.call(manage, "cacheguard", "triggers")[0] == 0
    assert_mended(dba, child, "moved.store_lamp")
    assert (
        dba("SELECT DISTINCT pronamespace::regnamespace FROM pg_proc WHERE proname ~ '^cacheguard'")
        == "moved"
    )


@postgresql
def test_a_crash_recovery_shows(site, enter):
    server = enter(PostgreSQL())
    child = site(**server.create("app"))
    child.call(migrate)
    server.execute("app", "ALTER TABLE store_lamp SET UNLOGGED")
    deploy(child)
    (backend,) = child.call(sql, "SELECT pg_backend_pid()")[0]
    os.kill(backend, signal.SIGKILL)

    def has_recovered():
        try:
            return server.execute("app", "SELECT count(*) FROM store_lamp") == "0"
        except ServerError:
            return False

    wait_until(has_recovered, "the recovery")
    child.call(disconnect)
    wait_until(lambda: child.call(read)[0] is None, "the row to go", timeout=2)
    assert child.call(warm) is None


@postgresql
def test_a_restart_leaves_no_dead_copy_of_a_row(site, enter):
    server, redis = enter(PostgreSQL()), enter(Redis())
    settings = server.create("app")
    deploy(site({"STORE_REDIS": redis.url}, **settings)).exit()
    server.kill()
    server.start()
    assert site({"STORE_REDIS": redis.url}, **settings).call(warm) == ["desk"]
    with redis.client() as client:
        (key,) = client.keys("*store_lamp:row:1")
        assert sum(field.startswith(b"v") for field in client.hkeys(key)) == 1


@mariadb
def test_a_truncate_shows(site, dba):
    child = deploy(site())
    dba("TRUNCATE store_lamp")
    wait_until(lambda: child.call(read)[0] is None, "the row to go", timeout=2)


@postgresql
def test_changes_of_rights_fail_no_write_and_are_mended(site, dba, account):
    owner, heir, clerk = account("owner"), account("heir"), account("clerk")
    dba(f"GRANT ALL ON SCHEMA public TO {owner}, {heir}")
    deploy(site(USER=owner))
    child = site()
    dba(f"REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC; GRANT ALL ON store_lamp TO {clerk}")
    assert child.call(warm) == ["desk"]
    rename_from_outside(lambda script: dba(f"SET ROLE {clerk}; {script}"), child, "floor")

    for table in dba("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").split():
        dba(f"ALTER TABLE {table} OWNER TO {heir}")
    rename_from_outside(dba, child, "wall")
    assert child.call(manage, "cacheguard", "status")[0] == 1
    assert site(USER=heir).call(manage, "migrate")[0] == 0
    assert_mended(dba, site(USER=heir))
    assert child.call(manage, "cacheguard", "triggers")[0] == 0
    dba(f"DROP OWNED BY {owner}; DROP ROLE {owner}")
    assert_mended(dba, child)


@mariadb
def test_triggers_whose_account_was_dropped_fail_every_check_and_are_mended(site, dba, account):
    migrator, role = account("migrator"), account("site")
    dba(f"GRANT ALL ON {site.name}.* TO {migrator}, {role}")
    deploy(site(USER=migrator)).exit()
    dba(f"DROP USER {migrator}")
    child = site(USER=role)
    for check in CHECKS:
        status, printed = child.call(manage, *check)
        assert (status, migrator in printed) == (1, True)
    assert child.call(manage, "migrate")[0] == 0
    assert_mended(dba, child)
    child.call(sql, "INSERT INTO site_counter0 (count) VALUES (1)")


@servers
def test_a_role_without_rights_on_our_tables_writes_without_redis_and_is_told(site, dba, account, enter):
    role, reader, dead = account("site"), deploy(site()), enter(Redis())
    for table in dba(
        "SELECT table_name FROM information_schema.tables WHERE table_name LIKE 'site\\_%'"
    ).split():
        dba(f"GRANT SELECT ON {table} TO {role}")
    dba(f"GRANT SELECT, INSERT, UPDATE ON store_lamp TO {role}")
    child = site(USER=role)
    for check in CHECKS[:2]:
        status, printed = child.call(manage, *check)
        assert (status, "--role" in printed) == (1, True)
    cut_off = site(USER=role)
    cut_off.call(configure, LOCATION=dead.url)
    assert cut_off.call(read)[0] == ["desk"]
    dead.kill()
    cut_off.call(save, name="floor")
    reader.call(assert_shows, "floor", monotonic())

    assert reader.call(manage, "cacheguard", "triggers", "--role", role)[0] == 0
    assert reader.call(manage, "cacheguard", "triggers", "--role", role, "--check")[0] == 0
    reader.exit()
    child.call(disconnect)
    assert_mended(dba, child)


@postgresql
def test_a_refused_catalogue_stops_the_cache_and_nothing_else(site, dba, account):
    role = account("site")
    dba(f"GRANT ALL ON SCHEMA public TO {role}")
    reader, writer = deploy(site(USER=role)), site(USER=role)
    dba("REVOKE SELECT ON pg_trigger FROM PUBLIC")
    writer.call(save_in_a_transaction, "floor")
    writer.call(save, name="wall")
    assert writer.call(read) == (["wall"], False)
    reader.call(until_bypassed)


@postgresql
@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_catalogue_that_is_revoked_just_before_a_fill_fails_no_read(site, dba, account, is_atomic):
    role = account("site")
    dba(f"GRANT ALL ON SCHEMA public TO {role}")
    reader = deploy(site(USER=role))
    reader.call(stop_auditing)
    dba("REVOKE SELECT ON pg_trigger FROM PUBLIC")
    assert reader.call(count_labels, is_atomic) == 0


def stop_auditing():
    from tests.helpers import runtime

    runtime().heartbeat._beating.acquire()
    for audit in runtime().audits.values():
        audit.trusted_until = math.inf


def count_labels(is_atomic):
    from django.db import transaction

    with transaction.atomic() if is_atomic else nullcontext():
        return len(labels().in_bulk(["a"]))


def save_in_a_transaction(name):
    from django.db import transaction

    with transaction.atomic():
        sql("INSERT INTO site_note (text) VALUES ('')")
        save(name=name)
        assert read()[0] == [name]


@postgresql
def test_dumps_restore_as_they_would_without_us(site, dba, database_server):
    deploy(site()).exit()
    dba(f"{LONG_AGO}; {PENDING}")

    def restored(*scripts):
        name = database_server.create(f"copy_{secrets.token_hex(3)}")["NAME"]
        for script in scripts:
            database_server.execute(name, script)
        assert database_server.execute(name, "SELECT name FROM store_lamp") == "pending"
        return name

    one_table = database_server.dump(site.name, "--table=store_lamp")
    restored(re.sub(r"(?m)^(CREATE|ALTER TABLE \S+ ENABLE ALWAYS) TRIGGER cacheguard_.*", "", one_table))
    # Loading the lamp fires its trigger before the dump's own records arrive.
    parts = [("-s",), ("-a", "--table=store_lamp"), ("-a", "--exclude-table=store_lamp")]
    copy = restored(*(database_server.dump(site.name, *options) for options in parts))
    assert_mended(lambda script: database_server.execute(copy, script), site(NAME=copy))


@postgresql
def test_a_subscription_to_all_tables_works_and_can_take_over(site, enter):
    server = enter(PostgreSQL("--wal_level=logical", "--wal_retrieve_retry_interval=20"))
    deploy(site(**server.create("source"))).exit()
    copy = server.create("copy")
    server.execute("source", f"{LONG_AGO}; {PENDING}")
    server.execute(
        "copy", server.dump("source", "--schema-only") + "INSERT INTO public.site_counter0 VALUES (1)"
    )
    server.execute(
        "source",
        "CREATE PUBLICATION every FOR ALL TABLES;"
        "SELECT pg_create_logical_replication_slot('every', 'pgoutput')",
    )
    source = f"host={server.host} port={server.port} user=postgres dbname=source"
    server.execute(
        "copy", f"CREATE SUBSCRIPTION every CONNECTION '{source}' PUBLICATION every WITH (create_slot = off)"
    )
    copying = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('r', 's')"
    wait_until(lambda: server.execute("copy", copying) == "0", "the first copy")
    child = site(**copy)
    server.execute("source", "UPDATE store_lamp SET name = 'floor'; DELETE FROM cacheguard_change")
    wait_until(lambda: child.call(read) == (["floor"], False), "the update")
    server.execute("copy", "DROP SUBSCRIPTION every")
    assert_mended(lambda script: server.execute("copy", script), child)


@mariadb
def test_a_dump_is_restored_without_super(site, dba, database_server, account):
    deploy(site()).exit()
    role, copy = account("site"), database_server.create(f"copy_{secrets.token_hex(3)}")["NAME"]
    dba(f"{LONG_AGO}; GRANT ALL ON {copy}.* TO {role}")
    options = ["--set-gtid-purged=OFF"] * (database_server.brand == "mysql")
    database_server.execute(copy, database_server.dump(site.name, "--skip-triggers", *options), role)
    child = site(NAME=copy, USER=role)
    assert child.call(manage, "cacheguard", "triggers")[0] == 0
    assert_mended(lambda script: database_server.execute(copy, script), child)


@mariadb
def test_an_unknown_driver_is_left_alone(site):
    child = site(ENGINE="mysql.connector.django", OPTIONS={"use_pure": True})
    child.call(migrate)
    child.call(save, name="desk")
    assert [child.call(read) for _ in range(2)] == [(["desk"], False)] * 2


@postgresql
def test_a_role_that_is_set_through_a_pools_proxy_is_noticed(site, account):
    child = deploy(site(ENGINE="dj_db_conn_pool.backends.postgresql"))
    child.call(sql, f"SET ROLE {account('guest')}")
    with pytest.raises(Exception, match="permission denied"):
        child.call(read)
