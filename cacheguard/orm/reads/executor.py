"""Carries a plan out: from slots if it can, else from the database under protection, else by a fallback."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from django.db import InterfaceError, OperationalError

from cacheguard import signals
from cacheguard.core.errors import Bypass, Contended, Overloaded, RedisAway
from cacheguard.core.local.sizes import size_of, unshared
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.slots.source import Value
from cacheguard.exceptions import Unavailable, refusal_of
from cacheguard.orm import process
from cacheguard.orm.admission import admit
from cacheguard.orm.internals import test_runner
from cacheguard.orm.reads.explain import Read, Tier, listeners, tell
from cacheguard.orm.reads.plans import Plan
from cacheguard.orm.reads.routing import policy_of
from cacheguard.orm.reads.staleness import mark
from cacheguard.orm.types import ModelClass

Build = Callable[[list[Value]], Any]

DATABASE_DOWN = (OperationalError, InterfaceError)

_OUTCOMES: list[tuple[str, Tier, str]] = [
    ("memory", "memory", ""),
    ("redis", "redis", ""),
    ("miss", "database", "miss"),
]


def answer(plan: Plan, alias: str, build: Build) -> Any:
    cached, policy = plan.cached, plan.cached.policy
    is_open, written = admit(cached.database, cached.tables, alias)
    reading = ReadThrough(cached.runtime, cached.database.audit, written, policy.wait if is_open else None)
    stale = reading.may_lag = bool(policy.max_stale) and plan.may_be_stale and not is_open
    if stale and (known := cached.runtime.local.stale((cached.stale_results, plan.key()))):
        report(plan, "memory", "memory", "max_stale")
        return _marked(plan, build(list(map(unshared, known))))
    try:
        rows = _fetch(plan, reading)
    except (RedisAway, Overloaded, *DATABASE_DOWN) as trouble:
        return _degrade(plan, reading, trouble, build)
    if stale or policy.fallback == "last_known":
        _recollect(plan, rows, reading.began, stale)
    return _marked(plan, build(rows)) if stale else build(rows)


def _fetch(plan: Plan, reading: ReadThrough) -> list[Value]:
    policy = plan.cached.policy
    try:
        rows = plan.assemble(reading)
        reading.confirm()
    except Contended as contended:
        # No stand-in shows a transaction its own writes.
        if isinstance(contended, RedisAway) and policy.fallback is not None and reading.written is None:
            raise
        return _share(plan, reading, contended.reason, shed=policy.shed or policy.fallback is not None)
    report(plan, *_OUTCOMES[reading.tier])
    return rows


def _share(plan: Plan, reading: ReadThrough, reason: str, shed: bool) -> list[Value]:
    if reading.written is not None:
        raise Bypass(reason)
    cached, runtime = plan.cached, plan.cached.runtime
    query = partial(runtime.limits.run, plan.select, shed, reading.timeout)
    rows, ours = runtime.flights.share((cached, plan.key()), reading.began, query, max(cached.policy.wait, 1))
    report(plan, f"bypass:{reason}" if ours else "shared", "database", reason)
    return list(map(unshared, rows))


def _recollect(plan: Plan, rows: list[Value], began: float, stale: bool) -> None:
    cached, runtime = plan.cached, plan.cached.runtime
    key, lasting = (cached.stale_results, plan.key()), cached.policy.fallback == "last_known"
    if not rows:
        runtime.local.drop(key)
    elif (stale or lasting) and (size := size_of(rows)) <= cached.policy.max_bytes:
        until = began + (cached.policy.max_stale if stale else 0)
        runtime.local.keep_stale(key, tuple(map(unshared, rows)), size, until)


def _degrade(plan: Plan, reading: ReadThrough, trouble: Exception, build: Build) -> Any:
    cached, policy = plan.cached, plan.cached.policy
    is_down = isinstance(trouble, DATABASE_DOWN)
    reason = getattr(trouble, "reason", "database down")
    if is_down and (policy.fallback is None or reading.timeout is not None):
        raise trouble  # in a transaction, the error has broken that too
    stand_in = _stand_in(plan, build)
    if stand_in is not None:
        _announce(plan, reason)
        return _marked(plan, stand_in)
    refusal = policy.fallback if isinstance(policy.fallback, type) else None
    if refusal or (policy.shed and isinstance(trouble, Overloaded)):
        _announce(plan, reason)
        raise refusal_of(refusal or Unavailable, cached.label, reason) from (trouble if is_down else None)
    if is_down:
        raise trouble
    try:
        rows = _share(plan, reading, reason, shed=policy.shed)
    except Overloaded as overloaded:
        return _degrade(plan, reading, overloaded, build)
    if policy.fallback == "last_known":
        _recollect(plan, rows, reading.began, stale=False)
    return _marked(plan, build(rows)) if reading.may_lag else build(rows)


def fail_without_database(model: ModelClass, error: Exception) -> NoReturn:
    """For a process that has never reached the database, and so can't even name the slots."""
    fallback = policy_of(model).fallback
    if isinstance(fallback, type):
        raise refusal_of(fallback, model._meta.label, "database down") from error
    raise error


def _stand_in(plan: Plan, build: Build) -> Any:
    cached, fallback = plan.cached, plan.cached.policy.fallback
    if fallback == "last_known":
        known = cached.runtime.local.last_known((cached.stale_results, plan.key()))
        return build(list(map(unshared, known))) if known else None
    if callable(fallback) and not isinstance(fallback, type) and plan.bare_keys:
        defaults = [fallback(cached.pk_from(key)) for key in plan.bare_keys]
        found = [default for default in defaults if default is not None]
        # A child or a proxy inherits its parent's callable, which may know only the parent.
        return found if all(isinstance(default, cached.model) for default in found) else None
    return None


def _marked(plan: Plan, built: Any) -> Any:
    if isinstance(built, list):
        for instance in built:
            mark(instance, plan.shape.klass_info)
    return built


def _announce(plan: Plan, reason: str) -> None:
    report(plan, "fallback", "fallback", reason)
    plan.cached.runtime.warn(f"{plan.cached.label} is degraded: {reason}.", every=60)
    signals.degraded.send_robust(None, model=plan.cached.model, reason=reason)


def report(plan: Plan, event: str, tier: Tier, reason: str) -> None:
    plan.cached.runtime.stats.counts[plan.cached.label, event] += 1
    if listeners.get():
        tell(Read(plan.cached.label, plan.describe(), tier, reason))


def report_bypass(model: ModelClass, reason: str) -> None:
    current = process.current()
    if current.runtime is not None and (not current.under_tests or test_runner.tests.serving):
        current.runtime.start()
        current.runtime.stats.counts[model._meta.label, f"bypass:{reason}"] += 1
    if listeners.get():
        tell(Read(model._meta.label, "query", "database", reason))
