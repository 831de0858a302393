"""An alias is a replica only if a server or a setting says so, and a replica keeps its job."""

import pytest

from tests.schema.steps import configure, deploy
from tests.writes.project.steps import disconnect, migrate, read, save, warm
from tools.servers import PostgreSQL, PostgreSQLStandby, Redis


def reading_from(database):
    router = "type('Router', (), {'db_for_read': lambda *_, **__: 'other'})()"
    return {"SITE_SETTINGS": f"DATABASES['other'] = {database!r}; DATABASE_ROUTERS = [{router}]"}


def test_an_archive_gives_its_own_rows(site, database_server):
    archive = database_server.create(f"{site.name.rpartition('/')[2]}_archive")
    deploy(site())
    deploy(site(**archive), "archived")
    child = site(reading_from(archive))
    assert [child.call(read) for _ in range(2)] == [(["archived"], False)] * 2


@pytest.mark.databases("postgresql")
def test_a_standby_gets_the_reads_while_redis_or_the_primary_is_away(site, enter):
    primary, redis = enter(PostgreSQL()), enter(Redis())
    address = primary.create("app")
    writer = site(**address)
    writer.call(migrate)
    writer.call(save, name="desk")
    standby = enter(PostgreSQLStandby(primary))
    standby.fall_behind()
    writer.call(save, name="floor")
    running, starting, cut_off = (site(reading_from(standby.database("app")), **address) for _ in range(3))

    cut_off.call(configure, LOCATION=redis.url)
    redis.kill()
    assert [cut_off.call(read) for _ in range(2)] == [(["desk"], False)] * 2

    assert running.call(warm) == ["floor"]
    primary.kill()
    assert running.call(read, 2) == (None, False)
    running.call(disconnect)
    assert starting.call(read) == running.call(read) == (["desk"], False)
