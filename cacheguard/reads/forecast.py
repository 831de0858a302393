"""Works out, for a read that has passed the cache by, all that the site would have to change to cache it.

A bypass names only its first reason. Advice that removed just that one would often meet the next.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, router
from django.utils.crypto import salted_hmac

from cacheguard import conf
from cacheguard.adapters.select import Select
from cacheguard.core.errors import Bypass
from cacheguard.databases.process import current
from cacheguard.databases.session import session_of
from cacheguard.profiling.callers import find_caller
from cacheguard.profiling.samples import Need, Remedy
from cacheguard.profiling.shadow import Footprint, Forecast
from cacheguard.reads.admission import bypassing, request
from cacheguard.reads.instants import minutes_from_now
from cacheguard.reads.planner import footprint_if_served
from cacheguard.reads.routing import policy_of
from cacheguard.reasons import Reason
from cacheguard.schema.policies import listed_models, why_not_cacheable
from cacheguard.schema.tables import Registry, registry
from cacheguard.schema.types import Connection, ModelClass
from cacheguard.shortcuts import SERVING
from cacheguard.writes.tracker import tracker_of

# A longer answer is no cheaper from the cache.
MOST_ROWS = 10_000

_DATABASE_SESSIONS = "django.contrib.sessions.backends.db"
_TABLE = re.compile(r'(?:FROM|JOIN) ["`]([^"`]+)')
_IN_QUERY = (Reason.UNCACHED, Reason.UNKNOWN, Reason.NOT_DETERMINISTIC, Reason.RAW_SQL)
# The reasons that a change can remove. Any other is meant, or passes by itself.
_CURABLE = frozenset(
    {
        *(Reason.NOT_SERVING, Reason.UNGUARDED_TABLE, Reason.NOT_A_KEY_LOOKUP, Reason.NOT_LISTED),
        *(Reason.NO_TRIGGERS, Reason.SHORTCUT_OFF, Reason.TOO_LARGE, Reason.UNCACHEABLE_VALUE),
        *_IN_QUERY,
    }
)
_EDITS = {Reason.UNCACHED: Remedy.UNCACHED, Reason.RAW_SQL: Remedy.RAW_SQL}


class Bypassed(NamedTuple):
    select: Select
    connection: Connection
    sql: str
    params: Sequence[object]
    # What the compiler returned: a list of lists of rows, one row or None, or else an iterator.
    result: object
    bypass: Bypass


def forecast(read: Bypassed, obstacles: Iterable[Bypass]) -> Forecast:
    """Return the read's needs, or raise `Bypass` with an obstacle that the site can't or shouldn't remove."""
    if read.bypass.reason not in _CURABLE or not isinstance(read.result, list | tuple | None):
        raise Bypass(read.bypass.reason, read.bypass.culprit)
    rows = list(chain.from_iterable(read.result)) if isinstance(read.result, list) else [read.result]
    if read.select.model._meta.label == "sessions.Session" and settings.SESSION_ENGINE == _DATABASE_SESSIONS:
        return Forecast([Need(Remedy.SESSIONS)], _footprint(read, rows))
    _refuse_caller(read.connection)
    obstacles = list(obstacles)
    if read.bypass.reason in _IN_QUERY and not obstacles:  # one that only compiling shows
        obstacles.append(read.bypass)
    needs = {*map(_need_for, obstacles), *_needs_of_models(read, len(rows)), *_needs_of_site(read)}
    if not needs:
        raise Bypass(read.bypass.reason, read.bypass.culprit)
    if {need.remedy for need in needs} == {Remedy.SERVE}:  # its writes are tracked, so we can be exact
        return Forecast(needs, footprint_if_served(read.select, read.connection.alias))
    return Forecast(needs, _footprint(read, rows))


def _footprint(read: Bypassed, rows: Sequence[object]) -> Footprint:
    """Take a read for a hit if the same question had the same answer last time."""
    offsets = (minutes_from_now(each, read.connection) for each in read.params)
    params = [
        each if offset is None else ("now", offset) for each, offset in zip(read.params, offsets, strict=True)
    ]
    name, answer = (
        salted_hmac(__name__, repr(each).encode(errors="replace"), algorithm="sha256").hexdigest()
        for each in ((read.connection.alias, read.sql, params), rows)
    )
    return Footprint(name, ["answer"], [answer])


