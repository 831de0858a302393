"""What a child process runs. Importing this loads no model, so the tests' own process can name it."""

from datetime import datetime

from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.db.migrations.autodetector import MigrationAutodetector
from django.db.migrations.state import ProjectState
from django.db.migrations.writer import MigrationWriter
from django.db.models import Model
from django.test.utils import CaptureQueriesContext

from cacheguard.core import audit


def prepare():
    audit.TRUST = 600  # an audit's queries are not the subject
    call_command("migrate", verbosity=0)
    call_command("migrate", run_syncdb=True, verbosity=0)


def describe(value):
    if isinstance(value, Model):
        held = {name: part for name, part in vars(value).items() if not name.startswith("_")}
        return type(value).__name__, {name: describe(part) for name, part in held.items()}
    if isinstance(value, list):
        return list(map(describe, value))
    return "a moment" if isinstance(value, datetime) else repr(value)


def outcome(call):
    try:
        return describe(call())
    except Exception as error:
        return type(error).__name__, str(error)


def play(package):
    """Return every answer, and the queries that reads still ran when they were made for the fourth time."""
    from tests.reads.packages import scenarios

    reads, writes = getattr(scenarios, package)()
    answers, queries = [], []
    for write in writes:
        answers.append(describe(write()))
        for read in reads:
            answers += [outcome(read) for _ in range(3)]
            with CaptureQueriesContext(connection) as captured:
                answers.append(outcome(read))
            queries += [each["sql"] for each in captured]
    return answers, queries


def migrations():
    """Return the first migration that would be written, and what would be found changed after it."""
    state = ProjectState.from_apps(apps)
    (first,) = MigrationAutodetector(ProjectState(), state)._detect_changes()["packages"]
    migrated = first.mutate_state(ProjectState())
    later = MigrationAutodetector(migrated, ProjectState.from_apps(apps))._detect_changes()
    text = MigrationWriter(first, include_header=False).as_string()
    return text, [each.describe() for change in later.get("packages", ()) for each in change.operations]
