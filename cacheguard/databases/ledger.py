"""What an audit does in the database: it replays the records, and notices what no trigger can record.

Each guarded table has a *watch*: a row that says which cache the database serves, and holds a fingerprint of
the table's catalogue entry. A restore, a dropped trigger or row security changes that fingerprint. What
leaves the catalogue as it was, such as a crash recovery, changes the *position* that is kept in Redis.

A tenant's schema has one watch for all of its tables, whose own watches leave that schema out.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from django.db import Error
from msgspec import json

from cacheguard.core.audit import LedgerError
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.core.runtime import Runtime
from cacheguard.core.slots.log import LOG
from cacheguard.databases import records
from cacheguard.databases.audit_connection import AuditConnection
from cacheguard.databases.base.catalogue import UNREADABLE
from cacheguard.databases.base.connections import execute_untracked
from cacheguard.databases.base.metadata import (
    RECORDS,
    WATCHES,
    Relation,
    Relations,
    SessionState,
    digest,
    relation_name,
    wants_triggers,
)
from cacheguard.databases.base.triggers import ANY_RECORD, CLAIMED_COLUMNS, Triggers
from cacheguard.databases.cache_identity import CacheIdentity, now_in_ms
from cacheguard.dependencies import Change, SlotNames
from cacheguard.schema.tables import registry, table_name
from cacheguard.schema.types import Connection

logger = logging.getLogger("cacheguard")

# Records are read this many at a time. Past this many slots, a page invalidates whole tables.
PAGE = 500
MAX_REPLAYED = 1000
# An audit leaves the catalogue out while the last look at it is younger than this.
CATALOGUE_INTERVAL = 0.5
# How long a cache that has lost the database to another waits before it takes it back.
CLAIM_LIFE_MS = 30_000
# How long Redis remembers a database's position, in seconds.
POSITION_LIFE = 30 * 86400

Invalidate = Callable[[set[str]], object]


class Watch(NamedTuple):
    # A table's name and root, or a tenant's schema followed by a dot, and no root.
    name: str
    root: str
    cache_id: int
    claimed_at: int
    version: str


@dataclass
class Target:
    """The database that a ledger belongs to, and how to tell it of what an audit finds."""

    slots: SlotNames
    cache: CacheIdentity
    triggers: Triggers
    runtime: Runtime
    # Tells it from other databases of the same name.
    place: str
    # Returns why a session with this state is not on this database, if it isn't.
    compare: Callable[[SessionState], str]
    on_catalogue_change: Callable[[], None]


def unusable_tables(error: Exception) -> str:
    """Return what to tell the operator when a query on cacheguard's own tables has failed."""
    cause = str(error).partition("\n")[0]
    return (
        f"{RECORDS} and {WATCHES} can't be used. Has `migrate` run? Is the database up? Has "
        f"`manage.py cacheguard triggers --role` granted them to this role? ({cause})"
    )


