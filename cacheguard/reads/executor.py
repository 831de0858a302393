"""Carries a plan out: from memory, from slots, by a shared query, or by the model's fallback."""

from collections.abc import Hashable, Sequence
from datetime import datetime
from functools import lru_cache, partial

from django.db.models import Model
from msgspec import Struct

from cacheguard.adapters.selection import Selection
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Bypass, Contended, Overloaded, RedisAway
from cacheguard.core.local.sizes import is_immutable, unshared
from cacheguard.core.read.read_slots import Kept
from cacheguard.core.read.read_through import DATABASE, ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.core.trace import tracing
from cacheguard.reads import balance, fallbacks, instants
from cacheguard.reads.admission import Admission
from cacheguard.reads.by_key import RowLookup
from cacheguard.reads.explain import Tier
from cacheguard.reads.fallbacks import DATABASE_DOWN
from cacheguard.reads.plans import Answer, Loaded, Plan
from cacheguard.reads.reporting import report
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason
from cacheguard.writes import staleness
from cacheguard.writes.staleness import Stamp

# By ReadThrough.tier: the event to count, and what explain() says.
_OUTCOMES: list[tuple[str, Tier, str]] = [
    ("memory", "memory", ""),
    ("redis", "redis", ""),
    ("miss", "database", "miss"),
]


class Served(Struct):
    rows: Sequence[Value]
    selection: Selection
    # Whether they may be older than the database's, as the model's policy allows.
    is_stale: bool = False
    # When and where they were read, unless the database itself gave them all during this call.
    stamp: Stamp | None = None

    def mark(self, instance: Model, row: Value) -> None:
        """Have the instance of this row, and those that `select_related` gave it, remember it for a save."""
        if self.is_stale:
            for _, each in self.selection.parts_of(instance):
                staleness.mark(each)
        elif self.stamp is not None:
            columns = _columns_of(self.selection)
            if len(columns) == 1:
                staleness.note_served(instance, columns[0], row, self.stamp)
            else:
                for number, each in self.selection.parts_of(instance):
                    staleness.note_served(each, columns[number], row, self.stamp)


@lru_cache(4096)
def _columns_of(selection: Selection) -> list[staleness.Columns]:
    return [staleness.Columns(part.fields) for part in selection.parts]


def recall(
    cached: CachedModel, key: Hashable, admission: Admission, moments: Sequence[datetime], now: float
) -> Sequence[Value] | None:
    """Return the rows of the plan with this key, if this process has them ready."""
    entry = cached.runtime.local.recall(key, now) or cached.runtime.lease.recall(key)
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


def answer(
    plan: Plan, admission: Admission, allows_stand_ins: bool = True, has_replica: bool = False
) -> Served:
    """Return the plan's rows, or raise `Bypass`. Every read that is served leaves through here.

    With `allows_stand_ins`, the caller wants instances, so the model's fallback may raise `StandIns`. With
    `has_replica`, Django would read from a replica, which then answers whatever won't be stored.
    """
    try:
        if (trace := tracing.get()) is not None:
            return trace.served(_answer, plan, admission, allows_stand_ins, has_replica)
        return _answer(plan, admission, allows_stand_ins, has_replica)
    except Bypass as bypass:
        if bypass.reason == Reason.DORMANT:
            balance.note_bypass(plan)
        raise


def _answer(plan: Plan, admission: Admission, allows_stand_ins: bool, has_replica: bool) -> Served:
    cached, began = plan.cached, monotonic()
    if admission.waiting:
        admission.refuse_waiting(plan.tables)
    if (rows := recall(cached, plan.key, admission, plan.instants, began)) is not None:
        report(plan, "memory", "memory")
        balance.note_hit(cached.runtime, plan.tables)
        if not rows and isinstance(plan, RowLookup):
            cached.runtime.stats.counts[cached.label, "sentinel"] += 1
        return Served(rows, plan.selection, False, admission.stamp(began))
    if cached.dormant_until:
        balance.refuse_dormant(plan)
    policy = cached.policy
    may_lag = bool(policy.max_stale) and plan.may_be_stale and not admission.in_transaction
    if may_lag and (rows := fallbacks.within_max_stale(plan)) is not None:
        report(plan, "memory", "memory", Reason.MAX_STALE)
        return Served(rows, plan.selection, is_stale=True)
    timeout = policy.wait if admission.in_transaction else None
    reading = ReadThrough(cached.runtime, cached.database.audit, admission.written, timeout)
    reading.may_lag = may_lag
    # A trace is checked quickly only if its rows are in memory by its end.
    reading.is_one_slot = plan.is_one_slot and tracing.get() is None
    try:
        rows, is_from_slots = _fetch(plan, reading, has_replica)
    except (RedisAway, Overloaded, *DATABASE_DOWN) as trouble:
        return _degrade(plan, reading, trouble, allows_stand_ins, has_replica)
    fallbacks.keep(plan, rows, reading.began, may_lag)
    return Served(rows, plan.selection, may_lag, admission.stamp(began) if is_from_slots else None)


