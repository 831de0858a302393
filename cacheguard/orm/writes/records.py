"""The record table: commits that Redis may not have heard of, until an audit replays them."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from django.db import Error, connections
from msgspec import json

from cacheguard.core.audit import LedgerError
from cacheguard.orm.schema.vendors import execute_untracked

logger = logging.getLogger("cacheguard")

TABLE = "cacheguard_record"
# Past these, a record names whole tables, and the records are merged into one.
MAX_SLOTS = 200
MAX_RECORDS = 1000
# Past this many slots, a backlog is replayed as invalidations of whole tables.
MAX_REPLAYED = 1000


class Record(NamedTuple):
    """A commit that Redis may not have heard of."""

    id: int
    generations: list[str]
    slots: list[str]


def _insert(connection: Any, generations: Collection[str], slots: Collection[str]) -> None:
    lists = [
        json.encode(sorted(each)).decode()
        for each in (generations, generations if len(slots) > MAX_SLOTS else slots)
    ]
    execute_untracked(connection, f"INSERT INTO {TABLE} (generations, slots) VALUES (%s, %s)", lists)


def _read(connection: Any) -> list[Record]:
    rows = execute_untracked(connection, f"SELECT id, generations, slots FROM {TABLE}")
    return [Record(id_, json.decode(generations), json.decode(slots)) for id_, generations, slots in rows]


def _delete(connection: Any, records: Sequence[Record]) -> None:
    ids = ", ".join(str(id_) for id_ in sorted(record.id for record in records))
    execute_untracked(connection, f"DELETE FROM {TABLE} WHERE id IN ({ids})")


def backlog(connection: Any) -> int:
    return int(execute_untracked(connection, f"SELECT COUNT(*) FROM {TABLE}")[0][0])


def record_within(connection: Any, generations: Collection[str], slots: Collection[str]) -> None:
    """Record a write in its own open transaction. Without the table nothing is cached, so nothing is owed."""
    execute_untracked(connection, "SAVEPOINT cacheguard")
    try:
        _insert(connection, generations, slots)
    except Error as error:
        try:
            execute_untracked(connection, "ROLLBACK TO SAVEPOINT cacheguard")
        except Error:  # the whole transaction is gone, as after a deadlock
            raise error from None
        if TABLE in connection.introspection.table_names():
            raise


@contextmanager
def _by_itself(connection: Any) -> Iterator[None]:
    """Our statements between two of the caller's transactions. They never fail the caller."""
    try:
        yield
        with connection.wrap_database_errors:
            connection.connection.commit()
    except Error as error:
        logger.warning("Could not write to %s: %s", TABLE, error)
        with suppress(Error), connection.wrap_database_errors:
            connection.connection.rollback()


def record_alone(connection: Any, generations: Collection[str], slots: Collection[str]) -> None:
    with _by_itself(connection):
        _insert(connection, generations, slots)


def compact(connection: Any) -> None:
    """The merged record is in before the others go, so an audit sees one or the other."""
    with _by_itself(connection):
        if backlog(connection) > MAX_RECORDS and (records := _read(connection)):
            generations = {name for record in records for name in record.generations}
            _insert(connection, generations, generations)
            _delete(connection, records)


class DatabaseLedger:
    """Reads the records on an autocommit connection of its own, unless it is `inline`."""

    def __init__(self, alias: str, inline: bool) -> None:
        self._alias = alias
        self.inline = inline
        self._own: Any = None

    def _connection(self) -> Any:
        if self.inline:
            return connections[self._alias]
        if self._own is None:
            shared = connections[self._alias]
            # It stays outside the pool, which may be exhausted just when an audit is due.
            options = {
                name: value for name, value in shared.settings_dict["OPTIONS"].items() if name != "pool"
            }
            self._own = type(shared)(
                {**shared.settings_dict, "AUTOCOMMIT": True, "OPTIONS": options}, self._alias
            )
            self._own.inc_thread_sharing()
        return self._own

    def replay(self, invalidate: Callable[[set[str]], object]) -> None:
        """Replay the records, then delete the very ones that were read: a lower id can commit later."""
        if records := self.read():
            slots = {slot for record in records for slot in record.slots}
            if len(slots) > MAX_REPLAYED:
                slots = {generation for record in records for generation in record.generations}
            invalidate(slots)
            self.delete(records)

    def read(self) -> list[Record]:
        try:
            return _read(self._connection())
        except Error as error:
            self.close()
            cause = str(error).partition("\n")[0]
            raise LedgerError(
                f"{TABLE} can't be read. Has `migrate` run? Is the database up? ({cause})"
            ) from error

    def delete(self, records: Sequence[Record]) -> None:
        """Records that stay are replayed again, which does no harm."""
        try:
            _delete(self._connection(), records)
        except Error as error:
            logger.warning("Could not delete from %s: %s", TABLE, error)
            self.close()

    def close(self) -> None:
        own, self._own = self._own, None
        if own is not None:
            with suppress(Error):
                own.close()
