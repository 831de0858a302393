"""Lock, COMMIT, then unlock and store the saved rows; or record what Redis could not be told."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from time import perf_counter

from django.db import Error

from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.source import Source
from cacheguard.databases.database import Database
from cacheguard.profiling.profiler import note_commit
from cacheguard.schema.types import Connection
from cacheguard.writes.dormancy import dormancy
from cacheguard.writes.kept_locks import keeper
from cacheguard.writes.write_set import WriteSet

logger = logging.getLogger("cacheguard")


def _succeeds(call: Callable[[], object]) -> bool:
    """Whatever keeps a write from Redis, it goes on as it does in an outage."""
    try:
        call()
    except RedisAway:
        return False
    except Exception:
        logger.exception("A write could not be announced in Redis, and is recorded in the database instead.")
        return False
    return True


class Commit:
    """The write lock around one COMMIT."""

    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        connection: Connection,
        write_set: WriteSet,
        is_atomic: bool,
    ) -> None:
        """With `is_atomic`, the COMMIT does nothing else, so a record made by `prepare` lands with it."""
        self._runtime = runtime
        self._database = database
        self._connection = connection
        self._write_set = write_set
        # By their generations, the dormant tables, which need no other lock.
        locks = keeper(runtime).locks
        self._kept = {
            generation: kept
            for generation in (write_set.generations if locks and is_atomic else ())
            if (kept := locks.get(generation)) and kept.join()
        }
        self._is_atomic = is_atomic
        self._lock = runtime.write_lock(write_set.without(self._kept))
        self._locked = False
        self._seconds = 0.0

    def has_rival(self, slot: str, since: float) -> bool:
        """Return whether another process wrote the slot between that moment and this lock."""
        return self._lock.rival_writes.get(slot, -math.inf) >= since

    def prepare(self, in_transaction: bool) -> None:
        """If this raises, the transaction must not commit."""
        began = perf_counter()
        try:
            self._locked = _succeeds(self._acquire)
            if not self._locked and self._write_set.is_tentative:
                raise RedisAway  # its record could not commit together with it
            if not self._locked:
                records = self._database.records
                record = records.add_within if in_transaction else records.add_alone
                record(self._connection, self._write_set.changes())
        except BaseException:
            self._leave(is_in_doubt=False)
            self._lock.abandon()
            raise
        self._seconds = perf_counter() - began

    def _acquire(self) -> None:
        self._runtime.start()
        self._lock.acquire(self._write_set.is_tentative)

    def run(self, commit: Callable[[], object], is_over: Callable[[], bool]) -> None:
        is_decided = False
        try:
            commit()
            is_decided = True
        except Error:
            # A server that still answers has decided. Otherwise the COMMIT may yet land, so the lock stays.
            if is_decided := self._is_answering():
                self._finish({}, is_over() and not self._is_atomic)
            raise
        finally:
            self._leave(is_in_doubt=not is_decided)
            if not is_decided:
                self._lock.abandon()
        began = perf_counter()
        self._finish(dict(self._rows_to_store()), is_over())
        for kept in self._kept.values():
            kept.record(self._connection)
        if not self._write_set.is_tentative:
            self._count(self._seconds + perf_counter() - began)

    def _leave(self, is_in_doubt: bool) -> None:
        for kept in self._kept.values():
            kept.leave(is_in_doubt)

    def _rows_to_store(self) -> Iterator[tuple[str, tuple[Source, bytes]]]:
        for slot, row in self._write_set.returned.items():
            if slot in self._lock.had_rows:
                with suppress(Exception):  # its next reader then loads the row
                    if len(payload := row.source.pack(row.key, row.value)) <= row.source.policy.max_bytes:
                        yield slot, (row.source, payload)

    def _is_answering(self) -> bool:
        connection = self._connection
        return connection.connection is not None and self._database.vendor.is_answering(connection)

    def _finish(self, rows: dict[str, tuple[Source, bytes]], may_record: bool) -> None:
        if _succeeds(partial(self._lock.release, rows, self._write_set.is_tentative)) and self._locked:
            return
        if may_record:
            if self._locked or not self._is_atomic:
                self._database.records.add_alone(self._connection, self._write_set.changes())
            self._database.records.compact(self._connection)
        self._database.audit.doubt()

    def _count(self, seconds: float) -> None:
        counts, tables = self._runtime.stats.counts, self._write_set.generations
        for generation, table in tables.items():
            event, count = ("dormant", 1) if generation in self._kept else self._write_set.event(generation)
            counts[table.label, event] += count
            if self._lock.waited:
                counts[table.label, "lease_wait"] += 1
            if not self._locked:
                counts[table.label, "recorded"] += 1
            dormancy(self._runtime).note_commit(self._database, generation, table)
        note_commit([table.label for table in tables.values()], self._write_set, seconds)