class DatabaseLedger:
    def __init__(self, target: Target, connection: AuditConnection) -> None:
        self.inline = connection.inline
        self._connection = connection
        self._target = target
        self._vendor = target.triggers.vendor
        # Includes the tables that only another release guards, so that either's audits serve both.
        self._watched: set[str] = set()
        # What the catalogue gave for each watch, when it was last read, and when its version was.
        self._fingerprints: dict[str, str] = {}
        self._catalogue_read = self._catalogue_asked = float("-inf")
        # That version, and since when it has been the same.
        self._version: object = None
        self._version_seen = monotonic()
        self._position = ""

    def replay(self, invalidate: Invalidate) -> None:
        try:
            self._audit(self._connection.get(), invalidate)
        except UNREADABLE as error:
            self.close()
            raise LedgerError(unusable_tables(error)) from error
        except LedgerError:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def _audit(self, connection: Connection, invalidate: Invalidate) -> None:
        """Run one SELECT, and more only if it finds something to do."""
        vendor, began = self._vendor, monotonic()
        roots = {relation_name(table): table.root for table in registry().tables.values()}
        names = {*roots, *self._watched, RECORDS, WATCHES}
        is_due = self.inline or began - self._catalogue_asked > CATALOGUE_INTERVAL
        must_read = self.inline or (is_due and not self._trusts_version(began))
        watch = f"{vendor.json_array}({', '.join(Watch._fields)})"
        parts = [
            vendor.session_sql(connection),
            f"SELECT CAST({vendor.json_aggregate}({watch}) AS {vendor.text_type}) FROM {WATCHES}",
            vendor.relations_sql(names) if must_read else "SELECT NULL",
            ANY_RECORD.format(""),
            vendor.pool_sql(connection),
            self._target.triggers.position_sql(connection),
            vendor.version_sql(connection, names) if is_due else "SELECT NULL",
        ]
        session, watches, relations, first, pool, position, version = vendor.ask(connection, *parts)
        if cause := self._target.compare(vendor.session(connection, session)):
            raise LedgerError(f"{cause}.")
        watched = {each.name: each for each in json.decode(watches or "[]", type=list[Watch])}
        cache = self._own_cache(watched.values())
        roots = {each.name: each.root for each in watched.values() if each.root} | roots
        self._watched = set(roots)
        is_settled = watched.keys() >= roots.keys() and all(
            each.cache_id == cache and each.version for each in watched.values()
        )
        has_changed = is_due and version != self._version
        is_as_left = is_settled and self._fingerprints == {name: watched[name].version for name in watched}
        if must_read or has_changed or not is_as_left:
            found = (
                vendor.relations(names, relations)
                if must_read and names >= roots.keys()
                else vendor.ask_relations(connection, {*roots, RECORDS, WATCHES})
            )
            self._follow_catalogue(connection, invalidate, cache, roots, watched, found)
            self._catalogue_read = began
        if has_changed:
            self._version, self._version_seen = version, began
        if is_due:
            self._catalogue_asked = began
        if (
            self._target.triggers.position(connection) if position is None else str(position)
        ) != self._position:
            self._follow_position(connection, invalidate, roots)
        if first is not None:
            self._replay_records(connection, invalidate, cache, is_settled)
        self._connection.keep_place(*json.decode(pool or "[0, 0]"))

    def _trusts_version(self, now: float) -> bool:
        """Whether the catalogue can be taken to be the same for as long as its version is."""
        lead = self._vendor.version_lead
        is_quiet = not lead or now - self._catalogue_read < lead < now - self._version_seen
        return self._version is not None and is_quiet

    def _follow_position(
        self, connection: Connection, invalidate: Invalidate, roots: Mapping[str, str]
    ) -> None:
        """Invalidate everything, unless the position follows from those that audits have seen before."""
        target = self._target
        # Beside the log, which a replay needs anyway, so that an audit depends on one shard alone.
        link, name = target.runtime.link, f"{LOG}:position:{target.place}"
        (stored,) = link.pipeline(name, [("GET", link.key(name))])
        # Read again, since another audit may have stored a later one meanwhile.
        position = target.triggers.position(connection)
        earlier = [each for each in (self._position, isinstance(stored, bytes) and stored.decode()) if each]
        if not target.triggers.follows(position, earlier):
            target.triggers.await_events(connection, roots)
            invalidate({target.slots.generation(records.table_named(root)) for root in roots.values()})
        link.pipeline(name, [("SET", link.key(name), position, "EX", POSITION_LIFE)])
        self._position = position

    def _own_cache(self, watches: Collection[Watch]) -> int:
        """Return this cache's number, or raise if it has to leave the database to another for now."""
        identity = self._target.cache
        cache = identity.number()
        if not cache or any(each.cache_id != cache for each in watches):
            cache = identity.refresh()
        claimed_at = max((each.claimed_at for each in watches if each.cache_id != cache), default=0)
        if identity.created_at < claimed_at > now_in_ms() - CLAIM_LIFE_MS:
            raise LedgerError(
                "another cache has taken it over. Give all of its processes the same Redis and KEY_PREFIX."
            )
        return cache

    def _follow_catalogue(
        self,
        connection: Connection,
        invalidate: Invalidate,
        cache: int,
        roots: Mapping[str, str],
        watched: Mapping[str, Watch],
        relations: Relations,
    ) -> None:
        """Invalidate the tables that have changed, or that this cache has not been watching.

        Their fingerprints stay empty until that is done, so any audit finishes what a dead one began.
        """
        if len(relations[RECORDS]) > 1:
            raise LedgerError(f"several schemas have a {RECORDS}. Migrate cacheguard in the shared one only.")
        ours = [*relations[RECORDS], *relations[WATCHES]]
        if problem := next((each.problem for each in ours if each.problem), ""):
            raise LedgerError(f"one of cacheguard's own tables is {problem}.")
        fingerprints = _fingerprints(roots, relations, ours)
        fingerprints |= {name: digest([]) for name in watched if name not in fingerprints}
        changed = sorted(
            name
            for name, fingerprint in fingerprints.items()
            if name not in watched or (watched[name].cache_id, watched[name].version) != (cache, fingerprint)
        )
        if changed:
            self._claim(connection, cache, {name: roots.get(name, "") for name in changed}, watched)
            self._target.on_catalogue_change()
            invalidate({slot for name in changed for slot in self._generations(name, roots)})
            # A record has to say which tenant's table was written.
            plain = [
                name
                for name in changed
                if name in roots
                and not any(each.has_side_effects or _tenant(name, each) for each in relations[name])
            ]
            literal, literals = self._vendor.literal, self._vendor.literals
            cases = " ".join(f"WHEN {literal(name)} THEN '{fingerprints[name]}'" for name in changed)
            execute_untracked(
                connection,
                f"UPDATE {WATCHES} SET version = CASE name {cases} END, "
                f"accepts_marks = COALESCE(name IN ({literals(plain)}), false) "
                f"WHERE cache_id = {cache} AND version = '' AND name IN ({literals(changed)})",
            )
        self._fingerprints = fingerprints

    def _claim(
        self, connection: Connection, cache: int, roots: Mapping[str, str], watched: Mapping[str, Watch]
    ) -> None:
        literal, now = self._vendor.literal, now_in_ms()
        rows = (
            f"({literal(name)}, {literal(root)}, {cache}, {now}, false, '')" for name, root in roots.items()
        )
        self._target.triggers.claim(
            connection,
            f"INSERT INTO {WATCHES} (name, {', '.join(CLAIMED_COLUMNS)}) VALUES {', '.join(rows)}",
            from_another=any(each.cache_id != cache for each in watched.values()),
        )
        self._connection.commit()

    def _generations(self, watch: str, roots: Mapping[str, str]) -> set[str]:
        """Return the generations of all that a watch stands for."""
        slots = self._target.slots
        if watch in roots:
            return {slots.generation(records.table_named(roots[watch]))}
        tables = map(records.table_named, roots.values())
        return {slots.within(table, watch.removesuffix(".")).generation(table) for table in tables}

    def _replay_records(
        self, connection: Connection, invalidate: Invalidate, cache: int, counts: bool
    ) -> None:
        """Replay each page, then delete the very records that were read: a lower id can commit later.

        Before this cache claimed the tables, its own writes were recorded too, so not every record `counts`.
        """
        target, after, payload = self._target, -(2**63), "payload"
        while True:
            rows = execute_untracked(
                connection,
                f"SELECT id, origin, root, layout, {payload} FROM {RECORDS} "
                f"WHERE id > {after} AND {target.triggers.serves_sql(cache)} ORDER BY id LIMIT {PAGE}",
            )
            if not rows:
                return
            # Judged before the replay, since a write may count on a standing record for as long as it stands.
            done = [row[0] for row in rows if not records.is_standing(row[1])]
            found = list(zip(rows, records.decode(row[2:] for row in rows), strict=True))
            changes = [change for row, change in found if (row[1] or 0) >= 0 or not self._is_kept(change)]
            try:
                invalidate(self._slots_of(changes))
            except RedisAway:  # one shard may be down, and a table's generation on another does as well
                invalidate({target.slots.generation(each.table) for each in changes})
            for row, change in found:
                if counts and row[1] is not None and row[1] >= 0 and change.table.label:
                    target.runtime.stats.counts[change.table.label, "outside"] += 1
            try:
                if done:
                    target.triggers.delete(connection, done)
            except Error as error:  # they will be replayed again, which does no harm
                logger.warning("Could not delete from %s: %s", RECORDS, error)
            if len(rows) < PAGE:
                return
            # A backlog of several pages is caught up with table by table.
            after, payload = rows[-1][0], "NULL"

    def _is_kept(self, change: Change) -> bool:
        """While its lock is there, a standing record has nothing to drop."""
        with suppress(RedisAway):
            return self._target.runtime.writers.late.are_locked(self._target.slots.locked_by(change))
        return False

    def _slots_of(self, changes: Collection[Change]) -> set[str]:
        names = self._target.slots
        slots: set[str] = set()
        for change in changes:
            slots |= names.locked_by(change)
            if len(slots) > MAX_REPLAYED:
                return {names.generation(each.table) for each in changes}
        return slots


def _tenant(name: str, relation: Relation) -> str:
    """Another release may read a table by the common names, if we don't guard it or it needs no triggers."""
    table = registry().tables.get(table_name(name))
    return relation.tenant_of(table) if table and wants_triggers(table) else ""


def _fingerprints(names: Collection[str], relations: Relations, ours: Collection[Relation]) -> dict[str, str]:
    """Return the fingerprint of each table's watch, and of each tenant's."""
    entries: dict[str, list[object]] = defaultdict(list)
    for name in sorted(names):
        found = relations[name]
        # While one of our own tables was away or closed to somebody, records may have been lost.
        entries[name] += [(each.oid, each.problem, each.version) for each in ours]
        # A name that is in one schema only is served to every tenant.
        entries[name].append((len(found) > 1, any(_tenant(name, each) for each in found)))
        for each in found:
            schema = _tenant(name, each)
            entries[f"{schema}." if schema else name].append((each.oid, each.problem, each.version))
    return {name: digest(each) for name, each in entries.items()}
