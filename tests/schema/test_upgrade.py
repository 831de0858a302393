"""A database of the previous release is migrated while a process of that release keeps running."""

import subprocess
from time import monotonic

import pytest

from tests.processes import ROOT
from tests.schema.steps import assert_shows, configure, sql, until_bypassed
from tests.writes.project.steps import migrate, read, save, warm
from tools.servers import Redis

PREVIOUS_RELEASE = "ebf44e2"


@pytest.fixture
def previous_release(tmp_path):
    """The environment of a process that runs that release's package."""
    archive = subprocess.run(
        ["git", "archive", PREVIOUS_RELEASE, "cacheguard"], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip("This copy of the repository lacks the previous release's commit.")
    subprocess.run(["tar", "-x"], cwd=tmp_path, input=archive.stdout, check=True)
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{tmp_path}:{ROOT}"}


def test_no_write_of_either_release_is_lost(start, previous_release):
    old, cut_off, new = start(**previous_release), start(**previous_release), start()
    old.call(migrate)
    old.call(save, name="desk")
    assert old.call(warm) == ["desk"]
    old.freeze()  # or it would replay the record
    with Redis() as dead:
        dead.kill()
        cut_off.call(configure, LOCATION=dead.url)
        cut_off.call(save, name="pending")
    assert cut_off.call(sql, "SELECT COUNT(*) FROM cacheguard_record")[0][0] == 1

    new.call(migrate)
    migrated = monotonic()
    old.thaw()
    assert new.call(warm) == ["pending"]
    old.call(assert_shows, "pending", migrated)
    old.call(until_bypassed)

    for writer, name in [(old, "floor"), (cut_off, "wall")]:
        writer.call(save, name=name)
        new.call(assert_shows, name, monotonic())
        assert new.call(warm) == [name]
    new.call(save, name="ceiling")
    assert old.call(read) == (["ceiling"], False)
