"""The three kinds of read that a trace holds, and how each is asked again."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.core.cache import caches
from django.db import Error, connections
from django.utils import timezone
from msgspec import Struct, msgpack

from cacheguard.backend.cache import stock_client
from cacheguard.computed import clock
from cacheguard.computed.causes import Cause
from cacheguard.computed.contents import FLAT, Contents
from cacheguard.core.local.tier import LocalEntry
from cacheguard.databases.process import current
from cacheguard.databases.session import session_of
from cacheguard.reads import balance
from cacheguard.reads.admission import Admission
from cacheguard.reads.executor import answer
from cacheguard.reads.plans import Plan
from cacheguard.reads.routing import enter
from cacheguard.schema.types import Connection
from cacheguard.writes.statements import Kind, Lock, classify

MAX_ROWS = 1000
# Stands for a key that a cache lacks.
ABSENT = type("Absent", (), {})

# What may stand before a parenthesis in a SELECT that is run again: words of SQL, and functions that change
# nothing. They need not be deterministic, since each hit compares their answer.
_HARMLESS_CALLS = frozenset(
    """
    abs array array_agg between bool_and bool_or case ceil ceiling char_length concat concat_ws date
    date_format date_trunc decimal dense_rank div else escape except extract floor greatest group group_concat
    ilike intersect interval is json_extract json_type json_unquote jsonb_agg lag lead least left length like
    ltrim mod now nullif numeric power rank replace right round row_number rtrim statement_timestamp strftime
    string_agg strpos substr substring to_tsquery to_tsvector plainto_tsquery websearch_to_tsquery trim
    ts_rank unaccent varchar zone
    """.split()
)
# What Django sends around reads. With tenants, `SET search_path` is among them.
_HOUSEKEEPING = re.compile(r"BEGIN( \w+)?$|(RELEASE |ROLLBACK TO )?SAVEPOINT \S+$|\s*SELECT VERSION\(\),")
# Or a second statement, whose rows a check would not see.
_SIDE_EFFECT = re.compile(r"\binto\b|\bnext\s+value\b|:=|;\s*\S", re.IGNORECASE)
# The name and columns of a common table expression, which look like a call.
_CTE_HEAD = re.compile(r"\b\w+[\"`]?\s*\([\w\s\"`,]*\)\s*AS\s*\((?=\s*SELECT\b)", re.IGNORECASE)
_TABLE = re.compile(r"\b(?:INTO|UPDATE|FROM) [\"`](\w+)[\"`]")
_BOUND = re.compile(r"(?:[<>]=?|\bBETWEEN)[\s(]*$", re.IGNORECASE)
_RANDOM_UUID = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")

_encode = msgpack.Encoder(enc_hook=lambda value: Contents(value).digest).encode


def digest_of_rows(rows: Sequence[Sequence[object]]) -> int:
    """Unlike `==`, this tells 1.0 from 1.00."""
    return hash(_encode(rows))


def digest_of_value(value: object) -> Hashable:
    return hash(repr(value)) if type(value) in FLAT else Contents(value, is_result=True).digest


def place_of(connection: Connection) -> Hashable:
    return session_of(connection).address, current().tenants.current()


def is_housekeeping(sql: str) -> bool:
    return bool(_HOUSEKEEPING.match(sql)) or (sql.startswith("SET search_path") and current().has_tenants)


@lru_cache(maxsize=256)
def cause_against(sql: str) -> Cause | None:
    """Return why a statement can't be run again in place of the block that sent it."""
    statement = classify(sql)
    if statement.kind is Kind.WRITE:
        return Cause.WRITE
    if statement.lock is not Lock.NONE:
        return Cause.LOCK
    is_select = statement.kind is Kind.READ and statement.verb in ("select", "with")
    calls = classify(_CTE_HEAD.sub("AS (", sql)).calls if statement.verb == "with" else statement.calls
    is_harmless = all(name in _HARMLESS_CALLS or name.startswith("django_") for name in calls)
    return None if is_select and is_harmless and not _SIDE_EFFECT.search(sql) else Cause.SQL


def _without_lists(sql: str) -> str:
    """Return the same text for any number of values in an `IN`."""
    return sql.replace("%s, ", "")


def _is_random_uuid(value: object) -> bool:
    if type(value) is str:
        return bool(_RANDOM_UUID.fullmatch(value))
    return type(value) is UUID and value.version == 4