def _fetch(plan: Plan, reading: ReadThrough, has_replica: bool) -> tuple[Sequence[Value], bool]:
    """Return the rows, and whether they came through slots."""
    policy = plan.cached.policy
    sheds = policy.shed or policy.fallback is not None
    try:
        plan.cached.database.vetting.refuse_known(plan.tables)
        assembled = plan.assemble(reading)
        reading.confirm()
    except Loaded as loaded:
        report(plan, f"bypass:{loaded.reason}", "database", loaded.reason)
        return loaded.rows, False
    except Bypass as bypass:
        if bypass.reason != Reason.DORMANT:
            raise
        if sheds:  # its queries are limited, whichever table keeps it from the cache
            balance.note_bypass(plan)
            return _share(plan, reading, bypass.reason, has_replica, sheds), False
        balance.note_dormant(plan)
        raise
    except Contended as contended:
        # No stand-in shows a transaction its own writes.
        if isinstance(contended, RedisAway) and policy.fallback is not None and reading.written is None:
            raise
        return _share(plan, reading, contended.reason, has_replica, sheds), False
    report(plan, *_OUTCOMES[reading.tier])
    if reading.tier != DATABASE:
        balance.note_hit(plan.cached.runtime, plan.tables)
    return _remember(plan, reading, assembled), True


def _remember(plan: Plan, reading: ReadThrough, assembled: Answer) -> Sequence[Value]:
    """Keep the rows ready for `recall`, and return rows that are the caller's own."""
    kept = Kept(assembled.rows, all(map(is_immutable, assembled.rows)), assembled.intervals)
    if plan.cached.is_recalled and not plan.is_one_slot:
        reading.remember(plan.key, kept)
    return kept.unshared()


def _share(plan: Plan, reading: ReadThrough, reason: str, has_replica: bool, shed: bool) -> Sequence[Value]:
    # A shared SELECT runs on the primary, and reads the catalogue as the audit does.
    if reading.written is not None or has_replica or plan.cached.database.audit.failure:
        raise Bypass(reason)
    cached, runtime = plan.cached, plan.cached.runtime
    query = partial(runtime.limits.run, partial(plan.select, reason), shed, reading.timeout)
    key = (plan.key, *plan.instants)
    rows, is_ours = runtime.flights.share(key, reading.began, query, max(cached.policy.wait, 1))
    report(plan, f"bypass:{reason}" if is_ours else "shared", "database", reason)
    return list(map(unshared, rows))


def _degrade(
    plan: Plan, reading: ReadThrough, trouble: Exception, allows_stand_ins: bool, has_replica: bool
) -> Served:
    policy, is_down = plan.cached.policy, isinstance(trouble, DATABASE_DOWN)
    reason = getattr(trouble, "reason", Reason.DATABASE_DOWN)
    if is_down and (policy.fallback is None or reading.timeout is not None):
        raise trouble  # in a transaction, the error has broken that too
    if (rows := fallbacks.last_known(plan, reason)) is not None:
        return Served(rows, plan.selection, is_stale=True)
    if allows_stand_ins:
        fallbacks.offer_stand_ins(plan, reason)
    fallbacks.refuse_if_policy_says(plan, reason, trouble)
    if is_down:
        raise trouble
    try:
        rows = _share(plan, reading, reason, has_replica, shed=policy.shed)
    except Overloaded as overloaded:
        return _degrade(plan, reading, overloaded, allows_stand_ins, has_replica)
    fallbacks.keep(plan, rows, reading.began, may_lag=False)
    return Served(rows, plan.selection, reading.may_lag)