def _refuse_caller(connection: Connection) -> None:
    """As `admit()`, which would ask a database that the site may not want us to touch."""
    if reason := bypassing.get():
        raise Bypass(reason)
    if (asking := request.get()) is not None and asking.is_admin:
        raise Bypass(Reason.ADMIN)
    is_known = connection.vendor == "sqlite" or session_of(connection).admitted is not None
    if is_known and (tracker := tracker_of(connection)).is_open:
        tracker.admit()


def _need_for(obstacle: Bypass) -> Need:
    if obstacle.reason == Reason.UNKNOWN and "." in obstacle.culprit:
        return Need(Remedy.DETERMINISTIC, obstacle.culprit)
    is_now = obstacle.culprit in ("Now()", "TransactionNow()")
    remedy = Remedy.NOW if is_now else _EDITS.get(Reason(obstacle.reason))
    if remedy is None or not (caller := find_caller()).is_own:
        raise obstacle
    return Need(remedy, caller.line)


def _needs_of_site(read: Bypassed) -> Iterator[Need]:
    alias, reason = read.connection.alias, read.bypass.reason
    if SERVING.cause:
        yield Need(Remedy.SHORTCUT, SERVING.cause)
    if reason == Reason.NO_TRIGGERS:
        yield Need(Remedy.TRIGGERS, alias)
    is_listed = router.routers or alias in (DEFAULT_DB_ALIAS, *current().project.databases)
    if reason == Reason.NOT_LISTED or not is_listed:
        yield Need(Remedy.DATABASES, alias)


def _needs_of_models(read: Bypassed, rows: int) -> Iterator[Need]:
    known, usual, root = registry(), conf.policy(), read.select.model
    by_table = _models_by_table(known)
    joined = (by_table[name] for name in _TABLE.findall(read.sql) if name in by_table)
    named = [root, *(each for each in joined if each._meta.db_table != root._meta.db_table)]
    models = [end for each in named for end in _ends_of(each)]
    for model in models:
        if model in known.refusals:
            raise Bypass(Reason.UNCACHEABLE_MODEL, model._meta.label)
        if model not in known.guarded:
            yield Need(Remedy.GUARD, _label_to_guard(model))
        if not (policy_of(model) if model in known.guarded else usual).serve:
            yield Need(Remedy.SERVE, model._meta.label if usual.serve else "")
    policy = policy_of(root) if root in known.served else usual
    if root in known.served and not policy.queries and not _is_key_lookup(read):
        yield Need(Remedy.QUERIES, models[0]._meta.label)
    if rows > MOST_ROWS or (rows > policy.max_rows and root._meta.auto_created):
        raise Bypass(Reason.TOO_LARGE)
    if rows > policy.max_rows:  # with room to grow
        yield Need(Remedy.MAX_ROWS, root._meta.label, 2 << rows.bit_length())


def _is_key_lookup(read: Bypassed) -> bool:
    query = None if read.bypass.reason == Reason.NOT_A_KEY_LOOKUP else read.select.as_simple()
    return query is not None and any(
        each is not None and each.operator == "in" and each.columns[0].field.unique
        for each in query.conditions
    )


@lru_cache(maxsize=1)
def _models_by_table(_: Registry) -> dict[str, ModelClass]:
    """A change of the models makes a new registry."""
    return {each._meta.db_table: each for each in apps.get_models(True) if not each._meta.proxy}


def _ends_of(model: ModelClass) -> list[ModelClass]:
    """A link table that Django made is guarded once both of its ends are."""
    if not model._meta.auto_created:
        return [model]
    return [each.related_model for each in model._meta.fields if isinstance(each.related_model, type)]


def _label_to_guard(model: ModelClass) -> str:
    """Raise `Bypass` for a model that can't be guarded, or that the settings leave out on purpose."""
    meta, listed = model._meta, listed_models()
    names = (meta.label_lower.lower(), f"{meta.app_label.lower()}.*")
    is_session = any(base.__module__.startswith("django.contrib.sessions.") for base in model.__mro__)
    is_foreign = meta.apps is not apps or meta.app_label == "cacheguard" or not meta.managed
    if (
        is_foreign
        or is_session
        or any(listed.get(name, {}) is None for name in names)
        or why_not_cacheable(model)
    ):
        raise Bypass(Reason.UNGUARDED_TABLE, meta.label)
    return meta.label
