"""A database is known by what its server says. These processes audit in the background, as a site's do."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from sqlite3 import connect
from time import monotonic

import pytest
from django.db import connection

from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.process import current
from cacheguard.reads import admission
from tests.hosts.programs import PgBouncer
from tests.schema.steps import assert_shows, configure, deploy, sql, until_bypassed
from tests.writes.project.steps import disconnect, lamps, read, save, warm
from tools.servers import PostgreSQL, PostgreSQLStandby, Proxy, Redis, wait_until

postgresql = pytest.mark.databases("postgresql")


@pytest.mark.parametrize("difference", ["KEY_PREFIX", "LOCATION"])
@pytest.mark.once
def test_a_writer_with_another_cache_is_an_outside_writer(site, enter, difference):
    first, second = deploy(site()), site()
    second.call(configure, **{difference: "next" if difference == "KEY_PREFIX" else enter(Redis()).url})
    second.call(save, name="floor")
    first.call(assert_shows, "floor", monotonic())


@postgresql
def test_a_newer_cache_takes_the_database_over_and_the_older_stands_aside(site):
    old, new = deploy(site()), site()
    new.call(configure, KEY_PREFIX="next")
    assert new.call(warm) == ["desk"]
    new.call(save, name="floor")
    old.call(assert_shows, "floor", monotonic())
    old.call(until_bypassed)
    old.call(save, name="wall")
    new.call(assert_shows, "wall", monotonic())


@postgresql
def test_a_restore_from_a_backup_is_noticed_by_a_process_that_was_not_running(site, database_server):
    child = deploy(site())
    backup = database_server.dump(site.name)
    child.call(save, name="floor")
    assert child.call(warm) == ["floor"]
    child.exit()
    database_server.execute("postgres", f"DROP DATABASE {site.name} (FORCE); CREATE DATABASE {site.name}")
    database_server.execute(site.name, backup)
    assert site().call(warm) == ["desk"]


@pytest.mark.databases("mariadb")
def test_a_table_that_is_restored_with_its_triggers_is_noticed(site):
    child = deploy(site())
    child.call(restore_lamps, "floor")
    child.call(assert_shows, "floor", monotonic())
    assert child.call(warm) == ["floor"]


def restore_lamps(name):
    """As mariadb-dump's script does: the rows come first, and the triggers after them."""
    definitions = [
        sql(f"SHOW CREATE TRIGGER {row[0]}")[0][2] for row in sql("SHOW TRIGGERS LIKE 'store_lamp'")
    ]
    table = sql("SHOW CREATE TABLE store_lamp")[0][1]
    for statement in [
        "DROP TABLE store_lamp",
        table,
        f"INSERT INTO store_lamp VALUES (1, '{name}')",
        *definitions,
    ]:
        execute_untracked(connection, statement)


@pytest.mark.databases("sqlite")
def test_a_backup_that_is_copied_over_the_file_is_noticed(site, tmp_path):
    child = deploy(site())
    with closing(connect(site.name)) as file:
        file.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copyfile(site.name, tmp_path / "backup")
    child.exit()
    child = site()
    child.call(save, name="floor")
    assert child.call(warm) == ["floor"]
    child.exit()
    for journal in Path(site.name).parent.glob(f"{Path(site.name).name}-*"):
        journal.unlink()
    shutil.copyfile(tmp_path / "backup", site.name)
    assert site().call(warm) == ["desk"]


@pytest.mark.databases("sqlite")
def test_one_file_under_two_paths_is_one_database(site):
    """A hard link stands in for a second container's mount. Unlike one, it would not share a journal."""
    plain = {"OPTIONS": {"timeout": 20}}
    first = deploy(site(**plain))
    os.link(site.name, second_path := f"{site.name}.mounted")
    second = site(NAME=second_path, **plain)
    assert second.call(warm) == ["desk"]
    second.call(save, name="floor")
    assert first.call(read)[0] == ["floor"]


@postgresql
def test_two_servers_that_are_spelled_alike_and_a_failover(site, enter):
    """One address leads to a primary, then to its lagging standby, which is then promoted."""
    primary = enter(PostgreSQL())
    proxy = enter(Proxy(primary.port))
    address = primary.create("app") | {"PORT": proxy.port}
    production = deploy(site(**address))
    standby = enter(PostgreSQLStandby(primary))
    standby.fall_behind()
    production.call(save, name="lost")
    assert production.call(warm) == ["lost"]

    proxy.target_port = standby.port
    staging = site(**address)
    assert [staging.call(read) for _ in range(2)] == [(["desk"], False)] * 2
    # A fill that reaches the standby, as through Pgpool-II, is not stored for the primary's readers.
    production.call(save, name="also lost")
    production.call(invalidate)
    production.call(disconnect)
    assert production.call(read) == (["desk"], False)
    proxy.target_port = primary.port
    production.call(disconnect)
    assert production.call(warm) == ["also lost"]

    proxy.target_port = standby.port
    standby.promote()
    assert staging.call(warm) == ["desk"]
    assert production.call(warm) == ["also lost"]

    primary.kill()
    production.call(disconnect)
    production.call(assert_shows, "desk", monotonic())
    assert production.call(warm) == ["desk"]


def invalidate():
    lamps().invalidate()


@postgresql
@pytest.mark.psycopg3
def test_audits_go_on_while_a_poolers_connections_are_all_taken(site, enter, database_server):
    import psycopg

    pooler = enter(PgBouncer(database_server, pool_size=3))
    child = deploy(site(PORT=pooler.port, DISABLE_SERVER_SIDE_CURSORS=True))

    def client():
        return enter(psycopg.connect(host=pooler.host, port=pooler.port, user="postgres", dbname=site.name))

    first, second, third = client(), client(), client()
    first.execute("SELECT 1"), second.execute("SELECT 1")
    held = f"SELECT count(*) FROM pg_stat_activity WHERE datname = '{site.name}' AND state LIKE 'idle in%'"
    wait_until(
        lambda: child.call(read_in_get) and database_server.execute("postgres", held) == "3",
        "the audit's place",
    )
    with ThreadPoolExecutor(1) as pool:
        queued = pool.submit(third.execute, "SELECT 1")
        try:
            child.call(count_audits, 5)
            assert not queued.done()
        finally:
            first.rollback()


def read_in_get():
    """A read that needed the database would wait for the pooler, as one after a pause does outside a GET."""
    admission.request.set(admission.Request(may_write=False))
    return read()


def count_audits(count):
    """Read until so many audits have run."""
    audit, seen = current().database(connection).audit, set()
    wait_until(lambda: read_in_get()[1] and (seen.add(audit.began) or len(seen) > count), "audits")
