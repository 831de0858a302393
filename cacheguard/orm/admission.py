"""Decides whether this caller, on this connection and at this moment, may be served from the cache."""

from asyncio import _get_running_loop
from contextvars import ContextVar

from django.db import connections

from cacheguard.core.errors import Bypass
from cacheguard.orm import process
from cacheguard.orm.database import Database
from cacheguard.orm.schema.tables import Table
from cacheguard.orm.writes.tracker import in_transaction, tracker_of
from cacheguard.orm.writes.write_set import WriteSet

# Set while Django refreshes or validates an instance.
bypassing: ContextVar[str] = ContextVar("cacheguard_bypassing", default="")


def viewpoint(alias: str) -> str:
    """Return what tells this connection's rows from those that another connection would see."""
    return process.current().tenant()


def admit(database: Database, tables: list[Table], alias: str) -> tuple[bool, WriteSet | None]:
    """Whether the caller is in a transaction, and what it wrote there. Raises if it must bypass."""
    if reason := bypassing.get():
        raise Bypass(reason)
    if _get_running_loop():  # Django's own error is owed
        raise Bypass("async context")
    database.refuse_known(tables)
    is_open, written = False, None
    if in_transaction:
        for each in dict.fromkeys((alias, database.alias)):
            tracker = tracker_of(connections[each])
            if tracker.is_open:
                written = tracker.admit()
                is_open = (
                    len(tracker.connection.atomic_blocks) != tracker.test_depth or not tracker.test_depth
                )
    return is_open, written
