"""Carries a plan out: from memory, from slots, by a shared query, or by the model's fallback."""

from collections.abc import Hashable, Sequence
from datetime import datetime
from functools import partial

from django.db.models import Model
from msgspec import Struct

from cacheguard.core.errors import Bypass, Contended, Overloaded, RedisAway
from cacheguard.core.local.sizes import is_immutable, unshared
from cacheguard.core.read.read_slots import Kept
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.reads import fallbacks, instants
from cacheguard.reads.admission import Admission
from cacheguard.reads.explain import Tier
from cacheguard.reads.fallbacks import DATABASE_DOWN
from cacheguard.reads.plans import Answer, Loaded, Plan
from cacheguard.reads.reporting import report
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason

# By ReadThrough.tier: the event to count, and what explain() says.
_OUTCOMES: list[tuple[str, Tier, str]] = [
    ("memory", "memory", ""),
    ("redis", "redis", ""),
    ("miss", "database", "miss"),
]


class Served(Struct):
    rows: Sequence[Value]
    # Whether they may be older than the database's, as the model's policy allows.
    is_stale: bool = False
    # What a fallback callable gave, in place of any rows.
    stand_ins: list[Model] | None = None


def recall(
    cached: CachedModel, key: Hashable, admission: Admission, moments: Sequence[datetime] = ()
) -> Sequence[Value] | None:
    """Return the rows of the plan with this key, if this process has them ready."""
    entry = cached.runtime.local.recall(key)
    if entry is None:
        entry = cached.runtime.lease.recall(key)
    if (
        entry is None
        or not cached.is_recalled
        or (admission.written is not None and not entry.slots.isdisjoint(admission.written))
    ):
        return None
    kept: Kept = entry.value
    if kept.conditions and not instants.are_within(moments, kept.conditions):
        return None
    return kept.values if kept.is_immutable else kept.unshared()


def answer(plan: Plan, admission: Admission, allows_stale: bool = True) -> Served:
    """Return the plan's rows, or raise `Bypass`. `allows_stale` says that the caller can mark stale rows."""
    cached, policy = plan.cached, plan.cached.policy
    if (rows := recall(cached, plan.key, admission, plan.instants)) is not None:
        report(plan, "memory", "memory")
        return Served(rows)
    may_lag = bool(policy.max_stale) and plan.may_be_stale and allows_stale and not admission.in_transaction
    if may_lag and (rows := fallbacks.within_max_stale(plan)) is not None:
        report(plan, "memory", "memory", Reason.MAX_STALE)
        return Served(rows, is_stale=True)
    timeout = policy.wait if admission.in_transaction else None
    reading = ReadThrough(cached.runtime, cached.database.audit, admission.written, timeout)
    reading.may_lag = may_lag
    try:
        rows = _fetch(plan, reading)
    except (RedisAway, Overloaded, *DATABASE_DOWN) as trouble:
        return _degrade(plan, reading, trouble, allows_stale)
    fallbacks.keep(plan, rows, reading.began, may_lag)
    return Served(rows, may_lag)


def _fetch(plan: Plan, reading: ReadThrough) -> Sequence[Value]:
    policy = plan.cached.policy
    try:
        plan.cached.database.refuse_known(plan.tables)
        assembled = plan.assemble(reading)
        reading.confirm()
    except Loaded as loaded:
        report(plan, f"bypass:{loaded.reason}", "database", loaded.reason)
        return loaded.rows
    except Contended as contended:
        # No stand-in shows a transaction its own writes.
        if isinstance(contended, RedisAway) and policy.fallback is not None and reading.written is None:
            raise
        return _share(plan, reading, contended.reason, shed=policy.shed or policy.fallback is not None)
    report(plan, *_OUTCOMES[reading.tier])
    return _remember(plan, reading, assembled)


def _remember(plan: Plan, reading: ReadThrough, assembled: Answer) -> Sequence[Value]:
    """Keep the rows ready for `recall`, and return rows that are the caller's own."""
    kept = Kept(assembled.rows, all(map(is_immutable, assembled.rows)), assembled.intervals)
    if plan.comes_again and plan.cached.is_recalled and not plan.is_one_slot:
        reading.remember(plan.key, kept)
    return kept.unshared()


def _share(plan: Plan, reading: ReadThrough, reason: str, shed: bool) -> Sequence[Value]:
    if reading.written is not None:
        raise Bypass(reason)
    cached, runtime = plan.cached, plan.cached.runtime
    query = partial(runtime.limits.run, partial(plan.select, reason), shed, reading.timeout)
    key = (plan.key, *plan.instants)
    rows, is_ours = runtime.flights.share(key, reading.began, query, max(cached.policy.wait, 1))
    report(plan, f"bypass:{reason}" if is_ours else "shared", "database", reason)
    return list(map(unshared, rows))


def _degrade(plan: Plan, reading: ReadThrough, trouble: Exception, allows_stale: bool) -> Served:
    policy, is_down = plan.cached.policy, isinstance(trouble, DATABASE_DOWN)
    reason = getattr(trouble, "reason", Reason.DATABASE_DOWN)
    if is_down and (policy.fallback is None or reading.timeout is not None):
        raise trouble  # in a transaction, the error has broken that too
    if allows_stale and (rows := fallbacks.last_known(plan, reason)) is not None:
        return Served(rows, is_stale=True)
    if allows_stale and (stand_ins := fallbacks.stand_ins(plan, reason)) is not None:
        return Served((), True, stand_ins)
    fallbacks.refuse_if_policy_says(plan, reason, trouble)
    if is_down:
        raise trouble
    try:
        rows = _share(plan, reading, reason, shed=policy.shed)
    except Overloaded as overloaded:
        return _degrade(plan, reading, overloaded, allows_stale)
    fallbacks.keep(plan, rows, reading.began, may_lag=False)
    return Served(rows, reading.may_lag)
