"""What `migrate` does beyond the migrations: it installs, mends and removes the triggers."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TextIO

from django.core.management.base import CommandError
from django.db import Error, connections, transaction
from django.db.migrations import Migration

from cacheguard.databases import process
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import RECORDS
from cacheguard.databases.base.triggers import Trigger
from cacheguard.databases.installation import (
    SHARED,
    Installation,
    Outcome,
    first_line,
    is_migrated,
    uninstall,
)
from cacheguard.databases.test_runner import tests
from cacheguard.databases.vendors import vendor_of
from cacheguard.reasons import Reason
from cacheguard.schema.types import Connection

# Each migration, and whether it is being unapplied.
Plan = Sequence[tuple[Migration, bool]]

MAX_NAMED = 5

# By alias: SQLite's triggers on tables that these settings don't guard, while migrations run without them.
_set_aside: dict[str, Mapping[Trigger, str]] = {}


def some_of(names: Iterable[str], limit: int = MAX_NAMED) -> str:
    listed = sorted(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def grouped(causes: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the names that have each cause."""
    names: dict[str, list[str]] = {}
    for name, cause in causes.items():
        names.setdefault(cause, []).append(name)
    return names


def by_cause(errors: Mapping[str, str]) -> str:
    return "; ".join(
        f"{some_of(names)}: {cause}" for cause, names in list(grouped(errors).items())[:MAX_NAMED]
    )


def before_migrate(using: str, plan: Plan = (), **_: object) -> None:
    """Remove the triggers if our tables are about to go back, or if they might be in a migration's way.

    SQLite refuses to alter a table while any trigger names a column that is missing.
    """
    connection, here = connections[using], process.current()
    if plan and not (
        here.refusal or tests.running
    ):  # a read would only find the triggers missing, and say so
        here.refusal = Reason.NO_TRIGGERS
    is_leaving = any(migration.app_label == "cacheguard" and backwards for migration, backwards in plan)
    if not (is_leaving or (plan and connection.vendor == "sqlite")):
        return
    if not is_leaving and is_migrated(connection):
        installation = _installation(connection)
        installation.plan()
        _set_aside[using] = installation.kept
    if errors := uninstall(connection):
        raise CommandError(
            f"cacheguard's triggers could not be removed. Run `migrate` again. ({by_cause(errors)})"
        )


def after_migrate(
    using: str, plan: Plan | None = None, verbosity: int = 0, stdout: TextIO | None = None, **_: object
) -> None:
    """Install the triggers, except after `flush`, which has no plan, and in a project's test database."""
    connection, here = connections[using], process.current()
    if here.refusal == Reason.NO_TRIGGERS:
        here.refusal = ""
    if plan is None or tests.own(connection):
        return
    installation, say = _installation(connection), (stdout or sys.stdout).write
    try:
        if not is_migrated(connection):
            return
        _put_back(connection, _set_aside.pop(using, {}))
        outcome = installation.mend()
    except Error as error:
        outcome = Outcome(errors={SHARED: first_line(error)})
    if verbosity and (changed := set(outcome.changed) - {SHARED} or outcome.changed):
        say(f"cacheguard: brought the triggers up to date for {some_of(changed)}.\n")
    if verbosity and installation.kept:
        tables = some_of({each.table.strip('"`') for each in installation.kept})
        say(f"cacheguard: left the triggers on {tables}. `cacheguard triggers --prune` removes them.\n")
    if outcome.errors:
        sys.stderr.write(
            f"cacheguard: some triggers could not be brought up to date ({by_cause(outcome.errors)}). "
            "Until they are, those tables are not cached. Run `manage.py cacheguard triggers` once no long "
            f"transaction holds them, with {installation.triggers.rights}.\n"
        )


def _installation(connection: Connection) -> Installation:
    """Settings with another cache backend guard nothing, and nobody would read the records."""
    return Installation(connection) if process.current().runtime else Installation(connection, ())


def _put_back(connection: Connection, triggers: Mapping[Trigger, str]) -> None:
    """Create the triggers again, on each table that still has what they name."""
    for table in {each.table for each in triggers}:
        with suppress(Error), transaction.atomic(connection.alias):
            for sql in (sql for each, sql in triggers.items() if each.table == table):
                execute_untracked(connection, sql)
            execute_untracked(connection, f"EXPLAIN INSERT INTO {table} DEFAULT VALUES")


def triggers_sql(connection: Connection) -> list[str]:
    """Return what `sqlmigrate` prints: the triggers of the guarded tables that exist."""
    lines, vendor = (
        ["-- The triggers follow the settings: see `manage.py cacheguard triggers --sql`."],
        vendor_of(connection),
    )
    if not (vendor.supported and vendor.ask_relations(connection, [RECORDS])[RECORDS]):
        return lines
    installation = Installation(connection, everything=True)
    statements = [sql for step in installation.plan() for sql in step.statements]
    if connection.features.can_rollback_ddl:  # Django prints BEGIN and COMMIT
        return lines + [f"{sql};" for sql in statements]
    return [*lines, installation.triggers.script(statements, installation.timeout)]
