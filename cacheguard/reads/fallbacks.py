"""The answers that a model's policy allows in place of a fresh one: `max_stale` and `fallback`."""

from collections.abc import Sequence
from typing import NoReturn

from django.db import InterfaceError, OperationalError
from django.db.models import Model

from cacheguard import signals
from cacheguard.core.errors import Overloaded
from cacheguard.core.local.sizes import size_of, unshared
from cacheguard.core.slots.source import Value
from cacheguard.core.trace import tracing
from cacheguard.exceptions import Unavailable, refusal_of
from cacheguard.reads.plans import Plan
from cacheguard.reads.reporting import report
from cacheguard.reads.routing import policy_of
from cacheguard.reasons import Reason
from cacheguard.schema.types import ModelClass
from cacheguard.writes import staleness

DATABASE_DOWN = (OperationalError, InterfaceError)


def _key(plan: Plan) -> tuple[str, object]:
    return "stale", plan.key


def keep(plan: Plan, rows: Sequence[Value], as_of: float, may_lag: bool) -> None:
    """Keep a copy of a fresh answer, if the policy may call for it later."""
    policy, local = plan.cached.policy, plan.cached.runtime.local
    if not may_lag and policy.fallback != "last_known":
        return
    if rows and (size := size_of(rows)) <= policy.max_bytes:
        local.keep_stale(_key(plan), list(map(unshared, rows)), size, as_of + policy.max_stale * may_lag)
    else:
        local.drop(_key(plan))


def within_max_stale(plan: Plan) -> Sequence[Value] | None:
    rows = plan.cached.runtime.local.stale(_key(plan))
    return None if rows is None else list(map(unshared, rows))


def last_known(plan: Plan, reason: str) -> Sequence[Value] | None:
    is_allowed = plan.cached.policy.fallback == "last_known"
    if not is_allowed or (rows := plan.cached.runtime.local.last_known(_key(plan))) is None:
        return None
    _announce(plan, reason)
    return list(map(unshared, rows))


class StandIns(Exception):
    """Carries what a model's fallback callable gave, past the code that would make instances of rows."""

    def __init__(self, instances: list[Model]) -> None:
        self.instances = instances
        for instance in instances:
            staleness.mark(instance)
        if trace := tracing.get():
            trace.refuse(Reason.DATABASE_DOWN)


def offer_stand_ins(plan: Plan, reason: str) -> None:
    """Raise `StandIns` if the model's fallback callable answers for the keys that the plan asks for."""
    found = _call_fallback(plan.cached.model, [plan.cached.pk_from(key) for key in plan.bare_keys or ()])
    if found is not None:
        _announce(plan, reason)
        raise StandIns(found)


def _call_fallback(model: ModelClass, pks: Sequence[object]) -> list[Model] | None:
    fallback = policy_of(model).fallback
    if not pks or not callable(fallback) or isinstance(fallback, type):
        return None
    found = [instance for instance in map(fallback, pks) if instance is not None]
    # A child or a proxy inherits its parent's callable, which may know only the parent.
    return found if all(isinstance(instance, model) for instance in found) else None


def refuse_if_policy_says(plan: Plan, reason: str, trouble: Exception) -> None:
    policy = plan.cached.policy
    refusal = policy.fallback if isinstance(policy.fallback, type) else None
    if refusal or (policy.shed and isinstance(trouble, Overloaded)):
        _announce(plan, reason)
        cause = trouble if isinstance(trouble, DATABASE_DOWN) else None
        raise refusal_of(refusal or Unavailable, plan.cached.label, reason) from cause


def without_database(model: ModelClass, error: Exception, pk: object) -> NoReturn:
    """Raise what the policy says, in a process that can't reach the database to name the slots."""
    fallback = policy_of(model).fallback
    if isinstance(fallback, type):
        raise refusal_of(fallback, model._meta.label, Reason.DATABASE_DOWN) from error
    if (found := _call_fallback(model, [] if pk is None else [model._meta.pk.to_python(pk)])) is None:
        raise error
    raise StandIns(found)


def _announce(plan: Plan, reason: str) -> None:
    report(plan, "fallback", "fallback", reason)
    plan.cached.runtime.warn(f"{plan.cached.label} is degraded: {reason}.", every=60)
    signals.degraded.send_robust(None, model=plan.cached.model, reason=reason)
