"""The system checks that ask the database. `check --database default` and `migrate --check` run them."""

import sys
from collections.abc import Iterator, Sequence

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections

from cacheguard.databases import process
from cacheguard.databases.database import Database
from cacheguard.databases.installation import Installation, failing_writes, is_migrated
from cacheguard.databases.ledger import unusable_tables
from cacheguard.databases.migrating import by_cause, grouped, some_of
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Connection

MEND = "Run `manage.py cacheguard triggers`."


def why_writes_fail(database: Database, connection: Connection) -> str:
    """Return why a write by this role would fail or go unrecorded, or nothing. It is found by trying."""
    if database.refusal:
        return ""
    try:
        database.records.prove_rights(connection)
    except Error as error:
        return unusable_tables(error)
    failures = failing_writes(connection, registry().tables.values())
    return f"{by_cause(failures)}. {MEND}" if failures else ""


@checks.register(checks.Tags.database)
def check_tables(databases: Sequence[str] | None = None, **_: object) -> list[checks.CheckMessage]:
    # `migrate` checks first, and then mends what is wrong. With --check it ends before any signal is sent.
    is_migrating = "".join(sys.argv[1:2]).startswith("migrate")
    if not databases or (is_migrating and "--check" not in sys.argv):
        return []
    try:
        here = process.current()
        if here.runtime is None or here.under_tests:
            return []
        check = _check_installation if is_migrating else _check_serving
        return [message for alias in databases for message in check(connections[alias])]
    except ImproperlyConfigured:  # another check reports it
        return []


def _check_installation(connection: Connection) -> Iterator[checks.CheckMessage]:
    if is_migrated(connection) and (left := Installation(connection).check()):
        text = f"The triggers in the database {connection.alias!r} need mending ({by_cause(left)})."
        yield checks.Error(text, hint=MEND, id="cacheguard.E009")


def _check_serving(connection: Connection) -> Iterator[checks.CheckMessage]:
    database, alias = process.current().database(connection), connection.alias
    try:
        problems, is_ready = database.vetting.problems(connection), is_migrated(connection)
    except Error as error:
        problems, is_ready = {}, False
        yield checks.Error(f"The database {alias!r}: {unusable_tables(error)}", id="cacheguard.E011")
    if is_ready and (cause := why_writes_fail(database, connection)):
        yield checks.Error(f"The database {alias!r}: {cause}", id="cacheguard.E011")
    for advice, found in grouped(problems).items():
        text = f"Not cached in the database {alias!r}: {some_of(found)}."
        yield checks.Warning(text, hint=advice, id="cacheguard.W002")
