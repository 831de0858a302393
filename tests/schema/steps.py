"""What a process of tests/writes/project is asked to do. A process of the previous release can do it too."""

from time import monotonic

from django.conf import settings
from django.db import connection
from django.test import override_settings

from tests.writes.project.steps import read
from tools.servers import wait_until


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def assert_shows(name, since):
    """Read until the lamp has this name. No read that begins 2 s after `since` may give another."""

    def shows():
        is_late, (columns, _) = monotonic() > since + 2, read()
        assert columns == [name] or not is_late
        return columns == [name]

    wait_until(shows, "the new name")


def until_bypassed():
    wait_until(lambda: not read()[1] and not read()[1], "the cache to stand aside")


def configure(**options):
    override_settings(CACHES={"default": settings.CACHES["default"] | options}).enable()
