"""Lock, wait for leases, COMMIT, unlock; or record what Redis could not be told."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from django.db import Error

from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.write_lock import WriteLock
from cacheguard.orm.database import Database
from cacheguard.orm.writes import records
from cacheguard.orm.writes.write_set import WriteSet

T = TypeVar("T")


class Commit:
    def __init__(self, runtime: Runtime, database: Database, connection: Any, write_set: WriteSet) -> None:
        self._runtime = runtime
        self._database = database
        self._connection = connection
        self._write_set = write_set
        self._lock = WriteLock(runtime, write_set)
        self._locked = False

    @property
    def had_rows(self) -> set[str]:
        return self._lock.had_rows

    def prepare(self, in_transaction: bool) -> None:
        """If this raises, the transaction must not commit."""
        self._runtime.start()
        try:
            self._lock.acquire()
            self._locked = True
        except RedisAway:
            record = records.record_within if in_transaction else records.record_alone
            record(self._connection, self._write_set.generations, self._write_set)
        except BaseException:
            self._lock.abandon()
            raise

    def run(self, commit: Callable[[], T], is_over: Callable[[], bool], is_atomic: bool) -> T:
        """`is_atomic`: a record made by `prepare` lands with the writes, and not before them."""
        try:
            result = commit()
        except Error:
            # A server that still answers has decided. Otherwise the COMMIT may yet land, so the lock stays.
            if self._is_answering():
                self._finish(is_over() and not is_atomic, is_atomic)
            else:
                self._lock.abandon()
            raise
        except BaseException:
            self._lock.abandon()
            raise
        self._count()
        self._finish(is_over(), is_atomic)
        return result

    def _is_answering(self) -> bool:
        connection = self._connection
        return connection.connection is not None and self._database.vendor.is_answering(connection)

    def _finish(self, may_record: bool, is_atomic: bool) -> None:
        with suppress(RedisAway):
            self._lock.release()
            if self._locked:
                return
        if may_record:
            if self._locked or not is_atomic:
                records.record_alone(self._connection, self._write_set.generations, self._write_set)
            records.compact(self._connection)
        self._database.audit.doubt()

    def _count(self) -> None:
        counts = self._runtime.stats.counts
        for event, count in self._write_set.events():
            counts[event] += count
            if self._lock.waited:
                counts[event[0], "lease_wait"] += 1
            if not self._locked:
                counts[event[0], "recorded"] += 1