def _is_bounded_by_uuid(sql: str, params: Sequence[object]) -> bool:
    pairs = zip(sql.replace("%%", "").split("%s"), params, strict=False)
    return any(_is_random_uuid(param) and _BOUND.search(before) for before, param in pairs)


def table_in(sql: str) -> str:
    found = _TABLE.search(sql)
    return found[1] if found else ""


class Read(Struct, eq=False):
    # Equal in two runs that asked the same thing, apart from the current time.
    question: Hashable
    digest: Hashable
    # What was read, for a person.
    name: str
    is_empty: bool

    def gist(self) -> Hashable:
        """Return what has to be equal in two runs for them to count as having had one trace.

        A random UUID that finds no row is left out, since it may be the run's own, as a request's id is.
        A check asks with the kept run's UUID, which is as good a draw as a new one. That is not so
        for one that bounds a range, since the next draw may well find a row.
        """
        params = self.parameters() if self.is_empty else ()
        if not any(map(_is_random_uuid, params)) or _is_bounded_by_uuid(self.statement(), params):
            return self.question, self.digest
        return self.pattern(), repr([None if _is_random_uuid(each) else each for each in params])

    def parameters(self) -> Sequence[object]:
        return ()

    def statement(self) -> str:
        return ""

    def identity(self) -> Hashable:
        """Return what is equal for reads of which one check covers all."""
        return self.question, self.digest

    def pattern(self) -> Hashable:
        """Return what is equal for reads that differ only in their values."""
        return self.name


class ServedRead(Read):
    """A query that the cache answered."""

    plan: Plan
    viewpoint: str
    tenant: str
    # A time before any `now()` that is in the query.
    began: float

    def identity(self) -> Hashable:
        return self.question, self.digest, *self.plan.instants

    def parameters(self) -> Sequence[object]:
        return self.plan.params

    def statement(self) -> str:
        return self.plan.describe()[1]

    def pattern(self) -> Hashable:
        return _without_lists(self.statement()), len(self.plan.instants)

    def end_in(self, intervals: Sequence[Any]) -> float:
        """Return until when an answer with these intervals holds for the query, if its instants move on."""
        instants, end = self.plan.instants, math.inf
        if len(intervals) != 3 * len(instants):
            return 0
        for instant, low, high in zip(instants, intervals[::3], intervals[2::3], strict=True):
            end = min(end, self.began + (high - instant).total_seconds() if low < instant else 0)
        return end


class Select(Read):
    """A SELECT that went to the database."""

    alias: str
    place: Hashable
    sql: str
    params: Any
    # The positions of the parameters that were the current time, each with the minutes added to it.
    instants: dict[int, int]
    # The plan that would have served it, if a dormant table had not been in the way.
    dormant: Plan | None = None

    def parameters(self) -> Sequence[object]:
        return self.params if isinstance(self.params, list) else ()

    def statement(self) -> str:
        return self.sql

    def pattern(self) -> Hashable:
        return _without_lists(self.sql), *self.instants.values()

    def holds(self) -> bool:
        connection, params = connections[self.alias], self.params
        if place_of(connection) != self.place:
            return False
        if self.instants:
            params, now = list(params), timezone.now()
            for position, minutes in self.instants.items():
                params[position] = connection.ops.adapt_datetimefield_value(now + timedelta(minutes=minutes))
        with connection.cursor() as cursor:
            cursor.execute(self.sql, params)
            holds = digest_of_rows(cursor.fetchmany(MAX_ROWS + 1)) == self.digest
        if holds and self.dormant:
            balance.note_hit(self.dormant.cached.runtime, self.dormant.tables)
        return holds


class CacheRead(Read):
    """One key of the cache API."""

    alias: str
    version: int | None
    key: str
    tenant: str


