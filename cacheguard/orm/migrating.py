"""What `migrate` does beyond the migrations."""

from typing import Any

from django.db import connections

from cacheguard.orm import process
from cacheguard.orm.dependencies import Change
from cacheguard.orm.schema.tables import registry
from cacheguard.orm.writes.tracker import tracker_of
from cacheguard.orm.writes.write_set import WriteSet


def after_migrate(using: str, plan: Any = None, **_: Any) -> None:
    """Until the record table existed, a write that Redis missed left no record."""
    connection = connections[using]
    if any(migration.app_label == "cacheguard" for migration, _ in plan or ()) and process.current().tracks(
        connection
    ):
        names = process.current().database(connection).slots

        def note(write_set: WriteSet) -> None:
            for table in registry().tables.values():
                write_set.add(names, Change(table))

        connection.ensure_connection()
        tracker_of(connection).invalidate(note)
