"""What is measured, and how the fleet's measurements are kept in Redis."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum
from hashlib import blake2b
from time import time
from typing import NamedTuple

from msgspec import DecodeError, Struct, json, msgpack

from cacheguard.core.client.node import Command
from cacheguard.core.runtime import Runtime

BUCKET_SECONDS = 300
HOUR = 3600
# For each bucket. A subject takes three fields or a few more, so this is about a thousand of them.
MAX_FIELDS = 5000
MAX_SQL = 1500

# The first group of each is a quoted name, which stays. A literal may be cut off by the end of the text.
_ANYWHERE = r"/\*.*?(?:\*/|$)|--[^\n]*|\b\d[\w.]*"
_LITERAL = re.compile(
    rf"""("[^"]*")|\b[eE]'(?:[^'\\]|\\.|'')*'?|'(?:[^']|'')*'?|\$(\w*)\$.*?(?:\$\2\$|$)|{_ANYWHERE}""",
    re.DOTALL,
)
_MYSQL_LITERAL = re.compile(rf"""(`[^`]*`)|'(?:[^'\\]|\\.|'')*'?|"(?:[^"\\]|\\.)*"?|{_ANYWHERE}""", re.DOTALL)
_LIST = re.compile(r"%s(?:, %s)+|\(%s\)(?:, \(%s\))+")
_COLUMNS = re.compile(r'(["`]\w+["`])\.["`]\w+["`](?:, \1\.["`]\w+["`]){3,}')


class QueryShape(Struct, frozen=True, tag=True, array_like=True):
    """A shape of query that went to the database, and why it did."""

    model: str
    sql: str
    reason: str
    culprit: str


class Commits(Struct, frozen=True, tag=True, array_like=True):
    """The commits that wrote just these models."""

    models: tuple[str, ...]


class PageViews(Struct, frozen=True, tag=True, array_like=True):
    """The GETs that one view answered."""

    view: str


Subject = QueryShape | Commits | PageViews
Samples = Mapping[Subject, Counter[str]]
# Stands for all queries that ran because the cache was away. Their shapes would crowd out the others.
OUTAGE = QueryShape("", "", "outage", "")
MISS = "miss"

# The names of a subject's counts. These two are exact.
CALLS, MICROSECONDS = "calls", "microseconds"
# The others add up samples, each weighted by the calls that were passed over for it. A page's savings
# are weighted by its time. This one counts them all, so that any other can be read as a share of it.
SAMPLED = "sampled"
# These start a name that goes on with a line of code, what keeps the call from being cached, the written
# part of a table that caused a miss, or the needs that would have made it a hit.
CALLER, REFUSED, DROPPED, SAVED = "at ", "refused ", "dropped ", "saved "
# And this one with a template that might be a fragment, and what may keep it from being reused.
# Its count, and that of the page middleware, is what hits would save less what other runs would lose.
REPEATED = "repeated "


class Remedy(StrEnum):
    """A kind of change that a site can make. `operations/fixes.py` puts each into words."""

    SERVE = "serve"
    GUARD = "guard"
    UNGUARD = "unguard"
    QUERIES = "queries"
    MAX_ROWS = "max_rows"
    SESSIONS = "sessions"
    DETERMINISTIC = "deterministic"
    DATABASES = "databases"
    TRIGGERS = "triggers"
    SHORTCUT = "shortcut"
    UNCACHED = "uncached"
    NOW = "now"
    RAW_SQL = "raw SQL"
    PAGES = "pages"
    NO_PAGES = "no pages"
    UNCOMPUTE = "uncompute"


class Need(NamedTuple):
    """One change that has to be made before a call can be a hit."""

    remedy: Remedy
    # What it is made to: a model's label, a class's path, a line of code and so on.
    name: str = ""
    amount: int = 0


def saved_by(needs: Iterable[Need]) -> str:
    """Return the name under which the hits that these needs would bring are counted."""
    return SAVED + json.encode(sorted(needs)).decode()


def needs_in(name: str) -> frozenset[Need] | None:
    """Read what follows `SAVED` in a name. Return None for needs that only another release knows."""
    try:
        return json.decode(name, type=frozenset[Need])
    except DecodeError:
        return None


def without_values(sql: str) -> str:
    """Return a short form of the SQL. Django keeps parameters apart, but LIMIT and raw SQL hold literals."""
    is_mysql = " FROM `" in sql
    sql = (_MYSQL_LITERAL if is_mysql else _LITERAL).sub(lambda match: match[1] or "%s", sql)
    sql = _LIST.sub("%s", _LIST.sub("%s", sql))
    sql = _COLUMNS.sub(r"\1.*", sql).replace("%s", "?")
    return sql if len(sql) <= MAX_SQL else f"{sql[: MAX_SQL // 2]} ... {sql[-MAX_SQL // 2 :]}"


def _bucket_key(runtime: Runtime, start: int) -> bytes:
    return runtime.link.key(f"{runtime.fleet}:profile:{start}")


def store(runtime: Runtime, samples: Samples) -> None:
    """Add a process's samples to the fleet's. A full bucket takes no new subjects, and no new counts."""
    key = _bucket_key(runtime, int(time()) // BUCKET_SECONDS * BUCKET_SECONDS)
    packed = {subject: msgpack.encode(subject) for subject in samples}
    ids = {subject: blake2b(text, digest_size=6).hexdigest() for subject, text in packed.items()}
    fields = [*ids.values(), *(f"{ids[each]} {name}" for each, counts in samples.items() for name in counts)]
    size, found = runtime.link.pipeline(runtime.fleet, [("HLEN", key), ("HMGET", key, *fields)])
    if not isinstance(size, int) or not isinstance(found, list):
        return
    known = {field for field, value in zip(fields, found, strict=True) if value is not None}
    commands: list[Command] = []
    for subject, counts in samples.items():
        has_room = size < MAX_FIELDS
        if has_room and ids[subject] not in known:
            size += 1
            commands.append(("HSET", key, ids[subject], packed[subject]))
        for name, count in counts.items():
            if (field := f"{ids[subject]} {name}") in known or has_room:
                size += field not in known
                commands.append(("HINCRBY", key, field, count))
    runtime.link.pipeline(runtime.fleet, [*commands, ("EXPIRE", key, HOUR + BUCKET_SECONDS)])


def load(runtime: Runtime, since: int) -> Samples:
    """Return the fleet's samples from the bucket that holds the Unix time `since` until now."""
    starts = range(since // BUCKET_SECONDS * BUCKET_SECONDS, int(time()) + 1, BUCKET_SECONDS)
    replies = runtime.link.pipeline(runtime.fleet, [("HGETALL", _bucket_key(runtime, at)) for at in starts])
    subjects: dict[str, bytes] = {}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for reply in replies:
        for field, value in zip(reply[::2], reply[1::2], strict=True) if isinstance(reply, list) else ():
            subject_id, _, name = field.decode().partition(" ")
            if name:
                counts[subject_id][name] += int(value)
            else:
                subjects[subject_id] = value
    samples = {}
    for subject_id, packed in subjects.items():
        try:
            samples[_decoder.decode(packed)] = counts[subject_id]
        except DecodeError:  # another release's
            continue
    return samples


_decoder: msgpack.Decoder[Subject] = msgpack.Decoder(Subject)