class _Served:
    """A trace's served queries on one database, as one kind of connection saw them.

    Once all their answers are in memory, one more entry there, the *seal*, depends on all their slots. While
    it stands, none of them needs a look.
    """

    def __init__(self, reads: list[ServedRead], expires: float) -> None:
        self._reads = reads
        self._expires = expires
        self._seal = object()
        self._tables = {table for read in reads for table in read.plan.tables}

    def first_change(self) -> Read | None:
        first = self._reads[0]
        cached = first.plan.cached
        admission = enter(cached.model, cached.alias, {})[2]
        # A block may choose its tenant by itself, as a page's middleware does. Only memory can then answer.
        is_here = admission.viewpoint == first.viewpoint
        is_alike = admission.viewpoint.removesuffix(admission.tenant) == first.viewpoint.removesuffix(
            first.tenant
        )
        if admission.database is not cached.database or not is_alike:
            return first
        if admission.waiting:
            admission.refuse_waiting(self._tables)
        balance.note_hit(cached.runtime, self._tables)
        seal = self._recall(self._seal, admission)
        if seal is not None and (seal.value == math.inf or clock.now() < seal.value):
            return None
        return self._compare(admission, is_here)

    def _recall(self, key: Hashable, admission: Admission) -> LocalEntry | None:
        runtime = admission.database.runtime
        entry = runtime.local.recall(key) or runtime.lease.recall(key)
        if entry is None or (admission.written is not None and not entry.slots.isdisjoint(admission.written)):
            return None
        return entry

    def _compare(self, admission: Admission, may_load: bool) -> Read | None:
        local = admission.database.runtime.local
        version, now, end = local.version, clock.now(), math.inf
        entries = []
        for read in self._reads:
            plan = read.plan
            entry = self._recall(plan.key, admission)
            if entry is None and may_load:
                served = answer(plan, admission, False, has_replica=True)  # so only the cache answers
                if served.is_stale or digest_of_rows(served.rows) != read.digest:
                    return read
                entry = self._recall(plan.key, admission)
            if entry is None:
                if plan.instants or not may_load:  # only an answer in memory shows its intervals
                    return read
                continue
            end = min(end, read.end_in(entry.value.conditions))
            if now >= end or digest_of_rows(entry.value.values) != read.digest:
                return read
            entries.append(entry)
        if len(entries) == len(self._reads):
            slots = frozenset().union(*(entry.slots for entry in entries))
            expires = min(self._expires, *(entry.expires for entry in entries))
            local.keep(self._seal, LocalEntry(end, 0, slots, expires, admission.database.audit), version)
        return None


class _Cached:
    """A trace's reads of one cache, which take one round trip together."""

    def __init__(self, reads: list[CacheRead]) -> None:
        self._reads = reads
        self._keys = [read.key for read in reads]
        # Of the stored bytes that last gave the trace's values. Decoding them takes longer than reading them.
        self._digest: int | None = None

    def first_change(self) -> Read | None:
        first = self._reads[0]
        cache = caches[first.alias]
        if str(cache.make_key("")) != first.tenant:
            return first
        if (client := stock_client(cache)) is None:
            found = cache.get_many(self._keys, version=first.version)
            return self._first_other(found.get(key, ABSENT) for key in self._keys)
        payloads = client.get_client().mget([cache.make_key(key, first.version) for key in self._keys])
        if (digest := hash(tuple(payloads))) == self._digest:
            return None
        changed = self._first_other(ABSENT if each is None else client.decode(each) for each in payloads)
        if changed is None:
            self._digest = digest
        return changed

    def _first_other(self, values: Iterable[object]) -> Read | None:
        pairs = zip(self._reads, values, strict=True)
        return next((read for read, value in pairs if digest_of_value(value) != read.digest), None)


class _Selected:
    def __init__(self, read: Select) -> None:
        self._reads = [read]

    def first_change(self) -> Read | None:
        return None if self._reads[0].holds() else self._reads[0]


class Check:
    """Asks a trace's reads again, the cheapest first."""

    def __init__(self, reads: Iterable[Read], expires: float) -> None:
        served: dict[Hashable, list[ServedRead]] = defaultdict(list)
        cached: dict[Hashable, list[CacheRead]] = defaultdict(list)
        selected = []
        for read in reads:
            if isinstance(read, ServedRead):
                served[read.plan.cached.database, read.viewpoint].append(read)
            elif isinstance(read, CacheRead):
                cached[read.alias, read.version, read.tenant].append(read)
            elif isinstance(read, Select):
                selected.append(_Selected(read))
        self._groups: list[_Served | _Cached | _Selected] = [
            *(_Served(each, expires) for each in served.values()),
            *map(_Cached, cached.values()),
            *selected,
        ]

    def first_change(self) -> Read | None:
        """Return a read that has another answer now, or none that we can get."""
        for group in self._groups:
            try:
                if read := group.first_change():
                    return read
            except Exception as error:  # the block runs, and meets it in its own place
                is_in_transaction = any(each.in_atomic_block for each in connections.all(True))
                if isinstance(error, Error) and is_in_transaction:  # which it has broken
                    raise
                return group._reads[0]
        return None
