"""Chooses how a query is answered, and remembers the choice for the calls that built it."""

from collections.abc import Callable, Hashable

from cacheguard.core.errors import Bypass
from cacheguard.orm.internals.select import Select
from cacheguard.orm.profile.shadow import Footprint
from cacheguard.orm.reads.by_key import lookup_for
from cacheguard.orm.reads.by_query import Result
from cacheguard.orm.reads.plans import Plan
from cacheguard.orm.reads.routing import NeedsThread, enter, on_event_loop, require_serving_tables
from cacheguard.orm.reads.rows import CachedModel
from cacheguard.orm.reasons import QueryReason

# The plans kept for one sequence of calls: one for each tenant or role, and for each aggregate.
MAX_PLANS = 16

# Holds a refusal's reason and culprit for calls that are never served.
Plans = dict[Hashable, Plan | tuple[str, str]]


def plan_for(cached: CachedModel, select: Select) -> Plan:
    plan = _choose(cached, select)
    require_serving_tables(plan.tables)
    return plan


def _choose(cached: CachedModel, select: Select) -> Plan:
    if on_event_loop.get():  # compiling may ask the database for its features
        raise NeedsThread
    if select.limit is None and (plan := lookup_for(cached, select)):
        return plan
    if not cached.policy.queries:
        raise Bypass(QueryReason.NOT_A_KEY_LOOKUP)
    return Result(cached, select)


def known_plan(plans: Plans, key: Hashable, cached: CachedModel, make_select: Callable[[], Select]) -> Plan:
    """Return the plan that `plans` has under `key`. A new one is kept there if it holds for every caller."""
    if (known := plans.get(key)) is not None:
        if isinstance(known, Plan):
            return known
        raise Bypass(*known)
    select = make_select()
    if len(plans) >= MAX_PLANS:
        plans.clear()
    try:
        plan = plan_for(cached, select)
    except Bypass as bypass:
        is_lasting = isinstance(bypass.reason, QueryReason) and bypass.reason != QueryReason.INVALID
        if is_lasting and select.is_repeatable():
            plans[key] = bypass.reason, bypass.culprit
        raise
    if plan.is_static and select.is_repeatable():
        plans[key] = plan
    return plan


def forecast(select: Select, alias: str) -> Footprint:
    """Return where the answer would be cached but for `serve=False`, or raise why it would not be."""
    return _choose(enter(select.model, alias, {})[0], select).footprint()
