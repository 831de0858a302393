"""A database of an earlier release is migrated while a process of that release keeps running."""

import subprocess
from time import monotonic

import django
import pytest

from tests.processes import ROOT
from tests.schema.steps import (
    assert_label_shows,
    assert_shows,
    configure,
    deploy,
    manage,
    save_label,
    sql,
    until_bypassed,
)
from tests.writes.project.steps import migrate, read, save, warm
from tools.servers import Redis

# Each earlier stored format: its release, its last migration and its record table.
FORMATS = {
    1: ("ebf44e2", "0001", "cacheguard_record"),
    2: ("55514a2", "0002", "cacheguard_change"),
}


def environment_of(commit, folder):
    """Return the environment of a process that runs that release's package."""
    archive = subprocess.run(
        ["git", "archive", commit, "cacheguard"], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip("This copy of the repository lacks the release's commit.")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{folder}:{ROOT}"}


def write(writer, name, *readers):
    """Write an integer key's row and a text key's, and see every reader have both within 2 s."""
    writer.call(save, name=name)
    writer.call(save_label, name)
    written = monotonic()
    for reader in readers:
        reader.call(assert_shows, name, written)
        reader.call(assert_label_shows, name, written)


@pytest.mark.parametrize("stored_format", FORMATS)
def test_no_write_of_either_release_is_lost_on_the_way_up_or_back(site, stored_format, tmp_path):
    if stored_format == 2 and django.VERSION < (5, 2, 8):
        pytest.skip("That release does not start on this version of Django.")
    commit, migration, records = FORMATS[stored_format]
    release = environment_of(commit, tmp_path)
    old, cut_off, new = site(release), site(release), site()
    deploy(old)
    write(old, "desk", old)
    if stored_format > 1:  # the first has no triggers, so it has to be migrated before the new release writes
        write(new, "early", old, new)
        old.call(warm)
    old.freeze()  # or it would replay the record
    with Redis() as dead:
        dead.kill()
        cut_off.call(configure, LOCATION=dead.url)
        cut_off.call(save, name="pending")
    assert cut_off.call(sql, f"SELECT COUNT(*) FROM {records}")[0][0] >= 1

    new.call(migrate)
    migrated = monotonic()
    old.thaw()
    assert new.call(warm) == ["pending"]
    old.call(assert_shows, "pending", migrated)
    old.call(until_bypassed)
    for writer, name in [(old, "floor"), (cut_off, "wall")]:
        write(writer, name, new)
        assert new.call(warm) == [name]
    new.call(save, name="ceiling")
    assert old.call(read) == (["ceiling"], False)

    if stored_format > 1:
        cut_off.call(save, name="back")
        assert new.call(manage, "migrate", "cacheguard", migration)[0] == 0
        old.call(migrate)
        assert old.call(warm) == ["back"]
        write(new, "late", old, new)
        assert (old.call(warm), new.call(read)) == (["late"], (["late"], False))
