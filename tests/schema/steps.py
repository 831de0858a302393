"""What a process of tests/writes/project is asked to do. A process of the previous release can do it too."""

import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from time import monotonic
from unittest import mock

from django.apps import apps
from django.conf import settings
from django.core.management import execute_from_command_line
from django.db import connection
from django.test import override_settings

from tests.writes.project.steps import migrate, read, save, warm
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


def deploy(child, name="desk"):
    """Run in the parent: the child migrates, and has a lamp of this name in its cache."""
    child.call(migrate)
    child.call(save, name=name)
    assert child.call(warm) == [name]
    return child


def manage(*arguments):
    """Run a command as from the shell. Return its exit status, and all that it printed or logged."""
    printed, status, argv = StringIO(), 0, ["manage.py", *arguments]
    with mock.patch.object(sys, "argv", argv), redirect_stdout(printed), redirect_stderr(printed):
        try:
            execute_from_command_line(argv)
        except SystemExit as end:
            status = end.code
    return status, printed.getvalue()


def labels():
    return apps.get_model("site.Label").objects


def save_label(text):
    labels().model(name="é", text=text).save()


def assert_label_shows(text, since):
    """As `assert_shows`. The last read leaves the row in the cache, if this process serves."""
    wait_until(lambda: monotonic() > since + 2 or labels().get(pk="é").text == text, "the new text")
    assert labels().get(pk="é").text == text
