"""What `migrate` does beyond the migrations: it installs, mends and removes the triggers."""

import logging
from collections.abc import Sequence

from django.core.management.base import CommandError
from django.db import connections
from django.db.migrations import Migration

from cacheguard.databases import installation
from cacheguard.databases.test_runner import tests
from cacheguard.databases.vendors import triggers_of

logger = logging.getLogger("cacheguard")

# Each migration, and whether it is being unapplied.
Plan = Sequence[tuple[Migration, bool]]


def before_migrate(using: str, plan: Plan = (), **_: object) -> None:
    """Remove the triggers if the record table is about to go, or if they might be in a migration's way.

    SQLite refuses to alter a table while any trigger names a column that is missing.
    """
    connection = connections[using]
    is_leaving = any(migration.app_label == "cacheguard" and backwards for migration, backwards in plan)
    if (is_leaving or (plan and connection.vendor == "sqlite")) and (
        errors := installation.uninstall(connection)
    ):
        causes = "; ".join(f"{table}: {error}" for table, error in errors.items())
        raise CommandError(f"cacheguard's triggers could not be removed. Run `migrate` again. ({causes})")


def after_migrate(using: str, plan: Plan | None = None, **_: object) -> None:
    """Install the triggers, except after `flush`, which has no plan, and in a project's test database."""
    connection = connections[using]
    if plan is None or tests.own(connection):
        return
    for table, error in installation.install(connection).items():
        logger.warning(
            "The triggers on %s could not be brought up to date (%s). Until they are, its rows come from the "
            "database. Run `migrate` again once no long transaction holds the table, with %s.",
            table,
            error,
            triggers_of(connection).rights,
        )
