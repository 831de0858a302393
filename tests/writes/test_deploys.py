import json
from pathlib import Path

import pytest
from django.db import connection

from tests.writes.project.steps import disconnect, migrate, read, save, warm


@pytest.mark.databases("sqlite", "postgresql")
def test_old_and_new_code_read_each_others_saves(start):
    old, new = start(), start(STORE_VERSION="2")
    new.call(migrate)
    old.call(save, name="desk")
    assert (old.call(warm), new.call(warm)) == (["desk"], ["desk", 40])
    new.call(save, name="floor", watts=60)
    assert (old.call(warm), new.call(warm)) == (["floor"], ["floor", 60])
    old.call(save, name="wall")
    assert (old.call(warm), new.call(warm)) == (["wall"], ["wall", 60])


@pytest.mark.once
def test_a_process_that_does_not_serve_still_invalidates_for_those_that_do(start):
    serves, tracks = start(), start(STORE_OPTIONS='{"SERVE": false}')
    serves.call(migrate)
    serves.call(save, name="desk")
    assert serves.call(warm) == ["desk"]
    assert [tracks.call(read) for _ in range(2)] == [(["desk"], False)] * 2
    tracks.call(save, name="floor")
    assert serves.call(read) == (["floor"], False)


def recreate(name):
    disconnect()
    if connection.vendor == "sqlite":
        for file in Path(name).parent.glob(f"{Path(name).name}*"):
            file.unlink()
    else:
        with connection._nodb_cursor() as cursor:
            cursor.execute(f"DROP DATABASE {name} {'(FORCE)' if connection.vendor == 'postgresql' else ''}")
            cursor.execute(f"CREATE DATABASE {name}")
    migrate()


def test_a_database_that_is_dropped_and_made_again_has_no_rows_in_a_warm_redis(start, project):
    child = start()
    child.call(migrate)
    child.call(save, name="desk")
    assert child.call(warm) == ["desk"]
    child.call(recreate, json.loads(project["STORE_DATABASE"])["NAME"])
    assert child.call(read)[0] is None
